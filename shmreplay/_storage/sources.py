"""Opening any file of rows, and reading it in the order of its ids."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arguments import file_path
from .._errors import FormatError
from .._ring.layout import RingLayout
from .._ring.steps import StepLayout
from .._shm.exiting import file_work
from .._shm.header import MAGIC
from .._shm.interrupts import safe_point
from .._values.types import Ids
from . import log
from .blocks import MAX_ID, Block
from .formats import Source


@contextlib.contextmanager
def open_source(path: Any, kind: type[RingLayout] | None = None) -> Iterator[Source]:
    """Recognises the format by its content. `kind` is the layout that it must have."""
    path = file_path("path", path)
    what, status = f"file {path!r}", os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(f"{what} is not a regular file")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(path, "rb"))
        start = os.pread(file.fileno(), 8, 0)
        if start == MAGIC:
            raise FormatError(f"{what} is a file-backed buffer; use open() instead")
        if start == log.MAGIC:
            source: Source = log.Log(file.fileno(), what)
        else:
            with file_work():
                source = _open_with_libraries(stack, file, start, status.st_size, what, kind)
        if kind not in (None, type(source.layout)):
            raise FormatError(f"{what} holds a {source.layout.kind}; use {source.layout.kind}.load")
        yield source


def holds_episodes(file: str) -> bool:
    with open_source(file) as source:
        return isinstance(source.layout, StepLayout)


def _open_with_libraries(
    stack: contextlib.ExitStack,
    file: Any,
    start: bytes,
    size: int,
    what: str,
    kind: type[RingLayout] | None,
) -> Source:
    import h5py

    from . import checkpoint, d4rl, datasets, hdf5

    if start.startswith(b"PK"):
        arrays = datasets.npz_arrays(file, size, what)
    elif h5py.is_hdf5(file.name):
        with hdf5.reading(what):
            stack.callback(
                hdf5.close, root := h5py.File(file.name, "r", locking=False, rdcc_nbytes=0)
            )
            if checkpoint.GROUP in list(root):
                return checkpoint.Checkpoint(root, what)
            root.close()  # other people's chunks are not our blocks, so they need the cache
            stack.callback(hdf5.close, root := h5py.File(file.name, "r", locking=False))
            arrays = datasets.hdf5_arrays(root, what)
    elif size < 8:
        raise FormatError(f"{what} is cut short: it has {size} bytes")
    else:
        raise FormatError(f"{what} is not a checkpoint, a log, an HDF5 file or an .npz file")
    source = datasets.Plain(arrays, what)
    return d4rl.Episodes(source) if kind is StepLayout else source


class Order:
    """A file's rows by id, as runs of consecutive ids that lie side by side in one block.

    Files are almost in order, so this takes little memory however many rows they hold.
    """

    def __init__(self, source: Source, newest: int | None = None) -> None:
        self._source = source
        runs = [np.empty((4, 0), np.int64)]
        for block in range(len(source.bounds) - 1):
            safe_point()
            ids = source.ids(block)
            starts = np.flatnonzero(np.diff(ids, prepend=ids[:1]) != 1)
            runs.append(
                np.array(
                    [ids[starts], np.diff(starts, append=len(ids)), starts, 0 * starts + block]
                )
            )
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

    def fits(self, capacity: int) -> bool:
        """Whether every row has a slot of its own, under its own id, in a ring of this capacity."""
        order = np.argsort(self._first % capacity)
        starts, lengths = self._first[order] % capacity, self._length[order]
        return bool((starts + lengths <= np.append(starts[1:], starts[:1] + capacity)).all())

    def runs(self) -> Iterator[Block]:
        current, block = -1, None
        for number, start, length in zip(
            self._block.tolist(), self._start.tolist(), self._length.tolist(), strict=True
        ):
            safe_point()
            if block is None or number != current:
                current, block = number, self._source.read(number)
            yield block[start : start + length]
