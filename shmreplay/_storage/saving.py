"""`save`: taking a ring's rows while writers go on, and handing them to a checkpoint.

Each slot is read once, whatever it holds by then, so being lapped costs no row. But rows from
different laps do not link up, and episodes would lose their windows. So if writers overtake such a
save, it starts again: it copies the ring to a temporary log at memory speed, newest first. Going
against the writers it meets them once, and the rows on either side of that meeting are one
unbroken stretch. Only then are they compressed.
"""

import collections
import errno
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from .._arguments import HDF5_SUFFIXES, FilePath, brief, file_path, warn_of_suffix
from .._ring.read import RowReader
from .._ring.ring import NO_ROW, Span
from .._ring.steps import StepLayout
from .._shm.interrupts import safe_point
from .._shm.names import Place
from .._shm.seats import totals
from .._shm.waiting import attempts
from .._values.types import Ids
from .blocks import MAX_ID, Block, block_rows
from .checkpoint import COMPRESSIONS, write_checkpoint
from .export import block_reader
from .log import Log, write_frame, write_header
from .progress import progress_bar
from .sources import Order

_TOLERATED = 0.02  # the share of rows that may come from another lap
_BUCKETS = 1024


class _Overtaken(Exception):
    pass


def save(reader: RowReader, path: FilePath, compression: str | None, progress: bool) -> None:
    path, ring = file_path("path", path), reader.ring
    if compression not in COMPRESSIONS:
        raise ValueError(f"compression: expected None, 'lzf' or 'gzip', got {brief(compression)}")
    ring.core.join()
    if Place(path).leads_to(ring.segment.attachment.fd):
        raise ValueError(f"path: {path!r} is the buffer itself; save to another file")
    warn_of_suffix(path, "HDF5", HDF5_SUFFIXES)
    job = _Save(reader, path, compression, progress)
    if not isinstance(ring.layout, StepLayout):
        job.directly(lambda _: None)
        return
    capacity = ring.layout.capacity
    try:
        job.directly((laps := _Laps(capacity)).note_or_give_up)
    except _Overtaken:
        try:
            job.through_a_log((laps := _Laps(capacity)).note)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            job.directly((laps := _Laps(capacity)).note)  # the compressed rows alone may fit
    if (share := laps.share_of_one()) < 1 - _TOLERATED:
        warnings.warn(
            f"writers lapped the save to {path!r}: only {share:.0%} of its rows are one unbroken "
            "stretch, so long windows are lost; raise the capacity, or pause the writers",
            RuntimeWarning,
            stacklevel=3,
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

    def note_or_give_up(self, block: Block) -> None:
        """Writers have overtaken us once we meet a row more than a lap newer than one we have."""
        self.note(block)
        if len(ids := block.notes["id"]):
            self._oldest = min(self._oldest, int(ids.min()))
            if ids.max() - self._oldest > self._capacity * (1 + _TOLERATED / 10):
                raise _Overtaken

    def share_of_one(self) -> float:
        """The largest share of them that the ring could have held at one moment."""
        if not self._counts:
            return 1.0
        buckets, counts = np.array(sorted(self._counts.items())).T
        before = np.append(0, np.cumsum(counts))
        ends = np.searchsorted(buckets, buckets + self._buckets_in_a_lap)
        return float((before[ends] - before[:-1]).max() / before[-1])


class _Save:
    def __init__(
        self, reader: RowReader, path: str, compression: str | None, progress: bool
    ) -> None:
        self._ring, self._reader, self._path = reader.ring, block_reader(reader), path
        self._compression, self._progress = compression, progress
        self._block_rows = block_rows(reader.ring.layout)

    def directly(self, watch: Callable[[Block], None]) -> None:
        """Oldest first, straight into the checkpoint."""
        span, counts = self._ring.span(), totals(self._ring.segment)
        blocks = (self._read_all(self._places(span, start)) for start in self._starts(span))
        self._write(blocks, span.end - span.first, counts, watch)

    def through_a_log(self, watch: Callable[[Block], None]) -> None:
        layout, counts = self._ring.layout, totals(self._ring.segment)
        with tempfile.TemporaryFile(buffering=0, dir=os.path.dirname(self._path)) as file:
            write_header(file, layout)
            for block in filter(len, self._newest_first()):
                write_frame(file, block)
                safe_point()
            order = Order(Log(file.fileno(), "a temporary copy"))
            self._write(order.runs(), order.rows, counts, watch)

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

    def _write(
        self,
        blocks: Iterator[Block],
        total: int,
        counts: Mapping[str, int],
        watch: Callable[[Block], None],
    ) -> None:
        with progress_bar(self._progress, "saving", total) as advance:

            def watched() -> Iterator[Block]:
                for block in blocks:
                    watch(block)
                    yield block
                    advance(len(block))

            rows = max(1, min(self._block_rows, total))
            write_checkpoint(
                self._path,
                self._ring.layout,
                watched(),
                rows=rows,
                counts=counts,
                compression=self._compression,
            )
