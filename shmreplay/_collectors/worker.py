"""A life from the inside: its set-up, the user's function, and the outcome."""

import os
import random
import signal
import socket
import sys
import traceback
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._errors import ClosedError
from .channel import FAILED, REPORT, RETURNED, WorkersEnd
from .janitor import NUDGE
from .job import unpack
from .prelude import NameWithPrelude

_channels: dict[int, WorkersEnd] = {}  # by pid, so that a forked child finds none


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
        import cloudpickle

        if "worker" in values:
            raise ValueError("report: 'worker' is set to the index; give your value another name")
        if not (channel := _channels.get(os.getpid())):
            raise RuntimeError("report works only in the process that Collectors started")
        channel.send(REPORT, cloudpickle.dumps({"worker": self.index, **values}))


class Setup(NamedTuple):
    """The same for every life. The job itself comes through the socket."""

    job_bytes: int
    inherited: list[object]
    threads: int | None
    default_start_method: str | None  # the owner's


class _Terminated(SystemExit):
    """Unwinds the function, so that its `finally` blocks run."""


def live(worker: Worker, end: socket.socket, setup: Setup) -> None:
    import multiprocessing

    if isinstance(name := multiprocessing.current_process().name, NameWithPrelude):
        name.prelude.run()  # we were forked, so nothing was unpickled
    multiprocessing.set_start_method(setup.default_start_method, force=True)
    channel = _channels[os.getpid()] = WorkersEnd(end)
    kind, failure = RETURNED, ""
    try:
        try:
            _unwind_on_sigterm()
            _work(worker, channel, setup)
        finally:
            signal.signal(signal.SIGTERM, _ignore)
    except ClosedError:
        pass
    except _Terminated:
        kind = FAILED  # with nothing to add: the owner knows whether it asked for that
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            kind, failure = FAILED, traceback.format_exc()
    channel.send(kind, failure.encode(errors="backslashreplace"))
    channel.flush()


def _work(worker: Worker, channel: WorkersEnd, setup: Setup) -> None:
    if (pickled := channel.receive_job(setup.job_bytes)) is None:
        return
    function, args = unpack(pickled, setup.inherited)
    del pickled
    if setup.threads:
        _cap_loaded_libraries(setup.threads)
    _seed_loaded_libraries(worker.seed)
    function(worker, *args)


def _cap_loaded_libraries(threads: int) -> None:
    """Those that came through a fork have not read the prelude's environment."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def _seed_loaded_libraries(seed: int) -> None:
    """Or else forked workers would all draw the same numbers."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, programs that the worker starts do not inherit this."""


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, _ignore)  # a second one must not cut `finally` blocks short
    raise _Terminated


def _unwind_on_sigterm() -> None:
    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) in (_terminate, _ignore):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=in_child)
    signal.signal(NUDGE, _ignore)  # only a signal that has a handler breaks a sleep
    signal.signal(signal.SIGTERM, _terminate)
