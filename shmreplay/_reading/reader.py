"""`Reader`: rows in the order in which they came, instead of at random."""

import dataclasses
import itertools
from collections.abc import Callable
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
from .._values.types import Array, Device, Ids
from .destinations import COPYING
from .planned import Planned
from .source import RingSource
from .windows import WindowKeywords

_LOOK_AHEAD, _LINKS_AT_ONCE = 1024, 1 << 18  # ids to group at once, unless their windows are long


class TakeOptions(WindowKeywords, total=False):
    partial: bool
    device: Device | None
    out: Any
    timeout: float | None


class Grouped(NamedTuple):
    """What has become of some ids that had arrived."""

    groups: Ids  # a row for each whole window, oldest first: the ids that it delivers
    incomplete: Ids
    passed_over: Ids  # steps that will never have this window
    evicted: int


class Cut(NamedTuple):
    """How a reader cuts the rows into windows."""

    planned: Planned
    back_to_back: bool = False  # each sequence starts where its writer's last one ended

    def same_as(self, other: "Cut") -> bool:
        """Hindsight has a new `Planned` in each call, though it reads the same rows."""
        ours, theirs = self.planned, other.planned
        same_way = ours.gaps == theirs.gaps and self.back_to_back == other.back_to_back
        return ours.plan is theirs.plan and same_way


@dataclasses.dataclass(slots=True)
class _ReadAlready:
    """`ChosenRows` that were read as they came, and now need only a destination."""

    planned: Planned
    size: int
    arrays: Arrays

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False) -> Arrays:
        """`finish` works in place, and the reader keeps these arrays if it fails."""
        return Arrays.concatenate([self.arrays]) if self.planned.finish else self.arrays


def _is_among(*obstacles: int) -> Callable[[Ids], Array]:
    """A test on the ids that a read gave, in which an obstacle stands as its complement."""
    table = np.isin(np.arange(_core.NO_MASS + 2), np.add(obstacles, 1))
    return lambda verdicts: table[np.maximum(-verdicts, 0)]


