"""The nursery: a process that imports once, forks every life, and ends them if the owner dies.

It blocks every signal and has a session of its own, so nothing that a job is sent disturbs it. If
it is killed, the kernel kills its lives, and the supervisor starts another.

It runs none of the user's code. A thread in each life would not do in its place: that could not act
while the life is stopped, or holds the GIL.
"""

import collections
import contextlib
import functools
import gc
import importlib
import math
import os
import pickle
import signal
import socket
import time
import traceback
from dataclasses import dataclass
from typing import Any, NoReturn

from .._shm.names import sweep
from . import board
from .channel import keep_from_forks
from .setup import Setup
from .worker import NUDGE, Birth, live

GRACE = 5.0  # seconds between asking a life to end and killing it
START, END, STOP = range(3)  # requests: with a `Birth`; an index and a grace; a grace
READY, STARTED, NOT_STARTED, ENDED = range(4)  # events: with an index, and a pid, error or status
MAX_MESSAGE_BYTES = 1 << 16
_TICK = 0.02
_NUDGE_EVERY = 0.5
# A life's SIGTERM was meant for the whole job if ours came at most so long before, or after.
_BEFORE, _AFTER = 10.0, 1.0


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


@dataclass
class _Child:
    process: Any
    words: Any  # its row of the board
    killed_at: float = math.inf
    next_nudge: float = math.inf
    signalled_at: float = math.inf

    def end(self, grace: float) -> None:
        """Only the leader is asked, which may want its children for its `finally` blocks."""
        self.killed_at = min(self.killed_at, time.monotonic() + grace)
        if not self.words[board.ASKED]:
            self.words[board.ASKED], self.next_nudge = 1, time.monotonic() + _NUDGE_EVERY
            self.process.terminate()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGCONT)

    def press_on(self, now: float) -> None:
        """A nudge breaks a life's sleep, so that Python runs its handler for the SIGTERM.

        That handler waits for the sleep to end if the signal came just before, or to another
        thread. A second SIGTERM would do too, but a user's own handler would then run twice.
        """
        if now >= self.killed_at:
            self.process.kill()
        elif now >= self.next_nudge and self.process.exitcode is None:
            os.kill(self.process.pid, NUDGE)
            self.next_nudge = now + _NUDGE_EVERY


class _Nursery:
    def __init__(self, line: socket.socket, setup: Setup) -> None:
        import multiprocessing

        self._line, self._setup, self._board = line, setup, board.mapped(setup.board_fd)
        code = setup.script.compiled() if setup.script else None
        self._process = functools.partial(multiprocessing.get_context("fork").Process, daemon=False)
        self._live = functools.partial(live, setup, code, os.getpid())
        self._children: dict[int, _Child] = {}
        self._births: collections.deque[Birth] = collections.deque()
        self._stopping = self._owner_is_gone = False
        self._job_signalled_at = -math.inf

    def run(self) -> None:
        self._tell(READY)
        while self._children or not self._stopping:
            pause = 0 if self._births else _TICK / 10 if self._stopping else _TICK
            if came := signal.sigtimedwait([signal.SIGCHLD, signal.SIGTERM], pause):
                if came.si_signo == signal.SIGTERM:
                    self._job_signalled_at = time.monotonic()
                self._look_at_children()
            self._listen()
            if self._births:
                self._start(self._births.popleft())
            self._answer_sigterms(now := time.monotonic())
            for child in self._children.values() if self._board[:, board.ASKED].any() else ():
                child.press_on(now)
        if self._owner_is_gone:
            sweep()

    def _tell(self, event: int, index: int = -1, detail: object = None, *fds: int) -> None:
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._line, [pickle.dumps((event, index, detail))], fds)

    def _listen(self) -> None:
        """The owner's end may outlive it in a forked child, so its death is judged by `getppid`."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while message := self._line.recv(MAX_MESSAGE_BYTES, socket.MSG_DONTWAIT):
                request, *details = pickle.loads(message)
                if request == STOP:
                    self._stop(*details)
                elif request == START and not self._stopping:
                    self._births += details
                elif request == END and (child := self._children.get(details[0])):
                    child.end(details[1])
            self._stop(GRACE)  # the owner is dying, or has become another program
        if not self._owner_is_gone and os.getppid() != self._setup.owner:
            self._owner_is_gone = True
            self._stop(GRACE)

    def _stop(self, grace: float) -> None:
        self._stopping = True
        self._births.clear()
        for child in self._children.values():
            child.end(grace)

    def _start(self, birth: Birth) -> None:
        (words := self._board[index := birth.worker.index])[:] = 0
        try:
            owners, its = socket.socketpair()
            keep_from_forks(owners)
            with owners, its:
                arguments = birth, its, words
                process = self._process(
                    target=self._live, args=arguments, name=f"collector-{index}"
                )
                process.start()
                self._children[index] = _Child(process, words)
                self._tell(STARTED, index, process.pid, owners.fileno())
        except OSError:
            self._tell(NOT_STARTED, index, traceback.format_exc(limit=-1))

    def _look_at_children(self) -> None:
        for index, child in list(self._children.items()):
            if (status := child.process.exitcode) is None:
                with contextlib.suppress(ChildProcessError):  # it has ended this moment
                    flags = os.WSTOPPED | os.WNOHANG | os.WNOWAIT
                    child.words[board.STOPPED] = bool(os.waitid(os.P_PID, child.process.pid, flags))
                continue
            kill_group(child.process.pid)
            child.process.close()
            child.words[:] = 0
            del self._children[index]
            self._tell(ENDED, index, status)

    def _answer_sigterms(self, now: float) -> None:
        """One that the whole job got is the owner's to answer. Any other ends its life."""
        for index in self._board[:, board.SIGNALLED].nonzero()[0].tolist():
            if child := self._children.get(index):
                child.signalled_at = min(child.signalled_at, now)
                if child.signalled_at - self._job_signalled_at < _BEFORE:
                    child.words[board.SIGNALLED], child.signalled_at = 0, math.inf
                elif now - child.signalled_at > _AFTER:
                    child.end(GRACE)


def serve(line: socket.socket, setup: Setup) -> NoReturn:
    """In a new process, with every signal blocked. Exit hooks that a fork brought must not run."""
    status = 1
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        keep_from_forks(line)
        for library in "ctypes", "numpy.random", "threadpoolctl", *setup.libraries:
            with contextlib.suppress(Exception):  # each life will say what is wrong with it
                importlib.import_module(library)
        gc.freeze()  # or a life's first collection would copy every page of objects
        _Nursery(line, setup).run()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def main(line_fd: int, setup: Setup) -> NoReturn:
    """In a new interpreter."""
    (line := socket.socket(fileno=line_fd)).set_inheritable(False)
    serve(line, setup)
