"""`Epoch`: each row or step once, shuffled, and shared out between ranks."""

import threading
from collections.abc import Callable
from typing import Any, Generic

import numpy as np

from .. import _core
from .._arguments import flag, integer
from .._errors import EmptyError
from .._ring.limiter import wait_to_sample
from .._ring.plan import only_ids
from .._ring.ring import Ring
from .._shm.interrupts import interrupted_safely
from .._shm.waiting import Deadline
from .._values.types import Device, Ids
from .loader import Item, Loader, Producer
from .ranks import MAX_RANKS, Share
from .sampler import Sampler
from .window import Window

_TRIES = 4  # to fill a batch that writers have emptied


def _drawable_ids(ring: Ring, window: Window[Any]) -> Ids:
    """One pass knows what lies ahead of every step, so only the links before it are followed."""
    walk, (gap, _) = window.plan.walk, window.gap_range or (0, 0)
    ids = ring.core.occupants(ring.core.candidates(only_ids(walk).core, gap))
    if walk.stack:
        behind = walk._replace(steps=1, n_step=1, future=_core.NO_FUTURE)
        ids = ring.read(only_ids(behind), ids[ids >= 0]).ids
    return ids[ids >= 0]


class _StandIns:
    """Rows that came after a rank's list was made, for a batch of its that writers have emptied.

    The rank must still take that step with the others, and an empty batch would spoil their loss.
    """

    def __init__(self, ring: Ring, window: Window[Any], share: Share, listed: Ids) -> None:
        self._ring, self._window, self._share = ring, window, share
        self._lock, self._newest = threading.Lock(), int(listed.max(initial=-1))
        self._left = listed[:0]

    def take(self, n: int, batches: int, *, anew: bool) -> Ids:
        """Up to `n`, and no more than its share of what is left for so many batches.

        With none left, the rank gets one of its rows again.
        """
        with self._lock:
            if anew or not len(self._left):
                own = self._share.own(_drawable_ids(self._ring, self._window))
                ids = np.concatenate(
                    [self._left[np.isin(self._left, own)], own[own > self._newest]]
                )
                self._newest = int(ids.max(initial=self._newest))
                random = np.random.default_rng(self._ring.core.random())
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
    """Of so many batches. If a rank has too few rows to fill them, its last ones share the rest."""
    bounds = np.minimum(np.arange(count + 1) * size, own)
    if count > 1 and bounds[-2] == own:
        full = max(0, min(own // size - 1, (own - count) // max(1, size - 1)))
        rest, batches = own - full * size, count - full
        bounds[full:] = full * size + -(-np.arange(batches + 1) * rest // batches)
    return bounds


class Epoch(Loader[Item], Generic[Item]):
    """A loader that ends after `len(epoch)` batches. Made by `epoch`."""

    _share: Share | None = None

    def __init__(
        self,
        owner: object,
        sampler: Sampler,
        window: Window[Item],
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
        self._owner = owner  # keeps the handle open
        ring, ranks = sampler.ring, integer("world_size", world_size, 1, MAX_RANKS)
        rank, drop_last = integer("rank", rank, 0, ranks - 1), flag("drop_last", drop_last)
        if seed is None and ranks > 1:
            raise TypeError("seed is missing: ranks need the same one, such as the epoch's number")
        seed = ring.core.random() if seed is None else integer("seed", seed, 0, 2**128)
        ids, self._timeout = _drawable_ids(ring, window), timeout
        deadline, rows, stand_ins = Deadline(timeout), len(ids), None

        def read(size: int, number: int, device: Any, timeout: float) -> Item:
            if number >= count:
                raise StopIteration
            wanted = own[bounds[number] : bounds[number + 1]]
            if ring.core.limiter():
                wait_to_sample(ring.core, len(wanted), Deadline(timeout), in_epoch=True)
            batch = sampler.get(window, wanted, partial=True, device=device)
            for attempt in range(_TRIES):
                if not stand_ins or _size_of(batch):
                    break
                wanted = stand_ins.take(size, count - number, anew=attempt > 0)
                batch = sampler.get(window, wanted, partial=True, device=device)
            ring.core.count(0, len(wanted))
            return batch

        try:
            if ranks > 1:
                kind = window.plan.walk, window.gap_range
                self._share = share = Share(ring, sampler.epoch_turns, kind, seed, rank, ranks)
                ids = share.join(np.sort(ids, kind="stable"), deadline)
                rows, stand_ins = share.rows, _StandIns(ring, window, share, ids)
            count = self._count = _batches_for(rows, ranks, size, drop_last)
            own, bounds = (
                np.random.default_rng(seed).permutation(ids),
                _bounds(len(ids), count, size),
            )
            super().__init__(read, size, device, prefetch, workers, {"timeout": timeout})
        except BaseException:
            self._leave()
            raise

    def _producer(self, sample: Callable[..., Any], worker: int, *options: Any) -> Producer:
        number, workers = worker, self._workers

        def read_next(**keywords: Any) -> Any:
            nonlocal number
            batch = sample(number, **keywords)
            number += workers
            return batch

        return Producer(read_next, *options)

    def __len__(self) -> int:
        return self._count

    def __next__(self) -> Item:
        if self._share and self._turn == self._count - 1:
            self._finish(self._share)
        return super().__next__()

    @interrupted_safely
    def _finish(self, share: Share) -> None:
        share.finish(Deadline(self._timeout))

    def _leave(self) -> None:
        if self._share:
            self._share.leave(Deadline(self._timeout))

    def _give_up(self) -> None:
        self.close()
        self._leave()


def _size_of(result: Any) -> int:
    return int((result[0] if isinstance(result, tuple) else result).size)
