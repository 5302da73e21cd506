"""`InboxLedger`: all that an inbox knows, in memory that outlives its process.

The owner of the `Collectors` keeps it, as a sparse file that only `/proc` leads to.
"""

import fcntl
import mmap
import os

import numpy as np

from .. import _core
from .._ring.steps import new_chains
from .messages import Position

MOST_IN_A_CALL = 1 << 14  # rows
MOST_WRITERS = 1 << 16  # that are open at once, on one node


def _dtype(remembered: int) -> np.dtype[np.void]:
    words = ("next_row", "next_note", "arrived", "chains_used")
    call = [(name, "i8") for name in ("source", "chain", "index", "tail", "claimed", "id")]
    return np.dtype(
        [
            *((word, "i8") for word in words),
            # Of the call in progress: its rows, or 0; `next_row` after them; `arrived` before.
            *((word, "i8") for word in ("call_rows", "call_end", "call_arrived")),
            *((name, dtype, MOST_IN_A_CALL) for name, dtype in call),
            ("chains", "i8", (MOST_WRITERS, new_chains([]).shape[1])),
            ("writers", "i8", MOST_WRITERS),  # each chain's token in the stand-in, or 0
            # By a row's id in the stand-in, modulo their number: that id, and the one here.
            ("sources", "i8", remembered),
            ("ids", "i8", remembered),
            ("is_deferred", "?", remembered),
            ("defers", "?", MOST_WRITERS),
        ]
    )


def new_ledger(first_id: int, remembered: int) -> int:
    """A descriptor."""
    fd = _core.memory_file("shmreplay ledger")
    os.ftruncate(fd, _dtype(remembered).itemsize)
    os.pwrite(fd, np.int64(first_id).tobytes(), 0)
    return fd


class InboxLedger:
    """`ledger[name]` is an array over that memory. It waits until no other process has it."""

    def __init__(self, path: str, remembered: int) -> None:
        with open(path, "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # which the mapping keeps
            whole = np.ndarray((), _dtype(remembered), mmap.mmap(file.fileno(), 0))
        self._parts = {name: whole[name] for name in whole.dtype.names or ()}

    def __getitem__(self, name: str) -> "np.ndarray[tuple[int, ...], np.dtype[np.int64]]":
        return self._parts[name]

    def __setitem__(self, name: str, value: int) -> None:
        self._parts[name][()] = value

    def position(self) -> Position:
        return Position(int(self["next_row"]), int(self["next_note"]))
