"""Opening our own files of rows, and reading any file in the order of its ids."""

import contextlib
import os
import stat
from collections.abc import Iterator

import numpy as np

from .._errors import FormatError
from .._ring.steps import StepLayout
from .._shm.exiting import file_work
from .._shm.header import MAGIC
from .._shm.interrupts import safe_point
from .._values.types import Ids
from . import log
from .blocks import MAX_ID, Block
from .formats import Past, RowFile


def holds_episodes(file: str) -> bool:
    """Whether it is a checkpoint or a log of a `TrajectoryBuffer`."""
    with contextlib.ExitStack() as stack:
        source = open_ours(stack, file)
        return source is not None and isinstance(source.layout, StepLayout)


def past_in(file: str) -> Past | None:
    """None unless it is a checkpoint."""
    with contextlib.ExitStack() as stack:
        source = open_ours(stack, file)
        return source.past if source else None


def described(path: str) -> str:
    return f"{'folder' if os.path.isdir(path) else 'file'} {path!r}"


def open_ours(stack: contextlib.ExitStack, path: str) -> RowFile | None:
    """A log or a checkpoint."""
    what, mode = described(path), os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        return None
    if not stat.S_ISREG(mode):
        raise FormatError(f"{what} is not a regular file")
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    start = os.pread(file.fileno(), 8, 0)
    if start == MAGIC:
        raise FormatError(f"{what} is a file-backed buffer; use open() instead")
    if start == log.MAGIC:
        return log.Log(file.fileno(), what)
    with file_work():
        import h5py

        from . import checkpoint, hdf5

        if start.startswith(b"PK") or not h5py.is_hdf5(path):
            return None
        root = hdf5.open_for_reading(path, what, rdcc_nbytes=0)  # blocks are whole chunks
        stack.callback(hdf5.close, root)
        with hdf5.reading(what):
            if checkpoint.GROUP in list(root):
                return checkpoint.Checkpoint(root, what)
        hdf5.close(root)
    return None


class RowsById:
    """A file's rows by id, as runs of consecutive ids that lie side by side in one block.

    Files are almost in order, so this takes little memory however many rows they hold.
    """

    def __init__(self, source: RowFile, newest: int | None = None) -> None:
        self._source = source
        self._last: tuple[int, Block] | None = None
        runs = [np.empty((4, 0), np.int64)]
        for block in range(len(source.bounds) - 1):
            safe_point()
            ids = source.ids(block)
            starts = np.flatnonzero(np.diff(ids, prepend=ids[:1]) != 1)
            lengths = np.diff(starts, append=len(ids))
            runs.append(np.array([ids[starts], lengths, starts, np.full_like(starts, block)]))
        table = np.concatenate(runs, axis=1)
        first, length, start, block_of = table[:, np.argsort(table[0], kind="stable")]
        if ((first < 0) | (first > MAX_ID)).any() or (first[1:] < (first + length)[:-1]).any():
            raise FormatError(f"{source.what} is damaged: its ids repeat or are out of range")
        excess = 0 if newest is None else length.sum() - newest
        skipped = np.clip(excess - (np.cumsum(length) - length), 0, length)
        kept = skipped < length
        self._first: Ids = (first + skipped)[kept]
        self._length: Ids = (length - skipped)[kept]
        self._start, self._block = (start + skipped)[kept], block_of[kept]
        self.rows = int(self._length.sum())
        self.end = int((self._first + self._length).max(initial=0))
        self.first = int(self._first.min(initial=self.end))

    def fits(self, capacity: int) -> bool:
        """Whether every row has a slot of its own, under its own id, in a ring of this capacity."""
        order = np.argsort(self._first % capacity)
        starts, lengths = self._first[order] % capacity, self._length[order]
        return bool((starts + lengths <= np.append(starts[1:], starts[:1] + capacity)).all())

    def join_across_gaps(self) -> None:
        """Removals leave many short runs. From here on a run's ids only ascend. After `fits`."""
        ends = self._start + self._length
        goes_on = (self._block[1:] == self._block[:-1]) & (self._start[1:] == ends[:-1])
        if goes_on.any():
            firsts = np.flatnonzero(np.append(True, ~goes_on))
            self._length = np.add.reduceat(self._length, firsts)
            self._start, self._block = self._start[firsts], self._block[firsts]

    def __len__(self) -> int:
        return len(self._block)

    def runs(self) -> Iterator[Block]:
        return map(self.run, range(len(self)))

    def run(self, number: int) -> Block:
        safe_point()
        block, start = self._block.item(number), self._start.item(number)
        if self._last is None or self._last[0] != block:
            self._last = None  # so that two are never in memory
            self._last = block, self._source.read(block)
        run = self._last[1][start : start + self._length.item(number)]
        if number == len(self) - 1:
            self._last = None
        return run
