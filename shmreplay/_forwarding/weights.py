"""Both ends of the traffic for `SharedWeights`, whose bytes go with the questions."""

import threading
import time
from collections.abc import Callable
from typing import Any

from .._shm.waiting import FOREVER
from .._values.types import Array
from .._weights.weights import SharedWeights
from .messages import LEAST_GATHERING, Stage

_PATIENCE, _LONGEST_REST = 0.2, 2.0  # seconds


class Copies:
    """The newest version's bytes as `share` gives them, once for all of this process's nodes."""

    def __init__(self, weights: SharedWeights, share: Callable[[Array], object]) -> None:
        self.weights, self._share, self._lock = weights, share, threading.Lock()
        self._newest: tuple[int, object] = 0, None

    def newest(self) -> tuple[int, object]:
        with self._lock:
            if self._newest[0] != self.weights.version:
                self._newest = 0, None  # first, for its memory
                version, data = self.weights._private_copy()
                self._newest = version, self._share(data)
            return self._newest


class WeightsInbox:
    """It rests for as long as a version took to cross, which leaves half the link to the rows."""

    is_behind, gathering, warning = False, LEAST_GATHERING, ""

    def __init__(self, copies: Copies) -> None:
        self._copies, self._weights, self._core = copies, copies.weights, copies.weights._core
        self._theirs: tuple[int, bool] | None = None  # the stand-in's version; if it is shut down
        self._asked_at = self._rests_until = 0.0
        self._is_asking = self._has_all = False
        self._asked_in = Stage.FLOWING

    def _ours(self) -> tuple[int, bool]:
        return self._weights.version, self._core.is_shut_down()

    def work(self, stage: Stage) -> None:
        if self._is_asking or stage > Stage.FLOWING:
            return
        time.sleep(max(0, self._rests_until - time.monotonic()))
        armed = self._core.arm_bell()
        if self._theirs == self._ours():
            self._core.await_bell(armed, _PATIENCE)

    def question(self, stage: Stage) -> tuple[Any, ...]:
        self._is_asking, self._asked_in, self._asked_at = True, stage, time.monotonic()
        is_due = self._theirs and self._theirs[0] < self._weights.version and stage == Stage.FLOWING
        return *(self._copies.newest() if is_due else (0, None)), self._core.is_shut_down()

    def take(self, answer: tuple[int, bool] | None) -> None:
        took = (now := time.monotonic()) - self._asked_at
        self._theirs, self._is_asking = answer, False
        self._rests_until = now + max(min(took, _LONGEST_REST), self.gathering)
        self._has_all = bool(answer) and self._asked_in > Stage.FLOWING
        if answer and answer[1]:
            self._weights.shutdown()

    def has_all(self, stage: Stage) -> bool:
        return self._has_all or stage == Stage.LOST

    def is_done(self) -> bool:
        return True

    def end(self) -> None:
        pass

    close = end


class WeightsOutbox:
    def __init__(self, weights: SharedWeights) -> None:
        self._weights, self._lock = weights, threading.Lock()
        weights._core.outlast_shutdown()

    def answer(self, version: int, data: Array | None, is_shut_down: bool) -> tuple[int, bool]:
        weights = self._weights

        def fill(slot: Array) -> None:
            slot[:] = data

        with self._lock:
            if version > weights.version:
                weights._slots.publish(fill, FOREVER, version)
            if is_shut_down:
                weights.shutdown()
            return weights.version, weights._core.is_shut_down()
