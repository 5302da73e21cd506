"""`LocalCrew`: the lives on this machine. It has them started, watches them, and ends the stuck.

It looks at every life in turn and then sleeps, instead of waking for each report, so it seldom
takes the GIL from a learner.
"""

import contextlib
import math
import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from .. import _core
from .._shm.interrupts import uninterrupted
from .._shm.names import sweep
from . import board, nursery
from .crew import Began, Ended, Event
from .launcher import Launcher, Message
from .life import Life, ending
from .reports import Reports
from .setup import Setup
from .worker import Birth

STOPPED_FOR = 10.0  # seconds, after which a life that stays stopped is replaced
_PAUSE, _PAUSE_A_WORKER, _SHORT_PAUSE = 0.05, 0.001, 0.002
_LATE = 0.5  # a look that comes later than this found the owner itself stopped
_BUSY_BYTES = 1 << 14  # a socket that moved so much may have more behind it
_MOST_STACKS = 3
_DESCRIPTORS_A_WORKER, _SPARE_DESCRIPTORS = 2, 256


@dataclass(frozen=True)
class Rules:
    count: int
    restarts: int
    stall_seconds: float
    forks: bool
    needs_import: bool  # so the job may yet be refused, by the first life


class LocalCrew:
    """A `Crew`, whose thread blocks every signal. `_lock` guards the lives, and the reports."""

    def __init__(self, setup: Setup, rules: Rules) -> None:
        self._setup, self._rules, self._directory = setup, rules, os.getcwd()
        self._launcher: Launcher | None = None
        self._lives: dict[int, Life] = {}  # by index
        self._awaited: set[int] = set()
        self._lock, self._reports = threading.RLock(), Reports()
        self._stopped_by = math.inf  # when the nursery must have ended
        self._is_past_import = not rules.needs_import
        self.pause, self._looked_at = 0.0, time.monotonic()

    def open(self, last: contextlib.ExitStack) -> None:
        last.callback(sweep)  # the buffers that killed lives had made
        self._setup.board_fd = board.new_board(self._rules.count)
        last.callback(os.close, self._setup.board_fd)
        self._setup.stacks_fd = _core.memory_file("shmreplay stacks")
        last.callback(os.close, self._setup.stacks_fd)
        self._board = board.mapped(self._setup.board_fd)
        last.callback(delattr, self, "_board")
        last.callback(self._bury_nursery)

    def start(self, birth: Birth) -> None:
        self._launcher = self._launcher or Launcher(self._setup, self._rules.forks, self._directory)
        self._launcher.request(nursery.START, birth)
        self._awaited.add(birth.worker.index)

    def stop(self, grace: float) -> None:
        """A nursery that is still importing has no lives, and one that is late is killed."""
        if launcher := self._launcher:
            launcher.request(nursery.STOP, grace)
            patience = min(grace, 1e9) + 1 if launcher.is_ready else 0
            self._stopped_by = min(self._stopped_by, time.monotonic() + patience)

    def finish(self) -> None:
        self.stop(0)

    def abandon(self) -> None:
        """It waits for nothing else."""

    def has_started(self) -> bool:
        return self._is_past_import and not self._awaited

    def has_ended(self) -> bool:
        return not self._launcher

    @property
    def _stopping(self) -> bool:
        return self._stopped_by < math.inf

    def look(self) -> Iterator[Event]:
        if not (launcher := self._launcher):
            self.pause = _PAUSE
            return
        yield from filter(None, map(self._note, launcher.exchange()))
        if launcher.has_ended:
            yield from self._bury_nursery()
            return
        launcher.wake()
        if (now := time.monotonic()) >= self._stopped_by:
            launcher.kill()
        seconds, self._looked_at = min(now - self._looked_at, self.pause + _LATE), now
        busy = [self._look_at(launcher, *each, seconds) for each in self._lives.items()]
        self.pause = max(_PAUSE, _PAUSE_A_WORKER * len(busy))
        if self._stopping or self._awaited:
            self.pause /= 8
        if any(busy):
            self.pause = _SHORT_PAUSE

    def _note(self, message: Message) -> Event | None:
        self._awaited.discard(index := message.worker)
        if message.kind == nursery.STARTED:
            life = Life(message.detail, socket.socket(fileno=message.fds[0]), self._board[index])
            with self._lock:
                self._lives[index] = life
            return Began(index, life.pid)
        if message.kind == nursery.NOT_STARTED:
            return self._not_started(index, f"\n{message.detail.rstrip()}")
        return self._bury(index, message.detail) if message.kind == nursery.ENDED else None

    def _look_at(self, launcher: Launcher, index: int, life: Life, seconds: float) -> bool:
        """Returns whether its socket is busy."""
        with self._lock:
            life.grow_older(seconds)
            self._is_past_import |= life.is_working
            is_busy = life.listen(self._reports) >= _BUSY_BYTES
            if life.condemned is None and (why := self._reason_to_end(life)) is not None:
                life.condemned = why
                launcher.request(nursery.END, index, nursery.GRACE)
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

    def _bury_nursery(self) -> list[Ended]:
        """The kernel kills its lives with it."""
        launcher, self._launcher = self._launcher, None
        if not launcher:
            return []
        if not launcher.has_ended:
            launcher.kill()
        why, events = f" the process for that {ending(launcher.close())}", []
        for index, life in list(self._lives.items()):
            nursery.kill_group(life.pid)
            _await_death(life.pid)
            events.append(self._bury(index, -signal.SIGKILL))
        awaited, self._awaited = self._awaited, set()
        return events + [self._not_started(index, why) for index in sorted(awaited)]

    def _not_started(self, index: int, why: str) -> Ended:
        self._is_past_import = True
        return Ended(index, f"could not be started:{why}")

    def _bury(self, index: int, status: int) -> Ended:
        with self._lock:
            failure = (life := self._lives.pop(index)).bury(status, self._reports)
        self._is_past_import = True
        return Ended(index, failure, life.age, life.traceback, life.was_refused)

    @uninterrupted
    def take_reports(self) -> Reports:
        with self._lock:
            for life in self._lives.values():
                life.listen(self._reports)
            reports, self._reports = self._reports, Reports()
        return reports

    @uninterrupted
    def whereabouts(self, silent_for: float, pids: Collection[int]) -> list[str]:
        with self._lock:
            found = [
                (index, life)
                for index, life in sorted(self._lives.items())
                if life.silent >= silent_for or life.pid in pids
            ]
            lines = [
                f"collector {index} (pid {life.pid}) {life.whereabouts(self._setup.stacks_fd)}"
                for index, life in found[:_MOST_STACKS]
            ]
        others = [index for index, _ in found[_MOST_STACKS:]]
        return [*lines, f"and also collectors {others}"] if others else lines


def allow_descriptors(count: int) -> None:
    """The usual soft limit, 1,024, would allow only some 400 workers."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/proc/self/fd")) + _DESCRIPTORS_A_WORKER * count + _SPARE_DESCRIPTORS
    if needed > hard:
        raise ValueError(f"count: {count} workers need {needed} open files; `ulimit -Hn` is {hard}")
    if needed > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def _await_death(pid: int) -> None:
    """Of a process that has been killed, and is not our child. Its successor needs its lanes."""
    deadline = time.monotonic() + 1
    with contextlib.suppress(OSError):
        while time.monotonic() < deadline:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                if stat.read().rpartition(b")")[2].split()[0] == b"Z":
                    return
            time.sleep(0.001)
