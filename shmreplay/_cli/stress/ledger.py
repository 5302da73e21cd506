"""What the workers tell the supervisor, in plain shared memory that outlives each of them."""

import mmap
from typing import Any

import numpy as np

from ..._values.types import Array

_LATENCIES = 1 << 16


def shared_array(*shape: int, dtype: type[np.generic] = np.int64) -> Array:
    nbytes = np.dtype(dtype).itemsize * int(np.prod(shape))
    return np.frombuffer(mmap.mmap(-1, nbytes), dtype).reshape(shape)


class Ledger:
    """One worker's page. A successor carries on where a killed worker left it."""

    beats: int  # finished rounds of work
    acknowledged: int  # rows whose write has returned; see `since`
    audited: int  # how many of them have been looked for, and were then...
    found: int
    evicted: int
    lost: int
    sampled: int
    torn: int
    updated: int
    removed: int
    undead: int  # rows that were read after their removal had returned
    misjudged: int  # by a selection
    checkpoints: int
    loaded: int  # of those, into as little memory as the buffer has
    short_checkpoints: int
    timed: int
    # For a queue:
    begun: int  # rows that a producer has numbered
    settled: int  # how many of those have been audited
    in_hand: int  # rows that a consumer may have removed, and has not noted yet
    repeated: int
    misordered: int
    wrong: int  # for a channel: answers

    def __init__(self, length: int) -> None:
        vars(self).update(
            _counters=shared_array(len(_COUNTERS)),
            _rows=shared_array(2, length),
            _times=shared_array(_LATENCIES),
        )

    def __getattr__(self, name: str) -> Any:
        return self._counters.item(_COUNTERS.index(name))

    def __setattr__(self, name: str, value: int) -> None:
        self._counters[_COUNTERS.index(name)] = value

    def acknowledge(self, ids: list[int], tags: list[int]) -> None:
        places = np.arange(self.acknowledged, self.acknowledged + len(ids)) % self._rows.shape[1]
        self._rows[:, places] = ids, tags
        self.acknowledged += len(ids)

    def since(self, start: int) -> Array:
        """From the start-th acknowledged row on: ids, and tags."""
        rows: Array = self._rows[
            :, np.arange(max(start, 0), self.acknowledged) % self._rows.shape[1]
        ]
        return rows

    def time(self, nanoseconds: list[int]) -> None:
        self._times[np.arange(self.timed, self.timed + len(nanoseconds)) % _LATENCIES] = nanoseconds
        self.timed += len(nanoseconds)

    def latencies(self) -> Array:
        times: Array = self._times[: self.timed]
        return times


_COUNTERS = list(Ledger.__annotations__)


class Updates:
    """The ids that one learner is updating. If it is killed they stay: one of them may be lost."""

    def __init__(self, capacity: int) -> None:
        self._updating = shared_array(capacity)

    def mark(self, ids: Array, updating: bool) -> None:
        self._updating[ids % len(self._updating)] = ids + 1 if updating else 0

    def has(self, ids: Array) -> Array:
        marked: Array = self._updating[ids % len(self._updating)] == ids + 1
        return marked
