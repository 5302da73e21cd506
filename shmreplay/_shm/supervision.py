"""What the calls of a process must know of the collectors that it supervises."""

import os
import sys
import threading
from collections.abc import Collection
from typing import Protocol

from .. import _core
from .attachment import open_attachments
from .names import Name
from .seats import read_seats


class Supervision(Protocol):
    def check(self) -> None:
        """Raises if a collector has failed for good."""

    def has(self, name: str) -> bool:
        """Whether its workers were given the buffer of this name."""

    def replaces_writers(self) -> bool:
        """Whether a writer that leaves will have a successor."""

    def is_running(self) -> bool: ...

    def whereabouts(self, silent_for: float, pids: Collection[int] = ()) -> list[str]:
        """The stacks of the workers that have been silent for so long, or have these pids."""


in_worker = False  # whether this process is a collector, or a child of one
active: set[Supervision] = set()
failed: set[Supervision] = set()  # so that a sampling call needs only one look
awaiting: dict[int, threading.Thread] = {}  # threads that sleep until one of our own has a result
for _registry in active, failed, awaiting:
    os.register_at_fork(after_in_child=_registry.clear)


def check_collectors() -> None:
    """Every wait calls this before it sleeps, and every sampling call if any has `failed`."""
    _core.pulse()
    for supervision in tuple(failed):
        supervision.check()


def writers_are_replaced(name: str) -> bool:
    return any(each.has(name) and each.replaces_writers() for each in tuple(active))


def whereabouts(silent_for: float, pids: Collection[int] = ()) -> list[str]:
    return [line for each in tuple(active) for line in each.whereabouts(silent_for, pids)]


def all_have_left(core: _core.Seats) -> bool:
    """Whether this buffer's collectors have returned, and nobody else is there to use it."""
    if not (supervisions := tuple(active)) or any(each.is_running() for each in supervisions):
        return False
    places = [(a.companion or a).place for a in open_attachments() if a.core is core]
    names = [place.name for place in places if isinstance(place, Name)]
    if not any(each.has(name) for each in supervisions for name in names):
        return False
    us = threading.current_thread()
    return not (
        any(seat.alive and seat.pid != os.getpid() for seat in read_seats(core))
        or sys.modules["multiprocessing"].active_children()  # which may not have attached yet
        or any(
            not thread.name.startswith("shmreplay ") and awaiting.get(thread.ident or 0) is not us
            for thread in threading.enumerate()
            if thread is not us
        )
    )
