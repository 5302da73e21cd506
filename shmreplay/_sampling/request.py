"""`Request`: what one call asks the core to draw, and the reasons if it cannot."""

import collections
import dataclasses
from operator import itemgetter
from typing import Any, Generic

from .. import _core
from .._errors import EmptyError
from .._ring.limiter import starve
from .._ring.plan import Arrays, Plan
from .._shm.waiting import attempts
from .._values.types import Ids
from .window import Result, Window

_BUSY = "rows stay in the middle of a write; raise the capacity"


@dataclasses.dataclass(slots=True)
class Request(Generic[Result]):
    core: _core.Ring
    window: Window[Result]
    size: int  # lowered if a partial one falls short
    beta: float = 0.0
    replace: bool = True
    partial: bool = False
    among: tuple[int, int] | None = None  # the least id to draw, and how many rows that leaves
    batches: int = 1  # without replacement, rows differ only within each of so many parts

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False) -> Arrays:
        """Fills each position that has no id, or if the arrays are `used`, all of them.

        The result is `arrays` itself, unless it was cut short or the plan is not direct.
        """
        if plan.is_direct:
            return self._draw(plan, arrays, used)
        fetched = plan.nothing_fetched()
        for _ in attempts():
            if self.core.fetch(plan.core, arrays := self._draw(plan, arrays, False), fetched):
                return plan.completed(arrays, fetched)
        raise EmptyError("nothing can be drawn: rows go before they are read; raise the capacity")

    def _draw(self, plan: Plan, arrays: Arrays, used: bool) -> Arrays:
        if self.batches > 1:
            one, each = dataclasses.replace(self, batches=1), len(arrays.ids) // self.batches
            for start in range(0, len(arrays.ids), each):
                one._draw(plan, arrays.map(itemgetter(slice(start, start + each))), used)
            return arrays
        gaps = self.window.gap_range
        shortfall = self.core.sample(
            plan.core, arrays, used, self.beta, self.replace, gaps, self.among
        )
        return arrays if shortfall is None else self._persist(plan, arrays, shortfall)

    def _persist(self, plan: Plan, given: Arrays, shortfall: Any) -> Arrays:
        """Tries again for as long as writers may be to blame."""
        arrays = given.as_numpy()
        options = False, self.beta, self.replace, self.window.gap_range, self.among
        for _ in attempts():
            raced, unseen, longest, obstacles = shortfall
            if self.partial:
                raced, unseen = raced and (self.replace or (arrays.ids < 0).all()), 0
            if not (raced or unseen):
                reasons = self._reasons(obstacles, longest)
                break
            if (shortfall := self.core.sample(plan.core, arrays, *options)) is None:
                return given
        else:
            reasons = [_BUSY]
        filled = arrays.ids >= 0
        self.size = int(filled.sum())
        fall_short(self.core, len(filled), self.size, reasons, self.partial)
        for array in arrays.flat():
            array[: self.size] = array[filled]
        arrays = arrays.map(itemgetter(slice(self.size)))
        self.core.sample(plan.core, arrays, *options)  # for the weights
        return arrays

    def _reasons(self, obstacles: Ids, longest: int) -> list[str]:
        """The commonest first. `obstacles` counts rows by `enum obstacle` in csrc/walk/window.h."""
        walk, lacks_steps = self.window.plan.walk, self._lacks_steps(longest)
        words = {
            _core.BUSY: _BUSY,
            _core.UNALIGNED: f"a step's index in its episode must be a multiple of {walk.stride}",
            _core.NO_FRAMES: lacks_steps
            if walk.timeline and walk.across_episodes
            else "the observations before a step were evicted; raise the capacity",
            _core.NO_MASS: "a row has priority 0, or a deferred one that was not yet given",
            **dict.fromkeys((_core.STILL_OPEN, _core.TOO_SHORT, _core.NO_PARTNER), lacks_steps),
        }
        counts: collections.Counter[str] = collections.Counter()
        for obstacle, reason in words.items():
            counts[reason] += int(obstacles[obstacle])
        reasons = [f"{reason} ({n:,} of them)" for reason, n in counts.most_common() if n]
        if self.among and self.among[1]:
            reasons.append(f"the others are not among the newest {self.among[1]}")
        return reasons

    def _lacks_steps(self, longest: int) -> str:
        walk = self.window.plan.walk
        if self.window.gap_range:
            whose = "one writer's" if walk.across_episodes else "the longest episode's"
            return f"{whose} stored steps are at most {max(0, longest - 1)} apart"
        if walk.future in (_core.UNIFORM, _core.FINAL):
            return "a future step is chosen only in an episode that has ended"
        if walk.across_episodes:
            return f"a window needs {walk.burn_in + walk.steps} stored steps of one writer"
        if walk.may_end_early:
            return f"a step needs {walk.steps} steps stored from it on, or its episode's end"
        if longest < walk.steps:
            return (
                f"the longest episode has {longest} steps, which is shorter than the window of "
                f"{walk.steps}; lower the length, or pass pad=True"
            )
        return f"a window needs {walk.steps} stored steps of one episode"


def fall_short(core: _core.Ring, asked: int, found: int, reasons: list[str], partial: bool) -> None:
    """Raises `EmptyError`, unless `partial` accepts the `found` windows."""
    why = ", and ".join(reasons)
    if found:
        message = (
            f"asked for {asked}, and only {found} can be drawn: {why or 'no more are stored'}; "
            "partial=True takes them"
        )
    else:
        message = f"nothing can be drawn: {why or 'the buffer is empty'}"
    if not (partial and found):
        message += starve(core)
    if not partial:
        raise EmptyError(message)
