"""Segments that never have a name, so that no way of ending can leave one behind.

Such a segment lives while any process has it open, and is found among those processes' descriptors.
"""

import contextlib
import errno
import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from .._shm.creating import Lifetime, create
from .._shm.handle import Handle
from .._shm.header import Header, mark_removed
from .._shm.names import AutomaticName, Name, Route
from .._shm.segment import Blueprint, closed_on_error

Kind = TypeVar("Kind", bound=Handle)


@dataclass(frozen=True)
class _Fleeting(Name):
    def reserve(self, fd: int, header: Header) -> None:
        self.unlink()
        super().reserve(fd, header)
        mark_removed(fd)

    def remedy(self) -> str:
        return (
            "enlarge that node's /dev/shm (in Docker: --shm-size). For a buffer or a queue you can "
            "also lower stand_in_bytes; weights take three times their size"
        )

    def __str__(self) -> str:
        return "a stand-in"


def create_nameless(kind: type[Kind], name: str, blueprint: Blueprint, first_id: int = 0) -> Kind:
    """`name` is an automatic one, by which `find` knows it."""
    place = _Fleeting(Name.of(name).path, name)
    segment = create(place, blueprint, Lifetime(AutomaticName(name)))
    with closed_on_error(segment.attachment):
        if first_id:
            segment.core.seek(first_id)  # type: ignore[attr-defined]
        handle = kind._over(segment, place)
        segment.mark_ready()
        return handle


def find(kind: type[Kind], name: str) -> Kind:
    """Raises `FileNotFoundError` if no process on this machine has it."""
    for path in _descriptors_of(f"{Name.of(name).path} (deleted)"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return kind._attach(Route(path, name), 0)
    raise FileNotFoundError(errno.ENOENT, f"no process has {name!r}")


def _descriptors_of(target: str) -> Iterator[str]:
    for path in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(path) == target:
                yield path
