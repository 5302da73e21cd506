"""The exact way to draw, for when the core's quick tries keep missing.

It costs a pass over the ring, and ends in a full batch or in the reason why there can be none.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from . import _core

Ids = NDArray[np.int64]


@dataclass
class Candidates:
    """Every window that can be drawn."""

    ids: Ids
    stored: int  # rows or steps that the scan saw, drawable or not
    obstacle: str  # why the others cannot be drawn
    reach: Ids  # for pairs: the largest gap that each can span

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        self.ids, self.reach = self.ids[wanted], self.reach[wanted]


def stored_ids(ring: _core.Ring) -> Ids:
    """Oldest first."""
    ids = ring.occupants(np.arange(*ring.span()[:2]))
    return np.sort(ids[ids >= 0], kind="stable")  # nearly sorted already, which this sort likes


def all_rows(ring: _core.Ring) -> Candidates:
    ids = stored_ids(ring)
    return Candidates(ids, len(ids), "no more are stored", np.zeros_like(ids))


def choose(
    rng: np.random.Generator, masses: NDArray[np.float64], needs: Ids, reach: Ids, replace: bool
) -> Ids:
    """For each need, the index of a candidate with that much reach, by mass; -1 if none is left."""
    if replace:
        order = np.argsort(-reach, kind="stable")
        able = np.searchsorted(-reach[order], -needs, side="right")
        ends = np.cumsum(masses[order])
        picks = np.searchsorted(ends, rng.random(len(needs)) * ends[able - 1], side="right")
        return order[np.minimum(picks, able - 1)]
    # Sorting by exponential arrival times gives the order of successive draws by mass.
    queue = np.argsort(rng.standard_exponential(len(masses)) / masses)
    chosen = np.full(len(needs), -1)
    if needs.max() <= reach.min():
        chosen[: len(queue)] = queue[: len(needs)]
        return chosen
    left = reach[queue]
    for position in np.argsort(-needs, kind="stable"):  # the hardest to please go first
        first = np.argmax(left >= needs[position])
        if left[first] >= needs[position]:
            chosen[position], left[first] = queue[first], -1
    return chosen
