"""`EpisodeTables`: finding each episode's rows in a LeRobot dataset's tables, and reading them."""

import functools
from typing import Any, NamedTuple

import numpy as np

from ...._errors import FormatError
from ...._values.types import Array
from .folder import Folder
from .parquet import Tables, as_numpy


class TableRun(NamedTuple):
    """Rows that lie side by side."""

    table: str
    start: int
    stop: int


class Recorded(NamedTuple):
    """One episode."""

    number: int
    runs: list[TableRun]
    columns: list[str]  # of its first table
    is_renamed: bool = False  # its file has this number, and its rows still another

    @property
    def length(self) -> int:
        return sum(run.stop - run.start for run in self.runs)


class EpisodeTables:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._tables = folder, Tables()
        self._path_of = functools.lru_cache(1)(folder.file)
        self._found: dict[str, dict[int, list[TableRun]]] = {}  # by table and episode
        self._columns: dict[str, list[str]] = {}
        self.close = self._tables.close

    def find(self, number: int) -> Recorded:
        """It looks into other tables only if the one that the metadata names lacks rows."""
        folder, named = self._folder, self._folder.table_of(number)
        expected = folder.episodes[number].get("length")
        found = self._runs_in(named) if folder.has(named) else {}
        runs = found.get(number, [])
        if not (runs or folder.shares_files) and len(found) == 1:
            renamed = Recorded(
                number, next(iter(found.values())), self._columns[named], is_renamed=True
            )
            if renamed.length == expected:
                return renamed
        if not runs or (folder.shares_files and Recorded(number, runs, []).length != expected):
            ending = "" if folder.shares_files else f"episode_{number:06d}.parquet"
            tables = [table for table in folder.tables_in("data") if table.endswith(ending)]
            runs = [run for table in tables for run in self._runs_in(table).get(number, [])]
        if not runs and expected != 0:
            lack = f"rows in {named!r}" if folder.has(named) else f"the file {named[:200]!r}"
            remedy = "; to load the others, pass their numbers as episodes="
            remedy *= bool(folder.tables_in("data"))
            raise FormatError(f"{folder.what} lacks {lack}, for episode {number}{remedy}")
        episode = Recorded(number, runs, self._columns[runs[0].table] if runs else [])
        if len(runs) > 1 and episode.length != expected:
            raise FormatError(
                f"{folder.what}: episode {number} should have {expected} rows, and has "
                f"{episode.length:,} in {len(runs)} places, such as {runs[-1].table!r}"
            )
        return episode

    def all_numbers(self) -> set[int]:
        return {n for table in self._folder.tables_in("data") for n in self._runs_in(table)}

    def _runs_in(self, table: str) -> dict[int, list[TableRun]]:
        if table not in self._found:
            with self._folder.reading(repr(table)):
                self._columns[table] = self._tables.names(path := self._path_of(table))
                numbers = as_numpy(self._tables.read(path, "episode_index"), (), np.dtype(float))
                starts = np.flatnonzero(np.diff(numbers, prepend=np.nan) != 0).tolist()
                runs: dict[int, list[TableRun]] = {}
                for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=False):
                    runs.setdefault(int(numbers[start]), []).append(TableRun(table, start, stop))
            self._found[table] = runs
        return self._found[table]

    def cells(self, episode: Recorded, name: str, start: int, stop: int) -> list[tuple[str, Any]]:
        """Arrow arrays with these rows of a column, each after words for where it is from."""
        pieces = []
        for table, first, end in episode.runs:
            if max(0, start) < min(stop, end - first):
                with self._folder.reading(where := f"{name!r} in {table!r}"):
                    span = first + max(0, start), min(first + stop, end)
                    pieces.append((where, self._tables.read(self._path_of(table), name, *span)))
            start, stop = start - (end - first), stop - (end - first)
        return pieces

    def numbers(
        self, episode: Recorded, name: str, start: int, stop: int, shape: Any, dtype: Any
    ) -> Array:
        """`shape` is one row's."""
        arrays = []
        for where, rows in self.cells(episode, name, start, stop):
            with self._folder.reading(where):
                arrays.append(as_numpy(rows, shape, np.dtype(dtype)))
        return np.concatenate(arrays) if arrays else np.empty((0, *shape), dtype)
