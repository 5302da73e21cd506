"""`Part`: one table of a dataset."""

from collections.abc import Callable
from dataclasses import dataclass

from ..._values.types import Array
from .arrays import Entry


@dataclass(frozen=True, slots=True)
class Part:
    """A whole flat file, or one of several groups, numbered sets of arrays, or files."""

    label: str  # empty for a flat file
    entries: dict[str, Entry]
    read: Callable[[str, int, int], Array]  # as `ArrayFile.read`
    is_episode: bool = False  # or else it may hold several
    nests: bool = True  # as `ArrayFile.nests`
