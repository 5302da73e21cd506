"""The ways in which this library waits."""

import itertools
import math
import time
from collections.abc import Callable, Iterator

from .. import _core
from .._arguments import real
from .._errors import ClosedError
from .interrupts import safe_point
from .supervision import check_collectors

_LOOK_AGAIN = 0.05  # whoever should wake us may have died
_LONGEST_PAUSE = 0.001
_PATIENCE = 1.0


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self.forever = timeout is None or timeout == math.inf
        self.timeout = math.inf if self.forever else real("timeout", timeout, 0)
        self._end = time.monotonic() + self.timeout

    def left(self) -> float:
        return self._end - time.monotonic()


def wait(core: _core.Seats, ready: Callable[[], object], deadline: Deadline, what: str) -> None:
    """Sleeps until `ready()` is true. Answers signals, a shutdown, and failed collectors."""

    def done() -> bool:
        core.require_writable()
        return bool(ready())

    pause = _LONGEST_PAUSE / 16
    while not done():
        check_collectors()
        if deadline.left() <= 0:
            raise TimeoutError(f"waited {deadline.timeout:g} s for {what}")
        safe_point()
        core.look_around()
        armed = core.arm_bell()
        if done():
            return
        core.await_bell(armed, min(deadline.left(), _LOOK_AGAIN))
        if done():
            return
        # Woken in vain. Arming again at once would cost a busy writer a system call on each add.
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def wait_or_drain(
    core: _core.Seats,
    take: Callable[[], object],
    take_the_rest: Callable[[], object],
    deadline: Deadline,
    what: str,
) -> None:
    """Until `take()` is true. After a shutdown, `ClosedError` comes only once nothing is left."""
    try:
        wait(core, take, deadline, what)
    except ClosedError:
        if not take_the_rest():
            raise


def attempts() -> Iterator[int]:
    """For rows that are being rewritten: numbers from 0, a moment apart, until patience ends."""
    yield 0
    deadline = Deadline(_PATIENCE)
    for attempt in itertools.count(1):
        if attempt > 3 and deadline.left() <= 0:
            return
        safe_point()
        time.sleep(0.0001 * min(attempt - 1, 10))
        yield attempt
