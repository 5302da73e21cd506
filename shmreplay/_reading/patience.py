"""Waiting for something to draw, and when a loader stops doing so."""

import time
from collections.abc import Callable
from typing import TypeVar

from .._errors import EmptyError, NoWriterError, StillEmptyError
from .._ring.ring import Ring
from .._shm.waiting import Deadline, wait

Result = TypeVar("Result")
_QUIET = 5.0  # seconds


def patiently(draw: Callable[[], Result], lacking: list[Ring], deadline: Deadline) -> Result:
    """Calls `draw` until it raises no `EmptyError`. `draw` may update the rings that lack rows."""
    results, reason = [], ""

    def has_drawn() -> bool:
        nonlocal reason
        try:
            results.append(draw())
        except EmptyError as error:
            reason = str(error)
            for ring in lacking:
                ring.core.require_writable()
        return bool(results)

    try:
        if not has_drawn():
            cores = [ring.core for ring in lacking]
            wait(cores[0], has_drawn, deadline, "something to draw", rows_of=cores)
    except TimeoutError as error:
        if not reason or isinstance(error, NoWriterError):  # with no reason, it is a rate limiter's
            raise
        raise StillEmptyError.of(
            reason,
            error,
            size=sum(ring.core.size() for ring in lacking),
            added=sum(ring.end() for ring in lacking),
            capacity=sum(ring.layout.capacity for ring in lacking),
        ) from None
    return results[0]


class Drought:
    """One wait of a loader that has no timeout.

    It waits for a buffer's first rows for as long as that takes. But rows that never fit the window
    would be a silent hang, so it gives up once writers have gone quiet or been all the way round.
    """

    def __init__(self) -> None:
        self._first: int | None = None
        self._added, self._since = -1, 0.0

    def raise_if_stalled(self, still: StillEmptyError) -> None:
        self._first = still.added if self._first is None else self._first
        if still.added != self._added or not still.size:
            self._added, self._since = still.added, time.monotonic()
        if still.added - self._first > still.capacity:
            how_long = "while all its rows were replaced"
        elif time.monotonic() - self._since > _QUIET:
            how_long = f"until nothing had been added for {_QUIET:g} s"
        else:
            return
        message = f"{still.reason}; the loader waited {how_long}, and a timeout= can make it longer"
        raise EmptyError(message) from None
