"""Reading rows where they lie: the whole ring, a random choice, or a held run."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arguments import integer
from ._batch import Batch, Borrowed
from ._device import resolve, to_device
from ._errors import EmptyError
from ._layout import ID, STAMP
from ._nesting import Nesting
from ._recipe import Output, Recipe
from ._sampler import Sampler
from ._segment import Segment
from ._values import Array
from ._waiting import Deadline, wait

_STAMPS = Recipe({"stamps": Output(_core.FIRST, STAMP)})


class Draw:
    """A random choice of rows, with nothing copied. `slots` indexes `arrays()` or `tensors()`.

    `ids`, `weights` and `probabilities` are as in a `Batch`.
    """

    def __init__(self, owner: object, sampler: Sampler, chosen: Batch) -> None:
        self._owner, self._ring, self._stamps = owner, sampler.ring, chosen["stamps"]
        self.ids: NDArray[np.int64] = chosen.ids
        self.slots: NDArray[np.int64] = chosen.ids % sampler.layout.capacity
        self.weights: NDArray[np.float32] = chosen.weights
        self.probabilities: NDArray[np.float32] = chosen.probabilities

    def intact(self) -> NDArray[np.bool_]:
        """Which rows have not changed since the draw. Ask after reading, and discard the others."""
        now = self._ring.stamps(self.ids)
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
    def __init__(self, segment: Segment, sampler: Sampler) -> None:
        self._segment, self._sampler = segment, sampler
        self._ring, self._layout = sampler.ring, sampler.layout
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
        chosen = self._sampler.sample(_STAMPS, batch_size, beta, True, False, None, None, timeout)
        return Draw(owner, self._sampler, chosen)

    @contextlib.contextmanager
    def view(self, owner: object, n: int, device: Any, timeout: float | None) -> Iterator[Batch]:
        """`owner` is kept here so that its handle stays open as long as the view."""
        n, deadline = integer("n", n, 1), Deadline(timeout)
        if n > self._layout.capacity // 2:
            raise ValueError(
                f"n: expected at most half the capacity, {self._layout.capacity // 2}, got {n}"
            )
        if device is not None and resolve(device).type != "cpu":
            raise ValueError(f"device: a view is host memory; use sample() for a copy on {device}")
        *columns, ids = self._columns(writable=device is not None)
        self._sampler.admit(n, deadline)
        viewer = (self._segment.attachment.forks, threading.get_ident())
        first = self._hold(
            n, deadline, may_wait=not deadline.forever or viewer not in self._viewers
        )
        try:
            self._viewers.append(viewer)
            held = ids[first : first + n].copy()
            arrays = [column[first : first + n] for column in columns]
            arrays += [
                held,
                np.ones(n, np.float32),
                self._sampler.probabilities(held).astype(np.float32),
            ]
            arrays = to_device(arrays, device)
            yield Borrowed(self._nesting.nest(arrays), arrays)
        finally:
            if viewer[0] == self._segment.attachment.forks:
                self._ring.release(first, n)
            self._viewers.remove(viewer)

    def _hold(self, n: int, deadline: Deadline, may_wait: bool) -> int:
        """A thread that has a view never waits forever for a second: it might wait for itself."""
        first, ring = -1, self._ring

        def try_hold() -> bool:
            nonlocal first
            first = ring.hold(n)
            if first >= 0:
                return True
            oldest, end, *_ = ring.span()
            before_wrap = min(end - oldest, self._layout.capacity - oldest % self._layout.capacity)
            if ring.size() < n or max(before_wrap, end - oldest - before_wrap) < n:
                raise EmptyError(
                    f"no {n} neighbouring rows are stored; the buffer has {ring.size()}"
                )
            if not may_wait:
                raise ValueError(
                    f"no room to hold {n} more rows, since at most half the ring is held; "
                    "leave this thread's other view first"
                )
            return False

        if not try_hold():
            wait(ring, try_hold, deadline, f"{n} neighbouring rows that nobody holds or writes")
        return first
