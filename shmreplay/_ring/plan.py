"""`Plan`: what one kind of read copies, and the arrays that it fills."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._values.frames import CHANNELS_LAST, Stack
from .._values.jpeg import Images
from .._values.nesting import Nesting, flatten_tree, map_tree
from .._values.ragged import Ragged, join, take_rows, texts_in
from .._values.tensors import is_tensor
from .._values.types import Array
from .layout import Column, RingLayout

_MODEST_BYTES = 128 << 20
_BYTES = np.dtype(bytes)


class Arrays(NamedTuple):
    """What a read fills, with a position for each window. A negative id means not yet filled."""

    outputs: list[Any]  # an array for each of the plan's outputs
    ids: Any
    weights: Any
    probabilities: Any

    def map(self, change: Callable[[Any], Any]) -> "Arrays":
        outputs, ids, weights, probabilities = self
        parts = list(map(change, outputs)), change(ids), change(weights), change(probabilities)
        return tuple.__new__(Arrays, parts)  # a third of the constructor's time

    def flat(self) -> list[Any]:
        return [*self.outputs, self.ids, self.weights, self.probabilities]

    @staticmethod
    def from_flat(arrays: Sequence[Any]) -> "Arrays":
        *outputs, ids, weights, probabilities = arrays
        return Arrays(outputs, ids, weights, probabilities)

    @staticmethod
    def concatenate(parts: Sequence["Arrays"]) -> "Arrays":
        columns = zip(*map(Arrays.flat, parts), strict=True)
        return Arrays.from_flat([_core.in_batch_memory(join, *column) for column in columns])

    def as_numpy(self) -> "Arrays":
        """NumPy arrays over the same memory. Tensors must be on the CPU."""
        return self.map(lambda a: a.detach().numpy()) if is_tensor(self.ids) else self

    def found(self) -> "Arrays":
        """These arrays without the positions that were not filled."""
        filled = self.ids >= 0
        if np.count_nonzero(filled) == len(filled):
            return self
        return _core.in_batch_memory(
            self.map, functools.partial(take_rows, rows=np.flatnonzero(filled))
        )


class Walk(NamedTuple):
    """Which rows are read around a drawn one. See `struct plan` in csrc/walk/window.h."""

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
    n_step: int = 1
    repeats_edges: bool = False
    only_if_terminated: bool = False


@dataclass(frozen=True)
class Output:
    role: int
    column: Column
    axes: tuple[int, ...] = ()  # time and frames, between the batch axis and the column's own
    of_partner: bool = False
    frames: int = 1  # of a stack
    once: bool = False  # on a timeline: only the first step's observation
    offsets: tuple[int, ...] = ()

    @property
    def stack(self) -> Stack | None:
        return self.column.stack if self.frames > 1 else None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.stack:
            return (*self.axes[:-1], *self.stack.shape)
        return (*self.axes, *self.column.value_shape)

    @property
    def is_direct(self) -> bool:
        """Whether what the core copies is what the batch has."""
        return not (self.column.lengths or (self.stack and self.stack.joined == CHANNELS_LAST))

    def as_copied(self) -> "Output":
        column = self.column.lengths or replace(self.column, stack=None)
        return self if self.is_direct else replace(self, column=column)

    def for_the_core(self) -> tuple[Any, ...]:
        place = self.role, self.column.offset, self.column.stored, self.column.dtype, self.shape
        flags = self.of_partner, self.column.in_store, self.once
        return *place, self.frames, *flags, np.array(self.offsets, np.int32).tobytes()


class Plan(Nesting):
    """`tree` holds an `Output` for each array of the batch, nested as the batch is.

    Unless it `is_direct`, what the core has filled must be `completed`. For a value of any length
    or a JPEG, the core first fills two arrays: its lengths, in its place, and its references, after
    all the others. Its `fetch` then copies the values.
    """

    def __init__(self, tree: dict[str, Any], walk: Walk | None = None) -> None:
        super().__init__(tree)
        self.walk = walk or Walk()
        self.outputs: list[Output] = list(flatten_tree(tree))
        self.reads_a_store = any(output.column.in_store for output in self.outputs)
        self.has_any_length = any(output.column.is_variable for output in self.outputs)
        self._indirect = {i: o for i, o in enumerate(self.outputs) if not o.is_direct}
        self.is_direct = not self._indirect
        copied, variables = list(map(Output.as_copied, self.outputs)), []
        for i, output in self._indirect.items():
            if (column := output.column).lengths:
                dtype = column.stored if column.dtype.kind in "SU" else column.dtype
                variables.append((i, len(copied), column.stored, dtype, column.shape))
                copied.append(replace(output, column=column.reference))
        self._variables = len(variables)
        self.nbytes = sum(math.prod(o.axes) * o.column.nbytes for o in copied)
        arrays = [*copied, *self._indirect.values()]
        self.position_bytes = 16 + sum(math.prod(o.shape) * o.column.dtype.itemsize for o in arrays)
        self.modest = _MODEST_BYTES // self.position_bytes  # positions that surely fit in memory
        self.core = _core.Plan(
            tuple(map(Output.for_the_core, copied)), tuple(variables), *self.walk
        )

    @staticmethod
    def of_columns(columns: dict[str, Any]) -> "Plan":
        """Reads this tree of columns from one row."""
        return Plan(map_tree(lambda column: Output(_core.FIRST, column), columns))

    @staticmethod
    def of_rows(layout: RingLayout) -> "Plan":
        return Plan.of_columns(layout.schema.nest(layout.columns.values()))

    def allocate(self, n: int) -> Arrays:
        """For n windows, with every position still to fill."""
        return self.core.allocate(Arrays, n)

    def nothing_fetched(self) -> list[Any]:
        return [None, None] * self._variables

    def completed(self, arrays: Arrays, fetched: list[Any]) -> Arrays:
        """`fetched` has what the core's `fetch` or `take` gave."""
        return arrays if self.is_direct else _core.in_batch_memory(self._completed, arrays, fetched)

    def _completed(self, arrays: Arrays, fetched: list[Any]) -> Arrays:
        outputs, parts = arrays.outputs[: len(self.outputs)], iter(fetched)
        decoded: dict[Images, dict[bytes, Array]] = {}
        for i, output in self._indirect.items():
            entry, column = outputs[i], output.column
            if column.lengths:
                entry = Ragged(next(parts), next(parts), entry)
            if images := column.images:
                entry = images.decode(texts_in(entry, _BYTES), decoded.setdefault(images, {}))
            elif column.dtype.kind in "SU":
                entry = texts_in(entry, column.dtype)
            outputs[i] = output.stack.join(entry) if output.stack else entry
        return tuple.__new__(Arrays, (outputs, *arrays[1:]))


@functools.lru_cache(32)
def only_ids(walk: Walk) -> Plan:
    """Copies nothing, and so only tells which windows can be read."""
    return Plan({}, walk)
