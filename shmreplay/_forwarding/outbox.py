"""`RowOutbox`: packs a stand-in's rows and notes, and lets its writers go on."""

import contextlib
import threading
import time

import numpy as np

from .. import _core
from .._shm.seats import has_added, seat_table
from .._values.types import Array
from .layout import SENT_NOTE, Kind, Word
from .messages import News, Position, RowParcel
from .stand_ins import Notes, StandIn

_PATIENCE = 0.05  # seconds that an answer waits for a first row
_GIVE_UP_AFTER = 0.005  # for an id that was taken, and whose slot was not
_BACKLOG_SHARE = 4  # of a stand-in. The rest keeps rows that were sent, for `get`.
_FIRST_BACKLOG = 16  # rows, until the size of their values is known


class _Stream:
    """One of a stand-in's two rings."""

    def __init__(self, handle: StandIn) -> None:
        self.handle, self.core, self.words = handle, handle._core, handle._words
        self._layout, self._stuck = handle._layout, (-1, 0.0)  # at which id, and since when
        self._value_bytes = self._layout.room_for_values() / _BACKLOG_SHARE / _FIRST_BACKLOG

    def end(self) -> int:
        return self.handle._ring.end()

    def admit(self, sent: int, backlog: int) -> None:
        fitting = self._layout.capacity
        if self._value_bytes:
            fitting = min(fitting, int(self._layout.room_for_values() / self._value_bytes))
        self.words[Word.SENT] = sent
        self.words[Word.ADMITTED] = sent + max(1, min(backlog, fitting // _BACKLOG_SHARE))

    def pack(self, start: int, end: int, most_bytes: int) -> tuple[int, int, Array]:
        reached, rows, data = self.core.pack(start, end, most_bytes)
        if rows and self._layout.in_store:
            self._value_bytes = len(data) / rows - self._layout.stride
        if reached == start < end:
            self._get_past(start, end)
        return reached, rows, data

    def _get_past(self, stuck: int, end: int) -> None:
        """A writer may have died with a run of ids."""
        if self._stuck[0] != stuck:
            self._stuck = stuck, time.monotonic()
        elif time.monotonic() - self._stuck[1] > _GIVE_UP_AFTER:
            self.core.give_up_ids(stuck, end)
        time.sleep(_GIVE_UP_AFTER / 8)


class RowOutbox:
    def __init__(self, rows: StandIn, notes: Notes) -> None:
        self._rows, self._notes, self._teller = _Stream(rows), _Stream(notes), notes
        self._lock, self._answered_at = threading.Lock(), 0.0
        self._is_recorded = False
        self._latest: dict[Position | None, Position] = {}  # from that parcel's start to its end
        self._dead: set[int] = set()  # tokens, of which a note has told

    def answer(self, news: News) -> RowParcel | None:
        """A question that was given up may come late, and then gets no parcel."""
        with self._lock:
            sent = Position(self._rows.words[Word.SENT], self._notes.words[Word.SENT])
            if news.stored.row < sent.row or news.stored.note < sent.note:
                return None
            self._hear(news)
            start = self._latest.get(news.wanted) if news.is_second else news.wanted
            if start is None:
                return None
            if start == news.stored:
                self._await_rows(start, news.gathering)
            self._answered_at, parcel = time.monotonic(), self._parcel(start, news.most_bytes)
            self._latest = {start: parcel.end}
            return parcel

    def _hear(self, news: News) -> None:
        core, words = self._rows.core, self._rows.words
        if news.is_shut_down:
            core.set_shut_down(True)
        core.refuse_rows(news.refuses_rows)
        if change := news.is_recorded - self._is_recorded:  # so that it refuses a discard too
            self._rows.handle._segment.attachment.count_lock(_core.LOG_BYTE, change)
            self._is_recorded = news.is_recorded
        words[Word.LENGTH], words[Word.OTHERS] = news.length, max(news.others, words[Word.OTHERS])
        self._rows.admit(news.stored.row, news.backlog)
        self._notes.admit(news.stored.note, _core.MAX_CAPACITY)
        words[Word.HAS_NEWS] = 1
        self._dead &= set(news.writers)
        if dead := [each for each in set(news.writers) - self._dead if not core.is_alive(each)]:
            with contextlib.suppress(TimeoutError):  # the next news has them again
                self._teller.tell(self._rows.handle._ring, Kind.DEATH, np.array(dead), 0, 0)
                self._dead.update(dead)

    def _await_rows(self, start: Position, gathering: float) -> None:
        rows = self._rows
        enough = (start.row + rows.words[Word.ADMITTED]) / 2
        while rows.end() < enough and time.monotonic() < self._answered_at + gathering:
            time.sleep(gathering / 5)
        if (rows.end(), self._notes.end()) == start:
            armed = rows.core.arm_bell()
            if (rows.end(), self._notes.end()) == start:
                rows.core.await_bell(armed, max(_PATIENCE, gathering))

    def _parcel(self, start: Position, most_bytes: int) -> RowParcel:
        """No row may overtake its writer's note. So the rows' end is read first, and if some notes
        must wait, so must the rows that are newer than the last note that does not."""
        shuts_down, has_writers = self._rows.core.is_shut_down(), self._has_writers()
        end = Position(self._rows.end(), self._notes.end())
        note_end, _, packed = self._notes.pack(start.note, end.note, most_bytes)
        notes = packed.view(SENT_NOTE)
        np.maximum.accumulate(notes["at"], out=notes["at"])
        safe = end.row if note_end == end.note else int(notes["at"].max(initial=start.row))
        row_end, count, data = self._rows.pack(start.row, min(safe, end.row), most_bytes)
        if (due := int(np.searchsorted(notes["at"], row_end, "right"))) < len(notes):
            note_end = int(notes["id"][due])
        is_all = (reached := Position(row_end, note_end)) == end
        due_notes = packed[: due * SENT_NOTE.itemsize].tobytes()
        return RowParcel(
            start, reached, count, data, due_notes, is_all, shuts_down and is_all, has_writers
        )

    def _has_writers(self) -> bool:
        fd = self._rows.handle._segment.attachment.fd
        seats = len(seat_table(self._rows.core, ask_who_lives=False))
        return any(has_added(fd, seat) for seat in range(seats))
