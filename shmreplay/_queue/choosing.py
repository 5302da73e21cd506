"""`budget=` and `minimum=`: which of the oldest rows a take removes, and which it delivers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import _core
from .._arguments import brief, integer, real
from .._ring.layout import Column, RingLayout
from .._ring.plan import Plan
from .._values.nesting import Path, path_in
from .._values.schema import label
from .._values.types import Array, Ids

Minimum = Mapping[str, float] | Callable[[], Mapping[str, float]]
_SURPLUS = 64  # rows that are looked at beyond those expected, at first
_TRIES = 64  # against rivals, before the caller looks at its timeout
_plan_of = functools.lru_cache(32)(lambda columns: Plan.of_columns({"columns": columns}))


@functools.lru_cache(32)
def _path_in(layout: RingLayout, key: Any, keyword: str) -> Path:
    return path_in(layout.schema.structure, key, keyword)


class Chooser:
    """Picks the rows that meet `budget` and `minimum`."""

    def __init__(self, core: _core.Queue, layout: RingLayout, budget: Any, minimum: Any) -> None:
        self._core, self._layout, self._minimum = core, layout, minimum
        self._budgets = []
        for name, column, most in self._named("budget", budget):
            if not column.is_variable:
                raise ValueError(
                    f"budget: {name} has a fixed shape, so n is all the budget it needs"
                )
            self._budgets.append((column.lengths, integer(f"budget of {name}", most, 0, 2**62)))
        self._minima()

    def _named(self, keyword: str, given: Any) -> list[tuple[str, Column, Any]]:
        if not isinstance(given, Mapping | None):
            raise TypeError(
                f"{keyword}: expected a dict from fields to numbers, got {brief(given)}"
            )
        named, columns = [], self._layout.columns
        for key, number in (given or {}).items():
            if (path := _path_in(self._layout, key, keyword)) not in columns:
                raise ValueError(f"{keyword}: expected one field, and {label(path)} has several")
            named.append((label(path), columns[path], number))
        return named

    def _minima(self) -> list[tuple[Column, Any]]:
        minima = []
        given = self._minimum() if callable(self._minimum) else self._minimum
        for name, column, least in self._named("minimum", given):
            if column.shape not in ((), (1,)) or column.lengths:
                raise ValueError(f"minimum: expected a field of one number, and {name} is not")
            whole = isinstance(least, int | np.integer)  # which a float would round
            minima.append(
                (column, int(least) if whole else real(f"minimum of {name}", least, -1e300))
            )
        return minima

    def offer(self, start: int, most: int, least: int) -> _core.Offer | None:
        """Up to `most` rows from `start` on, or None if it must wait for more.

        Before it waits at the queue's front, it drops the rows below the minimum that are in the
        producers' way.
        """
        core = self._core
        for _ in range(_TRIES):
            if found := self._look(start, most):
                break
        else:
            return None
        offer, places, is_complete = found
        count, is_at_front = offer.size, offer.start == core.first()
        is_full = is_at_front and (count == self._layout.capacity or core.is_full())
        if is_complete:
            offer.choose(places, int(places[-1]) + 1)
        elif len(places) >= least or (is_full and len(places) == count > 0):
            offer.choose(places, count)
        elif not is_at_front or len(places) == count:
            return None
        elif len(places) and (is_full or core.is_short()):
            offer.choose(places, count)
            offer.drop_others()
            return None
        else:
            offer.choose(places[:0], int(places[0]) if len(places) else count)
            offer.accept()
            return None
        return offer

    def _look(self, start: int, most: int) -> tuple[_core.Offer, Ids, bool] | None:
        """Some rows, the places of those to deliver, and whether no further row would be added.

        None if a rival has taken them meanwhile. It looks at about as many rows as it needs.
        """
        minima = self._minima()
        plan = _plan_of(tuple(column for column, _ in self._budgets + minima))
        looked_at = _SURPLUS + (min(most, 3 * _SURPLUS) if self._budgets else most)
        while True:
            offer = self._core.offer(start, looked_at, 0)
            assert offer is not None
            if not offer.copy(plan.core, arrays := plan.allocate(offer.size), [], False):
                return None
            fresh = np.ones(offer.size, bool)
            for array, (_, bound) in zip(arrays.outputs[len(self._budgets) :], minima, strict=True):
                fresh &= ~(array.reshape(offer.size) < bound)
            places = np.flatnonzero(fresh)[: most + 1]
            fitting = min(most, self._within_budgets(arrays.outputs, places))
            is_complete = fitting == most or fitting < len(places)
            if is_complete or offer.size < looked_at:
                return offer, places[:fitting], is_complete
            looked_at *= 4

    def _within_budgets(self, columns: list[Array], places: Ids) -> int:
        """How many of these rows. One that is above a budget comes alone."""
        fitting = len(places)
        for lengths, (_, budget) in zip(columns, self._budgets, strict=False):
            sums = lengths[places].sum(tuple(range(1, lengths.ndim))).cumsum()
            fitting = min(fitting, max(1, int(np.searchsorted(sums, budget, "right"))))
        return fitting
