"""Holding rows still, for as long as a `with` block."""

import threading
from typing import NamedTuple

import numpy as np

from .._errors import EmptyError
from .._ring.limiter import starve
from .._ring.ring import BEING_WRITTEN, Ring
from .._shm.waiting import Deadline, wait


class Hold(NamedTuple):
    first: int  # slot
    step: int
    size: int
    holder: tuple[int, int]  # the handle's forks so far, and the thread

    @property
    def slots(self) -> slice:
        return slice(self.first, self.first + self.size * self.step, self.step)


class Holds:
    """Those of one handle."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._core, self._attachment = ring, ring.core, ring.segment.attachment
        self._holders: list[tuple[int, int]] = []

    def take(self, n: int, spread: bool, deadline: Deadline) -> Hold:
        """A thread that has a hold never waits forever for a second: it might wait for itself."""
        grid: tuple[int, int] | None = None
        holder = self._attachment.forks, threading.get_ident()
        rows = f"{n} evenly spaced rows" if spread else f"{n} neighbouring rows"

        def try_hold() -> bool:
            nonlocal grid
            if grid := self._core.hold(n, spread):
                return True
            if not self._has_run(n, of_any_ids=spread):
                message = f"no {rows} are stored; the buffer has {self._core.size()}"
                raise EmptyError(message + starve(self._core, self._ring.layout.limiter))
            if deadline.forever and holder in self._holders:
                raise ValueError(
                    f"no room to hold {n} more rows, since at most half the ring is held; "
                    "leave this thread's other view first"
                )
            return False

        if not try_hold():
            wait(self._core, try_hold, deadline, f"{rows} that nobody holds or writes")
        assert grid is not None
        self._holders.append(holder)
        return Hold(*grid, n, holder)

    def release(self, hold: Hold) -> None:
        forks, _ = hold.holder
        if forks == self._attachment.forks:
            self._core.release(hold.first, hold.step, hold.size)
        self._holders.remove(hold.holder)

    def _has_run(self, n: int, *, of_any_ids: bool) -> bool:
        """Whether n slots side by side have ids that follow each other, or may be about to."""
        span, capacity = self._ring.span(), self._ring.layout.capacity
        before_wrap = min(span.end - span.first, capacity - span.first % capacity)
        longest = max(before_wrap, span.end - span.first - before_wrap)
        if self._core.size() < n or longest < n:
            return False
        ids = self._core.occupants(np.arange(capacity)) if span.gaps_end > span.first else None
        if ids is None or self._ring.span() != span:  # no gaps, or writers are closing them
            return True
        coming = ids == BEING_WRITTEN
        in_order = ids[1:] >= 0 if of_any_ids else np.diff(ids) == 1
        follows = in_order & (ids[:-1] >= 0) | coming[:-1] | coming[1:]
        breaks = np.flatnonzero(np.concatenate([[True], ~follows, [True]]))
        return bool(np.diff(breaks).max() >= n)
