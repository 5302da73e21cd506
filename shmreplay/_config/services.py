"""What a config asks for beyond the buffer itself: autosave, and a log."""

import atexit
import contextlib
import itertools
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from .. import _core
from .._shm.exiting import is_exiting, run_at_exit
from .._shm.segment import Segment
from .._storage import saving  # noqa: F401  # h5py must be loaded before our exit hook is set
from .config import Autosave, Config
from .resuming import OwnFile

_POLL = 0.02
_RETRY = 5.0
_log = logging.getLogger("shmreplay")


class Served(Protocol):
    """What the services use of a buffer."""

    def stats(self) -> dict[str, int]: ...

    def save(self, path: str, *, compression: str | None) -> None: ...

    def record(self, path: str, *, limit: int | None) -> AbstractContextManager[object]: ...


def require_log_place(config: Config) -> None:
    """Asked before the buffer is made, since that may replace rows."""
    if config.record:
        with tempfile.TemporaryFile(
            buffering=0, dir=os.path.dirname(config.record["path"])
        ) as file:
            file.write(b"\0")


def start_services(buffer: Served, config: Config, segment: Segment) -> None:
    """They run until the buffer's attachment closes, or the process exits."""
    if not (config.record or config.autosave):
        return
    attachment = segment.attachment
    with contextlib.ExitStack() as running:
        if config.record:
            running.enter_context(
                buffer.record(_unused(config.record["path"]), limit=config.record.get("limit"))
            )
        if config.autosave:
            running.enter_context(_autosaving(buffer, config.autosave, segment))
        attachment.before_close.callback(running.pop_all().close)
    atexit.register(run_at_exit, attachment.before_close.close)
    _exit_on_sigterm()


def _unused(path: str) -> str:
    """`path`, or if an earlier run left a log there, run.1.log, run.2.log and so on."""
    stem, suffix = os.path.splitext(path)
    names = itertools.chain([path], (f"{stem}.{n}{suffix}" for n in itertools.count(1)))
    return next(name for name in names if not os.path.exists(name))


def _exit_on_sigterm() -> None:
    """Makes SIGTERM an ordinary exit, so that exit hooks run, unless it already has a handler."""
    owner = os.getpid()

    def leave(number: int, _: Any) -> None:
        if os.getpid() != owner:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif is_exiting():
            _core.set_exit_status(128 + number)
        else:
            sys.exit(128 + number)

    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ):
        signal.signal(signal.SIGTERM, leave)


@contextlib.contextmanager
def _autosaving(buffer: Served, plan: Autosave, segment: Segment) -> Iterator[None]:
    stop, owner, file = threading.Event(), os.getpid(), OwnFile(plan.path, segment)

    def save() -> None:
        file.require_ours()
        buffer.save(plan.path, compression=plan.compression)

    thread = threading.Thread(
        target=_save_when_due,
        args=(buffer, save, plan, buffer.stats()["added"], stop),
        name="shmreplay autosave",
        daemon=True,
    )
    thread.start()
    try:
        yield
    finally:
        if os.getpid() == owner:
            stop.set()
            thread.join()
            if plan.at_exit and not segment.attachment.is_given_up:
                _save_last(save, segment.attachment.rescue)


def _save_last(save: Callable[[], None], rescue: Callable[[], str]) -> None:
    """Closing and exiting hold signals back until this has ended."""
    try:
        save()
    except Exception as error:
        # Logged too, since the exit that a signal asks for would hide the exception.
        _log.error("the last autosave failed: %s. %s", error, where := rescue())
        error.add_note(where)
        raise


def _save_when_due(
    buffer: Served, save: Callable[[], None], plan: Autosave, saved: int, stop: threading.Event
) -> None:
    """`saved` is how many rows had been added at the last save."""
    saved_at = time.monotonic()
    while not stop.wait(_POLL):
        try:
            added, now = buffer.stats()["added"], time.monotonic()
            if (
                (plan.at_rows and saved < plan.at_rows <= added)
                or (plan.every_rows and added - saved >= plan.every_rows)
                or (plan.every_seconds and now - saved_at >= plan.every_seconds)
            ):
                save()
                saved, saved_at = added, time.monotonic()
        except Exception as error:
            _log.warning("autosave failed, and will be tried again: %s", error)
            stop.wait(_RETRY)
