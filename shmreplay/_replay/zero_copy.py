"""Reading rows where they lie: the whole ring, a random choice, or held rows."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arguments import flag, integer
from .._errors import EmptyError
from .._reading.at_random import Draws
from .._reading.planned import Planned
from .._reading.source import RingSource
from .._ring.layout import ID, STAMP
from .._ring.limiter import starve, wait_to_sample
from .._ring.plan import Arrays, Plan
from .._ring.ring import BEING_WRITTEN, Ring
from .._ring.views import InPlace, Release
from .._shm.supervision import check_collectors, failed
from .._shm.waiting import FOREVER, Deadline, attempts, wait
from .._values.batch import Batch, Borrowed
from .._values.nesting import Keys
from .._values.tensors import resolve_device, stored_to_device
from .._values.types import Ids

_STAMPS = Planned(Plan.of_columns({"stamps": STAMP}))
_BLIND_TRIES = 4  # before the ring is scanned for its rows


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


class Hold(NamedTuple):
    first: int  # slot
    step: int
    size: int
    holder: tuple[int, int]  # the handle's forks so far, and the thread

    @property
    def slots(self) -> slice:
        return slice(self.first, self.first + self.size * self.step, self.step)


class Holds:
    """Those of one handle."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._core, self._attachment = ring, ring.core, ring.segment.attachment

    def neighbours(self, n: int, deadline: Deadline) -> Hold:
        """A thread that has a hold never waits forever for a second: it might wait for itself."""
        rows = f"{n} neighbouring rows"

        def try_hold() -> tuple[int, int] | None:
            if isinstance(grid := self._core.hold(n, False), tuple):
                return grid
            if not self._has_run(n):
                message = f"no {rows} are stored; the buffer has {self._core.size()}"
                raise EmptyError(message + starve(self._core))
            if deadline.forever and self._ring.is_held_by_this_thread():
                raise ValueError(
                    f"no room to hold {n} more rows, since at most half the ring is held; "
                    "leave this thread's other view first"
                )
            return None

        if not (grid := try_hold()):
            grid = wait(self._core, try_hold, deadline, f"{rows} that nobody holds or writes")
        return self._noted(*grid, n)

    def spread(self, n: int) -> Hold | Ids:
        """A hold, or else the slots that must be copied instead: none, if no spacing is fair."""
        if (grid := self._core.hold(n, True)) is None:
            return np.empty(0, np.int64)
        return self._noted(*grid, n) if isinstance(grid, tuple) else grid

    def _noted(self, first: int, step: int, n: int) -> Hold:
        self._ring.holders.append(holder := self._ring.this_thread())
        return Hold(first, step, n, holder)

    def release(self, hold: Hold) -> None:
        forks, _ = hold.holder
        if forks == self._attachment.forks:
            self._core.release(hold.first, hold.step, hold.size)
        self._ring.holders.remove(hold.holder)

    def _has_run(self, n: int) -> bool:
        """Whether n slots side by side have ids that follow each other, or may be about to."""
        span, capacity = self._ring.span(), self._ring.layout.capacity
        before_wrap = min(span.end - span.first, capacity - span.first % capacity)
        longest = max(before_wrap, span.end - span.first - before_wrap)
        if self._core.size() < n or longest < n:
            return False
        ids = self._core.occupants(np.arange(capacity)) if span.gaps_end > span.first else None
        if ids is None or self._ring.span() != span:  # no gaps, or writers are closing them
            return True
        coming = ids == BEING_WRITTEN
        follows = (np.diff(ids) == 1) & (ids[:-1] >= 0) | coming[:-1] | coming[1:]
        breaks = np.flatnonzero(np.concatenate([[True], ~follows, [True]]))
        return bool(np.diff(breaks).max() >= n)


class ZeroCopy:
    def __init__(self, source: RingSource) -> None:
        self._source, self._ring = source, (ring := source.ring)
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
        if failed:
            check_collectors()
        source = self._source
        draws = Draws(source.default_size() if batch_size is None else batch_size, beta)
        if timeout is None:
            chosen = source.draw(_STAMPS, draws, None, None, FOREVER)
        else:
            chosen = source.draw_patiently(_STAMPS, draws, None, None, Deadline(timeout))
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
        check_collectors()
        wait_to_sample(self._core, n, deadline)
        hold = self._holds.spread(n) if spread else self._holds.neighbours(n, deadline)
        if not isinstance(hold, Hold):
            return self._as_view(columns, self._copied(columns.plan, hold, n), device), lambda: None
        try:
            held = self._layout.view(self._segment.body(), ID)[hold.slots].copy()
            outputs = columns.arrays(hold.slots, writable=device is not None)
            weights, probabilities = np.ones((2, n), np.float32)
            arrays = Arrays(outputs, held, weights, probabilities)
            batch = self._as_view(columns, arrays, device)
            self._core.count_sampled(n, arrays)
        except BaseException:
            self._holds.release(hold)
            raise
        return batch, functools.partial(self._holds.release, hold)

    def _as_view(self, columns: InPlace, arrays: Arrays, device: Any) -> Batch:
        for array in arrays.outputs if device is None else ():
            array.flags.writeable = False
        self._core.set_probabilities(arrays)
        *outputs, ids, weights, probabilities = stored_to_device(arrays.flat(), device)
        return Borrowed(columns.nest(outputs), ids, weights, probabilities)

    def _copied(self, plan: Plan, slots: Ids, n: int) -> Arrays:
        """These slots' rows, and for any that are missing, others that are equally likely."""
        ring, capacity = self._ring, self._layout.capacity
        found = ring.read(plan, slots, any_lap=True).found()
        # Blind tries do not count against the time limit, so the list is tried at least once.
        for is_blind in itertools.chain([True] * _BLIND_TRIES, (False for _ in attempts())):
            if not (missing := n - len(found.ids)) or self._core.size() < n:
                break
            rng, span = np.random.default_rng(self._core.random()), self._ring.span()
            if is_blind:
                length = span.end - span.first
                ids = span.first + rng.choice(length, min(missing, length), replace=False)
            else:
                ids = rng.permutation(self._ring.stored_ids())[:n]
            ids = ids[~np.isin(ids % capacity, found.ids % capacity)][:missing]
            found = Arrays.concatenate([found, ring.read(plan, ids, any_lap=True).found()])
        if len(found.ids) == n:
            self._core.count_sampled(n, found)
            return found
        message = f"no {n} rows are stored; the buffer has {self._core.size()}"
        raise EmptyError(message + starve(self._core))
