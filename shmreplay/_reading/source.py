"""Sources: what gives a read its ids and their odds."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from .. import _core
from .._arguments import require_memory
from .._ring.limiter import wait_to_sample
from .._ring.plan import Arrays, Walk, only_ids
from .._ring.ring import Ring
from .._shm.waiting import Deadline
from .._values.batch import halves
from .._values.convert import as_array
from .._values.types import Ids
from .at_random import Draws, RandomRows
from .by_id import ListedRows, drawable_ids
from .destinations import Destination, Destinations
from .keys import KeyPlans
from .patience import patiently
from .planned import CountedRows, Folded, Planned
from .ranks import Turns
from .reasons import fall_short
from .windows.window import Windows

AnyWindow = TypeVar("AnyWindow")
_MOST_ROUNDS, _MOST_AT_ONCE = 64, 1 << 16  # of trials, where nearly all rows open an episode


def ids_within(result: Any) -> Ids:
    """With one more axis: for each window of a batch or a pair, the ids that it shows."""
    parts = [
        as_array(getattr(half, "step_ids", half.ids[..., None]), "ids") for half in halves(result)
    ]
    return np.concatenate(parts, -1)


class Source(ABC, Generic[AnyWindow]):
    """All that `sample` and `loader` need."""

    batch_size: int | None = None
    # Checks a call's window keywords. The result is only ever handed back to this source.
    window: Callable[[dict[str, Any]], AnyWindow]

    @abstractmethod
    def draw(
        self, window: AnyWindow, draws: Draws, device: Any, out: Any, deadline: Deadline
    ) -> Any:
        """One batch or pair, or `EmptyError`. It waits only for a rate limiter."""

    @abstractmethod
    def draw_patiently(
        self, window: AnyWindow, draws: Draws, device: Any, out: Any, deadline: Deadline
    ) -> Any:
        """As `draw`, but it waits until there is something to draw."""

    def rings(self) -> list[Ring]:
        """Those of this process that it draws from, each once."""
        return []

    def removals(self) -> int:
        """A number that rises after each `remove` from its buffers."""
        return sum(ring.core.removals() for ring in self.rings())

    def has_removed_rows(self, result: Any) -> bool:
        """For a batch or a pair that it gave."""
        return False

    def default_size(self) -> int:
        """For a call that gives no `batch_size`."""
        if self.batch_size is None:
            raise TypeError("batch_size is missing: pass it here, or to a buffer's create()")
        return self.batch_size


class RingSource(Source[Planned]):
    """All the rows of one ring. It also serves `get`, epochs, readers and mixtures.

    A source for some of a ring's rows overrides `random_rows`, `all_ids`, `ids` and `mass`.
    """

    has_the_rings_masses = True

    def __init__(self, ring: Ring) -> None:
        self.ring, self.core, self.batch_size = ring, ring.core, ring.layout.batch_size
        self.windows, self.destinations = Windows(ring), Destinations(ring)
        self.window, self.epoch_turns = self.windows.named, Turns(ring.segment)
        self.key_plans = KeyPlans(ring)
        self.is_prioritized = ring.layout.alpha is not None

    def random_rows(self, planned: Planned, size: int, draws: Draws) -> CountedRows:
        among = None if draws.newest is None else self.core.newest(draws.newest)
        return RandomRows(self.core, planned, size, draws, among)

    def in_batches(self, planned: Planned, draws: Draws, batches: int) -> Planned:
        return Folded(planned, (batches, draws.size), draws.beta if self.is_prioritized else None)

    @property
    def number(self) -> int:
        """Tells its shared epochs from those of the ring's other sources, alike in every rank."""
        return 0

    def rings(self) -> list[Ring]:
        return [self.ring]

    def removals(self) -> int:
        return self.core.removals()

    def has_removed_rows(self, result: Any) -> bool:
        return bool(self.ring.were_removed(ids_within(result).ravel()).any())

    def all_ids(self) -> Ids:
        """Oldest first."""
        return self.ring.readable_ids()

    def ids(self, planned: Planned) -> Ids:
        """Each that has this window now, whatever its mass, oldest first."""
        return drawable_ids(self.ring, planned)

    def mass(self, planned: Planned) -> float:
        """Of all its rows together. A batch's probabilities are shares of this."""
        return self.core.total_mass()

    def draw(
        self,
        planned: Planned,
        draws: Draws,
        device: Any,
        out: Any,
        deadline: Deadline,
        uncounted: list[CountedRows] | None = None,
    ) -> Any:
        """A mixture has the rows appended to `uncounted`, and counts once it has all its parts."""
        core, size, batches = self.core, draws.size, draws.batches
        if batches:
            planned = self.in_batches(planned, draws, batches)
            size *= batches
        if is_large := size > planned.plan.modest:
            most = size if draws.replace or batches else min(size, self.ring.layout.capacity)
            require_memory("batch_size", most, planned.plan.position_bytes)
        destination = self.destinations.choose(planned, device, out)
        if core.limiter():
            wait_to_sample(core, size, deadline)
        rows = self.random_rows(planned, size, draws)
        # Asked before drawing, so that `out` is left alone and the core makes no list in vain.
        needed = 1 if draws.replace else draws.size
        if (out is not None or not draws.replace) and (stored := core.size()) < needed:
            fall_short(core, draws.size, stored, [], draws.partial)
            rows.size = stored
        if is_large and not self._draws_one(planned, draws):
            rows.size = 0
        result = destination.deliver(rows, size)
        if uncounted is None:
            core.count_sampled(rows.size, rows.filled)  # only now, so that an error changes nothing
        else:
            uncounted.append(rows)
        return result

    def _draws_one(self, planned: Planned, draws: Draws) -> bool:
        """Tried before a large batch's memory is touched. It raises unless the call is partial."""
        plan = planned.plan
        return bool(len(self.random_rows(planned, 1, draws).fill(plan, plan.allocate(1)).ids))

    def draw_patiently(
        self, planned: Planned, draws: Draws, device: Any, out: Any, deadline: Deadline
    ) -> Any:
        draw = functools.partial(self.draw, planned, draws, device, out, deadline)
        return patiently(draw, [self.ring], deadline)

    def read(
        self, planned: Planned, ids: Ids, to: Destination, partial: bool, may_starve: bool = False
    ) -> tuple[Any, CountedRows]:
        """The batch of these ids, and its rows."""
        if (size := len(ids)) > planned.plan.modest:
            require_memory("the number of rows", size, planned.plan.position_bytes)
        rows = ListedRows(self.ring, planned, size, ids, partial, may_starve)
        return to.deliver(rows, size), rows

    def has_any(self, planned: Planned, draws: Draws) -> bool:
        """Whether it could draw such a window now. If not, a limiter lets writers through."""
        plan, one = planned.probe(), Draws(1, partial=True, newest=draws.newest)
        return bool(len(self.random_rows(planned, 1, one).fill(plan, plan.allocate(1)).ids))

    def drawable_among(self, planned: Planned, trials: int) -> int:
        """How many of so many rows, drawn by their mass, have this window. None is counted."""
        if not (trials and planned.plan.walk.stack):
            return trials
        found, left, size = 0, trials, trials
        for _ in range(_MOST_ROUNDS):
            ids = self._draw_ids(Planned(only_ids(Walk())), size, replace=True).ids
            verdicts = self.ring.read(planned.probe(), ids, gaps=planned.gaps).ids
            # A uniform ring also gives rows that open episodes, which have no mass.
            steps = verdicts[verdicts != ~_core.NOT_A_STEP]
            found += int(np.count_nonzero(steps[:left] >= 0))
            if (left := left - len(steps)) <= 0 or not len(ids):
                break
            size = min(2 * left * size // (len(steps) + 1) + 8, max(trials, _MOST_AT_ONCE))
        return found

    def drawable_share(self, planned: Planned) -> float:
        """The exact share of its mass that has this window, which costs a pass over the ring."""
        if not planned.plan.walk.stack:
            return 1.0
        every_one = self._draw_ids(planned, self.core.size(), replace=False)
        return float(every_one.probabilities.sum(dtype=np.float64))

    def _draw_ids(self, planned: Planned, size: int, *, replace: bool) -> Arrays:
        plan = planned.probe()
        rows = self.random_rows(planned, size, Draws(max(size, 1), replace=replace, partial=True))
        return rows.fill(plan, plan.allocate(size))
