"""A life from the inside: its set-up, the user's function, and the outcome."""

import faulthandler
import functools
import os
import pickle
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from .. import _core
from .._errors import ShutDownError
from .._shm import handle, names, supervision
from .._values.types import Array
from . import board
from .channel import FAILED, REFUSED, REPORT, RETURNED, WorkersEnd
from .seeds import all_generators, diverge, generators_in, seed_libraries

if TYPE_CHECKING:
    from .setup import Setup

NUDGE = signal.SIGURG  # which a process ignores unless it has a handler
SHOW_STACK = signal.SIGRTMAX - 1
_PR_SET_PDEATHSIG = 1

_reporters: dict[int, Callable[[object], None]] = {}  # by pid, so that a forked child finds none


@dataclass(frozen=True)
class Worker:
    """The first argument of a collector's function.

    `index` runs from 0 to `count - 1`. `seed` is below 2³⁰, and new after each restart.
    """

    index: int
    count: int
    seed: int

    def report(self, /, **values: object) -> None:
        """Send values that can be pickled to the owner's `reports()`. It never blocks."""
        if "worker" in values:
            raise ValueError("report: 'worker' is set to the index; give your value another name")
        if not (reporter := _reporters.get(os.getpid())):
            raise RuntimeError("report works only in the process that Collectors started")
        _core.pulse()
        reporter({"worker": self.index, **values})


class Birth(NamedTuple):
    worker: Worker
    earlier_lives: int
    environment: tuple[tuple[str, str], ...] = ()  # its own variables


class _Terminated(SystemExit):
    """Unwinds the function, so that its `finally` blocks run."""


def live(
    setup: "Setup",
    script: types.CodeType | None,
    nursery: int,
    birth: Birth,
    end: socket.socket,
    words: Array,
) -> None:
    """`words` are its row of the board."""
    from .packing import NoSuchGlobalError

    _become_a_life(setup, nursery, words)
    os.environ.update(birth.environment)
    channel, kind, failure = WorkersEnd(end), RETURNED, ""
    try:
        try:
            _work(setup, script, birth, channel, words)
        finally:
            signal.signal(signal.SIGTERM, _ignore)
    except ShutDownError:
        pass
    except _Terminated:
        kind = FAILED  # with nothing to add: the owner knows whether it asked for that
    except NoSuchGlobalError as error:
        kind, failure = REFUSED, str(error)
    except BaseException as error:
        setup.other_globals.explain(error)
        if isinstance(error.__cause__, _Terminated):  # while it imported the script
            kind = FAILED
        elif not (isinstance(error, SystemExit) and not error.code):
            kind, failure = FAILED, traceback.format_exc()
    channel.send(kind, failure.encode(errors="backslashreplace"))
    channel.flush()


def _become_a_life(setup: "Setup", nursery: int, words: Array) -> None:
    import ctypes
    import multiprocessing

    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != nursery:
        os._exit(1)
    os.environ.clear()
    os.environ.update(setup.environment)
    multiprocessing.set_start_method(setup.default_start_method, force=True)
    supervision.in_worker = True
    names.routes_from_owner.update(setup.routes)
    names.on_the_owners_node.update(setup.out_of_reach)
    handle.stand_ins.update(setup.stand_ins)
    _core.pulse_into(words[board.PULSE :])
    signal.set_wakeup_fd(-1)
    faulthandler.register(SHOW_STACK, setup.stacks_fd, all_threads=False)
    os.register_at_fork(after_in_child=_forget_sigterm)


def _work(
    setup: "Setup", script: types.CodeType | None, birth: Birth, channel: WorkersEnd, words: Array
) -> None:
    from .job import report_pickler, unpack

    _take_signals(setup, words)
    if setup.script and script:
        setup.script.run(script)
        _take_signals(setup, words)  # any handlers that it has set were meant for the owner
    forked = not isinstance(inherited := setup.inherited, bytes)
    shared = pickle.loads(inherited) if isinstance(inherited, bytes) else inherited
    job = unpack(setup.job, shared, setup.other_globals)
    if setup.script:  # the job has brought the owner's, which another node may lack
        sys.modules["__main__"].__file__ = setup.script.path
    if setup.threads:
        _cap_loaded_libraries(setup.threads, forked)
    worker = birth.worker
    life = worker.index, birth.earlier_lives, *setup.seed
    diverge([*setup.generators, *all_generators()], life)
    setup.other_globals.after_later_imports(
        lambda module: diverge(generators_in([vars(module), *vars(module).values()]), life)
    )
    seed_libraries(worker.seed)
    dumps = report_pickler(job.classes)
    _reporters[os.getpid()] = lambda values: channel.send(REPORT, dumps(values))
    words[board.WORKING] = 1
    job.function(worker, *job.args)


def _cap_loaded_libraries(threads: int, forked: bool) -> None:
    """The owner's have not read our environment, and a script may have set torch's count."""
    if forked:
        import threadpoolctl

        threadpoolctl.threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def _take_signals(setup: "Setup", words: Array) -> None:
    for number in setup.ignored_signals - {signal.SIGTERM, SHOW_STACK}:
        signal.signal(number, signal.SIG_IGN)  # so do the simulators that it starts
    for number in signal.SIGINT, NUDGE:  # only a signal that has a handler breaks a sleep
        signal.signal(number, _ignore)
    signal.signal(signal.SIGTERM, functools.partial(_terminate, words))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, programs that the worker starts do not inherit this."""


def _terminate(words: Array, *_: object) -> None:
    if not words[board.ASKED]:
        words[board.SIGNALLED] = 1  # the nursery knows whether the whole job got it
        return
    signal.signal(signal.SIGTERM, _ignore)  # a second one must not cut `finally` blocks short
    raise _Terminated


def _forget_sigterm() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if getattr(handler, "func", handler) in (_terminate, _ignore):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
