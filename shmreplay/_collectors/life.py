"""A life from the outside: hearing from it, seeing where it is, and how it ended."""

import contextlib
import os
import signal
import socket
import time

from .._values.types import Array
from . import board
from .channel import REFUSED, REPORT, RETURNED, OwnersEnd
from .reports import Reports
from .worker import SHOW_STACK

_STACK_PATIENCE = 0.5


class Life:
    """Its clocks count only while the owner runs, since a scheduler may suspend a whole job."""

    def __init__(self, pid: int, end: socket.socket, words: Array) -> None:
        self.pid, self._channel, self._words = pid, OwnersEnd(end), words
        self.age = self.silent = self.stopped = 0.0  # seconds
        self.traceback = ""
        self.condemned: str | None = None  # once the supervisor has asked to end it: why, if known
        self._outcome: int | None = None

    @property
    def has_failed(self) -> bool:
        return self._outcome not in (None, RETURNED)

    @property
    def was_refused(self) -> bool:
        """Whether it found that a global can be neither copied nor imported."""
        return self._outcome == REFUSED

    @property
    def is_working(self) -> bool:
        return bool(self._words[board.WORKING])

    def grow_older(self, seconds: float) -> None:
        words = self._words
        is_silent = words[board.WORKING] and not words[board.PULSE] and self._outcome is None
        self.age += seconds
        self.silent = self.silent + seconds if is_silent else 0
        self.stopped = self.stopped + seconds if words[board.STOPPED] else 0
        if not is_silent:
            words[board.PULSE] = 0

    def listen(self, reports: Reports) -> int:
        """Returns how many bytes came."""
        moved = self._channel.receive()
        for kind, body in self._channel.messages():
            if kind == REPORT:
                reports.add(body)
            else:
                self._outcome, self.traceback = kind, body.decode()
        return moved

    def whereabouts(self, stacks_fd: int) -> str:
        """As the rest of a sentence. A life writes its stack from C, even with the GIL held."""
        if self._words[board.STOPPED]:
            return "is stopped"
        os.ftruncate(stacks_fd, 0)
        os.lseek(stacks_fd, 0, os.SEEK_SET)
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, SHOW_STACK)
        stack, deadline = b"", time.monotonic() + _STACK_PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.02)
            stack, before = os.pread(stacks_fd, 1 << 16, 0), stack
            if stack and stack == before:
                break
        lines = stack.decode(errors="replace").splitlines()[1:]
        ours = next((i for i, line in enumerate(lines) if "_collectors/worker.py" in line), None)
        return "\n".join(["is at, innermost first:", *lines[:ours]]) if lines else "does not answer"

    def bury(self, status: int, reports: Reports) -> str | None:
        """Returns how it failed, as the rest of a sentence, or None."""
        while self.listen(reports):
            pass
        self._channel.close()
        if self.condemned:
            return self.condemned
        if self.traceback:
            return f"raised an exception:\n{self.traceback.rstrip()}"
        if self._outcome is not None:
            return None if self._outcome == RETURNED else ending(-signal.SIGTERM)
        return ending(status) if status else None


def ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
