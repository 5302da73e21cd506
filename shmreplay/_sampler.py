"""Reading batches from a ring, at random or by id. Rows and episodes share all of it."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core, _priorities
from ._arguments import brief, integer, real
from ._batch import Batch, Borrowed
from ._device import resolve, to_device, with_index
from ._errors import EmptyError
from ._heap import Heap
from ._layout import RingLayout
from ._limiter import require_room
from ._recipe import IDS, PROBABILITIES, WEIGHTS, Recipe
from ._scan import Candidates, Ids, choose
from ._segment import Segment
from ._values import Array, as_ids
from ._waiting import Deadline, wait

if TYPE_CHECKING:
    from ._feed import Feed

FED_DEVICES = ("cuda",)
_PATIENCE = 1.0  # for rows that are stored, but being rewritten at this moment


class Sampler:
    def __init__(
        self,
        segment: Segment,
        ring: _core.Ring,
        layout: RingLayout,
        heap: Heap | None,
        scan: Callable[["Sampler", Recipe], Candidates],
    ) -> None:
        self.ring, self.layout, self.heap, self._scan = ring, layout, heap, scan
        self._segment = segment
        self._feeds: dict[Any, Feed] = {}

    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.ring.random())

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
            _require_suitable(out, recipe, n, device)
        if timeout is not None or self.layout.limiter is not None:
            self.admit(n, Deadline(timeout))
        if out is not None or not replace:
            n = self._available(n, replace, partial)
        if out is not None:
            return self._sample_into(out, recipe, n, beta, replace, partial, gaps)
        if device is not None and device.type in FED_DEVICES:
            return recipe.batch(
                self._feed(device).sample(
                    recipe,
                    n,
                    lambda kind, arrays, counts: self.fill(
                        kind, arrays, beta, replace, partial, gaps, counts
                    ),
                )
            )
        arrays = self.fill(recipe, recipe.plan.batch(n, None), beta, replace, partial, gaps)
        if device is not None:
            arrays = to_device(arrays, device)
        return Batch(recipe.nest(arrays), arrays)

    def _feed(self, device: Any) -> "Feed":
        from . import _bus, _feed

        device = with_index(device)
        self.ring.require_open()
        if feed := self._feeds.get(device):
            return feed
        bus = (_bus.CudaBus if device.type == "cuda" else _bus.Bus)(
            device, self._segment, self.layout
        )
        self._segment.attachment.before_close.callback(self._feeds.clear)
        return self._feeds.setdefault(device, _feed.Feed(bus, self.ring, self.layout.capacity))

    def _available(self, n: int, replace: bool, partial: bool) -> int:
        size = self.ring.size()
        if size >= (1 if replace else n):
            return n
        if not partial:
            raise _too_few(n, size, "no more are stored" if size else "the buffer is empty")
        return size

    def _sample_into(
        self,
        out: Batch,
        recipe: Recipe,
        n: int,
        beta: float,
        replace: bool,
        partial: bool,
        gaps: tuple[int, int] | None,
    ) -> Batch:
        targets = out._arrays if n == out.size else [array[:n] for array in out._arrays]
        device = None if isinstance(out.ids, np.ndarray) else out.ids.device
        if not recipe.packed and (device is None or device.type == "cpu"):
            hosts = targets if device is None else [tensor.detach().numpy() for tensor in targets]
            filled = self.fill(recipe, recipe.plan.batch(n, hosts), beta, replace, partial, gaps)
        else:
            filled = self.fill(recipe, recipe.empty(n), beta, replace, partial, gaps)
            for target, array in zip(targets, to_device(filled, device and "cpu"), strict=True):
                target[: len(array)] = array
        size = len(filled[IDS])
        return out if size == out.size else recipe.batch([array[:size] for array in targets])

    def fill(
        self,
        recipe: Recipe,
        arrays: list[Array],
        beta: float,
        replace: bool,
        partial: bool,
        gap_range: tuple[int, int] | None,
        counts: bool = True,
    ) -> list[Array]:
        """Fills every position whose id is -1. With `partial`, the arrays may come back shorter."""
        gaps = gap_range and self.rng().integers(*gap_range, len(arrays[IDS]), endpoint=True)
        if not recipe.packed and not self.ring.sample(
            recipe.plan, arrays, gaps, beta, replace, counts
        ):
            return arrays
        for attempt in _attempts():
            if self.ring.sample(recipe.plan, arrays, gaps, beta, replace, False):
                arrays, gaps = self._fill_by_scan(
                    recipe, arrays, beta, replace, partial, gap_range, gaps
                )
            unpacked = self._unpack(recipe, arrays, attempt)
            if (arrays[IDS] >= 0).all():
                self.ring.count(0, counts * len(arrays[IDS]))
                return unpacked
        raise EmptyError(
            "compressed rows are overwritten as fast as they are read; lower the ratio"
        )

    def _unpack(self, recipe: Recipe, arrays: list[Array], attempt: int) -> list[Array]:
        return (
            self.heap.unpack(recipe, arrays, tidy=attempt > 0)
            if self.heap and recipe.packed
            else arrays
        )

    def _fill_by_scan(
        self,
        recipe: Recipe,
        arrays: list[Array],
        beta: float,
        replace: bool,
        partial: bool,
        gap_range: tuple[int, int] | None,
        gaps: Ids | None,
    ) -> tuple[list[Array], Ids | None]:
        for _ in _attempts():
            size = self.ring.size()
            found = self._scan(self, recipe)
            short = self._read_exactly(recipe, arrays, found, replace, gap_range, gaps)
            if not self.ring.sample(recipe.plan, arrays, gaps, beta, replace, False):
                return arrays, gaps
            if short and (partial or found.stored >= size):
                break
        else:
            found.obstacle = "the others stay in the middle of a write; raise the capacity"
        filled = arrays[IDS] >= 0
        n = int(filled.sum())
        if not partial:
            raise _too_few(
                len(filled), n, found.obstacle if found.stored or size else "the buffer is empty"
            )
        for array in arrays:
            array[:n] = array[filled]
        arrays, gaps = [array[:n] for array in arrays], None if gaps is None else gaps[filled]
        self.ring.sample(recipe.plan, arrays, gaps, beta, replace, False)  # for the weights
        return arrays, gaps

    def _read_exactly(
        self,
        recipe: Recipe,
        arrays: list[Array],
        found: Candidates,
        replace: bool,
        gap_range: tuple[int, int] | None,
        gaps: Ids | None,
    ) -> bool:
        """Chooses among the candidates for each open position. True if there were too few."""
        ids, rng = arrays[IDS], self.rng()
        pending = np.flatnonzero(ids < 0)
        if not replace:
            found.keep(~np.isin(found.ids, ids))
        if gap_range and found.reach is not None:
            found.keep(found.reach >= gap_range[0])
        shares = self.probabilities(found.ids)
        if not shares.all():
            found.obstacle = "the others have priority 0, or a deferred one that was not yet given"
            found.keep(shares > 0)
            shares = shares[shares > 0]
        if not len(shares):
            return True
        needs, reach = np.zeros(len(pending), np.int64), np.zeros(len(shares), np.int64)
        if gap_range and gaps is not None and found.reach is not None:
            reach = found.reach
            beyond = pending[gaps[pending] > reach.max()]  # no episode is that long
            gaps[beyond] = rng.integers(gap_range[0], reach.max(), len(beyond), endpoint=True)
            needs = gaps[pending]
        picks = choose(rng, shares, needs, reach, replace)
        wanted = np.full(len(ids), -1)
        wanted[pending] = np.where(picks >= 0, found.ids[picks], -1)
        arrays[PROBABILITIES][pending] = np.clip(shares[picks], np.finfo(np.float32).tiny, 1)
        self.ring.read(recipe.plan, arrays, gaps, wanted, False)
        return bool((picks < 0).any())

    def probabilities(self, ids: Ids) -> Array:
        if self.layout.alpha is None:
            return np.full(len(ids), 1 / max(self.ring.size(), 1))
        return _priorities.masses(self.ring.leaf_values(ids)) / (self.ring.total_mass() or 1)

    def read(self, recipe: Recipe, ids: Ids, any_lap: bool = False) -> list[Array]:
        """The windows at these ids. Where one is gone, its id comes back as -1."""
        arrays = recipe.empty(len(ids))
        arrays[WEIGHTS][:], arrays[PROBABILITIES][:] = 1, 0
        for attempt in _attempts():
            self.ring.read(recipe.plan, arrays, None, ids, any_lap)
            unpacked = self._unpack(recipe, arrays, attempt)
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


def _attempts() -> Iterator[int]:
    """Numbers from 0, a moment apart, until patience runs out."""
    yield 0
    deadline = Deadline(_PATIENCE)
    for attempt in itertools.count(1):
        if attempt > 3 and deadline.left() <= 0:
            return
        time.sleep(0.0001 * min(attempt - 1, 10))
        yield attempt


def survivors(arrays: list[Array]) -> list[Array]:
    """What `Sampler.read` returned, without the rows that were gone."""
    found = arrays[IDS] >= 0
    return arrays if found.all() else [array[found] for array in arrays]


def _too_few(asked: int, found: int, why: str) -> EmptyError:
    if not found:
        return EmptyError(f"nothing can be drawn: {why.replace('the others', 'the rows')}")
    return EmptyError(
        f"asked for {asked}, and only {found} can be drawn: {why}; partial=True takes them"
    )


def _require_suitable(out: Any, recipe: Recipe, n: int, device: Any) -> None:
    if not isinstance(out, Batch):
        raise TypeError(f"out: expected a Batch from an earlier call, got {brief(out)}")
    arrays, outputs = out._arrays, [output.unpacked() for output in recipe.outputs]
    if isinstance(out, Borrowed):
        raise ValueError("out: a view is the buffer's own memory; pass a batch from sample()")
    if tuple(out) != recipe.names or len(arrays) != len(outputs) + 3:
        raise ValueError(f"out: expected a batch of {', '.join(recipe.names)}, got {out!r}")
    is_numpy = isinstance(out.ids, np.ndarray)
    for array, output in zip(arrays, outputs, strict=False):
        dtype = output.column.dtype
        if array.shape != (n, *output.shape) or (
            array.dtype != dtype if is_numpy else str(array.dtype) != f"torch.{dtype}"
        ):
            raise ValueError(
                f"out: expected an array of {dtype} {(n, *output.shape)}, "
                f"got {array.dtype} {tuple(array.shape)}"
            )
    if device is not None and (is_numpy or out.ids.device.type != device.type):
        raise ValueError(f"out: expected tensors on {device}; leave device out to follow out's")
