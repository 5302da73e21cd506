"""`budget=` and `minimum=`: which of the oldest rows a take removes, and which it delivers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._arguments import brief, integer, real
from .._ring.layout import Column, RingLayout
from .._ring.plan import Plan
from .._values.nesting import Path, path_in
from .._values.schema import label
from .._values.types import Ids

Minimum = Mapping[str, float] | Callable[[], Mapping[str, float]]
_SURPLUS = 64  # rows that are looked at beyond those wanted, at first
_plan_of = functools.lru_cache(32)(lambda columns: Plan.of_columns({"columns": columns}))


@functools.lru_cache(32)
def _path_in(layout: RingLayout, key: Any, keyword: str) -> Path:
    return path_in(layout.schema.structure, key, keyword)


class Choice(NamedTuple):
    first: int  # the id of the oldest row
    removed: int  # rows from there on
    chosen: Ids  # places among those, of the rows to deliver


class Chooser:
    """One call's."""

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

    def choose(self, most: int, least: int) -> Choice:
        """Up to `most` rows, or none if it must wait for more. Even then some may be removed."""
        minima = self._minima()
        plan = _plan_of(tuple(column for column, _ in self._budgets + minima))
        looked_at = min(most + _SURPLUS, self._layout.capacity)
        while True:
            first, count = self._core.peek(plan.core, arrays := plan.allocate(looked_at))
            columns = [array[:count] for array in arrays.outputs]
            fresh = np.ones(count, bool)
            for array, (_, bound) in zip(columns[len(self._budgets) :], minima, strict=True):
                fresh &= ~(array.reshape(count) < bound)
            places = np.flatnonzero(fresh)[: most + 1]
            fitting = len(places)
            for lengths, (_, budget) in zip(columns, self._budgets, strict=False):
                sums = lengths[places].sum(tuple(range(1, lengths.ndim))).cumsum()
                fitting = min(fitting, max(1, int(np.searchsorted(sums, budget, "right"))))
            is_complete = fitting >= most or fitting < len(places)
            if is_complete or count < looked_at or count == self._layout.capacity:
                break
            looked_at = min(4 * looked_at, self._layout.capacity)
        if is_complete:
            chosen = places[: min(fitting, most)]
            return Choice(first, int(chosen[-1]) + 1, chosen)
        # Rows below the minimum that lie behind others keep their slots, and so may fill the queue.
        if len(places) >= least or count == self._layout.capacity or self._core.is_full():
            return Choice(first, count, places)
        return Choice(first, int(places[0]) if len(places) else count, places[:0])
