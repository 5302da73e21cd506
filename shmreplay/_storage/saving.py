"""`save`: taking a ring's rows while writers go on, and handing them to a checkpoint.

Each slot is read once, whatever it holds by then, so being lapped costs no row. But rows from
different laps do not link up, and episodes would lose their windows. So if writers overtake such a
save, it starts again: it copies the ring to a temporary log at memory speed, newest first. Going
against the writers it meets them once, and the rows on either side of that meeting are one
unbroken stretch. Only such a copy is compressed into a checkpoint, and replaces the old file.
"""

import collections
import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from .. import _core
from .._arguments import HDF5_SUFFIXES, FilePath, brief, file_path, warn_of_suffix
from .._errors import OverrunError
from .._ring.limiter import current
from .._ring.ring import NO_ROW, Ring, Span
from .._ring.steps import StepLayout
from .._shm.interrupts import safe_point
from .._shm.names import Place
from .._shm.room import naming_a_full_disk, require_memory_left
from .._shm.waiting import attempts
from .._values.types import Ids
from .blocks import MAX_ID, Block
from .checkpoint import COMPRESSIONS, write_checkpoint
from .export import BlockReader
from .formats import Past
from .log import Log, write_frame, write_header
from .progress import progress_bar
from .sources import Order

_TOLERATED = 0.02  # the share of rows that may come from another lap
_COPIES = 4  # that are tried
_BUCKETS = 1024


class _Overtaken(Exception):
    pass


def save(ring: Ring, path: FilePath, compression: str | None, progress: bool) -> None:
    path = file_path("path", path)
    if compression not in COMPRESSIONS:
        raise ValueError(f"compression: expected None, 'lzf' or 'gzip', got {brief(compression)}")
    ring.core.join()
    if Place(path).leads_to(ring.segment.attachment.fd):
        raise ValueError(f"path: {path!r} is the buffer itself; save to another file")
    warn_of_suffix(path, "HDF5", HDF5_SUFFIXES)
    job = _Save(ring, path, compression, progress)
    with naming_a_full_disk(f"the checkpoint {path!r}", job.uncompressed_bytes(), path):
        with contextlib.suppress(_Overtaken):
            return job.directly()
        for _ in range(_COPIES):
            if not (strays := job.through_a_log()):
                return None
    raise OverrunError(
        strays,
        f"writers went round the ring faster than it could be copied, {_COPIES} times, so its "
        f"episodes would be in pieces; {path!r} is as it was. Save while the writers pause, or "
        "give the buffer a rate limiter",
    )


