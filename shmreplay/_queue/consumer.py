"""Removing rows from a queue: into arrays, or where they lie.

A batch is allocated, copied, decoded and moved while its rows are still in the queue. Removing
them is the last step, so a call that fails has taken nothing. csrc/python/py_offer.c says how.
"""

import errno
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._arguments import flag, integer
from .._reading.destinations import COPYING, Destination
from .._reading.planned import ChosenRows, Planned
from .._reading.windows.window import Windows
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._ring.views import InPlace
from .._shm.interrupts import as_last_step, uninterrupted
from .._shm.supervision import check_collectors
from .._shm.waiting import Deadline, wait_or_drain
from .._values.batch import Batch, Borrowed
from .._values.nesting import Keys
from .._values.tensors import stored_to_device, usable_device
from .choosing import Chooser

# A consumer reserves its rows once it has lost two races within so many batches.
_MEMORY_OF_A_LOSS = 32


class _LostRace(Exception):
    """Another consumer has taken these rows."""


@dataclass(slots=True)
class Wish:
    """What one call asks for. It waits for `least` rows; if that is 0, it takes what there is."""

    planned: Planned
    destination: Destination
    most: int
    least: int
    chooser: Chooser | None = None


class Ready(NamedTuple):
    """A batch that is the caller's once its offer has been accepted."""

    offer: _core.Offer
    batch: Batch


@dataclass(slots=True)
class _Copy:
    """The `ChosenRows` of an offer."""

    planned: Planned
    size: int
    offer: _core.Offer

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False) -> Arrays:
        fetched = plan.nothing_fetched()
        if not self.offer.copy(plan.core, arrays, fetched, used):
            raise _LostRace
        return arrays if plan.is_direct else plan.completed(arrays, fetched)


@dataclass(slots=True)
class _AsView:
    """The destination of a view's rows, which are read-only and have their stored dtypes."""

    columns: InPlace
    device: Any

    def deliver(self, rows: ChosenRows, asked: int) -> Any:
        plan = self.columns.plan
        arrays = rows.fill(plan, plan.allocate(rows.size))
        for array in arrays.outputs:
            array.flags.writeable = self.device is not None  # as the segment's own would be
        return self._batch(arrays)

    def in_place(self, slot: int, ids: Any) -> Batch:
        outputs = self.columns.arrays(slice(slot, slot + len(ids)), writable=bool(self.device))
        weights, probabilities = np.ones((2, len(ids)), np.float32)
        return self._batch(Arrays(outputs, ids, weights, probabilities))

    def _batch(self, arrays: Arrays) -> Batch:
        *outputs, ids, weights, probabilities = stored_to_device(arrays.flat(), self.device)
        return Borrowed(self.columns.nest(outputs), ids, weights, probabilities)


