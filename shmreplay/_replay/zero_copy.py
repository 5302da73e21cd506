"""Reading rows where they lie: the whole ring, a random choice, or held rows."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arguments import flag, integer
from .._ring.layout import ID, STAMP
from .._ring.limiter import wait_to_sample
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._ring.views import InPlace, Release
from .._sampling.sampler import Sampler
from .._sampling.window import Rows
from .._shm.waiting import Deadline
from .._values.batch import Batch, Borrowed
from .._values.nesting import Keys
from .._values.tensors import resolve_device, stored_to_device
from .holds import Holds

_STAMPS = Rows(Plan.of_columns({"stamps": STAMP}))


class Draw:
    """A random choice of rows, with nothing copied. `slots` indexes `arrays()` or `tensors()`.

    `ids`, `weights` and `probabilities` are as in a `Batch`.
    """

    def __init__(self, owner: object, ring: Ring, chosen: Batch) -> None:
        self._owner, self._core, self._stamps = owner, ring.core, chosen["stamps"]
        self.ids: NDArray[np.int64] = chosen.ids
        self.slots: NDArray[np.int64] = chosen.ids % ring.layout.capacity
        self.weights: NDArray[np.float32] = chosen.weights
        self.probabilities: NDArray[np.float32] = chosen.probabilities

    def intact(self) -> NDArray[np.bool_]:
        """Which rows have not changed since the draw. Ask after reading, and discard the others."""
        now = self._core.stamps(self.ids)
        intact: NDArray[np.bool_] = (now != 0) & ((now ^ self._stamps) >> _core.COUNT_SHIFT == 0)
        return intact


class ZeroCopy:
    def __init__(self, ring: Ring, sampler: Sampler) -> None:
        self._ring, self._sampler = ring, sampler
        self._segment, self._core, self._layout = ring.segment, ring.core, ring.layout
        self._in_place = functools.lru_cache(32)(functools.partial(InPlace, ring))
        self._holds = Holds(ring)

    def whole(self, device: Any) -> dict[str, Any]:
        columns = self._in_place(None)
        arrays = columns.arrays(slice(None), writable=bool(device))
        return columns.nest(stored_to_device(arrays, device))

    def draw(
        self, owner: object, batch_size: int | None, beta: float, timeout: float | None
    ) -> Draw:
        chosen = self._sampler.sample(_STAMPS, batch_size, beta=beta, timeout=timeout)
        return Draw(owner, self._ring, chosen)

    def hold(
        self, n: int, spread: bool, fields: Keys, device: Any, timeout: float | None
    ) -> tuple[Batch, Release]:
        n, spread, deadline = integer("n", n, 1), flag("spread", spread), Deadline(timeout)
        if n > self._layout.capacity // 2:
            raise ValueError(
                f"n: expected at most half the capacity, {self._layout.capacity // 2}, got {n}"
            )
        if device is not None and resolve_device(device).type != "cpu":
            raise ValueError(f"device: a view is host memory; use sample() for a copy on {device}")
        columns = self._in_place(fields)
        wait_to_sample(self._core, self._layout.limiter, n, deadline)
        hold = self._holds.take(n, spread, deadline)
        try:
            held = self._layout.view(self._segment.body(), ID)[hold.slots].copy()
            arrays = Arrays(
                columns.arrays(hold.slots, writable=device is not None),
                held,
                np.ones(n, np.float32),
                self._sampler.selection.probabilities(held).astype(np.float32),
            )
            *outputs, ids, weights, probabilities = stored_to_device(arrays.flat(), device)
        except BaseException:
            self._holds.release(hold)
            raise
        batch = Borrowed(columns.nest(outputs), ids, weights, probabilities)
        return batch, functools.partial(self._holds.release, hold)
