"""`Follower`: which rows have been committed since it last looked. Readers and logs use one.

Rows are committed in any order, and some ids never are: their slot was held, or their writer died.
So an id that is absent is passed over, and looked at again until its slot has come round.
"""

import time

import numpy as np

from .._values.types import Array, Ids
from .ring import BEING_WRITTEN, REMOVED, Ring

Position = tuple[int, int, Ids, Array]


class Follower:
    def __init__(self, ring: Ring, *, from_oldest: bool = False) -> None:
        self._ring = ring
        # The first id that has not been looked at.
        self.start = self.next = self._oldest() if from_oldest else ring.span().end
        self.missed = 0  # ids that were evicted before they were seen
        self._awaited: Ids = np.empty(0, np.int64)
        if from_oldest and ring.span().gaps_end > self.start:  # writers stepped over older rows
            stored = ring.stored_ids()
            self._awaited = stored[stored < self.start]
        self._since = np.zeros(len(self._awaited))

    def arrivals(self, end: int, most: int) -> Ids:
        """Ascending, from the awaited ids and up to `most` new ones below `end`.

        No row arrives before an earlier one of its writer.
        """
        start = min(max(self.next, self._oldest()), max(end, self.next))
        overtaken_by = start - self.next
        self.missed += overtaken_by
        self.next = max(start, min(start + most, end))
        ids = np.concatenate([self._awaited, np.arange(start, self.next)])
        oldest = self._oldest()  # first, so that a row which is committed late is not given up
        # Newest first: if a row is there, its writer's earlier ones were there before.
        occupants = self._ring.core.occupants(ids[::-1].copy())[::-1]
        arrived = occupants == ids
        if len(self._awaited) or not arrived.all():
            expired = (ids < oldest) & (occupants != BEING_WRITTEN) | (occupants > ids)
            absent = ~arrived & (occupants != REMOVED)
            self._await(ids, absent & ~expired, absent & expired, kept_up=not overtaken_by)
        found: Ids = ids[arrived]
        return found

    def position(self) -> Position:
        """It changes no array that it has, so none need be copied."""
        return self.next, self.missed, self._awaited, self._since

    def go_back_to(self, position: Position) -> None:
        self.next, self.missed, self._awaited, self._since = position

    def skip_half(self) -> None:
        """Gives up the older half of what it has not seen."""
        target = (max(self.next, self._oldest()) + self._ring.span().end) // 2
        self.missed += max(0, target - self.next) + len(self._awaited)
        self.next = max(self.next, target)
        self._awaited, self._since = self._awaited[:0], self._since[:0]

    def first_awaited(self, seconds: float) -> int:
        """The least id that may still come and has been awaited for less than so long."""
        recent = self._awaited[self._since > time.monotonic() - seconds]
        return int(recent[0]) if len(recent) else self.next

    def _oldest(self) -> int:
        span = self._ring.span()
        return max(span.first, span.evicted)

    def _await(self, ids: Ids, still: Array, lost: Array, *, kept_up: bool) -> None:
        old = len(self._awaited)
        if kept_up:  # or else its row may have come and gone since we last looked
            # An id that we awaited in vain was skipped, if any from there on was.
            lost[:old] &= self._awaited >= self._ring.span().gaps_end
        self.missed += int(lost.sum())
        since = np.append(self._since, np.full(len(ids) - old, time.monotonic()))
        self._awaited, self._since = ids[still], since[still]