class Consumer:
    """One handle's way from a call's arguments to a batch."""

    def __init__(self, ring: Ring) -> None:
        assert isinstance(ring.core, _core.Queue)
        self.core, self._capacity = ring.core, ring.layout.capacity
        self._layout, self._attachment = ring.layout, ring.segment.attachment
        self._windows = Windows(ring)
        self._viewed = functools.lru_cache(32)(functools.partial(InPlace, ring, leave_out=False))
        self._losses = 0  # each adds _MEMORY_OF_A_LOSS, and each batch takes one off
        self._reserved = weakref.WeakValueDictionary[int, _core.Offer]()
        self._forks, self._is_closing = -1, False  # `_forks` is as of its first reservation

    def wish(
        self,
        n: int,
        at_least: int | None,
        budget: Any,
        minimum: Any,
        partial: bool,
        fields: Keys,
        device: Any,
        out: Any,
    ) -> Wish:
        partial, n, chooser = flag("partial", partial), integer("n", n, 1), None
        if partial and at_least is not None:
            raise ValueError("at_least= waits and partial=True does not; pass only one of them")
        if budget is not None or minimum is not None:
            chooser = Chooser(self.core, self._layout, budget, minimum)
        if at_least is not None:
            least = integer("at_least", at_least, 1, n)
        else:
            least = 0 if partial else min(n, self._capacity) if budget else n
        if least > self._capacity:
            raise self._too_many(least)
        planned = self._windows.named({} if fields is None else {"fields": fields})
        destination = COPYING.choose(planned, usable_device(device), out)
        return Wish(planned, destination, n, least, chooser)

    def _too_many(self, n: int) -> ValueError:
        return ValueError(f"n: expected at most the capacity, {self._capacity:,}, got {n:,}")

    def take(self, wish: Wish, deadline: Deadline) -> Batch:
        while True:
            offer = self.await_offer(wish, deadline)
            try:
                batch = self.copy(wish, offer)
                if batch is not None:
                    if as_last_step(offer.accept):  # so no call may follow
                        return batch
                    self.note_loss()
            except BaseException:
                offer.close()
                raise

    def await_offer(
        self, wish: Wish, deadline: Deadline, start: Callable[[], int] = int
    ) -> _core.Offer:
        """`start` gives the place in the order to look from, if that may lie behind the front."""
        core, find = self.core, wish.chooser.offer if wish.chooser else self.core.offer
        if not wish.least:
            # First, or a last row could come in between.
            was_shut_down = core.is_shut_down() and not core.has_incoming()
            if offer := find(0, wish.most, 1):
                return offer
            if was_shut_down:
                core.require_writable()
            check_collectors()
            return core.offer(0, 0, 0)  # type: ignore[return-value]
        return find(start(), wish.most, wish.least) or self._wait(wish, deadline, find, start)

    def _wait(self, wish: Wish, deadline: Deadline, find: Any, start: Callable[[], int]) -> Any:
        core, most, least = self.core, wish.most, wish.least

        def enough() -> Any:
            if (offer := find(at := start(), most, least)) or at > core.first():
                return offer
            core.note_hunger()
            is_stuck = not wish.chooser and core.is_full()
            if is_stuck and (size := core.glance()) < least and core.is_full():
                raise OSError(
                    errno.ENOSPC,
                    f"{least:,} rows can never be there at once: their values fill all the room "
                    f"with {size:,}; take fewer, or give them more memory or a lower ratio",
                )
            return None

        return wait_or_drain(
            core, enough, lambda: find(start(), most, 1), deadline, f"{least} rows"
        )

    def copy(
        self,
        wish: Wish,
        offer: _core.Offer,
        may_reserve: Callable[[_core.Offer], bool] = lambda _: True,
    ) -> Batch | None:
        """The batch, or None if another consumer has taken the rows."""
        if self._losses:
            self._losses -= 1
            if self._losses > _MEMORY_OF_A_LOSS and may_reserve(offer):
                self._reserve(offer)
        try:
            batch: Batch = wish.destination.deliver(
                _Copy(wish.planned, offer.size, offer), wish.most
            )
            return batch
        except _LostRace:
            self.note_loss()
            return None

    def note_loss(self) -> None:
        self._losses = min(self._losses + _MEMORY_OF_A_LOSS + 1, 4 * _MEMORY_OF_A_LOSS)

    def _reserve(self, offer: _core.Offer) -> None:
        if self._forks != self._attachment.forks:
            self._forks = self._attachment.forks
            self._attachment.before_close.callback(self._put_all_back)
        self._reserved[offer.start] = offer
        if not self._is_closing:
            offer.reserve()

    def _put_all_back(self) -> None:
        """Returns reserved rows to the queue, since closing would only free their slots."""
        self._is_closing = True
        for _, offer in sorted(self._reserved.items()):
            offer.close()

    def view(
        self, n: int, fields: Keys, device: Any, timeout: float | None, held: list[Any]
    ) -> Batch:
        """Appends to `held` the offer that keeps the batch's slots."""
        n, deadline = integer("n", n, 1), Deadline(timeout)
        if n > self._capacity:
            raise self._too_many(n)
        destination = _AsView(self._viewed(fields), usable_device(device))
        wish = Wish(self._windows.named({}), destination, n, n)
        offer = self.await_offer(wish, deadline)
        held.append(offer)
        if not destination.columns.plan.reads_a_store and (place := offer.place()):
            batch = destination.in_place(*place)
            if as_last_step(offer.accept_in_place):
                return batch
        return self.take(wish, deadline)


class QueueView:
    """The `with` block. It keeps `owner`, so that the handle stays open as long as the view."""

    def __init__(self, owner: object, consumer: Consumer, *arguments: Any) -> None:
        self._offers: list[_core.Offer] = []
        self._owner, self._consumer, self._arguments = owner, consumer, arguments

    def __enter__(self) -> Batch:
        (n, fields, device, timeout), depth = self._arguments, len(self._offers)
        try:
            return self._consumer.view(n, fields, device, timeout, self._offers)
        except BaseException:
            del self._offers[depth:]
            raise

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        self._offers.pop().close()
