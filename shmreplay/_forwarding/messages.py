"""What passes between an inbox and its outbox."""

from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from .._values.types import Array

LEAST_GATHERING = 0.005  # seconds


class Stage(IntEnum):
    """Of a node's traffic."""

    FLOWING = 0
    FINISHING = 1  # its workers have returned, so no rate limiter holds their rows up
    STOPPING = 2  # they were stopped, so nobody waits for a full queue either
    LOST = 3  # nothing more will come


class Position(NamedTuple):
    """The next id of each of a stand-in's rings."""

    row: int
    note: int


class News(NamedTuple):
    stored: Position
    wanted: Position | None  # where the answer's parcel is to begin
    is_second: bool  # the parcel that begins there is on its way, so it is to follow that
    most_bytes: int  # and how large it may be
    gathering: float  # seconds between answers, unless writers would have to wait
    backlog: int  # the most rows that writers may be ahead by
    length: int
    others: int  # what the buffer has collected from anywhere else
    is_shut_down: bool
    is_recorded: bool
    refuses_rows: bool
    writers: list[int]  # a token of each seat that has open chains


class RowParcel(NamedTuple):
    start: Position
    end: Position
    rows: int
    data: Array  # the rows' bytes, and then their values'
    notes: bytes
    is_all: bool  # that had been written when it was asked for
    shuts_down: bool  # a worker has called `shutdown`, after these rows
    has_writers: bool  # some are still alive


class Outbox(Protocol):
    def answer(self, *question: Any) -> Any:
        """It may wait a moment for something to send."""


class Inbox(Protocol):
    is_behind: bool  # so two questions should be on their way while it works
    gathering: float  # seconds: it need not ask more often

    @property
    def warning(self) -> str: ...

    def work(self, stage: Stage) -> None:
        """Does what it can between two questions, for a moment at most."""

    def question(self, stage: Stage) -> tuple[Any, ...]: ...

    def take(self, answer: Any) -> None:
        """Of the oldest open question; or None if that was lost."""

    def has_all(self, stage: Stage) -> bool:
        """Whether no question is left to ask."""

    def is_done(self) -> bool:
        """Once it has all: whether that is stored too."""

    def end(self) -> None:
        """Once nothing more will be stored."""

    def close(self) -> None:
        """In any case."""
