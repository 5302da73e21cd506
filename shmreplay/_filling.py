"""One call's drawing: the core's quick tries, the exact scan behind them, and unpacking."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ._errors import EmptyError
from ._recipe import IDS, PROBABILITIES, Recipe
from ._scan import Candidates, Ids, choose
from ._values import Array
from ._waiting import attempts

if TYPE_CHECKING:
    from ._sampler import Sampler


@dataclass(slots=True)
class Filling:
    sampler: "Sampler"
    beta: float
    replace: bool
    partial: bool
    gap_range: tuple[int, int] | None  # for pairs
    gaps: Ids | None = None  # drawn from that range, one for each position

    def __call__(self, recipe: Recipe, arrays: list[Array], counts: bool = True) -> list[Array]:
        """Fills every position whose id is -1. With `partial`, the arrays may come back shorter."""
        if self.gap_range:
            self.gaps = self._rng().integers(*self.gap_range, len(arrays[IDS]), endpoint=True)
        if not recipe.packed and self._try(recipe, arrays, counts):
            return arrays
        for attempt in attempts():
            if not self._try(recipe, arrays):
                arrays = self._scan(recipe, arrays)
            unpacked = self.sampler.unpack(recipe, arrays, attempt)
            if (arrays[IDS] >= 0).all():
                self.sampler.ring.count(0, counts * len(arrays[IDS]))
                return unpacked
        raise EmptyError("compressed rows are overwritten before they are read; lower the ratio")

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.sampler.ring.random())

    def _try(self, recipe: Recipe, arrays: list[Array], counts: bool = False) -> bool:
        """True once the batch is full, and has its weights."""
        ring = self.sampler.ring
        return not ring.sample(recipe.plan, arrays, self.gaps, self.beta, self.replace, counts)

    def _scan(self, recipe: Recipe, arrays: list[Array]) -> list[Array]:
        for _ in attempts():
            size = self.sampler.ring.size()
            found = self.sampler.scan(self.sampler, recipe)
            enough = self._read_exactly(recipe, arrays, found)
            if self._try(recipe, arrays):
                return arrays
            # If the scan saw fewer than are stored, the rest are being rewritten: wait for them.
            if not enough and (self.partial or found.stored >= size):
                break
        else:
            found.obstacle = "the others stay in the middle of a write; raise the capacity"
        filled = arrays[IDS] >= 0
        n = int(filled.sum())
        if not self.partial:
            raise too_few(len(filled), n, found.obstacle if found.stored or size else None)
        for array in arrays:
            array[:n] = array[filled]
        arrays = [array[:n] for array in arrays]
        self.gaps = None if self.gaps is None else self.gaps[filled]
        self._try(recipe, arrays)
        return arrays

    def _read_exactly(self, recipe: Recipe, arrays: list[Array], found: Candidates) -> bool:
        """Chooses among the candidates for each open position. False if there were too few."""
        ids, pending = arrays[IDS], np.flatnonzero(arrays[IDS] < 0)
        if not self.replace:
            found.keep(~np.isin(found.ids, ids))
        if self.gap_range:
            found.keep(found.reach >= self.gap_range[0])
        shares = self.sampler.probabilities(found.ids)
        if not shares.all():
            found.obstacle = "the others have priority 0, or a deferred one that was not yet given"
            found.keep(shares > 0)
            shares = shares[shares > 0]
        if not len(shares):
            return False
        needs = self._feasible_gaps(pending, int(found.reach.max()))
        picks = choose(self._rng(), shares, needs, found.reach, self.replace)
        wanted = np.full(len(ids), -1)
        wanted[pending] = np.where(picks >= 0, found.ids[picks], -1)
        arrays[PROBABILITIES][pending] = np.clip(shares[picks], np.finfo(np.float32).tiny, 1)
        self.sampler.ring.read(recipe.plan, arrays, self.gaps, wanted, False)
        return bool((picks >= 0).all())

    def _feasible_gaps(self, positions: Ids, longest: int) -> Ids:
        """Those that no episode can span are drawn again, which keeps the rest uniform."""
        if self.gap_range is None or self.gaps is None:
            return np.zeros_like(positions)
        beyond = positions[self.gaps[positions] > longest]
        self.gaps[beyond] = self._rng().integers(self.gap_range[0], longest + 1, len(beyond))
        return self.gaps[positions]


def too_few(asked: int, found: int, obstacle: str | None) -> EmptyError:
    if not found:
        why = obstacle.replace("the others", "the rows") if obstacle else "the buffer is empty"
        return EmptyError(f"nothing can be drawn: {why}")
    return EmptyError(
        f"asked for {asked}, and only {found} can be drawn: {obstacle}; partial=True takes them"
    )
