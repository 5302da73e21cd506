"""`Setup`: what every life is started with, as it was when the owner asked."""

import dataclasses
import os
import signal
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .._shm.attachment import open_attachments
from .._shm.names import Name, Route
from .job import Job
from .script import Script
from .seeds import generator_types

_THREAD_COUNTS = ("OMP", "MKL", "OPENBLAS", "BLIS", "NUMEXPR")
# Slow to import, and safe to fork afterwards: they start nothing, and we reseed torch's generator.
_LIBRARIES = ("torch", "gymnasium")
_LEAVES = {*sys.stdlib_module_names, "numpy", "shmreplay", *_LIBRARIES}
# What schedulers send to a whole job as a warning. If the owner dies of one, its workers end too.
_WARNINGS = {signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}


@dataclasses.dataclass
class Setup:
    job: bytes
    inherited: list[object] | bytes  # pickled, unless they come through a fork
    script: Script | None
    libraries: list[str]  # for the nursery to import
    generators: list[Any]  # modules' globals, if they come through a fork
    seed: tuple[int, ...]
    routes: dict[str, Route]
    threads: int | None
    environment: dict[str, str]
    ignored_signals: set[int]
    default_start_method: str | None  # the owner's
    owner: int = dataclasses.field(default_factory=os.getpid)
    board_fd: int = -1
    stacks_fd: int = -1

    @staticmethod
    def of(
        job: Job, script: Script | None, seed: tuple[int, ...], threads: int | None, method: str
    ) -> "Setup":
        import multiprocessing

        caps = {f"{library}_NUM_THREADS": str(threads) for library in _THREAD_COUNTS if threads}
        modules = job.modules - {"__main__"} | ({"__main__"} if script else set())
        handled = {n for n in signal.valid_signals() if callable(signal.getsignal(n))}
        return Setup(
            job.pickled,
            job.inherited,
            script,
            _libraries_behind(modules) if method == "forkserver" else [],
            list(_global_generators()) if method == "fork" else [],
            seed,
            _routes_to(job.names),
            threads,
            {**os.environ, **caps},
            {int(n) for n in _WARNINGS | handled if n != signal.SIGCHLD},
            multiprocessing.get_start_method(allow_none=True),
        )


def _globals_of(module: str) -> list[Any]:
    """Without waking a lazy module."""
    found = sys.modules.get(module)
    is_module = issubclass(type(found), types.ModuleType)
    return list(object.__getattribute__(found, "__dict__").values()) if is_module else []


def _libraries_behind(modules: Iterable[str]) -> list[str]:
    """Those that importing these modules leads to, by what their globals refer to."""
    seen, new = set(), set(modules)
    while new:
        seen.add(module := new.pop())
        for value in () if module.partition(".")[0] in _LEAVES else _globals_of(module):
            if issubclass(type(value), types.ModuleType):
                name = object.__getattribute__(value, "__dict__").get("__name__")
            elif issubclass(type(value), type | types.FunctionType):
                name = getattr(value, "__module__", None)
            else:
                continue
            if isinstance(name, str) and name not in seen:
                new.add(name)
    packages = {module.partition(".")[0] for module in seen}
    if "isaacgym" in packages:  # it refuses to be imported after torch
        packages.discard("torch")
    return [library for library in _LIBRARIES if library in packages]


def _global_generators() -> Iterator[Any]:
    kinds = generator_types()
    for module in list(sys.modules):
        if module.partition(".")[0] not in _LEAVES:
            yield from (value for value in _globals_of(module) if issubclass(type(value), kinds))


def _routes_to(names: set[str]) -> dict[str, Route]:
    return {
        place.name: attachment.route(place.name)
        for attachment in open_attachments()
        if isinstance(place := attachment.place, Name) and place.name in names
    }
