"""Removing rows from a queue: into arrays, or where they lie."""

import dataclasses
import functools
from operator import itemgetter
from typing import Any

import numpy as np

from .. import _core
from .._arguments import flag, integer
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._ring.views import InPlace, Release
from .._sampling.destinations import Out
from .._sampling.window import row_windows
from .._shm.waiting import Deadline, wait_or_drain
from .._values.batch import Batch, Borrowed
from .._values.nesting import Keys, map_tree
from .._values.tensors import stored_to_device, usable_device


class Consumer:
    """Whatever can be refused is refused before any row is removed."""

    def __init__(self, ring: Ring) -> None:
        assert isinstance(ring.core, _core.Queue)
        self._core, self._capacity = ring.core, ring.layout.capacity
        self._attachment = ring.segment.attachment
        self._windows = row_windows(ring.layout)
        self._viewed = functools.lru_cache(32)(functools.partial(_in_place_or_copied, ring))

    def take(
        self, n: int, partial: bool, fields: Keys, device: Any, out: Any, timeout: float | None
    ) -> Batch:
        partial, deadline = flag("partial", partial), Deadline(timeout)
        n = integer("n", n, 1) if partial else self._awaitable(n)
        window, device = self._windows(fields), usable_device(device)
        size = min(n, self._core.glance()) if partial else n
        fill = functools.partial(self._fill, window.plan, None if partial else deadline)
        if out is not None:
            return Out(out, window, n, device).filled_by(fill, size)
        return window.batch(fill(window.plan.allocate(size)).on(device))

    def _awaitable(self, n: int) -> int:
        if (n := integer("n", n, 1)) > self._capacity:
            raise ValueError(f"n: expected at most the capacity, {self._capacity:,}, got {n:,}")
        return n

    def _fill(self, plan: Plan, deadline: Deadline | None, arrays: Arrays) -> Arrays:
        """With no deadline, it takes what there is."""
        n, core = len(arrays.ids), self._core
        taken = core.take(plan.core, arrays, 1 if deadline is None else n)
        if taken == n > 0:
            return arrays

        def take(least: int) -> int:
            nonlocal taken
            return (taken := core.take(plan.core, arrays, least))

        if deadline is not None:
            wait_or_drain(core, lambda: take(n), lambda: take(1), deadline, f"{n} rows")
        elif not taken and core.is_shut_down() and not core.glance():
            core.require_writable()  # which raises
        return arrays.map(itemgetter(slice(taken)))

    def hold(
        self, n: int, fields: Keys, device: Any, timeout: float | None
    ) -> tuple[Batch, Release]:
        n, deadline, device = self._awaitable(n), Deadline(timeout), usable_device(device)
        (columns, plan), core = self._viewed(fields), self._core
        slots, forks = np.empty(n, np.uint32), self._attachment.forks
        arrays: Arrays | None = None
        kept = False

        def take(least: int) -> bool:
            nonlocal arrays, kept
            if core.glance() < least:
                return False
            if (first := core.keep(slots)) is not None:
                kept, start = True, int(slots[0])
                outputs = columns.arrays(slice(start, start + n), writable=device is not None)
                weights, probabilities = np.ones((2, n), np.float32)
                arrays = Arrays(outputs, np.arange(first, first + n), weights, probabilities)
                return True
            copies = plan.allocate(n)
            arrays = copies.map(itemgetter(slice(core.take(plan.core, copies, least))))
            for array in arrays.outputs:
                array.flags.writeable = device is not None  # as the segment's own would be
            return len(arrays.ids) > 0

        def release() -> None:
            if kept and forks == self._attachment.forks:
                core.let_go(slots)

        try:
            wait_or_drain(core, lambda: take(n), lambda: take(1), deadline, f"{n} rows")
            assert arrays is not None
            *outputs, ids, weights, probabilities = stored_to_device(arrays.flat(), device)
        except BaseException:
            release()
            raise
        return Borrowed(columns.nest(outputs), ids, weights, probabilities), release


def _in_place_or_copied(ring: Ring, fields: Keys) -> tuple[InPlace, Plan]:
    """A view has the stored dtypes, so the copy that stands in for one has them too."""
    columns = InPlace(ring, fields)
    as_stored = map_tree(lambda c: dataclasses.replace(c, dtype=c.stored), columns.tree)
    return columns, Plan.of_columns(as_stored)
