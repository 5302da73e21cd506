"""Windows: which rows are read around a drawn id, and what the caller gets for them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._arguments import brief
from .._ring.layout import RingLayout
from .._ring.plan import Arrays, Plan
from .._ring.read import RowReader
from .._values.batch import Batch, Borrowed, first_rows
from .._values.nesting import Keys, chosen
from .._values.types import Ids

Result = TypeVar("Result")


@dataclass
class Candidates:
    """Every window that can be drawn."""

    ids: Ids
    stored: int  # rows or steps that the scan saw, drawable or not
    obstacle: str  # why the others cannot be drawn
    reach: Ids  # for pairs: the largest gap that each can span

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        self.ids, self.reach = self.ids[wanted], self.reach[wanted]


class Window(ABC, Generic[Result]):
    gap_range: tuple[int, int] | None = None  # for pairs: the least and most steps to the partner

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def candidates(self, reader: RowReader) -> Candidates:
        """The ids at which the core's walk would succeed. It may cost a pass over the ring."""

    @abstractmethod
    def batch(self, arrays: Arrays) -> Result:
        """What the caller gets."""

    @abstractmethod
    def arrays_in(self, out: object) -> Arrays:
        """The reverse of `batch`, for `out=`. Refuses what is no result of this window."""

    @abstractmethod
    def refilled(self, out: Result, size: int) -> Result:
        """What the caller gets once the first `size` positions of `arrays_in(out)` are filled."""


class BatchWindow(Window[Batch]):
    """A window whose plan's outputs are the batch's fields."""

    def batch(self, arrays: Arrays) -> Batch:
        outputs, ids, weights, probabilities = arrays
        return Batch(self.plan.nest(outputs), ids, weights, probabilities)

    def arrays_in(self, out: object) -> Arrays:
        batch = require_refillable(out, self.plan.names)
        parts = self.plan.unnest(batch.values()), batch.ids, batch.weights, batch.probabilities
        return tuple.__new__(Arrays, parts)

    def refilled(self, out: Batch, size: int) -> Batch:
        return out if size == out.size else first_rows(out, size)


class Rows(BatchWindow):
    """The drawn row alone."""

    def candidates(self, reader: RowReader) -> Candidates:
        ids = reader.ring.stored_ids()
        return Candidates(ids, len(ids), "no more are stored", np.zeros_like(ids))


def row_windows(layout: RingLayout) -> Callable[[Keys], Rows]:
    """From `fields=` to its window. The last ones are kept, since planning takes long."""
    columns = layout.schema.nest(layout.columns.values())
    return functools.lru_cache(32)(lambda fields: Rows(Plan.of_columns(chosen(columns, fields))))


def require_refillable(out: object, names: tuple[str, ...]) -> Batch:
    if type(out) is Batch and tuple(out) == names:  # `isinstance` is slow on a mapping
        return out
    if not isinstance(out, Batch):
        raise TypeError(f"out: expected a Batch from an earlier call, got {brief(out)}")
    if isinstance(out, Borrowed):
        raise ValueError("out: a view is the buffer's own memory; pass a batch from sample()")
    if tuple(out) != names:
        raise ValueError(f"out: expected a batch of {', '.join(names)}, got {out!r}")
    return out
