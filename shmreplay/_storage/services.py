"""What a config asks for beyond the buffer itself: a load at the start, autosave, and a log."""

import atexit
import contextlib
import itertools
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from .._layout import RingLayout, episode_schema
from .._schema import Schema
from . import checkpoint, loading  # noqa: F401  # h5py must be loaded before our exit hook is set
from .config import Autosave, Config

if TYPE_CHECKING:
    from .._buffer import RingBuffer

Buffer = TypeVar("Buffer", bound="RingBuffer")
_POLL = 0.02
_RETRY = 5.0
_FIELD_KEYS = {False: ("fields",), True: ("observation", "action", "extras", "frame_stack")}
_log = logging.getLogger("shmreplay")


def start(cls: type[Buffer], config: Config) -> Buffer:
    try:
        buffer = _make(cls, config)
    except (TypeError, ValueError) as error:
        kind = type(error) if isinstance(error, ValueError) else ValueError
        raise kind(f"{config.path}: {error}") from None
    with contextlib.ExitStack() as undo:
        undo.callback(buffer.close)
        running = undo.enter_context(contextlib.ExitStack())
        if config.record:
            running.enter_context(
                buffer.record(_unused(config.record["path"]), limit=config.record.get("limit"))
            )
        if config.autosave:
            running.enter_context(_autosaving(buffer, config.autosave))
        undo.pop_all()
    if config.record or config.autosave:
        attachment = buffer._segment.attachment
        attachment.before_close.callback(running.close)
        atexit.register(attachment.before_close.close)
        _exit_on_sigterm()
    return buffer


def _make(cls: type[Buffer], config: Config) -> Buffer:
    options, wanted = dict(config.create), None
    for key in options.keys() & _FIELD_KEYS[not cls._episodes]:
        other = "ReplayBuffer" if cls._episodes else "TrajectoryBuffer"
        raise ValueError(f"the key {key!r} is for a {other}, and this is a {cls.__name__}")
    outputs = [config.autosave.path] if config.autosave else []
    for path in outputs + ([config.record["path"]] if config.record else []):
        if not os.path.isdir(os.path.dirname(path)):
            raise ValueError(f"the folder for {path!r} does not exist")
    # The first run of a config that resumes from its own autosave has nothing to load yet.
    first_run = (
        config.autosave
        and config.load == config.autosave.path
        and not os.path.exists(config.autosave.path)
    )
    loads = config.load and not first_run
    described = bool(options.keys() & _FIELD_KEYS[cls._episodes])
    required = _FIELD_KEYS[cls._episodes][:2] * (described or not loads) + ("capacity",) * (
        not loads
    )
    for key in required:
        if key not in options:
            raise ValueError(f"the key {key!r} is missing")
    if not loads:
        buffer: Buffer = cls.create(**options)  # type: ignore[attr-defined]
        return buffer
    if described and cls._episodes:
        schema = episode_schema(*(options.pop(key, None) for key in _FIELD_KEYS[True][:3]))
        wanted = RingLayout(schema, 1, frame_stack=options.pop("frame_stack", 1))
    elif described:
        wanted = RingLayout(Schema(options.pop("fields")), 1)
    return loading.load(cls, config.load, wanted, options.pop("capacity", None), False, options)


def _unused(path: str) -> str:
    """`path`, or if an earlier run left a log there, run.1.log, run.2.log and so on."""
    stem, suffix = os.path.splitext(path)
    names = itertools.chain([path], (f"{stem}.{n}{suffix}" for n in itertools.count(1)))
    return next(name for name in names if not os.path.exists(name))


def _exit_on_sigterm() -> None:
    """Makes SIGTERM an ordinary exit, so that exit hooks run, unless it already has a handler."""
    owner = os.getpid()

    def leave(number: int, _: Any) -> None:
        if os.getpid() == owner:
            sys.exit(128 + number)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ):
        signal.signal(signal.SIGTERM, leave)


@contextlib.contextmanager
def _autosaving(buffer: "RingBuffer", plan: Autosave) -> Iterator[None]:
    stop, owner = threading.Event(), os.getpid()
    thread = threading.Thread(
        target=_save_when_due, args=(buffer, plan, buffer.stats()["added"], stop), daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        if os.getpid() == owner:
            stop.set()
            thread.join()
            if plan.at_exit:
                buffer.save(plan.path, compression=plan.compression)


def _save_when_due(buffer: "RingBuffer", plan: Autosave, saved: int, stop: threading.Event) -> None:
    """`saved` is how many rows had been added at the last save."""
    saved_at = time.monotonic()
    while not stop.wait(_POLL):
        added, now = buffer.stats()["added"], time.monotonic()
        due = (
            (plan.at_rows and saved < plan.at_rows <= added)
            or (plan.every_rows and added - saved >= plan.every_rows)
            or (plan.every_seconds and now - saved_at >= plan.every_seconds)
        )
        if not due:
            continue
        try:
            buffer.save(plan.path, compression=plan.compression)
            saved, saved_at = added, time.monotonic()
        except OSError as error:
            _log.warning("autosave failed, and will be tried again: %s", error)
            stop.wait(_RETRY)
