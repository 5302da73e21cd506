"""Zarr as Diffusion Policy writes it: arrays under `data`, and `meta/episode_ends`."""

import contextlib
import dataclasses
import itertools
import os
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr

from ... import _core
from ..._errors import FormatError
from ..._storage import hdf5
from ..._values.types import Array
from ..arrays import MAX_NAME_PARTS, Entry
from ..columns import Columns
from ..names import ENDINGS, NAMES, PICTURES, Keys
from ..part import Part
from ..report import Report
from ..roles import Members, by_usual_names

if int(zarr.__version__.partition(".")[0]) < 3:
    raise ModuleNotFoundError(name=f"zarr 3.1 or later, and not {zarr.__version__}")

_UNWRITTEN_BYTES = 64 << 20  # that an array may claim with no chunk at all
_LARGEST_CHUNK = 2**32
_DESCRIPTIONS = (".zarray", "zarr.json")


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """Each codec has errors of its own."""
    with hdf5.reading(what):
        try:
            yield
        except (FormatError, MemoryError):
            raise
        except Exception as error:
            raise FormatError(f"{what} cannot be read: {error!s:.200}") from None


class _Array:
    """It keeps the chunks that it read last, since blocks are often smaller."""

    def __init__(self, array: Any, what: str) -> None:
        self._array, self._what = array, what
        self._start, self._kept = 0, np.empty(0)
        self.entry = Entry.of(
            array.shape, np.dtype(str) if array.dtype.kind == "T" else array.dtype
        )
        if "pickle" in repr((array.filters, array.compressors)).lower():
            self.entry = self.entry._replace(problem="pickled, which is never opened")
        elif array.shape and array.nbytes // max(1, len(self)) * array.chunks[0] > _LARGEST_CHUNK:
            self.entry = self.entry._replace(problem="in chunks of more than 4 GiB")

    def __len__(self) -> int:
        return self.entry.rows

    def checked_entry(self, name: str, report: Report) -> Entry:
        """Having looked at which of its chunks there are."""
        with _reading(self._what):
            if (
                self.entry.problem
                or (found := self._array.nchunks_initialized) >= self._array.nchunks
            ):
                return self.entry
        if not found and self._array.nbytes > _UNWRITTEN_BYTES:
            return self.entry._replace(problem="large, and never written")
        report.unwritten.append(name)
        return self.entry

    def read(self, start: int, stop: int) -> Array:
        stop, step = min(stop, len(self)), self._array.chunks[0]
        if not self._start <= start <= self._start + len(self._kept):
            self._start, self._kept = start - start % step, np.empty(0)
        if stop > (end := self._start + len(self._kept)):
            with _reading(self._what):
                more = self._array[end : -(-stop // step) * step]
            more = more.astype(object) if self.entry.is_text else more
            if start < end:
                more, end = np.concatenate([self._kept[start - self._start :], more]), start
            self._start, self._kept = end, more
        return self._kept[start - self._start : stop - self._start]


class ZarrStore:
    """`root` is where the group lies in a zip file."""

    def __init__(self, path: str, root: str, what: str) -> None:
        self._path, self._root, self._what = path, root, what
        self._arrays: dict[str, _Array] = {}
        if os.path.isdir(path):
            self._store: Any = zarr.storage.LocalStore(path, read_only=True)
        else:
            self._store = zarr.storage.ZipStore(path, mode="r")
        self._closing = contextlib.ExitStack()

    def close(self) -> None:
        self._closing.close()

    def parts(self, keys: Keys, report: Report) -> list[Part]:
        with _reading(self._what):
            self._group: Any = zarr.open_group(
                self._store, path=self._root, mode="r", use_consolidated=False
            )
            self._closing.callback(self._store.close)
            if "meta/episode_ends" not in self._group or "data" not in self._group:
                raise FormatError(f"{self._what} is Zarr, but lacks 'data' or 'meta/episode_ends'")
            names = sorted(self._names())
        bounds, entries = self._bounds(report), dict[str, Entry]()
        for name in names:
            if (entry := self._entry(name, keys, report)) is None:
                continue
            if entry.shape and entry.rows != bounds[-1] and not entry.problem:
                problem = f"{entry.rows:,} rows long, where the episodes have {bounds[-1]:,} rows"
                entry = entry._replace(problem=problem)
            entries[name] = entry
        whole = Part("", entries, lambda name, start, stop: self._arrays[name].read(start, stop))
        rows = [name for name, entry in entries.items() if entry.rows == bounds[-1]]
        episodes = (
            whole.taking(dict.fromkeys(rows, range(*span))) for span in itertools.pairwise(bounds)
        )
        return [
            dataclasses.replace(episode, label=f"episode {i}", is_episode=True, number=i)
            for i, episode in enumerate(episodes)
        ]

    def _names(self) -> Iterator[str]:
        """Of the arrays, and of some groups. Zarr's own list fails at the first unknown codec."""
        if os.path.isdir(self._path):
            top = os.path.join(self._path, "data")
            for folder, below, files in os.walk(top, followlinks=True):
                name = os.path.relpath(folder, top)
                if is_node := not set(files).isdisjoint(_DESCRIPTIONS) and folder != top:
                    yield name
                if (
                    not (is_node or ".zgroup" in files or folder == top)
                    or name.count("/") >= MAX_NAME_PARTS
                ):
                    below.clear()
            return
        with zipfile.ZipFile(self._path) as archive:
            top = f"{self._root}/data/".lstrip("/")
            pairs = (
                n.removeprefix(top).rpartition("/") for n in archive.namelist() if n.startswith(top)
            )
            yield from {name for name, _, file in pairs if name and file in _DESCRIPTIONS}

    def _entry(self, name: str, keys: Keys, report: Report) -> Entry | None:
        """None for a group."""
        what = f"{self._what}: {name!r}"
        try:
            with _reading(what):
                if not isinstance(node := self._group[f"data/{name}"], zarr.Array):
                    return None
                array = self._arrays[name] = _Array(node, what)
        except FormatError as error:
            return Entry(problem=_why_unreadable(str(error).removeprefix(what)))
        return array.checked_entry(name, report) if keys.wants(name) else array.entry

    def _bounds(self, report: Report) -> list[int]:
        name = "meta/episode_ends"
        with _reading(what := f"{self._what}: {name!r}"):
            ends = _Array(self._group[name], what)
        entry = ends.checked_entry(name, report)
        if entry.problem or len(entry.shape) != 1 or entry.dtype.kind not in "iu":
            raise FormatError(f"{self._what}: expected a list of whole numbers in {name!r}")
        bounds = [0, *ends.read(0, len(ends)).tolist()]
        if not 0 < bounds[-1] <= _core.MAX_CAPACITY or sorted(bounds) != bounds:
            raise FormatError(f"{self._what}: expected {name!r} to rise, and not be empty")
        return bounds


def _why_unreadable(error: str) -> str:
    problem = f"unreadable: {error.partition(': ')[2]}"
    if "imagecodecs" not in error:
        return problem
    return f"{problem}; pip install imagecodecs, and call imagecodecs.numcodecs.register_codecs()"


def convention(columns: Columns, spare: list[str]) -> dict[str, Members]:
    """The usual names have their roles, and the other arrays form the observation."""
    roles = by_usual_names(columns, spare, ("action", "reward", *ENDINGS))
    used = {name for members in roles.values() for name in members.names}
    rest = [name for name in spare if name not in used and not columns.entries[name].is_one_value]
    tops = {name.partition("/")[0] for name in rest}
    is_named = len(tops) == 1 and tops <= set(NAMES["obs"]) - set(PICTURES)
    return {"obs": Members(rest, tops.pop() if is_named else ""), **roles}
