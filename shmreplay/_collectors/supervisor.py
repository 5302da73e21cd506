"""`Supervisor`: the owner's thread that has lives started, watches them, and replaces them.

It looks at every life in turn and then sleeps, instead of waking for each report, so it seldom
takes the GIL from a learner.
"""

import contextlib
import logging
import math
import os
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from .. import _core
from .._errors import CollectorError
from .._shm import supervision
from .._shm.attachment import open_attachments
from .._shm.interrupts import uninterrupted
from .._shm.names import sweep
from . import board, nursery
from .job import Job
from .launcher import Event, Launcher
from .life import Life, ending
from .reports import Reports
from .setup import Setup
from .worker import Birth, Worker

HEALTHY_AFTER = 60.0  # seconds, after which a life's failure is the first in a row again
STOPPED_FOR = 10.0  # seconds, after which a life that stays stopped is replaced
_PAUSE, _PAUSE_A_WORKER, _SHORT_PAUSE = 0.05, 0.001, 0.002
_LATE = 0.5  # a look that comes later than this found the owner itself stopped
_BUSY_BYTES = 1 << 14  # a socket that moved so much may have more behind it
_MOST_STACKS = 3

_log = logging.getLogger("shmreplay")
_LOOK_AGAIN = 0.05  # seconds; only one waiter is woken


class Latch:
    """Set once. `threading.Event` would not do: a Ctrl-C in its `wait` can leave it locked."""

    def __init__(self) -> None:
        self._is_set = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._is_set = True
        self._wake.put(None)

    def wait_briefly(self, at_most: float = _LOOK_AGAIN) -> bool:
        """Returns whether it is set."""
        if not self._is_set:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=max(0, min(at_most, _LOOK_AGAIN)))
        return self._is_set

    def wait(self) -> None:
        while not self.wait_briefly():
            pass


@dataclass
class _Place:
    index: int
    life: Life | None = None
    is_awaited: bool = False  # a life has been asked for
    lives: int = 0
    failures: int = 0  # in a row


@dataclass(frozen=True)
class Rules:
    count: int
    restarts: int
    stall_seconds: float
    forks: bool


