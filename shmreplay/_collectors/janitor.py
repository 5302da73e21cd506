"""A small program that ends the workers if their owner is killed, and the owner's line to it.

It is a process of its own because a thread in a worker could not act while that worker is stopped,
or holds the GIL. It runs this file alone, so it imports only the standard library.
"""

import contextlib
import os
import signal
import sys
import time

GRACE = 5.0  # seconds between asking a life to end and killing it
NUDGE = signal.SIGURG  # which a process ignores unless it has a handler
NUDGE_EVERY = 0.5  # seconds, from asking a life to end until it has


def ask_to_end(pid: int) -> None:
    """Only the leader, which may want its children for its `finally` blocks."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGTERM)
        os.killpg(pid, signal.SIGCONT)


def nudge(pid: int) -> None:
    """Breaks a life's sleep, so that Python runs its handler for the SIGTERM.

    That handler waits for the sleep to end if the signal came just before, or to another thread.
    A second SIGTERM would do too, but a user's own handler would then run twice.
    """
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, NUDGE)


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def kill(pid: int) -> None:
    """A life that has not been reaped. It may not have made its group yet."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)
    kill_group(pid)


class Janitor:
    """Each line to it is a pid to watch, or a negated one to forget. Its input ends with us."""

    def __init__(self) -> None:
        import subprocess

        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._process.stdin
        self.line = self._process.stdin

    def watch(self, pid: int) -> None:
        with contextlib.suppress(BrokenPipeError):  # the run goes on without one that was killed
            self.line.write(b"%d\n" % pid)

    def forget(self, pid: int) -> None:
        self.watch(-pid)

    def close(self) -> None:
        """It ends any that it still watches, and then itself."""
        self._process.communicate()


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def _main() -> None:
    pids = set()
    for number in map(int, sys.stdin):
        if number > 0:
            pids.add(number)
        else:
            pids.discard(-number)
    for pid in pids:
        ask_to_end(pid)
    deadline, next_nudge = time.monotonic() + GRACE, time.monotonic() + NUDGE_EVERY
    while pids and time.monotonic() < deadline:
        for pid in [pid for pid in pids if not _is_running(pid)]:
            kill_group(pid)
            pids.remove(pid)
        if time.monotonic() >= next_nudge:
            next_nudge += NUDGE_EVERY
            for pid in pids:
                nudge(pid)
        time.sleep(0.02)
    for pid in pids:
        kill(pid)


if __name__ == "__main__":
    _main()
