"""`metrics`: the differences between two looks at a ring's running totals."""

import math
import os
import threading
import time
from typing import NamedTuple

import numpy as np

from .._ring.ring import Ring
from .._shm.seats import Seat, has_added, seat_table
from .._shm.waiting import Deadline, attempts
from .._values.types import Ids

_FRACTIONS = 2**32  # FRACTIONS in csrc/base/layout.h
# Seconds to wait for a writer in mid-count, which may have stopped or died. Opening must be quick.
_PATIENCE, _AT_THE_START = 1.0, 0.002
_COLUMNS = [Seat._fields.index(name) for name in ("added", "sampled", "waited")]


class Totals(NamedTuple):
    """Of all processes. See `struct ended` in csrc/base/layout.h."""

    collectors_waited: int  # nanoseconds
    learners_waited: int
    sampled_ages: int
    episodes: int
    steps: int
    returns: int
    fractions: int
    beyond_range: int
    under_way: int  # episodes that are in only some of those sums

    def since(self, earlier: "Totals") -> "Totals":
        """The words wrap, and some are signed."""
        pairs = zip(self, earlier, strict=True)
        return Totals._make((new - old + 2**63) % 2**64 - 2**63 for new, old in pairs)


class _Look(NamedTuple):
    at: int  # nanoseconds
    totals: Totals
    seats: Ids  # for each: added, sampled and waited


class Meter:
    """One handle's."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._stuck = ring, 0
        self._locks: dict[int, threading.RLock] = {}  # by pid, since a fork may inherit one held
        self.start()

    def start(self) -> None:
        self._last, self._stuck = self._look(_AT_THE_START), 0

    def _look(self, patience: float) -> _Look:
        totals = self._totals(patience)
        seats = seat_table(self._ring.core, ask_who_lives=False)[:, _COLUMNS]
        return _Look(time.monotonic_ns(), totals, seats)

    def _totals(self, patience: float) -> Totals:
        """Of whole episodes. Those that we have waited for in vain are not waited for again."""
        least, deadline = math.inf, Deadline(patience)
        for _ in attempts():
            totals = Totals._make(self._ring.core.totals())
            least = min(least, totals.under_way)
            if least <= self._stuck or deadline.left() <= 0:
                break
        self._stuck = int(least)
        return totals

    def read(self, size: int) -> dict[str, float]:
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            now = self._look(_PATIENCE)
            figures, self._last = self._between(self._last, now, size), now
        return figures

    def _between(self, last: _Look, now: _Look, size: int) -> dict[str, float]:
        took, totals, seats = now.at - last.at, now.totals.since(last.totals), now.seats.copy()
        seats[: len(last.seats)] -= last.seats
        added, sampled, _ = seats.sum(0).tolist()
        collectors, learners = self._sides(seats)
        episodes, layout = totals.episodes, self._ring.layout
        quotients = {
            "added_per_second": (added * 1e9, took),
            "sampled_per_second": (sampled * 1e9, took),
            "replay_ratio": (sampled, added),
            "sampled_age": (totals.sampled_ages, sampled),
            "collectors_waiting": _share(totals.collectors_waited, collectors, took),
            "learners_waiting": _share(totals.learners_waited, learners, took),
            "fill": (size, layout.capacity),
        }
        if layout.has_episodes:
            returns = math.nan if totals.beyond_range else totals.returns
            is_one_number = not layout.columns["reward",].shape
            quotients |= {
                "episodes": (episodes, 1),
                "episode_return": (
                    returns + totals.fractions / _FRACTIONS,
                    episodes * is_one_number,
                ),
                "episode_length": (totals.steps, episodes),
            }
        return {name: amount / of for name, (amount, of) in quotients.items() if of}

    def _sides(self, seats: Ids) -> tuple[int, int]:
        """How many seats have collected, and how many have learned, or waited to."""
        collects, learns, has_waited = (seats != 0).T
        for seat in np.flatnonzero(has_waited & ~collects & ~learns).tolist():
            fd = self._ring.segment.attachment.fd
            is_adder = has_added(fd, seat)
            (collects if is_adder else learns)[seat] = True
        return int(collects.sum()), int(learns.sum())


def _share(waited: int, handles: int, took: int) -> tuple[int, int]:
    """A handle's threads wait side by side, so their sum may be more than all the time."""
    whole = max(handles, waited > 0) * took
    return min(waited, whole), whole