class Supervisor:
    """Only its thread talks to the nursery. `_lock` guards the lives' sockets, and the reports."""

    def __init__(self, job: Job, setup: Setup, rules: Rules) -> None:
        self._job, self._setup, self._rules, self._directory = job, setup, rules, os.getcwd()
        self._entropy = np.random.SeedSequence(setup.seed or None).entropy
        self._places = [_Place(index) for index in range(rules.count)]
        self._launcher: Launcher | None = None
        self._lock, self._reports = threading.RLock(), Reports()
        self._stop_requests: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._stopped_by = math.inf  # when the nursery must have ended
        self._one_has_returned = False
        self._failure: tuple[int, str] | None = None
        self.pids: dict[int, int] = {}  # by index
        self.restarted = 0
        self.supervising = contextlib.ExitStack()  # until it closes, waits count on these workers
        self.start_error: BaseException | None = None
        self.started, self.finished = Latch(), Latch()
        self.thread = threading.Thread(target=self._run, name="shmreplay collectors", daemon=True)

    def check(self) -> None:
        if self._failure:
            raise CollectorError(*self._failure)

    def has(self, name: str) -> bool:
        return name in self._job.names

    def replaces_writers(self) -> bool:
        """After a failure too, which the wait then raises in place of a lost writer."""
        return not self._one_has_returned

    @uninterrupted
    def whereabouts(self, silent_for: float, pids: Collection[int] = ()) -> list[str]:
        """Of the workers that have been silent for so long, or have these pids."""
        with self._lock:
            found = [
                (place.index, life)
                for place in self._places
                if (life := place.life) and (life.silent >= silent_for or life.pid in pids)
            ]
            lines = [
                f"collector {index} (pid {life.pid}) {life.whereabouts(self._setup.stacks_fd)}"
                for index, life in found[:_MOST_STACKS]
            ]
        others = [index for index, _ in found[_MOST_STACKS:]]
        return [*lines, f"and also collectors {others}"] if others else lines

    def request_stop(self, grace: float) -> None:
        self._stop_requests.put(grace)

    @uninterrupted
    def take_reports(self) -> Reports:
        with self._lock:
            for place in self._places:
                if place.life:
                    place.life.listen(self._reports)
            reports, self._reports = self._reports, Reports()
        return reports

    @property
    def _stopping(self) -> bool:
        return self._stopped_by < math.inf

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.ExitStack() as last:
            last.callback(self.finished.set)
            last.callback(self.started.set)
            last.callback(sweep)  # the buffers that killed lives had made
            try:
                for attachment in filter(lambda each: self.has(each.name), open_attachments()):
                    attachment.count_lock(_core.COLLECTORS_BYTE, 1)
                    last.callback(attachment.count_lock, _core.COLLECTORS_BYTE, -1)
                    attachment.count_lock(_core.SUPERVISED_BYTE, 1)
                    self.supervising.callback(attachment.count_lock, _core.SUPERVISED_BYTE, -1)
                self._setup.board_fd = board.new_board(self._rules.count)
                last.callback(os.close, self._setup.board_fd)
                self._setup.stacks_fd = _core.memory_file("shmreplay stacks")
                last.callback(os.close, self._setup.stacks_fd)
                self._board = board.mapped(self._setup.board_fd)
                last.callback(delattr, self, "_board")
                for place in self._places:
                    self._ask_for_life(place)
            except Exception as error:
                self.start_error = error
                return
            try:
                self._watch()
            except Exception:  # the owner must learn of it, and no life may go on unwatched
                self._give_up(self._places[0], f"lost its supervisor:\n{traceback.format_exc()}")
                self._stopped_by = 0
                self._bury_nursery()

    def _ask_for_life(self, place: _Place) -> None:
        sequence = np.random.SeedSequence(self._entropy, spawn_key=(place.index, place.lives))
        seed = int(sequence.generate_state(1)[0] >> 2)  # so that seed + lane fits an int32
        self._launcher = self._launcher or Launcher(self._setup, self._rules.forks, self._directory)
        worker = Worker(place.index, len(self._places), seed)
        self._launcher.request(nursery.START, Birth(worker, place.lives))
        place.is_awaited, place.lives = True, place.lives + 1

    def _watch(self) -> None:
        pause, looked_at = 0.0, time.monotonic()
        while launcher := self._launcher:
            with contextlib.suppress(queue.Empty):
                self._stop(launcher, self._stop_requests.get(timeout=pause))
            for event in launcher.exchange():
                self._note(event)
            if launcher.has_ended:
                self._bury_nursery()
                continue
            launcher.wake()
            if (now := time.monotonic()) >= self._stopped_by:
                launcher.kill()
            seconds, looked_at = min(now - looked_at, pause + _LATE), now
            busy = [self._look_at(launcher, place, seconds) for place in self._places]
            if not (awaited := any(place.is_awaited for place in self._places)):
                if not self._job.needs_import or self._is_past_import():
                    self.started.set()
                if not self.pids and not self._stopping:
                    self._stop(launcher, 0)
            pause = max(_PAUSE, _PAUSE_A_WORKER * len(busy))
            if self._stopping or awaited:
                pause /= 8
            if any(busy):
                pause = _SHORT_PAUSE

    def _is_past_import(self) -> bool:
        return any(p.lives > 1 or not p.life or p.life.is_working for p in self._places)

    def _stop(self, launcher: Launcher, grace: float) -> None:
        """A nursery that is still importing has no lives, and one that is late is killed."""
        launcher.request(nursery.STOP, grace)
        patience = min(grace, 1e9) + 1 if launcher.is_ready else 0
        self._stopped_by = min(self._stopped_by, time.monotonic() + patience)

    def _note(self, event: Event) -> None:
        place = self._places[event.worker]
        if event.kind == nursery.STARTED:
            life = Life(event.detail, socket.socket(fileno=event.fds[0]), self._board[place.index])
            self.restarted += place.lives > 1
            with self._lock:
                place.life, place.is_awaited, self.pids[place.index] = life, False, life.pid
        elif event.kind == nursery.NOT_STARTED:
            self._after(place, f"could not be started:\n{event.detail.rstrip()}")
        elif event.kind == nursery.ENDED:
            self._bury(place, event.detail)

    def _look_at(self, launcher: Launcher, place: _Place, seconds: float) -> bool:
        """Returns whether its socket is busy."""
        if not (life := place.life):
            return False
        with self._lock:
            life.grow_older(seconds)
            is_busy = life.listen(self._reports) >= _BUSY_BYTES
            if life.condemned is None and (why := self._reason_to_end(life)) is not None:
                life.condemned = why
                launcher.request(nursery.END, place.index, nursery.GRACE)
        return is_busy

    def _reason_to_end(self, life: Life) -> str | None:
        if life.has_failed:
            return ""  # it has said why, but its exit may wait for a thread that never ends
        if life.stopped >= STOPPED_FOR:
            return f"stayed stopped for {STOPPED_FOR:g} s"
        if life.silent >= (stall := self._rules.stall_seconds) and not self._stopping:
            where = life.whereabouts(self._setup.stacks_fd)
            return f"has not called shmreplay for {stall:g} s, and {where}"
        return None

    def _bury_nursery(self) -> None:
        """The kernel kills its lives with it."""
        assert self._launcher
        launcher, self._launcher = self._launcher, None
        if not launcher.has_ended:
            launcher.kill()
        status = launcher.close()
        for place in [place for place in self._places if place.life or place.is_awaited]:
            if place.life:
                nursery.kill_group(place.life.pid)
                _await_death(place.life.pid)
                self._bury(place, -signal.SIGKILL)
            else:
                self._after(place, f"could not be started: the process for that {ending(status)}")

    def _bury(self, place: _Place, status: int) -> None:
        life = place.life
        assert life
        with self._lock:
            place.life, failure = None, life.bury(status, self._reports)
        if life.was_refused and not self.started.wait_briefly(0):
            self.start_error = TypeError(life.traceback)
            self.started.set()
        if self.start_error:
            failure = None
        elif self._stopping and life.traceback:
            _log.warning("collector %d was being stopped, and %s", place.index, failure)
        if life.age >= HEALTHY_AFTER:
            place.failures = 0
        self._after(place, failure)

    def _after(self, place: _Place, failure: str | None) -> None:
        place.is_awaited = False
        if failure is None:
            self._one_has_returned = True
        elif not self._stopping:
            self._replace(place, failure)
        if not place.is_awaited:
            self.pids.pop(place.index, None)

    def _replace(self, place: _Place, failure: str) -> None:
        place.failures += 1
        if place.failures > (restarts := self._rules.restarts):
            repeatedly = f"failed {place.failures} times in a row. At last it "
            self._give_up(place, repeatedly + failure if restarts else failure)
            return
        tally = f"{place.failures} of {restarts}"
        _log.warning("restarting collector %d (%s), which %s", place.index, tally, failure)
        try:
            self._ask_for_life(place)
        except Exception:
            self._give_up(place, f"{failure}\nIt could not be restarted:\n{traceback.format_exc()}")

    def _give_up(self, place: _Place, failure: str) -> None:
        _log.error("collector %d %s", place.index, failure)
        self._failure = self._failure or (place.index, failure)
        supervision.failed.add(self)


def _await_death(pid: int) -> None:
    """Of a process that has been killed, and is not our child. Its successor needs its lanes."""
    deadline = time.monotonic() + 1
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                if stat.read().rpartition(b")")[2].split()[0] == b"Z":
                    return
            time.sleep(0.001)
