"""What the calls of a process must know of the collectors that it supervises."""

import os
from collections.abc import Collection
from typing import Protocol

from .. import _core


class Supervision(Protocol):
    def check(self) -> None:
        """Raises if a collector has failed for good."""

    def has(self, name: str) -> bool:
        """Whether its workers were given the buffer of this name."""

    def replaces_writers(self) -> bool:
        """Whether a writer that leaves will have a successor."""

    def whereabouts(self, silent_for: float, pids: Collection[int] = ()) -> list[str]:
        """The stacks of the workers that have been silent for so long, or have these pids."""


in_worker = False  # whether this process is a collector, or a child of one
active: set[Supervision] = set()
failed: set[Supervision] = set()  # so that a sampling call needs only one look
for _registry in active, failed:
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
