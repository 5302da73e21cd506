"""Batches in order instead of at random: what stands behind a buffer's `reader()`."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from .._arguments import brief, flag, integer, require_memory
from .._ring.follower import Follower
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._shm.interrupts import interrupted_safely, safe_point
from .._shm.supervision import check_collectors
from .._shm.waiting import Deadline, wait_or_drain
from .._values.tensors import usable_device
from .._values.types import Ids
from .sampler import Sampler
from .window import Result, Window

_LOOK_AHEAD = 1024  # ids, at least


class Grouped(NamedTuple):
    """What has become of some ids that had arrived."""

    groups: Ids  # a row for each whole window, oldest first: the ids that it delivers
    incomplete: Ids
    evicted: int


Grouping = Callable[[Ring, Ids, Plan], Grouped]


class BaseReader:
    """It has the ids that have arrived and are not yet delivered: incomplete, grouped, or read.

    Windows are read as they come, since the ring may evict them before the batch is full.
    """

    def __init__(self, owner: object, sampler: Sampler, start: str, grouping: Grouping) -> None:
        self._owner = owner  # keeps the handle open
        if not isinstance(start, str) or start not in ("next", "oldest"):
            raise ValueError(f"start: expected 'next' or 'oldest', got {brief(start)}")
        self._sampler, self._grouping, self._ring = sampler, grouping, sampler.ring
        self._follower = Follower(self._ring, from_oldest=start == "oldest")
        self._incomplete: Ids = np.empty(0, np.int64)
        self._plan: Plan | None = None
        self._groups: Ids = np.empty((0, 1), np.int64)
        self._read: list[tuple[Ids, Arrays]] = []  # groups, and their windows
        self._evicted = 0
        self._has_looked = False  # in this take, so that what goes now is a race being lost

    @property
    def missed(self) -> int:
        """How many slots the ring evicted, or `clear` dropped, before this reader got to them."""
        return self._follower.missed + self._evicted

    def __reduce__(self) -> Any:
        raise TypeError("a reader stays in its process; send the buffer, and make one there")

    def _take(
        self, window: Window[Result], n: int, partial: bool, device: Any, timeout: float | None
    ) -> Result:
        """It gives the windows up last, so that a call which fails leaves them for the next."""
        batch, self._read = self._prepare(window, n, partial, device, timeout)
        return batch

    @interrupted_safely
    def _prepare(
        self, window: Window[Result], n: int, partial: bool, device: Any, timeout: float | None
    ) -> tuple[Result, list[tuple[Ids, Arrays]]]:
        n, partial, deadline = integer("n", n, 1), flag("partial", partial), Deadline(timeout)
        device, plan, core = usable_device(device), window.plan, self._ring.core
        require_memory(
            "n", min(n, self._ring.layout.capacity) if partial else n, plan.position_bytes
        )
        self._has_looked = False
        if plan is not self._plan:
            self._regroup_for(plan)

        def has(least: int) -> bool:
            return self._read_up_to(plan, n) >= least

        if not partial or core.is_shut_down():
            wait_or_drain(core, lambda: has(n), lambda: has(1), deadline, f"{n} new rows")
        elif not has(1):
            check_collectors()
        arrays, rest = self._first_read(plan, n)
        return window.batch(self._sampler.with_probabilities(arrays).on(device)), rest

    def _regroup_for(self, plan: Plan) -> None:
        grouped = [self._groups, *(groups for groups, _ in self._read)]
        none, ids = self._groups[:0], np.concatenate([self._incomplete, *map(np.ravel, grouped)])
        self._plan, self._incomplete, self._groups, self._read = plan, ids, none, []

    def _read_up_to(self, plan: Plan, n: int) -> int:
        """Returns how many windows have been read. It looks no further than the cursor is now."""
        count, end = sum(len(groups) for groups, _ in self._read), self._ring.span().end
        caught_up = False
        while count < n and (len(self._groups) or not caught_up):
            safe_point()
            if len(self._groups):
                count += self._read_groups(plan, n - count)
            else:
                self._group_arrivals_or_nothing(plan, end, n - count)
                caught_up = self._follower.next >= end
        return count

    def _group_arrivals_or_nothing(self, plan: Plan, end: int, wanted: int) -> None:
        ours = self._groups, self._incomplete, self._evicted, self._has_looked
        position = self._follower.position()
        try:
            self._group_arrivals(plan, end, wanted)
        except BaseException:
            self._groups, self._incomplete, self._evicted, self._has_looked = ours
            self._follower.go_back_to(position)
            raise

    def _group_arrivals(self, plan: Plan, end: int, wanted: int) -> None:
        most = max(wanted, len(self._incomplete), _LOOK_AHEAD)
        ids = np.concatenate([self._incomplete, self._follower.arrivals(end, most)])
        self._groups, self._incomplete, evicted = self._grouping(self._ring, ids, plan)
        self._evicted += evicted
        if evicted and self._has_looked and plan.walk.steps > 1:
            self._get_ahead_of_writers()
        self._has_looked = True

    def _get_ahead_of_writers(self) -> None:
        """At the ring's oldest end, they would evict each window's start before its end is read."""
        self._evicted += len(self._incomplete)
        self._incomplete = self._incomplete[:0]
        self._follower.skip_half()

    def _read_groups(self, plan: Plan, most: int) -> int:
        groups = self._groups[:most]
        arrays = self._ring.read(plan, groups[:, 0].copy())
        found = groups[arrays.ids >= 0]
        later = self._groups[most:]
        if len(found):
            self._read.append((found, arrays.found()))
        self._groups = later
        self._evicted += groups.size - found.size
        return len(found)

    def _first_read(self, plan: Plan, n: int) -> tuple[Arrays, list[tuple[Ids, Arrays]]]:
        """Up to n windows, and the others."""
        if not self._read:
            return self._ring.read(plan, np.empty(0, np.int64)), []
        groups, arrays = self._read[0]
        if len(self._read) > 1:
            groups = np.concatenate([part for part, _ in self._read])
            arrays = Arrays.concatenate([part for _, part in self._read])
        if len(groups) <= n:
            return arrays, []
        # A larger take has failed. The rest is copied, to be aligned.
        rest = Arrays.concatenate([arrays.map(itemgetter(slice(n, None)))])
        return arrays.map(itemgetter(slice(n))), [(groups[n:], rest)]
