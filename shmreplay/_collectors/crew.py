"""`Crew`: what the supervisor needs of whatever has its lives, here or on a cluster."""

import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

from .reports import Reports
from .worker import Birth


class Began(NamedTuple):
    worker: int
    pid: int


class Ended(NamedTuple):
    """Of a life, or of the attempt to start one."""

    worker: int
    failure: str | None  # as the rest of a sentence
    age: float = 0.0
    traceback: str = ""
    was_refused: bool = False  # it found that a global can be neither copied nor imported


class Broken(NamedTuple):
    """Something that this worker depends on, and that no restart would mend."""

    worker: int
    consequence: str  # as the rest of a sentence
    error: Exception


Event = Began | Ended | Broken


class Crew(Protocol):
    """Any thread may call the last three. Only the supervisor's calls the rest."""

    pause: float  # seconds, until the next look

    def open(self, last: contextlib.ExitStack) -> None:
        """Once `last` has closed, no life is left."""

    def start(self, birth: Birth) -> None: ...

    def stop(self, grace: float) -> None: ...

    def finish(self) -> None:
        """In place of `stop`, once every worker is done."""

    def look(self) -> Iterator[Event]:
        """`start` may be called between the events."""

    def has_started(self) -> bool:
        """Whether the lives that can begin for now have, and none will be refused."""

    def has_ended(self) -> bool: ...

    def abandon(self) -> None:
        """Has it end without waiting for anything but the deaths of its lives."""

    def take_reports(self) -> Reports: ...

    def whereabouts(self, silent_for: float, pids: Collection[int]) -> list[str]:
        """Of the workers that have been silent for so long, or have these pids."""
