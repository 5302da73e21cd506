"""`Ring`: one handle's view of a ring; and `RingHandle`, the base of each public class over one."""

import os
import threading
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._arguments import require_memory
from .._errors import FormatError, InvariantError
from .._shm.handle import Handle
from .._shm.header import HISTORY
from .._shm.interrupts import uninterrupted
from .._shm.segment import Segment
from .._shm.waiting import read_attempts
from .._values.types import Array, Ids
from .layout import RingLayout
from .plan import Arrays, Plan
from .room import Room

NO_ROW, BEING_WRITTEN, REMOVED = -1, -2, -3  # what the core's `occupants` gives instead of an id


class Span(NamedTuple):
    """The ids whose slots cover every stored row are `first` up to `end`."""

    first: int
    end: int
    gaps_end: int  # no id from here on was skipped
    evicted: int  # rows below have been removed to make room in a store


class Ring:
    def __init__(self, segment: Segment) -> None:
        assert isinstance(segment.core, _core.Ring) and isinstance(segment.blueprint, RingLayout)
        self.segment, self.core, self.layout = segment, segment.core, segment.blueprint
        if self.layout.is_outdated:
            raise FormatError(f"{segment.attachment.place} has yet to be upgraded; open it again")
        has_jpegs = any(column.images for column in self.layout.columns.values())
        # Beside decoding a JPEG, huge pages gain nothing.
        self.room = Room(segment, self.core, in_small_steps=has_jpegs)
        self.core.wait_with(self.room.wait)
        self.updaters: dict[tuple[str, ...], Any] = {}  # see update.py
        self.holders: list[tuple[int, int]] = []  # `this_thread` of each view that is open

    def this_thread(self) -> tuple[int, int]:
        """A forked child's is another, since holds stay with the parent."""
        return self.segment.attachment.forks, threading.get_ident()

    def is_held_by_this_thread(self) -> bool:
        return self.this_thread() in self.holders

    def is_recorded(self) -> bool:
        """Whether any process is writing a log of it."""
        return _core.byte_is_locked(self.segment.attachment.fd, _core.LOG_BYTE)

    def span(self) -> Span:
        return Span._make(self.core.span())

    def end(self) -> int:
        return self.span().end

    @uninterrupted
    def clear(self) -> None:
        self.core.clear()
        self.core.refuse_rows(False)
        HISTORY.write(self.segment.attachment.fd, os.urandom(HISTORY.size))

    def stored_ids(self) -> Ids:
        """Oldest first. It costs a pass over the ring."""
        span = self.span()
        ids = self.core.occupants(np.arange(span.first, span.end))
        return np.sort(ids[ids >= 0], kind="stable")  # nearly sorted already, which this sort likes

    def were_removed(self, ids: Ids) -> Array:
        """As far as their slots still tell."""
        flags: Array = self.core.occupants(ids) == REMOVED
        return flags

    def readable_ids(self) -> Ids:
        """Of the rows or steps that count in its length, oldest first."""
        (ids := self.core.readable_ids(self.layout.frame_stack)).sort(kind="stable")
        return ids

    def read(
        self, plan: Plan, ids: Ids, *, any_lap: bool = False, gaps: tuple[int, int] | None = None
    ) -> Arrays:
        """The windows at these ids; with `any_lap`, at whatever rows their slots hold.

        Pairs need their `gaps`, the least and the most. Where there is no window, the id is the
        complement of the core's obstacle, and so negative. Weights are 1, and probabilities 0.
        """
        require_memory("the number of rows", len(ids), plan.position_bytes)
        return self.read_into(plan, plan.allocate(len(ids)), ids, any_lap, gaps)[0]

    def read_into(
        self, plan: Plan, arrays: Arrays, ids: Ids, any_lap: bool, gaps: tuple[int, int] | None
    ) -> tuple[Arrays, bool]:
        """As `read`, for the positions that have no id yet. Also says whether all are filled."""
        busy = self.core.read(plan.core, arrays, ids, any_lap, gaps)
        if plan.is_direct and not busy:
            return arrays, busy is None
        fetched = plan.nothing_fetched()
        for attempt in read_attempts(self.core):
            if attempt:
                busy = self.core.read(plan.core, arrays, ids, any_lap, gaps)
            while fetched and not self.core.fetch(plan.core, arrays, fetched):
                busy = True
            if not busy:
                break
            self.core.size()  # which recovers the dead
        return plan.completed(arrays, fetched), busy is None


class RingHandle(Handle):
    def _open(self) -> None:
        self._ring = Ring(self._segment)
        self._core, self._layout = self._ring.core, self._ring.layout

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._layout.capacity

    @property
    def fields(self) -> dict[str, Any]:
        """The schema: a `Field` for each name, nested as it was given."""
        return self._layout.schema.tree()

    def __len__(self) -> int:
        return self._core.size()

    def _fill(self) -> str:
        return f"{self._core.glance():,} / {self.capacity:,}"

    def stats(self) -> dict[str, int]:
        """Counts over all processes, past and present.

        `size`, `capacity`, `added`, `sampled`, `updated` and `stale_updates` (priorities applied
        and dropped), `recovered` (slots taken back from the dead), `processes` and `handles`;
        `nbytes` (the memory that it has), `used_bytes` (less the free room for compressed fields
        and those of any length), and `evicted_early` (rows that went because those had none).
        """
        self._core.join()
        return {"size": len(self), "capacity": self.capacity, **self._segment.totals()}

    def check(self) -> None:
        """Verify a buffer that nobody is changing, or raise `InvariantError` naming the fault."""
        if broken := self._core.check():
            invariant, slot = broken
            where = f" at slot {slot}" if slot >= 0 else ""
            raise InvariantError(f"buffer {self.name!r} breaks an invariant{where}: {invariant}")
