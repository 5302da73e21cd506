"""What the waits of a process must know of the collectors that it supervises."""

import os
from typing import Protocol


class Supervision(Protocol):
    def check(self) -> None:
        """Raises if a collector has failed for good."""

    def replaces_writers_of(self, name: str) -> bool:
        """Whether a writer that leaves the buffer of this name will have a successor."""


active: set[Supervision] = set()
os.register_at_fork(after_in_child=active.clear)


def check_collectors() -> None:
    """Every wait calls this before it sleeps."""
    for supervision in tuple(active):
        supervision.check()


def writers_are_replaced(name: str) -> bool:
    return any(supervision.replaces_writers_of(name) for supervision in tuple(active))
