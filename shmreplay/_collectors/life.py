"""A life from the outside: starting its process, hearing from it, and ending it."""

import math
import signal
import socket
import time
from typing import Any

from .._arguments import brief
from . import janitor
from .channel import REPORT, RETURNED, OwnersEnd
from .job import Job
from .prelude import NameWithPrelude, Prelude
from .reports import Reports
from .worker import Setup, Worker, live

_UNGUARDED = (
    "; see its error output. Each worker imports your script, so the script's work must be "
    'under `if __name__ == "__main__":`'
)


class Launcher:
    """What every life is started with, as it was when the owner asked."""

    def __init__(self, job: Job, threads: int | None, start_method: str) -> None:
        import multiprocessing

        self.job, self._prelude = job, Prelude(threads)
        self._context: Any = multiprocessing.get_context(start_method)
        default = multiprocessing.get_start_method(allow_none=True)
        self._setup = Setup(len(job.pickled), job.inherited, threads, default)

    def start(self, worker: Worker) -> "Life":
        ours, theirs = socket.socketpair()
        channel = OwnersEnd(ours, self.job.pickled)
        process = self._context.Process(
            target=live,
            args=(worker, theirs, self._setup),
            name=NameWithPrelude(f"collector-{worker.index}", self._prelude),
            daemon=False,  # which could have no children
        )
        with theirs:
            try:
                process.start()
            except Exception as error:
                channel.close()
                if self.job.inherited:
                    context = f"multiprocessing.get_context({self._context.get_start_method()!r})"
                    error.add_note(f"args: make {brief(self.job.inherited)} through {context}")
                raise
        return Life(process, channel)


class Life:
    def __init__(self, process: Any, channel: OwnersEnd) -> None:
        self._process, self._channel = process, channel
        self.pid: int = process.pid
        self.began = time.monotonic()
        self.traceback = ""
        self._outcome: int | None = None
        self._killed_at = self._next_nudge = math.inf

    def listen(self, reports: Reports) -> int:
        """Returns how many bytes moved. The first call sends the job, which lets the life begin."""
        moved = self._channel.exchange()
        for kind, body in self._channel.messages():
            if kind == REPORT:
                reports.add(body)
                continue
            self._outcome, self.traceback = kind, body.decode()
            if kind != RETURNED:  # its exit may wait for a thread or child that never ends
                self.kill_after(janitor.GRACE)
        return moved

    def ask_to_end(self) -> None:
        janitor.ask_to_end(self.pid)
        self._next_nudge = time.monotonic() + janitor.NUDGE_EVERY

    def kill_after(self, seconds: float) -> None:
        self._killed_at = min(self._killed_at, time.monotonic() + seconds)

    def has_ended(self) -> bool:
        """Its sentinel would not tell, since its own children inherit that."""
        if self._process.exitcode is not None:
            return True
        if (now := time.monotonic()) >= self._killed_at:
            janitor.kill(self.pid)
        elif now >= self._next_nudge:
            janitor.nudge(self.pid)
            self._next_nudge = now + janitor.NUDGE_EVERY
        return False

    def bury(self, reports: Reports) -> str | None:
        """Ends what it left running. Returns how it failed, as the rest of a sentence, or None."""
        code = self._process.exitcode
        janitor.kill_group(self.pid)
        while self.listen(reports):
            pass
        self._channel.close()
        self._process.join()  # not close(), which could fail another thread's Process.start()
        if self.traceback:
            return f"raised an exception:\n{self.traceback.rstrip()}"
        if self._outcome is not None:
            return None if self._outcome == RETURNED else _killed_by(signal.SIGTERM)
        if code < 0:
            return _killed_by(-code)
        return f"exited with status {code}{_UNGUARDED * (code == 1)}" if code else None


def _killed_by(number: int) -> str:
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(number, f'signal {number}')}"
