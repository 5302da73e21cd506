"""Drawing from several buffers by one law: how many rows each gives, as `[batches, buffers]`."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np

from .._ring.plan import Arrays, Plan, Walk, only_ids
from .._ring.ring import Ring
from .._values.types import Array
from .window import Window

_ROUNDS = 6  # of trials, each twice as many, before the rings are scanned


class Drawable:
    """The part of a buffer's mass that has a window. It counts no samples."""

    def __init__(self, ring: Ring, window: Window[object]) -> None:
        self._ring, walk = ring, window.plan.walk
        self._plan = only_ids(walk) if walk.stack else None

    def among(self, draws: int) -> int:
        """How many of so many rows, drawn by their mass, have a window."""
        if self._plan is None or not draws:
            return draws
        ids = self._draw(only_ids(Walk()), draws, replace=True).ids
        return int(np.count_nonzero(self._ring.read(self._plan, ids).ids >= 0))

    def share(self) -> float:
        """Exactly, which costs a pass over the ring."""
        if self._plan is None:
            return 1.0
        every_one = self._draw(self._plan, self._ring.core.size(), replace=False).found()
        return float(every_one.probabilities.sum(dtype=np.float64))

    def _draw(self, plan: Plan, n: int, *, replace: bool) -> Arrays:
        arrays = plan.allocate(n)
        self._ring.core.sample(plan.core, arrays, False, 0.0, replace, None, None)
        return arrays


def fixed_counts(shares: Array, size: int, chances: Array) -> list[tuple[int, ...]]:
    """Each count is its exact share, rounded up or down so as to be right on average.

    The batch is cut at the shares' running sums, all moved by one chance from 0 to 1.
    """
    # Rounded, so that a whole number stays one.
    cuts = [round(total * size, 9) for total in itertools.accumulate(shares.tolist())]
    moved = ([min(int(cut + chance), size) for cut in cuts] for chance in chances.tolist())
    return [tuple(map(operator.sub, ends, [0, *ends])) for ends in moved]


def counts_by_mass(
    masses: Array, drawables: Sequence[Drawable], size: int, batches: int, rng: np.random.Generator
) -> Array:
    """As one buffer of all the rows would: it draws by mass, and again where there is no window."""
    if masses.any():
        found = np.zeros(len(masses), int)
        for doubling in range(_ROUNDS):
            trials = rng.multinomial((size * batches) << doubling, masses / masses.sum())
            found += [each.among(n) for each, n in zip(drawables, trials.tolist(), strict=True)]
            if found.sum() >= size * batches:
                sources = rng.permutation(np.arange(len(found)).repeat(found))[: size * batches]
                chosen = sources.reshape(batches, size, 1) == np.arange(len(found))
                return np.asarray(chosen.sum(1))
        masses = masses * [each.share() for each in drawables]
    # With nothing to draw, all are asked of the first buffer, which answers as it would alone.
    shares = masses / masses.sum() if masses.any() else np.eye(len(masses))[0]
    return rng.multinomial(size, shares, batches)
