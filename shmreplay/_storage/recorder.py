"""`Recording`: a thread that follows the cursor and copies new rows to a log."""

import contextlib
import errno
import os
import threading
from contextlib import AbstractContextManager
from typing import Self

import numpy as np

from .. import _core
from .._arguments import FilePath, file_path, integer, warn_of_suffix
from .._errors import OverrunError
from .._ring.follower import Follower
from .._ring.limiter import current
from .._ring.ring import Ring
from .._shm.interrupts import opens, uninterrupted
from .._shm.room import naming_a_full_disk
from .._values.types import Ids
from . import log
from .atomic import sync_directory
from .blocks import BLOCK_BYTES, MAX_ID, Block
from .export import BlockReader

_POLL = 0.005
_GRACE = 1.0  # how long later rows wait, for order's sake, on one that is being written
_MOST_WAITING_BLOCKS = 32


class Recording:
    """Made by `record`. `rows` have been written so far, and `missed` were evicted first."""

    def __init__(self, owner: object, ring: Ring, path: FilePath, limit: int | None) -> None:
        self._owner, self._ring = owner, ring
        self._path = file_path("path", path)
        warn_of_suffix(self._path, "a log")
        self._limit = 2**62 if limit is None else integer("limit", limit, 0, 2**62)
        self._reader = BlockReader(ring)
        self._block_rows = self._reader.block_rows()
        self._stop = threading.Event()
        self._error: BaseException | None = None
        self._waiting: list[Block] = []  # read, and not yet written
        self._evicted = 0  # rows that the follower saw, and that were gone when we read them
        self.rows = self.missed = 0

    @opens
    def __enter__(self) -> Self:
        self._follower = Follower(self._ring)
        self._file = open(self._path, "ab", buffering=0)
        if self._file.tell():
            self._file.close()
            raise FileExistsError(
                errno.EEXIST, "a log is never overwritten; remove it first", self._path
            )
        attachment, layout = self._ring.segment.attachment, self._ring.layout
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._follow, name="shmreplay log", daemon=True)
        with contextlib.ExitStack() as undo:
            undo.callback(self._remove_file)
            undo.enter_context(self._file)
            with self._naming_a_full_disk():
                log.write_header(self._file, layout.changed(limiter=current(self._ring.core)))
            attachment.count_lock(_core.LOG_BYTE, 1)
            undo.callback(attachment.count_lock, _core.LOG_BYTE, -1)
            self._thread.start()
            undo.pop_all()
        return self

    def _remove_file(self) -> None:
        """Of a recording that never began. It would be in the next one's way."""
        if os.path.isfile(self._path):
            os.unlink(self._path)

    def _give_up(self) -> None:
        self.__exit__(KeyboardInterrupt)
        self._remove_file()

    def _naming_a_full_disk(self) -> AbstractContextManager[None]:
        what = f"the next part of the log {self._path!r}"
        return naming_a_full_disk(what, self._block_rows * self._reader.row_bytes(), self._path)

    @uninterrupted
    def __exit__(self, kind: object, *exception: object) -> None:
        if os.getpid() != self._pid:
            return
        self._stop.set()
        self._thread.join()
        if self._ring.segment.attachment.is_given_up:
            self._remove_file()
        elif kind is None and (self._error or self.missed):
            raise self._error or OverrunError(self.missed)

    def _follow(self) -> None:
        try:
            with self._naming_a_full_disk(), self._file:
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
        finally:
            self._ring.segment.attachment.count_lock(_core.LOG_BYTE, -1)

    def _catch_up(self, stopping: bool) -> None:
        end, follower = self._ring.span().end, self._follower
        self._block_rows = self._reader.block_rows()
        while self.rows < self._limit:
            if len(ids := follower.arrivals(end, self._block_rows)):
                for part in self._reader.in_blocks(ids):
                    self._copy(part)
            self.missed = follower.missed + self._evicted
            self._flush(everything=stopping and follower.next >= end)
            if follower.next >= end:
                return

    def _copy(self, ids: Ids) -> None:
        self._flush(everything=False, below=int(ids[0]))
        block = self._reader.read(ids)
        self._waiting += filter(len, [block, *self._reader.lead_in(block, self._follower.start)])
        self._evicted += len(ids) - len(block)

    def _flush(self, everything: bool, below: int = MAX_ID) -> None:
        room = sum(map(len, self._waiting)) < self._block_rows * _MOST_WAITING_BLOCKS
        most_bytes = BLOCK_BYTES * _MOST_WAITING_BLOCKS
        room = room and sum(map(Block.bytes_of_any_length, self._waiting)) < most_bytes
        below = min(below, self._follower.first_awaited(_GRACE if room and not everything else 0))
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
