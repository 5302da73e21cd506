"""The ways in which this library waits."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from .. import _core
from .._arguments import real
from .._errors import ClosedError, NoWriterError, ShutDownError
from .company import all_have_left
from .interrupts import safe_point
from .supervision import check_collectors, whereabouts

Result = TypeVar("Result")
_LOOK_AGAIN = 0.05  # whoever should wake us may have died
_LONGEST_PAUSE = 0.001
_PATIENCE = 1.0
_BEFORE_A_PAUSE = 8  # attempts, which take some 3 ms


class Deadline:
    forever, timeout, _end = True, math.inf, math.inf

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and timeout != math.inf:
            self.forever, self.timeout = False, real("timeout", timeout, 0)
            self._end = time.monotonic() + self.timeout

    def left(self) -> float:
        return self._end - time.monotonic()

    def with_at_least(self, seconds: float) -> "Deadline":
        return self if self.forever else Deadline(max(self.left(), seconds))

    def expired(self, what: str, suspects: Collection[int] = ()) -> TimeoutError:
        """It shows where our collectors are: those with these pids, and those that were silent."""
        stacks = whereabouts(self.timeout / 2, suspects) if self.timeout >= _PATIENCE else []
        return TimeoutError("\n".join([f"waited {self.timeout:g} s for {what}", *stacks]))


FOREVER = Deadline(None)


class _ThisThread(threading.local):
    works_ahead = False  # as a loader's does: its waits need not hold a learner up


this_thread = _ThisThread()


def wait(
    core: _core.Seats,
    ready: Callable[[], Result | None],
    deadline: Deadline,
    what: str | Callable[[], tuple[str, Collection[int]]],
    sleep: Callable[[float], object] | None = None,
    *,
    rows_of: Sequence[_core.Seats] = (),
    to_add: bool = False,
    drains: bool = False,
) -> Result:
    """Sleeps until `ready()` gives a true result. Answers signals, shutdown and failed collectors.

    `what` is for the error. A function gives it when it is needed, with the pids to suspect.
    `sleep` takes seconds, and is for a condition that does not ring the segment's bell. A wait for
    the `rows_of` some buffers can be ended only by someone who adds to one of them. In `metrics`
    that counts as a learner's, and a wait `to_add` as a collector's. One that `drains` outlasts a
    shutdown for as long as rows are on their way from other nodes.
    """

    def note(nanoseconds: int) -> None:
        core.note_wait(nanoseconds)
        for each in () if this_thread.works_ahead else [core] if to_add else rows_of:
            each.count_wait(not to_add, nanoseconds)

    def done() -> Result | None:
        try:
            core.require_writable()
        except ShutDownError:
            if not (drains and core.has_incoming()):
                raise
        return ready()

    def awaited() -> tuple[str, Collection[int]]:
        return (what, ()) if isinstance(what, str) else what()

    pause, patient_until = _LONGEST_PAUSE / 16, time.monotonic() + _PATIENCE
    while not (result := done()):
        check_collectors()
        is_long = (expired := deadline.left() <= 0) or time.monotonic() > patient_until
        if is_long and all_have_left(rows_of or [core], bool(rows_of)):
            if result := done():  # by the last thing that they did
                return result
            raise NoWriterError(
                f"waiting for {awaited()[0]} could never end: every collector has returned, and "
                f"nobody else who has {'added to' if rows_of else 'used'} the buffer is there"
            )
        if expired:
            raise deadline.expired(*awaited())
        safe_point()
        core.warn_if_unlinked()
        if sleep:
            sleep(min(deadline.left(), _LOOK_AGAIN))
            continue
        armed, start = core.arm_bell(), time.monotonic_ns()
        if result := done():
            return result
        core.await_bell(armed, min(deadline.left(), _LOOK_AGAIN))
        note((woken := time.monotonic_ns()) - start)
        if result := done():
            return result
        # Woken in vain. Arming again at once would cost a busy writer a system call on each add.
        time.sleep(pause)
        note(time.monotonic_ns() - woken)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return result


def wait_in_core(
    core: _core.Seats, attempt: Callable[[float], Any], timeout: float | None, what: str
) -> Any:
    """The first result of `attempt`, which itself sleeps for up to so many seconds."""
    deadline = None if timeout is None else Deadline(timeout)
    if result := attempt(min(deadline.timeout, _LOOK_AGAIN) if deadline else _LOOK_AGAIN):
        return result

    def try_for(seconds: float = 0) -> Any:
        nonlocal result
        return (result := result or attempt(seconds))

    try:
        wait(core, try_for, deadline or FOREVER, what, try_for)
    except ClosedError:
        if not result:
            raise
    return result


def wait_or_drain(
    core: _core.Seats,
    take: Callable[[], Result],
    take_the_rest: Callable[[], Result],
    deadline: Deadline,
    what: str,
) -> Result:
    """The first true `take()`. After a shutdown, `ClosedError` comes only once nothing is left."""
    try:
        return wait(core, take, deadline, what, rows_of=[core], drains=True)
    except ClosedError:
        if not (rest := take_the_rest()):
            raise
        return rest


def read_attempts(core: _core.Ring) -> Iterator[int]:
    """`attempts`, in which those who keep updating rows soon have to pause."""
    for attempt in attempts():
        yield attempt
        if attempt >= _BEFORE_A_PAUSE:
            core.ask_for_a_pause()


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
