"""Reading batches from a ring, at random or by id. Rows and episodes share all of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core, _priorities
from ._arguments import integer, real
from ._batch import Batch
from ._device import resolve, to_device, with_index
from ._filling import Filling, too_few
from ._heap import Heap
from ._layout import RingLayout
from ._limiter import require_room
from ._recipe import IDS, PROBABILITIES, WEIGHTS, Recipe
from ._refill import refill, require_suitable
from ._scan import Candidates, Ids
from ._segment import Segment
from ._values import Array, as_ids
from ._waiting import Deadline, attempts, wait

if TYPE_CHECKING:
    from ._feed import Feed

FED_DEVICES = ("cuda",)


class Sampler:
    def __init__(
        self,
        segment: Segment,
        ring: _core.Ring,
        layout: RingLayout,
        heap: Heap | None,
        scan: Callable[["Sampler", Recipe], Candidates],
    ) -> None:
        self.ring, self.layout, self.heap, self.scan = ring, layout, heap, scan
        self._segment = segment
        self._feeds: dict[Any, Feed] = {}

    def batch_size(self, given: Any) -> int:
        if given is None and self.layout.batch_size is None:
            raise TypeError("batch_size is missing: pass it here, or to create()")
        return integer("batch_size", self.layout.batch_size if given is None else given, 1)

    def admit(self, n: int, deadline: Deadline) -> None:
        """Waits until the rate limiter lets this many rows out."""
        if self.layout.limiter is None:
            return
        require_room(self.layout.limiter, inserts=1, samples=n)
        if not self.ring.may_sample(n):
            wait(
                self.ring,
                lambda: self.ring.may_sample(n),
                deadline,
                "collectors to add what the rate limiter requires",
            )

    def sample(
        self,
        recipe: Recipe,
        n: Any,
        beta: float,
        replace: bool,
        partial: bool,
        device: Any,
        out: Batch | None,
        timeout: float | None,
        gaps: tuple[int, int] | None = None,
    ) -> Batch:
        # The usual arguments pass their checks without a call.
        if type(n) is not int or not 0 < n < 2**31:
            n = self.batch_size(n)
        if type(beta) is not float or not 0 <= beta <= 1:
            beta = real("beta", beta, 0, 10)
        if device is not None:
            device = resolve(device)
        if out is not None:
            require_suitable(out, recipe, n, device)
        if timeout is not None or self.layout.limiter is not None:
            self.admit(n, Deadline(timeout))
        if out is not None or not replace:
            n = self._available(n, replace, partial)
        fill = Filling(self, beta, replace, partial, gaps)
        if out is not None:
            return refill(out, recipe, n, fill)
        if device is None:
            arrays: list[Any] = fill(recipe, recipe.plan.batch(n, None))
        elif device.type in FED_DEVICES:
            arrays = self._feed(device).sample(recipe, n, fill)
        else:
            arrays = to_device(fill(recipe, recipe.empty(n)), device)
        return Batch(recipe.nest(arrays), arrays)

    def _feed(self, device: Any) -> "Feed":
        from . import _bus, _feed

        device = with_index(device)
        self.ring.require_open()
        if feed := self._feeds.get(device):
            return feed
        kind = _bus.CudaBus if device.type == "cuda" else _bus.Bus
        bus = kind(device, self._segment, self.layout)
        self._segment.attachment.before_close.callback(self._feeds.clear)
        return self._feeds.setdefault(device, _feed.Feed(bus, self.ring, self.layout.capacity))

    def _available(self, n: int, replace: bool, partial: bool) -> int:
        size = self.ring.size()
        if size >= (1 if replace else n):
            return n
        if not partial:
            raise too_few(n, size, "no more are stored" if size else None)
        return size

    def unpack(self, recipe: Recipe, arrays: list[Array], attempt: int) -> list[Array]:
        if self.heap is None or not recipe.packed:
            return arrays
        return self.heap.unpack(recipe, arrays, tidy=attempt > 0)

    def probabilities(self, ids: Ids) -> Array:
        if self.layout.alpha is None:
            return np.full(len(ids), 1 / max(self.ring.size(), 1))
        return _priorities.masses(self.ring.leaf_values(ids)) / (self.ring.total_mass() or 1)

    def read(self, recipe: Recipe, ids: Ids, any_lap: bool = False) -> list[Array]:
        """The windows at these ids. Where one is gone, its id comes back as -1."""
        arrays = recipe.empty(len(ids))
        arrays[WEIGHTS][:], arrays[PROBABILITIES][:] = 1, 0
        for attempt in attempts():
            self.ring.read(recipe.plan, arrays, None, ids, any_lap)
            unpacked = self.unpack(recipe, arrays, attempt)
            missing = ids[arrays[IDS] < 0]
            # A missing row that is still stored is being updated. Windows have other reasons too.
            if not len(missing) or recipe.window.stack or not self.ring.stamps(missing).any():
                break
            self.ring.size()  # which recovers the dead
        return unpacked

    def get(self, recipe: Recipe, ids: Any, partial: bool, device: Any) -> Batch:
        ids = as_ids(ids)
        arrays = self.read(recipe, ids)
        gone = ids[arrays[IDS] < 0]
        if len(gone) and not partial:
            raise KeyError(f"id {gone[0]} is not stored whole ({len(gone)} of these are not)")
        return self.batch(recipe, survivors(arrays), device)

    def batch(self, recipe: Recipe, arrays: list[Array], device: Any = None) -> Batch:
        """From what `read` returned."""
        arrays[PROBABILITIES][:] = self.probabilities(arrays[IDS])
        return recipe.batch(to_device(arrays, device))


def survivors(arrays: list[Array]) -> list[Array]:
    """What `Sampler.read` returned, without the rows that were gone."""
    found = arrays[IDS] >= 0
    return arrays if found.all() else [array[found] for array in arrays]
