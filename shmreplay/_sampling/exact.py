"""The exact way to draw, for when the core's quick tries keep missing.

It costs a pass over the ring, and ends in a full batch or in the reason why there can be none.
"""

from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import EmptyError
from .._ring.limiter import starve
from .._ring.plan import Arrays, Plan
from .._ring.read import RowReader
from .._ring.ring import Ring
from .._shm.waiting import attempts
from .._values.types import Ids
from .request import Request
from .window import Candidates


def fill_exactly(request: Request[Any], reader: RowReader, plan: Plan, arrays: Arrays) -> Arrays:
    """Fills the open positions. If the request is partial, the arrays may come back shorter."""
    core = reader.ring.core
    core.join()  # the dead may have left steps deferred
    for _ in attempts():
        size, found = core.size(), request.window.candidates(reader)
        wanted, enough = _choose_ids(request, arrays, found)
        core.read(plan.core, arrays, request.gaps_for_the_core(), wanted, False)
        if request.try_to_fill(plan, arrays):
            return arrays
        # If the scan saw fewer than are stored, the rest are being rewritten: wait for them.
        if not enough and (request.partial or found.stored >= size):
            break
    else:
        found.obstacle = "the others stay in the middle of a write; raise the capacity"
    filled = arrays.ids >= 0
    n = int(filled.sum())
    obstacle = found.obstacle if found.stored or size else None
    fall_short(reader.ring, len(filled), n, obstacle, request.partial)
    for array in arrays.flat():
        array[:n] = array[filled]
    arrays = arrays.map(itemgetter(slice(n)))
    request.gaps = None if request.gaps is None else request.gaps[filled]
    request.try_to_fill(plan, arrays)
    return arrays


def _choose_ids(request: Request[Any], arrays: Arrays, found: Candidates) -> tuple[Ids, bool]:
    """A candidate for each open position, or -1; and whether there were enough of them."""
    pending, wanted = np.flatnonzero(arrays.ids < 0), np.full(len(arrays.ids), -1)
    request.selection.narrow(found)
    if not request.replace:
        found.keep(~np.isin(found.ids, arrays.ids))
    if request.window.gap_range:
        found.keep(found.reach >= request.window.gap_range[0])
    shares = request.selection.probabilities(found.ids)
    if not shares.all():
        found.obstacle = "the others have priority 0, or a deferred one that was not yet given"
        found.keep(shares > 0)
        shares = shares[shares > 0]
    if not len(shares):
        return wanted, False
    needs = _feasible_gaps(request, pending, int(found.reach.max()))
    picks = _choose(request.rng(), shares, needs, found.reach, request.replace)
    wanted[pending] = np.where(picks >= 0, found.ids[picks], -1)
    arrays.probabilities[pending] = np.clip(shares[picks], np.finfo(np.float32).tiny, 1)
    return wanted, bool((picks >= 0).all())


def _feasible_gaps(request: Request[Any], positions: Ids, longest: int) -> Ids:
    """Those that no episode can span are drawn again, which keeps the rest uniform."""
    gaps, gap_range = request.gaps, request.window.gap_range
    if gaps is None or gap_range is None:
        return np.zeros_like(positions)
    beyond = positions[gaps[positions] > longest]
    gaps[beyond] = request.rng().integers(gap_range[0], longest + 1, len(beyond))
    return gaps[positions]


def _choose(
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


def fall_short(ring: Ring, asked: int, found: int, obstacle: str | None, partial: bool) -> None:
    """Raises `EmptyError`, unless `partial` accepts the `found` windows."""
    if found:
        message = (
            f"asked for {asked}, and only {found} can be drawn: {obstacle}; partial=True takes them"
        )
    else:
        why = obstacle.replace("the others", "the rows") if obstacle else "the buffer is empty"
        message = f"nothing can be drawn: {why}"
    if not (partial and found):
        message += starve(ring.core, ring.layout.limiter)
    if not partial:
        raise EmptyError(message)
