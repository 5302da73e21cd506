"""Reading rows where they lie: the whole ring, a random choice, or a held run."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arguments import integer
from .._errors import EmptyError
from .._ring.layout import ID, STAMP
from .._ring.limiter import wait_to_sample
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._sampling.sampler import Sampler
from .._sampling.window import Rows
from .._shm.waiting import Deadline, wait
from .._values.batch import Batch, Borrowed
from .._values.nesting import Nesting
from .._values.tensors import resolve_device, to_device
from .._values.types import Array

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
        self._viewers: list[tuple[int, int]] = []  # for each open view: forks so far, and thread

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

    @contextlib.contextmanager
    def view(self, owner: object, n: int, device: Any, timeout: float | None) -> Iterator[Batch]:
        """`owner` is kept here so that its handle stays open as long as the view."""
        n, deadline = integer("n", n, 1), Deadline(timeout)
        if n > self._layout.capacity // 2:
            raise ValueError(
                f"n: expected at most half the capacity, {self._layout.capacity // 2}, got {n}"
            )
        if device is not None and resolve_device(device).type != "cpu":
            raise ValueError(f"device: a view is host memory; use sample() for a copy on {device}")
        *columns, ids = self._columns(writable=device is not None)
        wait_to_sample(self._core, self._layout.limiter, n, deadline)
        viewer = (self._segment.attachment.forks, threading.get_ident())
        first = self._hold(
            n, deadline, may_wait=not deadline.forever or viewer not in self._viewers
        )
        try:
            self._viewers.append(viewer)
            held = ids[first : first + n].copy()
            outputs, ids, weights, probabilities = Arrays(
                [column[first : first + n] for column in columns],
                held,
                np.ones(n, np.float32),
                self._sampler.selection.probabilities(held).astype(np.float32),
            ).on(device)
            yield Borrowed(self._nesting.nest(outputs), ids, weights, probabilities)
        finally:
            if viewer[0] == self._segment.attachment.forks:
                self._core.release(first, n)
            self._viewers.remove(viewer)

    def _hold(self, n: int, deadline: Deadline, may_wait: bool) -> int:
        """A thread that has a view never waits forever for a second: it might wait for itself."""
        first, core = -1, self._core

        def try_hold() -> bool:
            nonlocal first
            first = core.hold(n)
            if first >= 0:
                return True
            span = self._ring.span()
            oldest, end = span.first, span.end
            before_wrap = min(end - oldest, self._layout.capacity - oldest % self._layout.capacity)
            if core.size() < n or max(before_wrap, end - oldest - before_wrap) < n:
                raise EmptyError(
                    f"no {n} neighbouring rows are stored; the buffer has {core.size()}"
                )
            if not may_wait:
                raise ValueError(
                    f"no room to hold {n} more rows, since at most half the ring is held; "
                    "leave this thread's other view first"
                )
            return False

        if not try_hold():
            wait(core, try_hold, deadline, f"{n} neighbouring rows that nobody holds or writes")
        return first
