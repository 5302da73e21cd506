"""`Request`: what one call asks for."""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from .._ring.plan import Arrays, Plan
from .._values.types import Ids
from .selection import Selection
from .window import Result, Window


@dataclass(slots=True)
class Request(Generic[Result]):
    window: Window[Result]
    selection: Selection
    size: int
    beta: float
    replace: bool
    partial: bool
    counts: bool = True  # whether its rows are added to those sampled
    batches: int = 1  # without replacement, rows differ only within each of so many parts
    gaps: Ids | None = None  # for pairs: the steps to each position's partner

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.selection.core.random())

    def gaps_for_the_core(self) -> tuple[Ids, int] | None:
        """With the least of their range, since the core draws again those that are too long."""
        gap_range = self.window.gap_range
        return None if self.gaps is None or gap_range is None else (self.gaps, gap_range[0])

    def try_to_fill(self, plan: Plan, arrays: Arrays, counts: bool = False) -> bool:
        """The core's quick tries. True once the batch is full, and has its weights.

        If `counts`, a full batch is added to the rows sampled.
        """
        gaps = None if self.gaps is None else self.gaps_for_the_core()
        return not self.selection.draw_and_copy(
            plan.core, arrays, gaps, self.beta, self.replace, counts, self.selection.among
        )