class _Laps:
    """Counts the ids that were saved, in buckets of a small part of the capacity."""

    def __init__(self, capacity: int) -> None:
        self._width = -(-capacity // _BUCKETS)
        self._buckets_in_a_lap = -(-capacity // self._width) + 1
        self._counts: collections.Counter[int] = collections.Counter()
        self._capacity, self._oldest = capacity, MAX_ID

    def note(self, block: Block) -> None:
        buckets, counts = np.unique(block.notes["id"] // self._width, return_counts=True)
        self._counts.update(dict(zip(buckets.tolist(), counts.tolist(), strict=True)))

    def note_or_give_up(self, block: Block) -> Block:
        """Writers have overtaken us once we meet a row more than a lap newer than one we have."""
        self.note(block)
        if len(ids := block.notes["id"]):
            self._oldest = min(self._oldest, int(ids.min()))
            if ids.max() - self._oldest > self._capacity * (1 + _TOLERATED / 10):
                raise _Overtaken
        return block

    def strays(self) -> int:
        """The rows beyond the most that the ring could have held at one moment; 0 if few."""
        if not self._counts:
            return 0
        buckets, counts = np.array(sorted(self._counts.items())).T
        before = np.append(0, np.cumsum(counts))
        ends = np.searchsorted(buckets, buckets + self._buckets_in_a_lap)
        strays = int(before[-1] - (before[ends] - before[:-1]).max())
        return strays if strays > _TOLERATED * before[-1] else 0


class _Save:
    def __init__(self, ring: Ring, path: str, compression: str | None, progress: bool) -> None:
        self._ring, self._reader, self._path = ring, BlockReader(ring), path
        self._compression, self._progress = compression, progress
        self._layout = ring.layout.changed(limiter=current(ring.core))
        self._block_rows = self._reader.block_rows()

    def uncompressed_bytes(self) -> int:
        span = self._ring.span()
        return (span.end - span.first) * self._reader.row_bytes()

    def directly(self) -> None:
        """Oldest first, straight into the checkpoint."""
        span, past, layout = self._ring.span(), self._past(), self._ring.layout
        blocks: Iterator[Block]
        blocks = (self._read_all(self._places(span, start)) for start in self._starts(span))
        if isinstance(layout, StepLayout):
            blocks = map(_Laps(layout.capacity).note_or_give_up, blocks)
        self._write(blocks, span.end - span.first, past)

    def through_a_log(self) -> int:
        """Returns 0, or else how many rows were of other laps, and then it has saved nothing."""
        past, laps = self._past(), _Laps(self._ring.layout.capacity)
        with self._temporary_file() as file:
            write_header(file, self._ring.layout)
            for block in filter(len, self._newest_first()):
                laps.note(block)
                write_frame(file, block)
                safe_point()
            if not (strays := laps.strays()):
                order = Order(Log(file.fileno(), "a temporary copy"))
                self._write(order.runs(), order.rows, past)
        return strays

    def _temporary_file(self) -> BinaryIO:
        """In memory if there is ample, since a disk may be slower than the writers."""
        try:
            require_memory_left("a copy", 4 * self.uncompressed_bytes())
        except OSError:
            return tempfile.TemporaryFile(buffering=0, dir=os.path.dirname(self._path))
        return open(_core.memory_file("shmreplay copy"), "r+b", buffering=0)

    def _past(self) -> Past:
        segment, totals = self._ring.segment, self._ring.segment.totals()
        backlog, identity = self._ring.core.backlog(), segment.header.identity.hex()
        return Past(totals["added"], totals["sampled"], backlog, identity)

    def _newest_first(self) -> Iterator[Block]:
        """Slots that are being written are left for last, since waiting would lose the race."""
        span, busy = self._ring.span(), [np.empty(0, np.int64)]
        for start in reversed(self._starts(span)):
            block, left = self._read(self._places(span, start))
            busy.append(left)
            yield block.by_id()
        yield self._read_all(np.concatenate(busy))

    def _starts(self, span: Span) -> range:
        return range(span.first, span.end, self._block_rows)

    def _places(self, span: Span, start: int) -> Ids:
        return np.arange(start, min(start + self._block_rows, span.end))

    def _read(self, places: Ids) -> tuple[Block, Ids]:
        """What the slots of these ids hold, and those of them that are being written."""
        block, capacity = self._reader.read(places, any_lap=True), self._ring.layout.capacity
        if len(block) == len(places):
            return block, places[:0]
        left = places[~np.isin(places % capacity, block.notes["id"] % capacity)]
        return block, left[self._ring.core.occupants(left) != NO_ROW]

    def _read_all(self, places: Ids) -> Block:
        parts = []
        for _ in attempts():
            block, places = self._read(places)
            parts.append(block)
            if not len(places):
                break
            self._ring.core.size()  # which recovers the dead
        return Block.join(parts).by_id()

    def _write(self, blocks: Iterator[Block], total: int, past: Past) -> None:
        with progress_bar(self._progress, "saving", total) as advance:

            def watched() -> Iterator[Block]:
                for block in blocks:
                    yield block
                    advance(len(block))

            write_checkpoint(
                self._path,
                self._layout,
                watched(),
                rows=max(1, min(self._block_rows, total)),
                past=past,
                compression=self._compression,
            )
