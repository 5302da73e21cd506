"""`Setup`: what every life is started with, as it was when the owner asked."""

import dataclasses
import os
import signal
import sys
from typing import Any

from .._shm.attachment import open_attachments
from .._shm.names import Route
from .job import Job
from .other_globals import OtherGlobals
from .script import Script
from .seeds import all_generators
from .variables import homes_of, namespace_of

_THREAD_COUNTS = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR")
# Slow to import, and safe to fork afterwards: they start nothing, and we reseed torch's generator.
_LIBRARIES = ("torch", "gymnasium")
_DEAD_ENDS = {*sys.stdlib_module_names, "numpy", "shmreplay", *_LIBRARIES}
# What schedulers send to a whole job as a warning. If the owner dies of one, its workers end too.
_WARNINGS = {signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}


@dataclasses.dataclass
class Setup:
    job: bytes
    other_globals: OtherGlobals
    inherited: list[object] | bytes  # pickled, unless they come through a fork
    script: Script | None
    libraries: list[str]  # for the nursery to import
    generators: list[Any]  # the owner's, if they come through a fork: the nursery freezes them
    seed: tuple[int, ...]
    routes: dict[str, Route]
    threads: int | None
    environment: dict[str, str]
    ignored_signals: set[int]
    default_start_method: str | None  # the owner's
    owner: int = dataclasses.field(default_factory=os.getpid)
    # On another node: the names that the owner has open, and pickled handles by their identities.
    out_of_reach: frozenset[str] = frozenset()
    stand_ins: dict[bytes, bytes] = dataclasses.field(default_factory=dict)
    board_fd: int = -1
    stacks_fd: int = -1

    @staticmethod
    def of(
        job: Job, script: Script | None, seed: tuple[int, ...], threads: int | None, method: str
    ) -> "Setup":
        import multiprocessing

        handled = {n for n in signal.valid_signals() if callable(signal.getsignal(n))}
        return Setup(
            job.pickled,
            job.other_globals,
            job.inherited,
            script,
            _libraries_behind(job.modules) if method == "forkserver" else [],
            all_generators() if method == "fork" else [],
            seed,
            _routes_to(job.names),
            threads,
            environment_with(threads),
            {int(n) for n in _WARNINGS | handled if n != signal.SIGCHLD},
            multiprocessing.get_start_method(allow_none=True),
        )


def environment_with(threads: int | None) -> dict[str, str]:
    caps = {f"{library}_NUM_THREADS": str(threads) for library in _THREAD_COUNTS if threads}
    return {**os.environ, **caps}


def _libraries_behind(modules: set[str]) -> list[str]:
    """Those that importing these modules leads to, by what their globals refer to."""
    seen, new = set[str](), modules
    while new:
        seen |= new
        onward = [sys.modules.get(n) for n in new if n.partition(".")[0] not in _DEAD_ENDS]
        new = homes_of(v for module in onward for v in list(namespace_of(module).values())) - seen
    packages = {name.partition(".")[0] for name in seen}
    if "isaacgym" in sys.modules:  # it refuses to be imported after torch
        packages.discard("torch")
    return [library for library in _LIBRARIES if library in packages]


def _routes_to(names: set[str]) -> dict[str, Route]:
    return {each.name: each.route(each.name) for each in open_attachments() if each.name in names}
