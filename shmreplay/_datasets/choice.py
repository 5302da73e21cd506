"""`Choice`: what a caller wants of a dataset."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from .._arguments import brief, integer
from .._values.convert import as_ids
from .names import Keys, checked_keys

Item = TypeVar("Item")
_MOST_WORKERS = 1024


class Choice(NamedTuple):
    keys: Keys | None = None
    episodes: frozenset[int] | None = None  # by the dataset's own numbers
    workers: int = 1  # the threads that decode

    @staticmethod
    def of(keys: Any = None, episodes: Any = None, workers: Any = None) -> "Choice":
        """From the arguments of `load`."""
        if workers is None:
            workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        numbers = None if episodes is None else _checked_numbers(episodes)
        return Choice(checked_keys(keys), numbers, integer("workers", workers, 1, _MOST_WORKERS))

    def among(self, numbered: Iterable[tuple[int, Item]], what: str) -> list[Item]:
        """Those that stand for the chosen episodes, in the order in which they are given."""
        pairs = list(numbered)
        if self.episodes is None:
            return [item for _, item in pairs]
        numbers = {number for number, _ in pairs}
        if len(numbers) < len(pairs):
            raise ValueError(
                f"episodes: {what} gives several the same number; load one of its files"
            )
        if missing := self.episodes - numbers:
            span = f", from {min(numbers)} to {max(numbers)}" if numbers else ""
            raise ValueError(
                f"episodes: {what} has no episode {min(missing)}; it has {len(numbers):,}{span}"
            )
        return [item for number, item in pairs if number in self.episodes]


def _checked_numbers(episodes: Any) -> frozenset[int]:
    if isinstance(episodes, str | bytes | Mapping) or not isinstance(episodes, Iterable):
        raise TypeError(f"episodes: expected a list of numbers, got {brief(episodes)}")
    is_array = isinstance(episodes, range) or hasattr(episodes, "shape")
    numbers = frozenset(as_ids(episodes if is_array else list(episodes), "episodes").tolist())
    if not numbers:
        raise ValueError("episodes: expected at least one number")
    return numbers
