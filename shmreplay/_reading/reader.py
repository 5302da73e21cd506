"""`Reader`: rows in the order in which they came, instead of at random."""

import collections
import dataclasses
from operator import itemgetter
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from .. import _core
from .._arguments import brief, flag, integer, require_memory
from .._ring.follower import Follower
from .._ring.plan import Arrays, Plan
from .._shm.interrupts import interrupted_safely, safe_point
from .._shm.supervision import check_collectors
from .._shm.waiting import Deadline, wait_or_drain
from .._values.batch import Batch, Pair, SequenceBatch
from .._values.tensors import usable_device
from .._values.types import Device, Ids
from .destinations import COPYING
from .planned import Planned
from .source import RingSource
from .windows import OneBatchKeywords, PairKeywords, SequenceKeywords

_LOOK_AHEAD = 1024  # ids, at least


class Grouped(NamedTuple):
    """What has become of some ids that had arrived."""

    groups: Ids  # a row for each whole window, oldest first: the ids that it delivers
    incomplete: Ids
    evicted: int


class Cut(NamedTuple):
    """How a reader cuts the rows into windows."""

    planned: Planned
    back_to_back: bool = False  # each sequence starts where its writer's last one ended

    def same_as(self, other: "Cut") -> bool:
        ours, theirs = self.planned, other.planned
        same_way = ours.gaps == theirs.gaps and self.back_to_back == other.back_to_back
        return ours.plan is theirs.plan and same_way


@dataclasses.dataclass(slots=True)
class _ReadAlready:
    """`Rows` that were read as they came, and now need only a destination."""

    planned: Planned
    size: int
    arrays: Arrays

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False) -> Arrays:
        """`finish` works in place, and the reader keeps these arrays if it fails."""
        return Arrays.concatenate([self.arrays]) if self.planned.finish else self.arrays


def count_evicted(verdicts: Ids) -> int:
    """From the ids that a read gave. The other obstacles mean that a step never had a window."""
    obstacles = collections.Counter((~verdicts[verdicts < 0]).tolist())
    return obstacles[_core.GONE] + obstacles[_core.BUSY] + obstacles[_core.NO_FRAMES]


