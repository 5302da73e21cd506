"""`save`: taking a ring's rows while writers go on, and handing them to a checkpoint.

Each slot is read once, whatever it holds by then, so being lapped costs no row. A buffer that is
out of memory empties slots instead, and for each such row the save takes one that has come since.

But rows from different times do not link up, and episodes would lose their windows. So if writers
overtake such a save, it starts again: it copies the ring to a temporary log at memory speed, newest
first. Going against the writers it meets them once, and the rows on either side of that meeting are
one unbroken stretch. Only such a copy is compressed into a checkpoint, and replaces the old file.
"""

import collections
import os
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from .. import _core
from .._arguments import HDF5_SUFFIXES, FilePath, brief, file_path, warn_of_suffix
from .._errors import OverrunError
from .._ring.limiter import current
from .._ring.ring import NO_ROW, REMOVED, Ring, Span
from .._ring.steps import StepLayout
from .._shm.interrupts import safe_point
from .._shm.names import Place
from .._shm.room import naming_a_full_disk, require_memory_left
from .._shm.waiting import read_attempts
from .._values.state import snapshot
from .._values.types import Ids
from .blocks import MAX_ID, Block
from .checkpoint import COMPRESSIONS, write_checkpoint
from .export import BlockReader
from .formats import Past
from .log import Log, write_frame, write_header
from .progress import progress_bar
from .sources import RowsById
from .state import StoredState

_TOLERATED = 0.02  # the share of rows that may be missing, or come from another lap
_COPIES = 4  # that are tried
_BUCKETS = 1024


class _Overtaken(Exception):
    """Writers were too quick for this try. Its argument counts the rows that they cost."""


