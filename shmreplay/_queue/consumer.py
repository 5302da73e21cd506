"""Removing rows from a queue: into arrays, or where they lie."""

import errno
import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from .. import _core
from .._arguments import flag, integer
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._ring.views import InPlace, Release
from .._sampling.destinations import Destinations
from .._sampling.window import Window, row_windows
from .._shm.supervision import check_collectors
from .._shm.waiting import Deadline, wait_or_drain
from .._values.batch import Batch, Borrowed
from .._values.nesting import Keys
from .._values.tensors import stored_to_device, usable_device
from .choosing import Chooser


@dataclass(slots=True)
class _Take:
    """What one call asks for. With no deadline, it takes what there is."""

    core: _core.Queue
    window: Window[Batch]
    size: int
    least: int
    deadline: Deadline | None
    chooser: Chooser | None

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False) -> Arrays:
        core, fetched = self.core, plan.nothing_fetched()
        if not (taken := self.size and self._take(plan, arrays, fetched, self.least)):
            if self.size and self.deadline is not None:
                take = functools.partial(self._take, plan, arrays, fetched)
                taken = _await_rows(core, take, self.least, self.deadline)
            elif not core.glance():
                core.require_writable()  # which raises after a shutdown
                check_collectors()
        filled = arrays if taken == self.size > 0 else arrays.map(itemgetter(slice(taken)))
        if fetched and not taken:
            core.fetch(plan.core, filled, fetched)
        return plan.completed(filled, fetched)

    def _take(self, plan: Plan, arrays: Arrays, fetched: list[Any], least: int) -> int:
        if self.chooser is None:
            return self.core.take(plan.core, arrays, fetched, least)
        while (choice := self.chooser.choose(self.size, least)).removed:
            first, removed, chosen = choice
            some = arrays.map(itemgetter(slice(len(chosen))))
            if self.core.take(plan.core, some, fetched, removed, first, chosen) and len(chosen):
                return len(chosen)
        return 0


def _await_rows(core: _core.Queue, take: Callable[[int], int], n: int, deadline: Deadline) -> int:
    """Returns how many were taken: fewer than `n` only after a shutdown."""

    def take_all() -> int:
        if not (taken := take(n)) and core.is_full() and (size := core.glance()) < n:
            raise OSError(
                errno.ENOSPC,
                f"{n:,} rows can never be there at once: their values fill all the room with "
                f"{size:,}; take fewer, or give them more memory or a lower ratio",
            )
        return taken

    return wait_or_drain(core, take_all, lambda: take(1), deadline, f"{n} rows")


class Consumer:
    """Whatever can be refused is refused before any row is removed."""

    def __init__(self, ring: Ring) -> None:
        assert isinstance(ring.core, _core.Queue)
        self._core, self._capacity = ring.core, ring.layout.capacity
        self._layout, self.dropped = ring.layout, ring.core.dropped
        self._attachment = ring.segment.attachment
        self._windows = row_windows(ring.layout)
        self._viewed = functools.lru_cache(32)(functools.partial(InPlace, ring, leave_out=False))
        self._destinations = Destinations()

    def take(
        self,
        n: int,
        least: int | None,
        budget: Any,
        minimum: Any,
        partial: bool,
        fields: Keys,
        device: Any,
        out: Any,
        timeout: float | None,
    ) -> Batch:
        partial, deadline, n = flag("partial", partial), Deadline(timeout), integer("n", n, 1)
        if partial and least is not None:
            raise ValueError("at_least= waits and partial=True does not; pass only one of them")
        chooser = None
        if budget is not None or minimum is not None:
            chooser = Chooser(self._core, self._layout, budget, minimum)
        if least is not None:
            least = self._awaitable(integer("at_least", least, 1, n))
        else:
            least = 1 if partial else min(n, self._capacity) if budget else self._awaitable(n)
        window = self._windows(fields)
        destination = self._destinations.choose(window, n, usable_device(device), out)
        size = min(n, self._core.glance() if partial else self._capacity)
        order = _Take(self._core, window, size, least, None if partial else deadline, chooser)
        return destination.deliver(order)

    def _awaitable(self, n: int) -> int:
        if n > self._capacity:
            raise ValueError(f"n: expected at most the capacity, {self._capacity:,}, got {n:,}")
        return n

    def hold(
        self, n: int, fields: Keys, device: Any, timeout: float | None
    ) -> tuple[Batch, Release]:
        n = self._awaitable(integer("n", n, 1))
        deadline, device = Deadline(timeout), usable_device(device)
        columns, core = self._viewed(fields), self._core
        plan = columns.plan
        slots, forks = np.empty(n, np.uint32), self._attachment.forks
        arrays: Arrays | None = None
        kept = False

        def take(least: int) -> bool:
            nonlocal arrays, kept
            if core.glance() < least:
                return False
            if not plan.reads_a_store and (first := core.keep(slots)) is not None:
                kept, start = True, int(slots[0])
                outputs = columns.arrays(slice(start, start + n), writable=device is not None)
                weights, probabilities = np.ones((2, n), np.float32)
                arrays = Arrays(outputs, np.arange(first, first + n), weights, probabilities)
                return True
            copies, fetched = plan.allocate(n), plan.nothing_fetched()
            if taken := core.take(plan.core, copies, fetched, least):
                arrays = plan.completed(copies.map(itemgetter(slice(taken))), fetched)
                for array in arrays.outputs:
                    array.flags.writeable = device is not None  # as the segment's own would be
            return taken > 0

        def release() -> None:
            if kept and forks == self._attachment.forks:
                core.let_go(slots)

        try:
            _await_rows(core, take, n, deadline)
            assert arrays is not None
            *outputs, ids, weights, probabilities = stored_to_device(arrays.flat(), device)
        except BaseException:
            release()
            raise
        return Borrowed(columns.nest(outputs), ids, weights, probabilities), release
