"""`Collectors`: a function in several processes, which are restarted when they fail."""

import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

from .._arguments import brief, integer, real
from .._errors import ClosedError
from .._shm import supervision
from .._shm.interrupts import uninterrupted
from .._shm.waiting import Deadline

if TYPE_CHECKING:
    from .crew import Crew
    from .job import Job
    from .local_crew import Rules
    from .setup import Setup

MAX_COUNT = 1024
_START_METHODS = ("forkserver", "spawn", "fork")


class Collectors:
    """Starts `function(worker, *args)` in `count` processes. A `with` block stops them at its end.

    A worker that returns, or meets a `shutdown()`, is done. One that raises or is killed is logged
    and started again, up to `restarts` times in a row; a minute of health resets that count. Past
    it, `check`, `join`, the end of the block, and this process's sampling calls and waits raise
    `CollectorError`. With `stall_seconds`, a worker that has neither called this library nor waited
    in it for so long has failed too.

    `seed` makes the workers' seeds repeatable. It may be several numbers, such as a seed and the
    updates so far, so that a resumed run gets new ones. `threads` caps torch's and BLAS's threads
    in each, unless it is None. `start_method` is "forkserver" by default, or "spawn" or "fork".
    """

    _most_workers = MAX_COUNT

    def __init__(
        self,
        function: Callable[..., object],
        count: int,
        *,
        args: Sequence[object] = (),
        restarts: int = 3,
        seed: int | Sequence[int] | None = None,
        stall_seconds: float | None = None,
        threads: int | None = 1,
        start_method: str | None = None,
    ) -> None:
        from multiprocessing.util import Finalize

        from . import script
        from .job import Job
        from .local_crew import Rules
        from .seeds import checked_seed
        from .setup import Setup
        from .supervisor import Supervisor

        if script.importing:
            raise RuntimeError("a worker that is importing the script cannot start Collectors")
        count = integer("count", count, 1, self._most_workers)
        restarts = integer("restarts", restarts, 0)
        stall = math.inf if stall_seconds is None else real("stall_seconds", stall_seconds, 0.1)
        threads = None if threads is None else integer("threads", threads, 1, 4096)
        seed, method = checked_seed(seed), _start_method(start_method)
        main = None if method == "fork" else script.Script.of_this_process()
        job = Job(function, args, main, forks=method == "fork")
        rules = Rules(count, restarts, stall, method == "fork", job.needs_import)
        crew = self._crew(job, Setup.of(job, main, seed, threads, method), rules)
        self._supervisor = Supervisor(job, crew, rules, seed)
        self._pid = os.getpid()
        # Before multiprocessing's exit waits for its children, and before buffers are closed.
        self._at_exit = Finalize(None, self.stop, exitpriority=10)
        try:
            self._begin()
            self._supervisor.started.wait()
            if error := self._supervisor.start_error:
                raise error
        except BaseException:
            self.stop()
            raise

    def _crew(self, job: "Job", setup: "Setup", rules: "Rules") -> "Crew":
        from .local_crew import LocalCrew, allow_descriptors

        allow_descriptors(rules.count + len(job.inherited))
        return LocalCrew(setup, rules)

    @uninterrupted
    def _begin(self) -> None:
        self._supervisor.thread.start()
        supervision.active.add(self._supervisor)

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers that are not done, in the order of their indices."""
        return [pid for _, pid in sorted(self._supervisor.pids.copy().items())]

    @property
    def restarted(self) -> int:
        """How many restarts there have been, of all workers together."""
        return self._supervisor.restarted

    def reports(self) -> list[dict[str, Any]]:
        """What workers have reported since the last call, each with its index as `"worker"`.

        A worker's reports keep their order.
        """
        self._require_owner()
        return self._supervisor.crew.take_reports().unpickled()

    def check(self) -> None:
        """Raise `CollectorError` if a worker has used up its restarts."""
        self._require_owner()
        self._supervisor.check()

    def join(self, timeout: float | None = None) -> None:
        """Wait until every worker is done. Raises `TimeoutError`, or as `check` does."""
        deadline, finished = Deadline(timeout), self._supervisor.finished
        self.check()
        while not finished.wait_briefly(deadline.left()):
            supervision.check_collectors()
            if deadline.left() <= 0:
                raise deadline.expired("the collectors to return")
        self.check()
        self._end(0)

    def stop(self, timeout: float | None = 5) -> None:
        """End the workers, so that their `finally` blocks run, and whatever they have started.

        Those still there after `timeout` seconds, or at a Ctrl-C, are killed. Buffers stay usable.
        """
        grace = Deadline(timeout).timeout
        if self._pid == os.getpid() and self._supervisor.thread.ident is not None:
            with self._supervisor.supervising:
                self._end(grace)

    def _end(self, grace: float) -> None:
        supervisor = self._supervisor
        try:
            supervisor.request_stop(grace)
            supervisor.finished.wait()
        except BaseException:
            supervisor.request_stop(0)
            supervisor.crew.abandon()
            supervisor.finished.wait()
            raise
        finally:
            supervision.active.discard(supervisor)
            supervision.failed.discard(supervisor)
            self._at_exit.cancel()

    def _require_owner(self) -> None:
        if self._pid != os.getpid():
            raise ClosedError("Collectors belong to the process that started them")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.stop()
        if kind is None and self._pid == os.getpid():
            self.check()

    def __reduce__(self) -> Any:
        raise TypeError("Collectors stay in the process that started them")

    def __repr__(self) -> str:
        return f"<Collectors: {len(self.pids)} running, {self.restarted} restarted>"


def _start_method(given: object) -> str:
    if given is None:
        return _START_METHODS[0]
    if not isinstance(given, str) or given not in _START_METHODS:
        expected = ", ".join(map(repr, _START_METHODS))
        raise ValueError(f"start_method: expected {expected} or None, got {brief(given)}")
    return given
