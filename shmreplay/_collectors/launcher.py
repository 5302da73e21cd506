"""`Launcher`: the owner's line to one nursery. Neither its requests nor its events ever wait."""

import collections
import contextlib
import dataclasses
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing import Process, context, current_process, reduction, resource_tracker, spawn
from typing import Any, BinaryIO, NamedTuple

from .. import _core
from . import nursery
from .channel import keep_from_forks
from .setup import Setup


class Message(NamedTuple):
    kind: int
    worker: int
    detail: Any
    fds: list[int]


class Launcher:
    """Made by the supervisor's thread, whose blocked signals the nursery inherits."""

    def __init__(self, setup: Setup, forks: bool, directory: str) -> None:
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        keep_from_forks(self._line)
        self._line.setblocking(False)
        self._unsent: collections.deque[bytes] = collections.deque()
        self._process: subprocess.Popen[bytes] | None = None
        self.is_ready = self.has_ended = False
        with theirs, contextlib.ExitStack() as undo:
            undo.callback(self._line.close)
            if forks:
                self._pid = _forked(theirs, setup)
            else:
                self._process = _spawned(theirs, setup, directory)
                self._pid = self._process.pid
            undo.pop_all()

    def request(self, *message: object) -> None:
        if message[0] == nursery.STOP:
            self._unsent.clear()
        self._unsent.append(pickle.dumps(message))

    def exchange(self) -> Iterator[Message]:
        """Sends what it can, and gives what has come. After the last event, `has_ended` is set."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self._unsent:
                self._line.send(self._unsent[0], socket.MSG_NOSIGNAL)
                self._unsent.popleft()
        while not self.has_ended:
            try:
                message, fds, *_ = socket.recv_fds(self._line, nursery.MAX_MESSAGE_BYTES, 1)
            except BlockingIOError:
                return
            except ConnectionResetError:  # it left requests unread, and its events still follow
                continue
            self.is_ready, self.has_ended = True, not message
            if message:
                kind, worker, detail = pickle.loads(message)
                yield Message(kind, worker, detail, fds)

    def wake(self) -> None:
        """If someone has stopped it."""
        with contextlib.suppress(ChildProcessError):
            if os.waitid(os.P_PID, self._pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                os.kill(self._pid, signal.SIGCONT)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)

    def close(self) -> int:
        """Once it has ended. Returns its exit status, or minus its signal."""
        self._line.close()
        if self._process:
            return self._process.wait()
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        except ChildProcessError:  # the owner ignores SIGCHLD
            return 0


def _forked(line: socket.socket, setup: Setup) -> int:
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, ValueError):
            stream.flush()  # or each life would print what it holds again
    if not (pid := os.fork()):
        nursery.serve(line, setup)
    return pid


def _spawned(line: socket.socket, setup: Setup, directory: str) -> "subprocess.Popen[bytes]":
    """As multiprocessing's "spawn", whose own `start` would run the user's script in the nursery.

    The lives share our resource tracker: one of their own would remove what they only used.
    """
    tracker = resource_tracker.getfd()
    assert tracker is not None
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # starting it unblocks some
    handover = _Handover()
    handover.dump(setup.inherited, inherited := io.BytesIO())
    setup = dataclasses.replace(setup, inherited=inherited.getvalue())
    preparation = {"sys_path": sys.path, "sys_argv": sys.argv, "authkey": current_process().authkey}
    process = Process(target=nursery.main, args=(line.fileno(), setup), daemon=False)
    with open(_core.memory_file("shmreplay setup"), "wb") as file:
        handover.dump(preparation, file)
        handover.dump(process, file)
        file.seek(0)
        ends = line.fileno(), file.fileno(), tracker, setup.board_fd, setup.stacks_fd
        return subprocess.Popen(
            spawn.get_command_line(tracker_fd=tracker, pipe_handle=file.fileno()),
            pass_fds=(*ends, *handover.fds),
            env=setup.environment,
            cwd=directory,
        )


@dataclasses.dataclass
class _Descriptor:
    fd: int

    def detach(self) -> int:
        return self.fd


class _Handover:
    """Stands in for multiprocessing's `Popen`, which its objects ask to pass their descriptors."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return fd

    def dump(self, objects: object, file: BinaryIO) -> None:
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            reduction.dump(objects, file)
        except RuntimeError as error:
            error.add_note("args: make multiprocessing's objects through get_context('forkserver')")
            raise
        finally:
            context.set_spawning_popen(None)