class Reader:
    """Made by `reader`. It sees each row once, and each writer's in order.

    It removes nothing, holds up no writer, and is not counted by a rate limiter. It belongs to one
    process, and to one thread at a time.
    """

    def __init__(self, owner: object, source: RingSource, start: str) -> None:
        self._owner = owner  # keeps the handle open
        if not isinstance(start, str) or start not in ("next", "oldest"):
            raise ValueError(f"start: expected 'next' or 'oldest', got {brief(start)}")
        self._source, self._ring = source, source.ring
        self._follower = Follower(self._ring, from_oldest=start == "oldest")
        self._cut = Cut(source.window({}))
        # An id that has arrived is in one of these three until it is delivered. Windows are read
        # as they come, since the ring may evict them before the batch is full.
        self._incomplete: Ids = np.empty(0, np.int64)
        self._groups: Ids = np.empty((0, 1), np.int64)
        self._read: list[tuple[Ids, Arrays]] = []  # groups, and their windows
        self._evicted = 0
        self._has_looked = False  # in this take; what is evicted after that, we were too slow for

    @property
    def missed(self) -> int:
        """How many slots the ring evicted, or `clear` dropped, before this reader got to them."""
        return self._follower.missed + self._evicted

    def __reduce__(self) -> Any:
        raise TypeError("a reader stays in its process; send the buffer, and make one there")

    # fmt: off
    @overload
    def take(self, n: int, *, partial: bool = False, device: Device | None = None, out: Any = None,
             timeout: float | None = None, min_gap: int, max_gap: int,
             **window: Unpack[PairKeywords]) -> Pair: ...
    @overload
    def take(self, n: int, *, partial: bool = False, device: Device | None = None, out: Any = None,
             timeout: float | None = None, length: int,
             **window: Unpack[SequenceKeywords]) -> SequenceBatch: ...
    @overload
    def take(self, n: int, *, partial: bool = False, device: Device | None = None, out: Any = None,
             timeout: float | None = None, **window: Unpack[OneBatchKeywords]) -> Batch: ...
    # fmt: on
    def take(
        self,
        n: int,
        *,
        partial: bool = False,
        device: Device | None = None,
        out: Batch | Pair | None = None,
        timeout: float | None = None,
        **window: Any,
    ) -> Any:
        """Copy the next `n` rows or windows once they have come; with `partial`, what there is.

        After `shutdown` it gives what is left, the last batch short, and then raises `ClosedError`.
        A call that raises has taken nothing. The other keywords are `sample`'s.
        """
        batch, self._read = self._prepare(self._cut_for(window), n, partial, device, out, timeout)
        return batch

    def _cut_for(self, keywords: dict[str, Any]) -> Cut:
        return Cut(self._source.window(keywords))

    def _group(self, arrived: Ids) -> Grouped:
        """`arrived` is sorted. Each row is a window of its own."""
        return Grouped(arrived[:, None], arrived[:0], 0)

    @interrupted_safely
    def _prepare(
        self, cut: Cut, n: int, partial: bool, device: Any, out: Any, timeout: float | None
    ) -> tuple[Any, list[tuple[Ids, Arrays]]]:
        """The batch, and the windows that stay read once the caller has it."""
        n, partial, deadline = integer("n", n, 1), flag("partial", partial), Deadline(timeout)
        planned, core = cut.planned, self._ring.core
        destination = COPYING.choose(planned, usable_device(device), out, in_place=False)
        most = min(n, self._ring.layout.capacity) if partial else n
        require_memory("n", most, planned.plan.position_bytes)
        self._has_looked = False
        if cut != self._cut and not cut.same_as(self._cut):
            self._regroup_for(cut)

        def has(least: int) -> bool:
            return self._read_up_to(n) >= least

        if not partial or core.is_shut_down():
            wait_or_drain(core, lambda: has(n), lambda: has(1), deadline, f"{n} new rows")
        elif not has(1):
            check_collectors()
        arrays, rest = self._first_read(n)
        core.set_probabilities(arrays)
        return destination.deliver(_ReadAlready(planned, len(arrays.ids), arrays), n), rest

    def _regroup_for(self, cut: Cut) -> None:
        grouped = [self._groups, *(groups for groups, _ in self._read)]
        none, ids = self._groups[:0], np.concatenate([self._incomplete, *map(np.ravel, grouped)])
        self._cut, self._incomplete, self._groups, self._read = cut, ids, none, []

    def _read_up_to(self, n: int) -> int:
        """Returns how many windows have been read. It looks no further than the cursor is now."""
        count, end = sum(len(groups) for groups, _ in self._read), self._ring.span().end
        caught_up = False
        while count < n and (len(self._groups) or not caught_up):
            safe_point()
            if len(self._groups):
                count += self._read_groups(n - count)
            else:
                self._group_arrivals_or_nothing(end, n - count)
                caught_up = self._follower.next >= end
        return count

    def _group_arrivals_or_nothing(self, end: int, wanted: int) -> None:
        ours = self._groups, self._incomplete, self._evicted, self._has_looked
        position = self._follower.position()
        try:
            self._group_arrivals(end, wanted)
        except BaseException:
            self._groups, self._incomplete, self._evicted, self._has_looked = ours
            self._follower.go_back_to(position)
            raise

    def _group_arrivals(self, end: int, wanted: int) -> None:
        most = max(wanted, len(self._incomplete), _LOOK_AHEAD)
        ids = np.concatenate([self._incomplete, self._follower.arrivals(end, most)])
        ids.sort()
        self._groups, self._incomplete, evicted = self._group(ids)
        self._evicted += evicted
        if evicted and self._has_looked and self._cut.planned.plan.walk.steps > 1:
            self._get_ahead_of_writers()
        self._has_looked = True

    def _get_ahead_of_writers(self) -> None:
        """At the ring's oldest end, they would evict each window's start before its end is read."""
        self._evicted += len(self._incomplete)
        self._incomplete = self._incomplete[:0]
        self._follower.skip_half()

    def _read_groups(self, most: int) -> int:
        groups, later, planned = self._groups[:most], self._groups[most:], self._cut.planned
        arrays = self._ring.read(planned.plan, groups[:, 0].copy(), gaps=planned.gaps)
        found = groups[arrays.ids >= 0]
        evicted = count_evicted(arrays.ids) * groups.shape[1] if len(found) < len(groups) else 0
        if len(found):
            self._read.append((found, arrays.found()))
        self._groups = later
        self._evicted += evicted
        return len(found)

    def _first_read(self, n: int) -> tuple[Arrays, list[tuple[Ids, Arrays]]]:
        """Up to n windows, and the others."""
        if not self._read:
            planned = self._cut.planned
            return self._ring.read(planned.plan, np.empty(0, np.int64), gaps=planned.gaps), []
        groups, arrays = self._read[0]
        if len(self._read) > 1:
            groups = np.concatenate([part for part, _ in self._read])
            arrays = Arrays.concatenate([part for _, part in self._read])
        if len(groups) <= n:
            return arrays, []
        # A larger take has failed. The rest is copied, so that its memory is aligned.
        rest = Arrays.concatenate([arrays.map(itemgetter(slice(n, None)))])
        return arrays.map(itemgetter(slice(n))), [(groups[n:], rest)]
