"""Holding neighbouring rows still, for as long as a `with` block."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._errors import EmptyError
from .._ring.limiter import starve
from .._ring.ring import BEING_WRITTEN, Ring
from .._shm.interrupts import enters, uninterrupted
from .._shm.waiting import Deadline, wait
from .._values.batch import Batch


class Hold(NamedTuple):
    first: int  # slot
    size: int
    holder: tuple[int, int]  # the handle's forks so far, and the thread


class Holds:
    """Those of one handle."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._core, self._attachment = ring, ring.core, ring.segment.attachment
        self._holders: list[tuple[int, int]] = []

    def take(self, n: int, deadline: Deadline) -> Hold:
        """A thread that has a hold never waits forever for a second: it might wait for itself."""
        first, holder = -1, (self._attachment.forks, threading.get_ident())

        def try_hold() -> bool:
            nonlocal first
            first = self._core.hold(n)
            if first >= 0:
                return True
            if not self._has_run(n):
                message = f"no {n} neighbouring rows are stored; the buffer has {self._core.size()}"
                raise EmptyError(message + starve(self._core, self._ring.layout.limiter))
            if deadline.forever and holder in self._holders:
                raise ValueError(
                    f"no room to hold {n} more rows, since at most half the ring is held; "
                    "leave this thread's other view first"
                )
            return False

        if not try_hold():
            wait(
                self._core, try_hold, deadline, f"{n} neighbouring rows that nobody holds or writes"
            )
        self._holders.append(holder)
        return Hold(first, n, holder)

    def release(self, hold: Hold) -> None:
        forks, _ = hold.holder
        if forks == self._attachment.forks:
            self._core.release(hold.first, hold.size)
        self._holders.remove(hold.holder)

    def _has_run(self, n: int) -> bool:
        """Whether n slots side by side have ids that follow each other, or may be about to."""
        span, capacity = self._ring.span(), self._ring.layout.capacity
        before_wrap = min(span.end - span.first, capacity - span.first % capacity)
        if self._core.size() < n or max(before_wrap, span.end - span.first - before_wrap) < n:
            return False
        ids = self._core.occupants(np.arange(capacity)) if span.gaps_end > span.first else None
        if ids is None or self._ring.span() != span:  # no gaps, or writers are closing them
            return True
        coming = ids == BEING_WRITTEN
        follows = (np.diff(ids) == 1) & (ids[:-1] >= 0) | coming[:-1] | coming[1:]
        breaks = np.flatnonzero(np.concatenate([[True], ~follows, [True]]))
        return bool(np.diff(breaks).max() >= n)


class View:
    """The `with` block. It keeps `owner`, so that the handle stays open as long as the view."""

    def __init__(self, owner: object, hold: Callable[[], tuple[Hold, Batch]], holds: Holds) -> None:
        self._entered: list[Hold] = []
        self._owner, self._hold, self._holds = owner, hold, holds

    @enters
    def __enter__(self) -> Batch:
        hold, batch = self._hold()
        self._entered.append(hold)
        return batch

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        self._holds.release(self._entered.pop())

    def __del__(self) -> None:
        for _ in range(len(getattr(self, "_entered", ()))):
            self.__exit__()
