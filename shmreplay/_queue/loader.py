"""A queue's loader. Its thread makes batches ready, and each one's rows go as it is handed over."""

import queue
from collections.abc import Callable
from typing import Any, cast

from .. import _core
from .._errors import ShutDownError
from .._reading.loader import SLICE, Loader, Producer
from .._shm.interrupts import as_last_step
from .._shm.waiting import Deadline
from .._values.batch import Batch
from .._values.types import Device
from .consumer import Consumer, Ready, Wish


class _Taker(Producer):
    consumer: Consumer
    wish: Wish

    def _pending(self) -> list[Ready]:
        return [result for result in tuple(self.results) if type(result) is Ready]

    def _next_start(self) -> int:
        """The place in the order just behind the batches that can still be handed over."""
        pending = self._pending()  # first, or one might be accepted in between
        start = self.consumer.core.first()
        for offer, _ in pending:
            start = offer.end if offer.start == start else start
        return start

    def make(self, timeout: float) -> Ready | None:
        consumer = self.consumer
        self._put_back_if_in_the_way()
        was_first = not self.results
        try:
            offer = consumer.await_offer(self.wish, Deadline(timeout), self._next_start)
        except ShutDownError:
            if was_first:
                raise StopIteration from None
            self.rest()  # a rival may yet take a part of a pending batch, and leave us the rest
            return None
        try:
            batch = consumer.copy(self.wish, offer, self._may_reserve)
        except BaseException:
            offer.close()
            raise
        return None if batch is None else Ready(offer, batch)

    def _may_reserve(self, offer: _core.Offer) -> bool:
        is_due = self.is_awaited() and not self.results
        return is_due or self.consumer.core.can_spare(offer.end - offer.start)

    def is_late(self) -> bool:
        """Until the pending batches have gone, the queue may have no room for the next."""
        return not self.results

    def rest(self) -> None:
        try:
            self.nudges.get(timeout=SLICE)
        except queue.Empty:
            self._put_back_if_in_the_way()

    def _put_back_if_in_the_way(self) -> None:
        """Reserved rows keep their room, without which other consumers might never get a batch."""
        if not self.consumer.core.can_spare(0) and not self.is_awaited():
            for offer, _ in self._pending():
                if offer.is_reserved():
                    offer.close()

    def discard(self) -> None:
        for offer, _ in self._pending():
            offer.close()


class QueueLoader(Loader[Batch]):
    def __init__(
        self,
        owner: object,
        consumer: Consumer,
        wish_for: Callable[..., Any],
        device: Device | None,
        prefetch: int,
        timeout: float | None,
    ) -> None:
        self._owner, self._consumer = owner, consumer  # the owner keeps the handle open
        super().__init__(wish_for, device, prefetch, 1, timeout)

    def _producer(self, sample: Callable[..., Any], worker: int, *options: Any) -> Producer:
        taker = _Taker(sample, *options)
        taker.consumer, taker.wish = self._consumer, sample(self._device)
        return taker

    def _batches_in(self, result: Any) -> tuple[Batch, ...]:
        return (result.batch,)

    def __next__(self) -> Batch:
        is_first_loss = True
        while True:
            offer, batch = cast(Ready, super().__next__())
            try:
                if as_last_step(offer.accept):
                    return batch
            except BaseException:
                offer.close()
                raise
            if is_first_loss:  # the batches behind it were lost in the same race
                self._consumer.note_loss()
            is_first_loss = False
