"""`Part`: one table of a dataset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from .._values.types import Array
from .arrays import Entry


@dataclass(frozen=True, slots=True)
class Part:
    """A whole flat file, or one of several groups, numbered sets of arrays, or files."""

    label: str  # empty for a flat file
    entries: dict[str, Entry]
    read: Callable[[str, int, int], Array]  # as `ArrayFile.read`
    is_episode: bool = False  # or else it may hold several
    is_file: bool = False  # of a folder
    number: int | None = None  # of an episode, if the dataset gives it one
    nests: bool = True  # as `ArrayFile.nests`

    def taking(self, places: Mapping[str, range | int]) -> "Part":
        """`places` has the rows to take of each array, or the place of its one number."""

        def entry(name: str, whole: Entry) -> Entry:
            if (place := places.get(name)) is None:
                return whole.without_rows() if whole.shape else whole
            shape = () if isinstance(place, int) else (len(place), *whole.shape[1:])
            return whole._replace(shape=shape)

        def read(name: str, start: int, stop: int) -> Array:
            if isinstance(place := places.get(name, 0), int):
                return self.read(name, place, place + 1).ravel()
            return self.read(name, place[start:stop].start, place[start:stop].stop)

        return replace(self, entries={n: entry(n, e) for n, e in self.entries.items()}, read=read)

    def shortened(self, rows: int, to: int) -> "Part":
        """An array that had one row more than the others still has."""
        fitting = {n: e for n, e in self.entries.items() if e.shape and e.rows - rows in (0, 1)}
        return self.taking({name: range(to + e.rows - rows) for name, e in fitting.items()})
