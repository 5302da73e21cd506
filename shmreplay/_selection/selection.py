"""`Selection`: a live view of some of a buffer's rows, with a law of its own."""

from typing import NoReturn

from .._arguments import integer
from .._reading.calls import SampledSteps, Stored
from .._ring.limiter import starve
from .._shm.waiting import Deadline, wait
from .._summary.calls import ListedSteps
from .._values.batch import Batch, SequenceBatch
from .._values.types import Ids
from .rule import Rule
from .source import SelectedSource


class Selection(ListedSteps, SampledSteps[Batch, SequenceBatch]):
    """Made by a buffer's `select`. It copies no rows, and belongs to one process.

    Each call sees every add, update, new priority, removal and `clear` that any process finished
    before it began. It chooses a window's first step. `len`, `ids` and `epoch` go by `where` and
    `ids` alone, and `episodes` and `episode_table` give the episodes that have any such step.
    """

    _source: SelectedSource

    def __init__(self, buffer: Stored, rule: Rule) -> None:
        self._buffer, self._source = buffer, SelectedSource(buffer._source, rule)

    def __len__(self) -> int:
        return self._source.count(self._source.window({}))

    def __repr__(self) -> str:
        return f"<Selection({self._source.name}) of {self._buffer!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a selection belongs to one process; pass the buffer, and call its select() there"
        )

    def refresh(self) -> None:
        """Run its functions on all rows again, for a threshold or an exponent that has moved."""
        self._source.index.catch_up(anew=True)

    def wait_for(self, size: int, timeout: float | None = None) -> None:
        """Sleep until `len(self) >= size`, or raise `TimeoutError` after `timeout` seconds.

        Meanwhile a rate limiter lets writers through. A selection of all of a buffer that is as
        full as it can get has reached any size.
        """
        core = self._source.core
        size = integer("size", size, 0, self._source.ring.layout.capacity)

        def is_ready() -> bool:
            rows = len(self)
            if rows >= size or (rows and core.is_full() and rows >= len(self._buffer)):
                return True
            starve(core)
            return False

        wait(core, is_ready, Deadline(timeout), f"{size} selected rows", rows_of=[core])

    def _chosen_ids(self) -> Ids:
        return self.ids()
