"""Reading rows where they lie: the whole ring, a random choice, or a held run."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arguments import integer
from .._ring.layout import ID, STAMP
from .._ring.limiter import wait_to_sample
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._sampling.sampler import Sampler
from .._sampling.window import Rows
from .._shm.waiting import Deadline
from .._values.batch import Batch, Borrowed
from .._values.nesting import Keys, Nesting, chosen
from .._values.tensors import resolve_device, to_device
from .._values.types import Array
from .holds import Hold, Holds, View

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


def _uncompressed(node: Any) -> Any:
    """A tree of fields without the compressed ones. A tuple that loses one becomes a dict."""
    if not isinstance(node, dict | tuple):
        return None if node.compress else node
    children = node.items() if isinstance(node, dict) else enumerate(node)
    kept = {key: left for key, child in children if (left := _uncompressed(child))}
    return tuple(kept.values()) if isinstance(node, tuple) and len(kept) == len(node) else kept


class ZeroCopy:
    def __init__(self, ring: Ring, sampler: Sampler) -> None:
        self._ring, self._sampler = ring, sampler
        self._segment, self._core, self._layout = ring.segment, ring.core, ring.layout
        self._nesting = Nesting(_uncompressed(self._layout.schema.tree()) or {})
        self._holds = Holds(ring)

    def _columns(self, *, writable: bool) -> list[Array]:
        """Every uncompressed field of every slot, then the ids."""
        body = self._segment.body(writable=writable)
        plain = [column for column in self._layout.columns.values() if not column.packed]
        return [self._layout.view(body, column) for column in (*plain, ID)]

    def whole(self, device: Any) -> dict[str, Any]:
        return self._nesting.nest(to_device(self._columns(writable=bool(device)), device))

    def draw(
        self, owner: object, batch_size: int | None, beta: float, timeout: float | None
    ) -> Draw:
        chosen = self._sampler.sample(_STAMPS, batch_size, beta=beta, timeout=timeout)
        return Draw(owner, self._ring, chosen)

    def view(self, owner: object, n: int, fields: Keys, device: Any, timeout: float | None) -> View:
        return View(owner, functools.partial(self._hold, n, fields, device, timeout), self._holds)

    def _hold(self, n: int, fields: Keys, device: Any, timeout: float | None) -> tuple[Hold, Batch]:
        n, deadline = integer("n", n, 1), Deadline(timeout)
        if n > self._layout.capacity // 2:
            raise ValueError(
                f"n: expected at most half the capacity, {self._layout.capacity // 2}, got {n}"
            )
        if device is not None and resolve_device(device).type != "cpu":
            raise ValueError(f"device: a view is host memory; use sample() for a copy on {device}")
        chosen(self._nesting.structure, fields)  # refused before anything is held
        *columns, slot_ids = self._columns(writable=device is not None)
        wait_to_sample(self._core, self._layout.limiter, n, deadline)
        hold = self._holds.take(n, deadline)
        try:
            slots = slice(hold.first, hold.first + n)
            held = slot_ids[slots].copy()
            outputs, ids, weights, probabilities = Arrays(
                [column[slots] for column in columns],
                held,
                np.ones(n, np.float32),
                self._sampler.selection.probabilities(held).astype(np.float32),
            ).on(device)
        except BaseException:
            self._holds.release(hold)
            raise
        return hold, Borrowed(
            chosen(self._nesting.nest(outputs), fields), ids, weights, probabilities
        )
