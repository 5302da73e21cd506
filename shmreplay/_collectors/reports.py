"""`Reports`: those that have reached the owner, and that it has not asked for yet."""

import collections
import logging
import pickle
from typing import Any

from .channel import MAX_UNREAD_BYTES

MAX_UNREAD = 1_000_000

_log = logging.getLogger("shmreplay")


class Reports:
    """They stay pickled until then, which costs the learner least."""

    def __init__(self) -> None:
        self._unread: collections.deque[bytes] = collections.deque()
        self._bytes = self._dropped = 0

    def add(self, pickled: bytes) -> None:
        self._unread.append(pickled)
        self._bytes += len(pickled)
        while len(self._unread) > 1 and (
            len(self._unread) > MAX_UNREAD or self._bytes > MAX_UNREAD_BYTES
        ):
            self._bytes -= len(self._unread.popleft())
            self._dropped += 1

    def add_all(self, others: "Reports") -> None:
        self._dropped += others._dropped
        for pickled in others._unread:
            self.add(pickled)

    def unpickled(self) -> list[dict[str, Any]]:
        if self._dropped:
            _log.warning("%d old reports were dropped; call reports() more often", self._dropped)
        reports = []
        for pickled in self._unread:
            try:
                reports.append(pickle.loads(pickled))
            except Exception:
                _log.exception("a report cannot be unpickled, and is left out")
        return reports
