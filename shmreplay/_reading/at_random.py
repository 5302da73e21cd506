"""Rows at random: what a call asks for, and how the core draws them from one ring."""

import dataclasses
from operator import itemgetter
from typing import Any

from .. import _core
from .._arguments import flag, integer, real
from .._errors import EmptyError
from .._ring.plan import Arrays, Plan
from .._shm.waiting import read_attempts
from .._values.batch import first_of_pair
from .._values.types import Array
from .planned import Planned
from .reasons import BUSY, counted_reasons, fall_short


class Draws:
    """The keywords that say how to draw, checked. `size` is for each of the `batches`."""

    __slots__ = ("batches", "beta", "newest", "partial", "replace", "size")

    def __init__(
        self,
        size: int,
        beta: float = 0.0,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
    ) -> None:
        # The usual arguments pass their checks without a further call.
        if type(size) is not int or not 0 < size < 2**31:
            size = integer("batch_size", size, 1)
        if type(replace) is not bool or type(partial) is not bool:
            replace, partial = flag("replace", replace), flag("partial", partial)
        if type(beta) is not float or not 0.0 <= beta <= 1.0:
            beta = real("beta", beta, 0, 10)
        if newest is not None:
            newest = integer("newest", newest, 1, 2**62)
        if batches is not None:
            batches = integer("batches", batches, 1, (2**31 - 1) // size)
            if partial:
                raise ValueError("batches= takes no partial=True, since they could differ in size")
        self.size, self.beta, self.replace = size, beta, replace
        self.partial, self.newest, self.batches = partial, newest, batches

    def missing_from(self, result: Any) -> int:
        """The rows by which this batch or pair falls short."""
        return self.size - int(first_of_pair(result).size) if self.partial else 0

    def resized(self, size: int, batches: int | None) -> "Draws":
        return Draws(size, self.beta, self.replace, self.partial, self.newest, batches)


@dataclasses.dataclass(slots=True)
class RandomRows:
    """`ChosenRows` that are drawn by their mass."""

    core: _core.Ring
    planned: Planned
    size: int
    draws: Draws
    among: tuple[int, int] | None  # for `newest`: the least id, and the number of rows from there
    filled: Arrays = dataclasses.field(init=False)

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False, fetch: bool = True) -> Arrays:
        draws = self.draws
        if fetch and not plan.is_direct:
            arrays = self._fill_and_fetch(plan, arrays)
        elif draws.batches and not draws.replace and len(arrays.ids) > (each := draws.size):
            for start in range(0, len(arrays.ids), each):  # rows differ only within each batch
                self._draw(plan, arrays.map(itemgetter(slice(start, start + each))), used, start)
        else:
            arrays = self._draw(plan, arrays, used, 0)
        self.filled = arrays
        return arrays

    def _draw(self, plan: Plan, arrays: Arrays, used: bool, start: int) -> Arrays:
        """These are the call's positions from `start` on."""
        draws = self.draws
        shortfall = self.core.sample(
            plan.core, arrays, used, draws.beta, draws.replace, self.planned.gaps, self.among
        )
        return arrays if shortfall is None else self._try_again(plan, arrays, shortfall)

    def _fill_and_fetch(self, plan: Plan, arrays: Arrays) -> Arrays:
        fetched = plan.nothing_fetched()
        for _ in read_attempts(self.core):
            if self.core.fetch(plan.core, arrays := self.fill(plan, arrays, False, False), fetched):
                return plan.completed(arrays, fetched)
        raise EmptyError("nothing can be drawn: rows go before they are read; raise the capacity")

    def _try_again(self, plan: Plan, given: Arrays, shortfall: Any) -> Arrays:
        """For as long as writers may be to blame."""
        arrays, replace, partial = given.as_numpy(), self.draws.replace, self.draws.partial
        options = False, self.draws.beta, replace, self.planned.gaps, self.among
        for _ in read_attempts(self.core):
            raced, unseen, longest, obstacles = shortfall
            if partial:
                raced, unseen = raced and (replace or (arrays.ids < 0).all()), 0
            if not (raced or unseen):
                reasons = counted_reasons(obstacles, self.planned, longest)
                if self.among and self.among[1]:
                    reasons.append(f"the others are not among the newest {self.among[1]}")
                break
            if (shortfall := self.core.sample(plan.core, arrays, *options)) is None:
                return given
        else:
            reasons = [BUSY]
        arrays = self._closed_up(arrays, arrays.ids >= 0, reasons)
        self.core.sample(plan.core, arrays, *options)  # for the weights
        return arrays

    def _closed_up(self, arrays: Arrays, filled: Array, reasons: list[str]) -> Arrays:
        """The positions that are filled, if the call is partial; or else `EmptyError`."""
        self.size = int(filled.sum())
        fall_short(self.core, len(filled), self.size, reasons, self.draws.partial)
        for array in arrays.flat():
            array[: self.size] = array[filled]
        return arrays.map(itemgetter(slice(self.size)))
