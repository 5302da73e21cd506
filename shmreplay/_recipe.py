"""What one kind of read returns: the core's plan for it, and how its arrays become a batch."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _core
from ._batch import Batch
from ._layout import Column, RingLayout
from ._nesting import Nesting, leaves_of
from ._values import Array

IDS, WEIGHTS, PROBABILITIES = -3, -2, -1  # the arrays that follow a plan's outputs


class Window(NamedTuple):
    """Which rows are read around a drawn one. See `struct plan` in csrc/window.h."""

    stack: int = 0
    burn_in: int = 0
    steps: int = 1
    stride: int = 1
    may_end_early: bool = False
    timeline: bool = False
    across_episodes: bool = False
    gamma: float = 1.0


@dataclass(frozen=True)
class Output:
    role: int
    column: Column
    axes: tuple[int, ...] = ()  # time and frames, between the batch axis and the column's own
    of_partner: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.axes, *self.column.shape)

    def unpacked(self) -> "Output":
        """As the user gets it."""
        return Output(self.role, self.column.packed, self.axes) if self.column.packed else self


class Recipe(Nesting):
    """`tree` holds an `Output` for each array of the batch, nested as the batch is."""

    def __init__(self, tree: dict[str, Any], window: Window | None = None) -> None:
        super().__init__(tree)
        self.window = window or Window()
        self.outputs: list[Output] = list(leaves_of(tree))
        specs = tuple(
            (o.role, o.column.offset, o.column.stored, o.column.dtype, o.shape, o.of_partner)
            for o in self.outputs
        )
        self.packed = [i for i, output in enumerate(self.outputs) if output.column.packed]
        self.nbytes = sum(math.prod(o.axes) * o.column.nbytes for o in self.outputs)
        self.plan = _core.Plan(specs, *self.window)

    def empty(self, n: int) -> list[Array]:
        """Arrays for n windows, with every position marked as still to fill."""
        return self.plan.batch(n, None)

    def batch(self, arrays: list[Any]) -> Batch:
        return Batch(self.nest(arrays), arrays)


def rows_recipe(layout: RingLayout) -> Recipe:
    return Recipe(layout.schema.tree(lambda path, _: Output(_core.FIRST, layout.columns[path])))