def save(ring: Ring, path: FilePath, compression: str | None, progress: bool, state: Any) -> None:
    path = file_path("path", path)
    if compression not in COMPRESSIONS:
        raise ValueError(f"compression: expected None, 'lzf' or 'gzip', got {brief(compression)}")
    ring.core.join()
    if Place(path).leads_to(ring.segment.attachment.fd):
        raise ValueError(f"path: {path!r} is the buffer itself; save to another file")
    warn_of_suffix(path, "HDF5", HDF5_SUFFIXES)
    stored = None if state is None else StoredState(snapshot(state))
    job = _Save(ring, path, compression, progress, stored)
    needed = job.uncompressed_bytes() + (stored.nbytes if stored else 0)
    with naming_a_full_disk(f"the checkpoint {path!r}", needed, path):
        for way in job.directly, *[job.through_a_log] * _COPIES:
            try:
                return way()
            except _Overtaken as overtaken:
                (missed,) = overtaken.args
    raise OverrunError(
        missed,
        f"writers replaced rows faster than they could be copied, {_COPIES} times, so rows would "
        f"be missing or episodes in pieces; {path!r} is as it was. Save while the writers pause, "
        "or give the buffer a rate limiter",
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
                raise _Overtaken(len(ids))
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


class _Reading:
    """One try's way through the ring."""

    def __init__(self, ring: Ring, reader: BlockReader) -> None:
        self._ring, self._reader, self._block_rows = ring, reader, reader.block_rows()
        self._span = span = ring.span()
        self.rows = span.end - span.first
        self._is_linked = isinstance(ring.layout, StepLayout)
        self._taken, self._newest = 0, span.end - 1
        self._evicted = 0  # rows that went before we came to them
        self._holes = 0  # those among them that lay between rows which we have

    def oldest_first(self) -> Iterator[Block]:
        for places in self._parts():
            evicted, had_any = self._evicted, bool(self._taken)
            yield self._read_all(places)
            self._note_holes((self._evicted - evicted) * had_any)
        yield from self._newer_rows()

    def newest_first(self) -> Iterator[Block]:
        """Slots that are being written are left for last, since waiting would lose the race."""
        busy = [np.empty(0, np.int64)]
        for places in self._parts(-1):
            block, left = self._read(places)
            busy.append(left)
            yield block.by_id()
        yield self._read_all(np.concatenate(busy))
        yield from self._newer_rows()

    def _parts(self, direction: int = 1) -> Iterator[Ids]:
        first, end = self._span[:2]
        for start in range(first, end, self._block_rows)[::direction]:
            places = np.arange(start, min(start + self._block_rows, end))
            yield from self._reader.in_blocks(places)[::direction]

    def _newer_rows(self) -> Iterator[Block]:
        """In place of those that were evicted, until we have as many as the ring has."""
        at, in_vain = self._newest + 1, 0
        while (missing := self._missing(span := self._ring.span())) > 0:
            if at >= span.end or in_vain > _COPIES:
                if missing > 1 + _TOLERATED * self.rows:
                    raise _Overtaken(missing)
                return
            if (oldest := max(span.first, span.evicted)) > at:  # get a little ahead of the writers
                start = min(oldest + ((span.end - oldest) << in_vain) // 64, span.end - 1)
                self._note_holes(start - at)
                at = start
            ids = np.arange(at, min(at + min(missing, self._block_rows), span.end))
            block = self._reader.read(ids := self._reader.in_blocks(ids)[0])
            removed = np.count_nonzero(self._ring.were_removed(ids))
            self._note_holes(max(0, len(ids) - len(block) - int(removed)))
            self._taken, self._evicted = self._taken + len(block), self._evicted - len(block)
            at, in_vain = int(ids[-1]) + 1, 0 if len(block) or removed else in_vain + 1
            yield block

    def _missing(self, span: Span) -> int:
        return min(self._evicted, span.end - max(span.first, span.evicted) - self._taken)

    def _note_holes(self, rows: int) -> None:
        self._holes += rows
        if self._is_linked and self._holes > _TOLERATED * self.rows:
            raise _Overtaken(self._holes)

    def _read(self, places: Ids) -> tuple[Block, Ids]:
        """What the slots of these ids hold, and those of them that are being written."""
        block, capacity = self._reader.read(places, any_lap=True), self._ring.layout.capacity
        self._taken += len(block)
        self._newest = int(block.notes["id"].max(initial=self._newest))
        if len(block) == len(places):
            return block, places[:0]
        left = places[~np.isin(places % capacity, block.notes["id"] % capacity)]
        occupants = self._ring.core.occupants(left)
        is_busy = (occupants != NO_ROW) & (occupants != REMOVED)
        was_evicted = (left >= self._span.evicted) & (left < self._ring.span().evicted)
        was_evicted &= occupants != REMOVED
        self._evicted += int(np.count_nonzero(was_evicted & ~is_busy))
        return block, left[is_busy]

    def _read_all(self, places: Ids) -> Block:
        parts = []
        for _ in read_attempts(self._ring.core):
            block, places = self._read(places)
            parts.append(block)
            if not len(places):
                break
            self._ring.core.size()  # which recovers the dead
        return Block.join(parts).by_id()


class _Save:
    def __init__(
        self,
        ring: Ring,
        path: str,
        compression: str | None,
        progress: bool,
        state: StoredState | None,
    ) -> None:
        self._ring, self._reader, self._path = ring, BlockReader(ring), path
        self._compression, self._progress, self._state = compression, progress, state
        self._layout = ring.layout.changed(limiter=current(ring.core))
        self._is_linked = isinstance(ring.layout, StepLayout)

    def uncompressed_bytes(self) -> int:
        span = self._ring.span()
        return (span.end - span.first) * self._reader.row_bytes()

    def directly(self) -> None:
        """Oldest first, straight into the checkpoint."""
        reading, past = _Reading(self._ring, self._reader), self._past()
        blocks = reading.oldest_first()
        if self._is_linked:
            blocks = map(_Laps(self._layout.capacity).note_or_give_up, blocks)
        self._write(blocks, reading.rows, past)

    def through_a_log(self) -> None:
        past, laps = self._past(), _Laps(self._layout.capacity)
        with self._temporary_file() as file:
            write_header(file, self._ring.layout)
            for block in filter(len, _Reading(self._ring, self._reader).newest_first()):
                laps.note(block)
                write_frame(file, block)
                safe_point()
            if self._is_linked and (strays := laps.strays()):
                raise _Overtaken(strays)
            order = RowsById(Log(file.fileno(), "a temporary copy"))
            order.join_across_gaps()
            self._write(order.runs(), order.rows, past)

    def _temporary_file(self) -> BinaryIO:
        """In memory if there is ample, since a disk may be slower than the writers."""
        try:
            require_memory_left("a copy", 4 * self.uncompressed_bytes())
        except OSError:
            return tempfile.TemporaryFile(buffering=0, dir=os.path.dirname(self._path))
        return open(_core.memory_file("shmreplay copy"), "r+b", buffering=0)

    def _past(self) -> Past:
        core, segment = self._ring.core, self._ring.segment
        imported, totals = core.imported(), segment.totals()
        return Past(
            added=totals["added"],
            sampled=totals["sampled"],
            backlog=core.backlog(),
            identity=segment.header.identity.hex(),
            store_bytes=core.store_totals()[0],
            next_id=self._ring.end() if core.removals() or not core.size() else 0,
            refuses_rows=core.refuses_rows(),
            imported=imported,
        )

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
                rows=max(1, min(self._reader.block_rows(), total)),
                past=past,
                compression=self._compression,
                state=self._state,
            )
