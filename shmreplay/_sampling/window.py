"""Windows: which rows are read around a drawn id, and what the caller gets for them."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from .._arguments import brief
from .._ring.layout import RingLayout
from .._ring.plan import Arrays, Plan
from .._values.batch import Batch, Borrowed, first_rows
from .._values.nesting import Keys, Nesting, chosen
from .._values.tensors import is_tensor

Result = TypeVar("Result")


class Window(ABC, Generic[Result]):
    gap_range: tuple[int, int] | None = None  # for pairs: the least and most steps to the partner

    # For a window that the host has to complete: from the plan's outputs to the batch's.
    finish: Callable[[Arrays], Arrays] | None = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.specs = plan.specs  # of one position of each of the batch's outputs

    @abstractmethod
    def batch(self, arrays: Arrays) -> Result:
        """What the caller gets."""

    @abstractmethod
    def arrays_in(self, out: object) -> Arrays:
        """The reverse of `batch`, for `out=`. Refuses what is no result of this window."""

    def refilled(self, out: Any, size: int | None) -> Any:
        """What the caller gets once `arrays_in(out)` is filled, or its first `size` positions."""
        return out if size is None else first_rows(out, size)


class Order(Protocol[Result]):
    """What one call asks for, such as a `Request`."""

    window: Window[Result]
    size: int

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False) -> Arrays: ...


class BatchWindow(Window[Batch]):
    """A window whose outputs are the batch's fields."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.fields: Nesting = plan

    def batch(self, arrays: Arrays) -> Batch:
        outputs, ids, weights, probabilities = arrays
        return Batch(self.fields.nest(outputs), ids, weights, probabilities)

    def arrays_in(self, out: object) -> Arrays:
        batch = require_refillable(out, self.fields.names)
        outputs = self.fields.unnest(batch._values.values())
        return tuple.__new__(Arrays, (outputs, batch.ids, batch.weights, batch.probabilities))


class Folded(Window[Result]):
    """`batches=`, and ids with several axes: a window whose positions are folded into those axes.

    With a `beta`, the weights are made anew within each row of the last axis.
    """

    def __init__(
        self, window: Window[Result], axes: tuple[int, ...], beta: float | None = None
    ) -> None:
        super().__init__(window.plan)
        self._window, self._axes, self._beta = window, axes, beta
        self.gap_range, self.finish, self.specs = window.gap_range, window.finish, window.specs

    def batch(self, arrays: Arrays) -> Result:
        self._weigh(arrays)
        return self._window.batch(arrays.map(lambda a: a.reshape(*self._axes, *a.shape[1:])))

    def arrays_in(self, out: object) -> Arrays:
        return self._window.arrays_in(out).map(self._unfold)

    def refilled(self, out: Result, size: int | None) -> Any:
        self._weigh(self.arrays_in(out))
        return self._window.refilled(out, None)

    def _unfold(self, array: Any) -> Any:
        """Over the same memory."""
        shape, count = tuple(getattr(array, "shape", ())), len(self._axes)
        contiguous = shape and (
            array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous
        )
        if shape[:count] != self._axes or not contiguous:
            raise ValueError(
                f"out: expected contiguous arrays that start with {self._axes}, got {shape}"
            )
        return array.reshape(math.prod(self._axes), *shape[count:])

    def _weigh(self, arrays: Arrays) -> None:
        if self._beta is not None:
            shares = arrays.probabilities.reshape(self._axes)
            arrays.weights[:] = weights_of(shares, self._beta).reshape(-1)


def weights_of(probabilities: Any, beta: float) -> Any:
    """Importance weights along the last axis of an array or a tensor. Their largest is 1."""
    least = probabilities.amin(-1) if is_tensor(probabilities) else probabilities.min(-1)
    return (least[..., None] / probabilities) ** beta


def row_windows(layout: RingLayout) -> Callable[[Keys], BatchWindow]:
    """From `fields=` to its window. The last ones are kept, since planning takes long."""
    columns = layout.schema.nest(layout.columns.values())
    return functools.lru_cache(32)(
        lambda fields: BatchWindow(Plan.of_columns(chosen(columns, fields)))
    )


def require_refillable(out: object, names: tuple[str, ...]) -> Batch:
    if type(out) is Batch and tuple(out._values) == names:  # `isinstance` is slow on a mapping
        return out
    if not isinstance(out, Batch):
        raise TypeError(f"out: expected a Batch from an earlier call, got {brief(out)}")
    if isinstance(out, Borrowed):
        raise ValueError("out: a view is the buffer's own memory; pass a batch from sample()")
    if tuple(out) != names:
        raise ValueError(f"out: expected a batch of {', '.join(names)}, got {out!r}")
    return out
