"""`Plan`: what one kind of read copies, and the arrays that it fills."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._values.nesting import Nesting, flatten_tree, map_tree
from .._values.tensors import resolve_device, tensor_maker
from .._values.types import Spec
from .layout import Column, RingLayout

_MODEST_BYTES = 128 << 20


class Arrays(NamedTuple):
    """What a read fills, with a position for each window. One whose id is -1 is still to fill."""

    outputs: list[Any]  # an array for each of the plan's outputs
    ids: Any
    weights: Any
    probabilities: Any

    def map(self, change: Callable[[Any], Any]) -> "Arrays":
        outputs, ids, weights, probabilities = self
        parts = list(map(change, outputs)), change(ids), change(weights), change(probabilities)
        return tuple.__new__(Arrays, parts)

    def flat(self) -> list[Any]:
        return [*self.outputs, self.ids, self.weights, self.probabilities]

    @staticmethod
    def from_flat(arrays: Sequence[Any]) -> "Arrays":
        *outputs, ids, weights, probabilities = arrays
        return Arrays(outputs, ids, weights, probabilities)

    @staticmethod
    def concatenate(parts: Sequence["Arrays"]) -> "Arrays":
        columns = zip(*map(Arrays.flat, parts), strict=True)
        return Arrays.from_flat(list(map(np.concatenate, columns)))

    def on(self, device: Any) -> "Arrays":
        """As tensors. None changes nothing."""
        return self if device is None else self.map(tensor_maker(resolve_device(device)))

    def found(self) -> "Arrays":
        """Without the positions that were not filled."""
        filled = self.ids >= 0
        return self if filled.all() else self.map(itemgetter(filled))


class Walk(NamedTuple):
    """Which rows are read around a drawn one. See `struct plan` in csrc/read/window.h."""

    stack: int = 0
    burn_in: int = 0
    steps: int = 1
    stride: int = 1
    may_end_early: bool = False
    timeline: bool = False
    across_episodes: bool = False
    gamma: float = 1.0
    future: int = _core.NO_FUTURE
    decay: float = 0.0


@dataclass(frozen=True)
class Output:
    role: int
    column: Column
    axes: tuple[int, ...] = ()  # time and frames, between the batch axis and the column's own
    of_partner: bool = False
    frames: int = 1  # of a stack

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.axes, *self.column.shape)

    def unpacked(self) -> "Output":
        """As the user gets it."""
        return Output(self.role, self.column.packed, self.axes) if self.column.packed else self


class Plan(Nesting):
    """`tree` holds an `Output` for each array of the batch, nested as the batch is."""

    def __init__(self, tree: dict[str, Any], walk: Walk | None = None) -> None:
        super().__init__(tree)
        self.walk = walk or Walk()
        self.outputs: list[Output] = list(flatten_tree(tree))
        specs = tuple(
            (
                o.role,
                o.column.offset,
                o.column.stored,
                o.column.dtype,
                o.shape,
                o.frames,
                o.of_partner,
            )
            for o in self.outputs
        )
        self.packed = [i for i, output in enumerate(self.outputs) if output.column.packed]
        self.nbytes = sum(math.prod(o.axes) * o.column.nbytes for o in self.outputs)
        self.position_bytes = 16 + sum(
            math.prod(shape) * dtype.itemsize for shape, dtype in self.unpacked_specs
        )
        self.modest = _MODEST_BYTES // self.position_bytes  # positions that need no second look
        self.core = _core.Plan(specs, *self.walk)

    @staticmethod
    def of_columns(columns: dict[str, Any]) -> "Plan":
        """Reads this tree of columns from one row."""
        return Plan(map_tree(lambda column: Output(_core.FIRST, column), columns))

    @staticmethod
    def of_rows(layout: RingLayout) -> "Plan":
        return Plan.of_columns(layout.schema.nest(layout.columns.values()))

    @functools.cached_property
    def specs(self) -> list[Spec]:
        """Of one position of each array, in the order of `Arrays.flat`."""
        return [(array.shape[1:], array.dtype) for array in self.allocate(0).flat()]

    @functools.cached_property
    def unpacked_specs(self) -> list[Spec]:
        """Of one position of each output, as the user gets it."""
        return [(o.shape, o.column.dtype) for o in map(Output.unpacked, self.outputs)]

    def allocate(self, n: int) -> Arrays:
        """For n windows, with every position still to fill."""
        return tuple.__new__(Arrays, self.core.allocate(n))  # a third of the constructor's time
