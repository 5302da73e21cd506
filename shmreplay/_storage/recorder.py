"""`Recording`: a thread that follows the cursor and copies new rows to a log."""

import errno
import os
import threading
import time
from typing import Any, Self

import numpy as np

from .._arguments import FilePath, file_path, integer, warn_of_suffix
from .._errors import OverrunError
from .._ring.read import RowReader
from .._shm.interrupts import enters, uninterrupted
from . import log
from .atomic import sync_directory
from .blocks import Block, block_rows
from .export import block_reader

_POLL = 0.005
_GRACE = 1.0  # how long later rows wait, for order's sake, on one that is being written
_MOST_WAITING_BLOCKS = 32


class Recording:
    """Made by `record`. `rows` have been written so far, and `missed` were evicted first."""

    def __init__(self, owner: object, reader: RowReader, path: FilePath, limit: int | None) -> None:
        self._owner, self._ring = owner, reader.ring
        self._path = file_path("path", path)
        warn_of_suffix(self._path, "a log")
        self._limit = 2**62 if limit is None else integer("limit", limit, 0, 2**62)
        self._reader, self._block_rows = block_reader(reader), block_rows(reader.ring.layout)
        self._stop = threading.Event()
        self._error: BaseException | None = None
        self._waiting: list[Block] = []  # read, and not yet written
        # Ids that were not there when we looked, and since when. Some were skipped and never come.
        self._awaited, self._since = np.empty(0, np.int64), np.empty(0)
        self.rows = self.missed = 0

    @enters
    def __enter__(self) -> Self:
        self._start = self._next = self._ring.span().end
        self._file = open(self._path, "ab", buffering=0)
        try:
            if self._file.tell():
                raise FileExistsError(
                    errno.EEXIST, "a log is never overwritten; remove it first", self._path
                )
            log.write_header(self._file, self._ring.layout)
        except BaseException:
            self._file.close()
            raise
        self._pid, self._thread = os.getpid(), threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        return self

    @uninterrupted
    def __exit__(self, kind: object, *exception: object) -> None:
        if os.getpid() != self._pid:
            return
        self._stop.set()
        self._thread.join()
        if kind is None and (self._error or self.missed):
            raise self._error or OverrunError(self.missed)

    def _follow(self) -> None:
        try:
            with self._file:
                while self.rows < self._limit:
                    stopping = self._stop.is_set()
                    self._catch_up(stopping)
                    if stopping:
                        break
                    self._stop.wait(_POLL)
                os.fsync(self._file.fileno())
            sync_directory(self._path)
        except BaseException as error:
            self._error = error

    def _catch_up(self, stopping: bool) -> None:
        end = self._ring.span().end
        while self.rows < self._limit:
            self._look_again()
            if self._next < end:
                self._read_on(end)
            self._flush(everything=stopping and self._next >= end)
            if self._next >= end:
                return

    def _oldest(self) -> int:
        span = self._ring.span()
        return max(span.first, span.evicted)

    def _take(self, ids: Any) -> Any:
        """Reads these rows, and returns which of them were there."""
        block = self._reader.read(ids)
        self._waiting += filter(len, [block, *self._reader.lead_in(block, self._start)])
        return np.isin(ids, block.notes["id"])

    def _look_again(self) -> None:
        if not len(self._awaited):
            return
        expired = self._awaited < self._oldest()
        arrived = self._ring.core.stamps(self._awaited) != 0
        if arrived.any():
            self.missed += int((~self._take(self._awaited[arrived])).sum())
        never_skipped = self._awaited >= self._ring.span().gaps_end
        self.missed += int((expired & ~arrived & never_skipped).sum())
        still = ~expired & ~arrived
        self._awaited, self._since = self._awaited[still], self._since[still]

    def _read_on(self, end: int) -> None:
        start = min(max(self._next, self._oldest()), end)
        self.missed += start - self._next
        self._next = min(start + self._block_rows, end)
        ids = np.arange(start, self._next)
        absent = ids[~self._take(ids)]
        evicted = absent < self._oldest()
        self.missed += int(evicted.sum())
        self._awaited = np.append(self._awaited, absent[~evicted])
        self._since = np.append(self._since, np.full((~evicted).sum(), time.monotonic()))

    def _flush(self, everything: bool) -> None:
        recent = self._awaited[self._since > time.monotonic() - _GRACE]
        room = sum(map(len, self._waiting)) < self._block_rows * _MOST_WAITING_BLOCKS
        below = recent.min() if len(recent) and room and not everything else self._next
        if not any(block.notes["id"].min() < below for block in self._waiting):
            return
        block = Block.join(self._waiting).by_id()
        ready = int(np.searchsorted(block.notes["id"], below))
        self._waiting = [block[ready:]] if ready < len(block) else []
        up_to_limit = int(np.searchsorted(np.cumsum(block.steps()), self._limit - self.rows)) + 1
        ready = min(ready, up_to_limit)
        for start in range(0, ready, self._block_rows):
            log.write_frame(self._file, block[start : min(ready, start + self._block_rows)])
        self.rows += int(block.steps()[:ready].sum())
