"""`Recheck`: finding the batches that a loader read before some of their rows were removed."""

from typing import Any

from .source import Source


class Recheck:
    """It looks at ids only in the batches that may have been read before the last removal."""

    def __init__(self, source: Source[Any], most_ahead: int) -> None:
        self._source, self._most_ahead = source, most_ahead
        self._removals, self._until = source.removals(), -1

    def is_spoiled(self, result: Any, turn: int) -> bool:
        if (removals := self._source.removals()) != self._removals:
            self._until, self._removals = turn + self._most_ahead, removals
        return turn <= self._until and self._source.has_removed_rows(result)