was_evicted = _is_among(_core.GONE, _core.BUSY, _core.NO_FRAMES)
has_no_window = _is_among(_core.UNALIGNED, _core.TOO_SHORT, _core.NO_PARTNER, _core.TAKEN_OUT)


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
        # An id that has arrived is in one of these four until it is delivered. Windows are read
        # as they come, since the ring may evict them before the batch is full.
        self._incomplete: Ids = np.empty(0, np.int64)
        self._groups: Ids = np.empty((0, 1), np.int64)
        self._read: list[tuple[Ids, Arrays]] = []  # groups, and their windows
        self._passed_over: list[Ids] = []  # kept in case the next take asks for another window
        self._evicted, self._removals = 0, source.removals()
        self._has_looked = False  # in this take; what is evicted after that, we were too slow for

    @property
    def missed(self) -> int:
        """How many slots the ring evicted, or `clear` dropped, before this reader got to them."""
        return self._follower.missed + self._evicted

    def __reduce__(self) -> Any:
        raise TypeError("a reader stays in its process; send the buffer, and make one there")

    # fmt: off
    @overload
    def take(self, n: int, *,
             min_gap: int, max_gap: int | None, length: int | None = None,
             **keywords: Unpack[TakeOptions]) -> Pair: ...
    @overload
    def take(self, n: int, *,
             length: int, min_gap: None = None, max_gap: int | None = None,
             **keywords: Unpack[TakeOptions]) -> SequenceBatch: ...
    @overload
    def take(self, n: int, *,
             length: None = None, min_gap: None = None, max_gap: int | None = None,
             **keywords: Unpack[TakeOptions]) -> Batch: ...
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
        cut = self._cut_for(window)
        batch, self._read, self._passed_over = self._prepare(cut, n, partial, device, out, timeout)
        return batch

    def _cut_for(self, keywords: dict[str, Any]) -> Cut:
        return Cut(self._source.window(keywords))

    def _group(self, arrived: Ids) -> Grouped:
        """`arrived` is sorted. Each row is a window of its own."""
        return Grouped(arrived[:, None], arrived[:0], arrived[:0], 0)

    @interrupted_safely
    def _prepare(
        self, cut: Cut, n: int, partial: bool, device: Any, out: Any, timeout: float | None
    ) -> tuple[Any, list[tuple[Ids, Arrays]], list[Ids]]:
        """The batch, and what is left of `_read` and `_passed_over` once the caller has it."""
        n, partial, deadline = integer("n", n, 1), flag("partial", partial), Deadline(timeout)
        planned, core = cut.planned, self._ring.core
        destination = COPYING.choose(planned, usable_device(device), out, in_place=False)
        most = min(n, self._ring.layout.capacity) if partial else n
        require_memory("n", most, planned.plan.position_bytes)
        self._has_looked = False
        removals = core.removals()  # which may have taken rows that an earlier call has read
        if not cut.same_as(self._cut) or removals != self._removals:
            self._regroup_for(cut)
            self._removals = removals

        def has(least: int) -> bool:
            return self._read_up_to(n) >= least

        if not partial or (core.is_shut_down() and not core.has_incoming()):
            wait_or_drain(core, lambda: has(n), lambda: has(1), deadline, f"{n} new rows")
        elif not has(1):
            check_collectors()
        arrays, rest = self._first_read(n)
        core.set_probabilities(arrays)
        ahead = self._passed_over_beyond(arrays)
        return destination.deliver(_ReadAlready(planned, len(arrays.ids), arrays), n), rest, ahead

    def _passed_over_beyond(self, arrays: Arrays) -> list[Ids]:
        """The steps that were passed over, but for those before these windows or within them."""
        if not (self._passed_over and len(arrays.ids)):
            return self._passed_over
        ids = np.concatenate(self._passed_over)
        within = getattr(self._cut.planned.batch(arrays), "step_ids", ())
        ids = np.setdiff1d(ids[ids > arrays.ids.max()], within)
        return [ids] if len(ids) else []

    def _with_passed_over(self, ids: Ids) -> list[Ids]:
        """`_passed_over` with these, and without its oldest parts if the ring has evicted those."""
        parts = self._passed_over
        if len(ids):
            first = self._ring.span().first
            parts = [*itertools.dropwhile(lambda part: part.max() < first, parts), ids]
        return parts

    def _regroup_for(self, cut: Cut) -> None:
        grouped = [self._groups, *(groups for groups, _ in self._read), *self._passed_over]
        none, ids = self._groups[:0], np.concatenate([self._incomplete, *map(np.ravel, grouped)])
        self._cut, self._incomplete, self._groups, self._read = cut, ids, none, []
        self._passed_over = []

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
        ours = self._groups, self._incomplete, self._passed_over, self._evicted
        position = self._follower.position()
        try:
            self._group_arrivals(end, wanted)
        except BaseException:
            self._groups, self._incomplete, self._passed_over, self._evicted = ours
            self._follower.go_back_to(position)
            raise

    def _group_arrivals(self, end: int, wanted: int) -> None:
        walk = self._cut.planned.plan.walk
        ahead = min(_LOOK_AHEAD, _LINKS_AT_ONCE // (walk.burn_in + walk.steps))
        most = max(wanted, len(self._incomplete), ahead)
        ids = np.concatenate([self._incomplete, self._follower.arrivals(end, most)])
        ids.sort()
        self._groups, self._incomplete, passed_over, evicted = self._group(ids)
        self._passed_over = self._with_passed_over(passed_over)
        self._evicted += evicted
        if evicted and self._has_looked and walk.steps > 1:
            self._get_ahead_of_writers()
        self._has_looked = True

    def _get_ahead_of_writers(self) -> None:
        """At the ring's oldest end, they would evict each window's start before its end is read."""
        self._evicted += len(self._incomplete)
        self._incomplete = self._incomplete[:0]
        self._follower.skip_half()

    def _read_groups(self, most: int) -> int:
        groups, later, planned = self._groups[:most], self._groups[most:], self._cut.planned
        ids = groups[:, 0].copy()
        arrays, is_whole = self._ring.read_into(
            planned.plan, planned.plan.allocate(len(ids)), ids, False, planned.gaps
        )
        found, passed_over, evicted = groups, self._passed_over, 0
        if not is_whole:
            evicted = int(was_evicted(arrays.ids).sum()) * groups.shape[1]
            passed_over = self._with_passed_over(groups[has_no_window(arrays.ids)].ravel())
            found, arrays = groups[arrays.ids >= 0], arrays.found()
        if len(found):
            self._read.append((found, arrays))
        self._groups, self._passed_over = later, passed_over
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
