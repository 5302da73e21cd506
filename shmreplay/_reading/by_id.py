"""Rows from a list of ids, for `get` and epochs; and the list of all ids that have a window."""

import dataclasses

import numpy as np

from .. import _core
from .._ring.limiter import starve
from .._ring.plan import Arrays, Plan, only_ids
from .._ring.ring import Ring
from .._values.types import Ids
from .planned import Planned
from .reasons import reason_for


@dataclasses.dataclass(slots=True)
class ListedRows:
    """`ChosenRows` with these ids. One that has no window raises `KeyError`, unless `partial`."""

    ring: Ring
    planned: Planned
    size: int
    ids: Ids
    partial: bool
    may_starve: bool = False  # the caller counts for a rate limiter, and so may hold writers up
    filled: Arrays = dataclasses.field(init=False)

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False) -> Arrays:
        if used:
            arrays.ids[:] = -1
        arrays, is_whole = self.ring.read_into(plan, arrays, self.ids, False, self.planned.gaps)
        if not is_whole:
            arrays = self._without_the_missing(arrays.as_numpy())
        self.ring.core.set_probabilities(arrays)
        self.filled = arrays
        return arrays

    def _without_the_missing(self, arrays: Arrays) -> Arrays:
        missing = np.flatnonzero(arrays.ids < 0)
        is_open = arrays.ids[missing] == ~_core.STILL_OPEN
        # Only writers could make this call give rows, so the limiter must not hold them up.
        is_empty = len(missing) == self.size
        needs_writers = (is_empty and is_open.any()) if self.partial else is_open.all()
        note = starve(self.ring.core) if self.may_starve and needs_writers else ""
        if not self.partial:
            reason = reason_for(~int(arrays.ids[missing[0]]), self.planned)
            raise KeyError(
                f"id {self.ids[missing[0]]} is not stored whole ({len(missing)} of these are not): "
                f"{reason}; partial=True leaves such ids out{note}"
            )
        self.ids, self.size = np.delete(self.ids, missing), self.size - len(missing)
        return arrays.found()


def drawable_ids(ring: Ring, planned: Planned) -> Ids:
    """Oldest first. One pass judges what lies ahead of each step, and leaves a few in doubt."""
    walk, (gap, _) = planned.plan.walk, planned.gaps or (0, 0)
    ids = ring.core.drawable_ids(only_ids(walk).core, gap)
    in_doubt = np.flatnonzero(ids < 0)
    only_behind = walk._replace(steps=1, n_step=1, future=_core.NO_FUTURE)
    ids[in_doubt] = verdicts = ring.read(only_ids(only_behind), ~ids[in_doubt]).ids
    return ids[ids >= 0] if (verdicts < 0).any() else ids
