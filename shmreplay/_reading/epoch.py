"""`Epoch`: each row or step once, shuffled, and shared out between ranks."""

import threading
from collections.abc import Callable
from typing import Any, Generic

import numpy as np

from .._arguments import flag, integer
from .._errors import EmptyError
from .._ring.limiter import wait_to_sample
from .._shm.interrupts import interrupted_safely
from .._shm.waiting import Deadline
from .._values.types import Device, Ids
from .loader import Item, Loader, Producer
from .planned import Planned
from .ranks import MAX_RANKS, Share
from .source import RingSource

_TRIES = 4  # to fill a batch that writers have emptied
_WORTH_A_THREAD = 1 << 20  # bytes in a batch; a smaller one is read sooner than it is handed over


class _StandIns:
    """Rows that came after a rank's list was made, for when writers have emptied its batch.

    The rank must still take that step with the others, and an empty batch would spoil their loss.
    """

    def __init__(self, source: RingSource, planned: Planned, share: Share, listed: Ids) -> None:
        self._source, self._planned, self._share = source, planned, share
        self._lock, self._newest = threading.Lock(), int(listed.max(initial=-1))
        self._left = listed[:0]

    def take(self, n: int, batches: int, *, anew: bool) -> Ids:
        """Up to `n` ids, and no more than a fair part of what must last for so many batches.

        With none left, the rank gets one of its rows again.
        """
        with self._lock:
            if anew or not len(self._left):
                own = self._share.own(self._source.ids(self._planned))
                ids = np.concatenate(
                    [self._left[np.isin(self._left, own)], own[own > self._newest]]
                )
                self._newest = int(ids.max(initial=self._newest))
                random = np.random.default_rng(self._source.core.random())
                self._left = random.permutation(ids) if len(ids) else random.permutation(own)[:1]
            n = min(n, max(1, len(self._left) // batches))
            taken, self._left = self._left[:n], self._left[n:]
            return taken


def _batches_for(rows: int, ranks: int, size: int, drop_last: bool) -> int:
    count = rows // (ranks * size) if drop_last else -(-rows // (ranks * size))
    if rows // ranks < count:
        raise EmptyError(
            f"{rows:,} rows cannot give {ranks} ranks {count:,} batches each, with none empty; "
            "pass drop_last=True" + (", or a larger batch_size" if rows > ranks else "")
        )
    return count


def _bounds(own: int, count: int, size: int) -> Ids:
    """Where each batch starts and ends. If rows are too few, the last batches share the rest."""
    bounds = np.minimum(np.arange(count + 1) * size, own)
    if count > 1 and bounds[-2] == own:
        full = max(0, min(own // size - 1, (own - count) // max(1, size - 1)))
        rest, batches = own - full * size, count - full
        bounds[full:] = full * size + -(-np.arange(batches + 1) * rest // batches)
    return bounds


class _Batches:
    """One rank's shuffled ids, cut into batches. Any thread may read any of them."""

    stand_ins: _StandIns | None = None

    def __init__(
        self, owner: object, source: RingSource, planned: Planned, ids: Ids, count: int, size: int
    ) -> None:
        self._owner = owner  # keeps the handle open
        self._source, self._planned, self._ids, self._size = source, planned, ids, size
        self.count, self._bounds = count, _bounds(len(ids), count, size).data
        self._is_counted = bytearray(count)

    def read(self, number: int, device: Any, timeout: float | None) -> Any:
        if number >= self.count:
            raise StopIteration
        source, planned = self._source, self._planned
        wanted = self._ids[self._bounds[number] : self._bounds[number + 1]]
        if source.core.limiter() and not self._is_counted[number]:
            wait_to_sample(source.core, len(wanted), Deadline(timeout), in_epoch=True)
        destination = source.destinations.choose(planned, device, None)
        batch, found = source.read(planned, wanted, destination, True)
        tries = 0
        while not found.size and self.stand_ins and tries < _TRIES:
            wanted = self.stand_ins.take(self._size, self.count - number, anew=tries > 0)
            batch, found = source.read(planned, wanted, destination, True)
            tries += 1
        rows, filled = len(wanted), found.filled
        if not self._is_counted[number]:  # it is read again after Ctrl-C, or by a rival thread
            self._is_counted[number] = True
            source.core.count_sampled(rows, filled)
        return batch


class Epoch(Loader[Item], Generic[Item]):
    """A loader that ends after `len(epoch)` batches. Made by `epoch`.

    Small batches are read when you ask for them, since a thread would only slow them down.
    """

    _share: Share | None = None

    def __init__(
        self,
        owner: object,
        source: RingSource,
        planned: Planned,
        size: int,
        *,
        seed: int | None,
        rank: int,
        world_size: int,
        drop_last: bool,
        device: Device | None,
        prefetch: int,
        workers: int,
        timeout: float | None,
    ) -> None:
        size = integer("batch_size", size, 1)
        ranks = integer("world_size", world_size, 1, MAX_RANKS)
        rank, drop_last = integer("rank", rank, 0, ranks - 1), flag("drop_last", drop_last)
        if seed is None and ranks > 1:
            raise TypeError("seed is missing: ranks need the same one, such as the epoch's number")
        seed = source.core.random() if seed is None else integer("seed", seed, 0, 2**128)
        self._timeout, self._is_closed, plan = timeout, False, planned.plan
        is_slow = (
            planned.finish or plan.reads_a_store or not plan.is_direct or source.core.limiter()
        )
        self._is_cheap = not is_slow and size * plan.position_bytes < _WORTH_A_THREAD
        ids = source.ids(planned)
        deadline, rows, stand_ins = Deadline(timeout), len(ids), None
        try:
            if ranks > 1:
                kind = plan.walk, planned.gaps, source.number
                self._share = share = Share(
                    source.ring, source.epoch_turns, kind, seed, rank, ranks
                )
                ids = share.join(np.sort(ids, kind="stable"), deadline)
                rows, stand_ins = share.rows, _StandIns(source, planned, share, ids)
            count = _batches_for(rows, ranks, size, drop_last)
            np.random.default_rng(seed).shuffle(ids)
            self._batches = _Batches(owner, source, planned, ids, count, size)
            self._batches.stand_ins = stand_ins
            super().__init__(self._batches.read, device, prefetch, workers, timeout, source)
        except BaseException:
            self._leave()
            raise

    def _start(self, sample: Callable[..., Any], prefetch: int, timeout: float | None) -> None:
        is_on_the_host = self._device is None or self._device.type == "cpu"
        if not (self._is_cheap and is_on_the_host and self._workers == 1):
            super()._start(sample, prefetch, timeout)

    def _producer(self, sample: Callable[..., Any], worker: int, *options: Any) -> Producer:
        number, workers = worker, self._workers

        def read_next(device: Any, timeout: float) -> Any:
            nonlocal number
            batch = sample(number, device, timeout)
            number += workers
            return batch

        return Producer(read_next, *options)

    def _instead(self, turn: int) -> Item:
        batch: Item = self._batches.read(turn, self._device, self._timeout)
        return batch

    def __len__(self) -> int:
        return self._batches.count

    def __next__(self) -> Item:
        if self._share and self._turn == self._batches.count - 1:
            self._finish(self._share)
        if self._producers:
            return super().__next__()
        if self._is_closed:
            raise StopIteration
        self._require_usable()
        while True:
            turn = self._turn
            batch: Item = self._batches.read(turn, self._device, self._timeout)
            # No call from here on: neither Ctrl-C nor another thread can then come in between.
            if turn == self._turn:
                self._turn = turn + 1
                return batch

    def close(self) -> None:
        """Stop reading, and wait for the threads."""
        self._is_closed = True
        super().close()

    @interrupted_safely
    def _finish(self, share: Share) -> None:
        share.finish(Deadline(self._timeout))

    def _leave(self) -> None:
        if self._share:
            self._share.leave(Deadline(self._timeout))

    def _give_up(self) -> None:
        self.close()
        self._leave()
