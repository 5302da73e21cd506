"""The board: a few words for each worker, which the owner, the nursery and its life all map."""

import mmap
import os

import numpy as np

from .. import _core
from .._values.types import Array

PULSE = 0  # set by the life on each call of the library, and cleared by the supervisor
WORKING = 1  # set by the life once its function has begun
SIGNALLED = 2  # set by the life on a SIGTERM that the nursery did not send, which clears it
ASKED = 3  # set by the nursery before its own SIGTERM
STOPPED = 4  # set by the nursery while the life is
_WORDS = 16  # a cache line


def new_board(count: int) -> int:
    """A descriptor, for `mapped`."""
    os.ftruncate(fd := _core.memory_file("shmreplay board"), count * _WORDS * 4)
    return fd


def mapped(fd: int) -> Array:
    """As `[worker, word]`."""
    return np.frombuffer(mmap.mmap(fd, 0), np.int32).reshape(-1, _WORDS)
