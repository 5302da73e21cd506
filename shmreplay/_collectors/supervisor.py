"""`Supervisor`: the owner's thread that starts lives, watches them, and replaces them.

It looks at every life in turn and then sleeps, instead of waking for each report, so it seldom
takes the GIL from a learner.
"""

import contextlib
import logging
import queue
import threading
import time
import traceback
from dataclasses import dataclass

import numpy as np

from .._errors import CollectorError
from .._shm.interrupts import uninterrupted
from .._shm.names import sweep
from . import janitor
from .channel import keep_from_forks
from .latch import Latch
from .life import Launcher, Life
from .reports import Reports
from .worker import Worker

HEALTHY_AFTER = 60.0  # seconds, after which a life's failure is the first in a row again
_PAUSE, _PAUSE_A_WORKER, _SHORT_PAUSE = 0.05, 0.001, 0.002
_BUSY_BYTES = 1 << 14  # a socket that moved so much may have more behind it

_log = logging.getLogger("shmreplay")


@dataclass
class _Place:
    index: int
    life: Life | None = None
    lives: int = 0
    failures: int = 0  # in a row


class Supervisor:
    """Only its thread starts and buries lives. `_lock` guards their sockets, and the reports."""

    def __init__(self, launcher: Launcher, count: int, restarts: int, seed: int | None) -> None:
        self._launcher, self._restarts = launcher, restarts
        self._entropy = np.random.SeedSequence(seed).entropy
        self._places = [_Place(index) for index in range(count)]
        self._lock, self._reports = threading.RLock(), Reports()
        self._stop_requests: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._stopping = self._one_has_returned = False
        self._failure: tuple[int, str] | None = None
        self.pids: dict[int, int] = {}  # by index
        self.restarted = 0
        self.start_error: BaseException | None = None
        self.started, self.finished = Latch(), Latch()
        self.thread = threading.Thread(target=self._run, name="shmreplay collectors", daemon=True)

    def check(self) -> None:
        if self._failure:
            raise CollectorError(*self._failure)

    def replaces_writers_of(self, name: str) -> bool:
        """After a failure too, which the wait then raises in place of a lost writer."""
        return not self._one_has_returned and self._launcher.job.mentions(name)

    def request_stop(self, grace: float) -> None:
        self._stop_requests.put(grace)

    @uninterrupted
    def take_reports(self) -> Reports:
        with self._lock:
            for life in self._lives():
                life.listen(self._reports)
            reports, self._reports = self._reports, Reports()
        return reports

    def _lives(self) -> list[Life]:
        return [life for place in self._places if (life := place.life)]

    def _run(self) -> None:
        with contextlib.ExitStack() as last:
            last.callback(self.finished.set)
            last.callback(self.started.set)
            last.callback(sweep, automatic_only=True)  # the buffers that killed lives had made
            try:
                self._janitor = last.enter_context(contextlib.closing(janitor.Janitor()))
                keep_from_forks(self._janitor.line)
                for place in self._places:
                    if self._stop_requests.empty():
                        self._start(place)
            except Exception as error:
                self.start_error = error
                self._stop(janitor.GRACE)
            self.started.set()
            self._watch()

    def _start(self, place: _Place) -> None:
        sequence = np.random.SeedSequence(self._entropy, spawn_key=(place.index, place.lives))
        seed = int(sequence.generate_state(1)[0] >> 2)  # so that seed + lane fits an int32
        life = self._launcher.start(Worker(place.index, len(self._places), seed))
        self._janitor.watch(life.pid)  # before it gets the job, so that none works unwatched
        with self._lock:
            place.life, place.lives, self.pids[place.index] = life, place.lives + 1, life.pid
            life.listen(self._reports)

    def _watch(self) -> None:
        pause = 0.0
        while self._lives():
            try:
                grace = self._stop_requests.get(timeout=pause)
            except queue.Empty:
                grace = None
            busy = [self._look_at(place) for place in self._places]
            if grace is not None:
                self._stop(grace)
            hurried = self._stopping or any(busy)
            pause = _SHORT_PAUSE if hurried else max(_PAUSE, _PAUSE_A_WORKER * len(busy))

    def _stop(self, grace: float) -> None:
        for life in self._lives():
            if not self._stopping:
                life.ask_to_end()
            life.kill_after(grace)
        self._stopping = True

    def _look_at(self, place: _Place) -> bool:
        """Returns whether its socket is busy."""
        if not (life := place.life):
            return False
        with self._lock:
            if not life.has_ended():
                return life.listen(self._reports) >= _BUSY_BYTES
            place.life, failure = None, life.bury(self._reports)
        self._janitor.forget(life.pid)
        if failure is None:
            self._one_has_returned = True
        elif not self._stopping:
            self._replace(place, life, failure)
        elif life.traceback:
            _log.warning("collector %d was being stopped, and %s", place.index, failure)
        if not place.life:
            del self.pids[place.index]
        return False

    def _replace(self, place: _Place, life: Life, failure: str) -> None:
        was_healthy = time.monotonic() - life.began >= HEALTHY_AFTER
        place.failures = 1 if was_healthy else place.failures + 1
        if place.failures > self._restarts:
            repeatedly = f"failed {place.failures} times in a row. At last it "
            self._give_up(place, repeatedly + failure if self._restarts else failure)
            return
        tally = f"{place.failures} of {self._restarts}"
        _log.warning("restarting collector %d (%s), which %s", place.index, tally, failure)
        try:
            self._start(place)
            self.restarted += 1
        except Exception:
            self._give_up(place, f"{failure}\nIt could not be restarted:\n{traceback.format_exc()}")

    def _give_up(self, place: _Place, failure: str) -> None:
        _log.error("collector %d %s", place.index, failure)
        self._failure = self._failure or (place.index, failure)
