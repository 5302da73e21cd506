"""`Epoch`: each row or step once, shuffled, and shared out between ranks."""

import hashlib
from collections.abc import Callable
from typing import Any, Generic

import numpy as np

from .. import _core
from .._arguments import flag, integer
from .._ring.layout import RingLayout
from .._ring.limiter import wait_to_sample
from .._ring.plan import Plan, only_ids
from .._ring.ring import Ring, RingHandle
from .._ring.write import RowWriter
from .._shm.creating import Lifetime
from .._shm.interrupts import uninterrupted
from .._shm.names import Name
from .._shm.waiting import Deadline
from .._values.field import Field
from .._values.schema import Schema
from .._values.types import Device, Ids
from .loader import Item, Loader
from .sampler import Sampler
from .window import Window

_IDS_A_ROW = 2**24


def _drawable_ids(ring: Ring, window: Window[Any]) -> Ids:
    """One pass knows what lies ahead of every step, so only the links before it are followed."""
    walk, (gap, _) = window.plan.walk, window.gap_range or (0, 0)
    ids = ring.core.occupants(ring.core.candidates(only_ids(walk).core, gap))
    if walk.stack:
        behind = walk._replace(steps=1, n_step=1, future=_core.NO_FUTURE)
        ids = ring.read(only_ids(behind), ids[ids >= 0]).ids
    return ids[ids >= 0]


class _SharedList(RingHandle):
    """The ids that the first rank found, for as long as some rank has this open.

    Writers may change the buffer between the ranks' calls. With lists of their own, ranks would
    then overlap, and one with a batch more would wait for the others for ever.
    """

    @classmethod
    def of(cls, ring: Ring, window: Window[Any], key: object) -> "_SharedList":
        subject = ring.segment.header.identity, window.plan.walk, window.gap_range, key
        name = Name.automatic(f"epoch-{hashlib.sha256(repr(subject).encode()).hexdigest()[:24]}")
        schema = Schema({"listed": Field((None,), "int64")})
        layout = RingLayout(schema, rows := -(-ring.layout.capacity // _IDS_A_ROW))
        with cls._creating(layout, Lifetime(name.name, exist_ok=True, automatic=True)) as self:
            if not self._segment.ready:
                parts = np.array_split(_drawable_ids(ring, window), rows)
                RowWriter(self._ring, schema).write((parts,), {}, True, None, None)
            return self

    def ids(self) -> Ids:
        rows = self._ring.read(Plan.of_rows(self._layout), np.arange(self.capacity))
        ids: Ids = rows.outputs[0].values
        return ids


def _bounds(own: int, count: int, size: int) -> Ids:
    """Of so many batches. A rank that has a row too few for its last shares the one before."""
    bounds = np.minimum(np.arange(count + 1) * size, own)
    if count > 1 and bounds[-2] == own:
        bounds[-2] = (bounds[-3] + own + 1) // 2
    return bounds


class Epoch(Loader[Item], Generic[Item]):
    """A loader that ends after `len(epoch)` batches. Made by `epoch`."""

    _shared: _SharedList | None = None

    @uninterrupted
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
        ring, ranks = sampler.ring, integer("world_size", world_size, 1, 2**20)
        rank, drop_last = integer("rank", rank, 0, ranks - 1), flag("drop_last", drop_last)
        if seed is None and ranks > 1:
            raise TypeError("seed is missing: ranks need the same one, such as the epoch's number")
        seed = ring.core.random() if seed is None else integer("seed", seed, 0, 2**128)
        self._shared = _SharedList.of(ring, window, (seed, ranks)) if ranks > 1 else None
        ids = self._shared.ids() if self._shared is not None else _drawable_ids(ring, window)
        own = np.random.default_rng(seed).permutation(ids)[rank::ranks].copy()
        count = len(ids) // (ranks * size) if drop_last else -(-len(ids) // (ranks * size))
        bounds, self._count, self._left = _bounds(len(own), count, size), count, count

        def read(size: int, number: int, device: Any, timeout: float) -> Item:
            if number >= count:
                raise StopIteration
            wanted = own[bounds[number] : bounds[number + 1]]
            if ring.core.limiter():
                wait_to_sample(ring.core, len(wanted), Deadline(timeout))
            batch = sampler.get(window, wanted, partial=True, device=device)
            ring.core.count(0, len(wanted))
            return batch

        super().__init__(read, size, device, prefetch, workers, {"timeout": timeout})

    @staticmethod
    def _for_worker(sample: Callable[..., Any], worker: int, workers: int) -> Callable[..., Any]:
        number = worker

        def read_next(**options: Any) -> Any:
            nonlocal number
            batch = sample(number, **options)
            number += workers
            return batch

        return read_next

    def __len__(self) -> int:
        return self._count

    def __next__(self) -> Item:
        batch = super().__next__()
        self._left -= 1
        # Before the last step, which ranks take together. So the next epoch gets a new list.
        if not self._left and self._count > 1:
            self._leave()
        return batch

    @uninterrupted
    def _leave(self) -> None:
        if self._shared is not None:
            self._shared.close()

    @uninterrupted
    def close(self) -> None:
        """Stop reading, and wait for the threads."""
        super().close()
        self._leave()
