"""`RowInbox`: asks for a stand-in's parcels, and stores them as fast as the buffer allows."""

import collections
import contextlib
import math
import time
from typing import NamedTuple

import numpy as np

from .. import _core
from .._ring.limiter import current, wait_to_add
from .._ring.ring import RingHandle
from .._shm.waiting import FOREVER, Deadline
from .._values.types import Array
from .depositing import Depositor
from .layout import SENT_NOTE, Kind
from .ledger import MOST_IN_A_CALL, InboxLedger
from .messages import LEAST_GATHERING, News, Position, RowParcel, Stage

LEAST_BACKLOG = 64  # rows, under a rate limiter
_MOMENT = 0.02  # seconds
# A parcel costs Ray some milliseconds whatever its size, but holds up the news while it crosses.
_SMALLEST_PARCEL, _FIRST_PARCEL, _LARGEST_PARCEL = 1 << 16, 1 << 20, 8 << 20
_CROSSING = 0.5  # seconds
_LAST_WRITERS = 7.0  # seconds for those that outlive their host, which their nursery then kills


class _Question(NamedTuple):
    stage: Stage
    news: News
    asked_at: float


class RowInbox:
    """Its handle must outlast a shutdown."""

    gathering = LEAST_GATHERING

    def __init__(self, handle: RingHandle, ledger: InboxLedger, first_token: int) -> None:
        self._core, self._ledger = handle._core, ledger
        self._depositor, self._handle = Depositor(handle, ledger, first_token), handle
        self._is_queue = isinstance(self._core, _core.Queue)
        self._parcels: collections.deque[RowParcel] = collections.deque()
        self._wanted = ledger.position()
        self._open, self._last_writers = collections.deque[_Question](), FOREVER
        self._most_bytes = _FIRST_PARCEL
        self._held_up_at: int | None = None
        self.is_behind = self._has_all = self._has_last = False
        self._attachment, self._expects_rows = handle._segment.attachment, True
        self._attachment.count_lock(_core.INCOMING_BYTE, 1)

    @property
    def warning(self) -> str:
        return self._depositor.warning

    def question(self, stage: Stage) -> tuple[News]:
        core = self._core
        if stage > Stage.FLOWING and self._last_writers.forever:
            self._last_writers = Deadline(_LAST_WRITERS)
        has_room = len(self._parcels) <= self.is_behind or stage == Stage.STOPPING
        news = News(
            stored=self._ledger.position(),
            wanted=self._wanted if has_room else None,
            is_second=any(each.news.wanted for each in self._open),
            most_bytes=self._most_bytes,
            gathering=self.gathering,
            backlog=self._backlog(),
            length=len(self._handle),
            others=core.collected() - int(self._ledger["arrived"]),
            is_shut_down=core.is_shut_down(),
            is_recorded=self._handle._ring.is_recorded(),
            refuses_rows=core.refuses_rows(),
            writers=self._depositor.seats(),
        )
        self._open.append(_Question(stage, news, time.monotonic()))
        return (news,)

    def _backlog(self) -> int:
        """Rows on their way are as old as those in a queue, and as early as a limiter's lead."""
        if limiter := current(self._core):
            lead = min(limiter.tolerance / limiter.samples_per_insert, _core.MAX_CAPACITY)
            return max(LEAST_BACKLOG, math.floor(lead))
        return self._handle.capacity if self._is_queue else _core.MAX_CAPACITY

    def take(self, parcel: RowParcel | None) -> None:
        stage, news, asked_at = self._open.popleft()
        if parcel is None or parcel.start != self._wanted:
            self.is_behind = False
            return
        self.is_behind = len(parcel.data) >= news.most_bytes
        if (took := time.monotonic() - asked_at) > _CROSSING or self.is_behind:
            fitting = int(len(parcel.data) * _CROSSING / took)
            self._most_bytes = max(_SMALLEST_PARCEL, min(fitting, _LARGEST_PARCEL))
        self._has_last |= parcel.is_all and (news.is_shut_down or parcel.shuts_down)
        if parcel.end != self._wanted or parcel.shuts_down:
            self._parcels.append(parcel)
        self._wanted = parcel.end
        is_quiet = not parcel.has_writers or self._last_writers.left() <= 0
        self._has_all = stage > Stage.FLOWING and parcel.is_all and is_quiet
        if self._has_all:  # they may wait for longer than the transport's memory lasts
            self._parcels = collections.deque(p._replace(data=p.data.copy()) for p in self._parcels)

    def has_all(self, stage: Stage) -> bool:
        return self._has_all or stage == Stage.LOST

    def is_done(self) -> bool:
        return not self._parcels

    def end(self) -> None:
        self._depositor.end()

    def close(self) -> None:
        if self._expects_rows:
            self._expects_rows = False
            self._attachment.count_lock(_core.INCOMING_BYTE, -1)

    def work(self, stage: Stage) -> None:
        if self._held_up_at:  # so the time between two calls counts in `metrics` too
            self._core.count_wait(False, time.monotonic_ns() - self._held_up_at)
        deadline = Deadline(_MOMENT if stage > Stage.FLOWING else max(_MOMENT, self.gathering))
        while self._parcels and self._store(parcel := self._parcels[0], stage, deadline):
            self._parcels.popleft()
            if parcel.shuts_down:
                self._core.set_shut_down(True)
        self._held_up_at = time.monotonic_ns() if self._parcels else None
        if self._has_last and not self._parcels:
            self.close()

    def _store(self, parcel: RowParcel, stage: Stage, deadline: Deadline) -> bool:
        """Goes on where it stopped, and returns whether that was all."""
        ledger, stride = self._ledger, self._depositor.head.itemsize
        rows, values = np.split(parcel.data, [parcel.rows * stride])
        heads, notes = rows.view(self._depositor.head), np.frombuffer(parcel.notes, SENT_NOTE)
        ids = heads["id"].copy()
        while True:
            notes = self._apply_due(notes, parcel.end)
            if ledger.position() == parcel.end:
                return True
            discards = notes["at"][notes["kind"] == Kind.DISCARD]
            end = int(discards[0]) if len(discards) else parcel.end.row
            first, last = np.searchsorted(ids, [int(ledger["next_row"]), end]).tolist()
            if first == last:
                ledger["next_row"] = end
                continue
            some = heads[first : min(last, first + MOST_IN_A_CALL)]
            if stop := self._allowed(some, stage, deadline):
                end = end if (stop := first + stop) == last else int(ids[stop])
                self._depositor.store(rows[first * stride : stop * stride], values, end, deadline)
            if ledger["next_row"] < end and deadline.left() <= 0:
                return False

    def _apply_due(self, notes: Array, end: Position) -> Array:
        """Returns the rest."""
        ledger = self._ledger
        if not len(notes):
            ledger["next_note"] = end.note
            return notes
        first = int(np.searchsorted(notes["id"], ledger["next_note"]))
        due = max(first, int(np.searchsorted(notes["at"], ledger["next_row"], "right")))
        self._depositor.apply(notes[first:due])
        ledger["next_note"] = int(notes["id"][due]) if due < len(notes) else end.note
        return notes[due:]

    def _allowed(self, heads: Array, stage: Stage, deadline: Deadline) -> int:
        """How many of these rows the rate limiter lets in. After a shutdown nobody samples."""
        core = self._core
        if stage > Stage.FLOWING or core.is_shut_down() or not (limiter := current(core)):
            return len(heads)
        with contextlib.suppress(TimeoutError):
            wait_to_add(core, 1, deadline)
            free = 0 if core.has_min_size() else limiter.min_size - core.size()
            steps = free + (limiter.tolerance - core.backlog()) / limiter.samples_per_insert
            return int(np.searchsorted(np.cumsum(heads["is_counted"]), max(1, steps), "right"))
        return 0
