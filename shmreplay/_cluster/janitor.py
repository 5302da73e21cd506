"""A process that removes the owner's buffers that nobody could want, should the owner be killed.

On one machine the nursery does that. Here a receiver has them open, until Ray kills it too.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from .._collectors.channel import keep_from_forks
from .._shm.names import Name, is_in_use, opened, sweep

_PATIENCE = 60.0  # seconds
# Until it is needed, it imports nothing.
_PROGRAM = f"""
import sys
sys.path[:] = sys.stdin.read().split("\\0")
from {__name__} import clean_up
clean_up(sys.argv[1:])
"""


@contextlib.contextmanager
def janitor_for(names: list[str]) -> Iterator[None]:
    """From the supervisor's thread, whose blocked signals it inherits."""
    ours, its = socket.socketpair()
    keep_from_forks(ours)
    with ours:
        with its:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *names],
                stdin=its.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            ours.sendall(os.fsencode("\0".join(sys.path)))
            yield
        finally:
            process.kill()
            process.wait()


def clean_up(names: list[str]) -> None:
    def is_used(name: str) -> bool:
        with contextlib.suppress(OSError), opened(Name.of(name)) as fd:
            return is_in_use(fd)
        return False

    deadline = time.monotonic() + _PATIENCE
    while any(map(is_used, names)) and time.monotonic() < deadline:
        time.sleep(0.1)
    sweep()
