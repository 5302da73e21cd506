"""Other people's HDF5 files. Only what the file itself holds is read."""

import os
from typing import Any

import h5py
import numpy as np

from ..._errors import FormatError
from ..._storage import hdf5
from ..._values.types import Array
from ..arrays import DEFLATE_AT_MOST, MAX_NAME_PARTS, Entry
from ..report import Report

_LEAST_NODE_BYTES = 32  # a file with more names than its size allows reaches some by many links
_UNWRITTEN_BYTES = 64 << 20  # that any file may claim, however small


class Hdf5File:
    nests = True

    def __init__(self, path: str, what: str, report: Report) -> None:
        self._what, self._report, self._bytes = what, report, os.path.getsize(path)
        self._file = hdf5.open_for_reading(path, what)
        self._unfinished: dict[str, Any] = {}  # a dataset keeps its last chunks while it is open
        self._nodes_left = self._unwritten_left = 0

    def entries(self) -> dict[str, Entry]:
        self._nodes_left = self._bytes // _LEAST_NODE_BYTES
        self._unwritten_left = max(_UNWRITTEN_BYTES, DEFLATE_AT_MOST * self._bytes)
        return self._entries_in(self._file, "")

    def _entries_in(self, group: Any, prefix: str) -> dict[str, Entry]:
        with hdf5.reading(self._what):
            self._nodes_left -= len(group)
            if self._nodes_left < 0 or prefix.count("/") >= MAX_NAME_PARTS:
                raise FormatError(
                    f"{self._what} has groups that hold each other, or more than "
                    f"{MAX_NAME_PARTS} levels"
                )
            names = list(group)
        entries = {}
        for name in names:
            with hdf5.reading(self._what):
                if isinstance(name, bytes):
                    entries[prefix + repr(name)] = Entry(problem="not named in UTF-8")
                elif not isinstance(group.get(name, getlink=True), h5py.HardLink):
                    entries[prefix + name] = Entry(problem="a link, which is not followed")
                elif isinstance(node := group[name], h5py.Group):
                    entries |= self._entries_in(node, f"{prefix}{name}/")
                else:
                    entries[prefix + name] = self._entry(node, prefix + name)
        return entries

    def _entry(self, node: Any, name: str) -> Entry:
        if not hdf5.is_own_array(node):
            return Entry(problem="not an array that this file holds")
        entry = Entry.of(node.shape, _dtype_of(node))
        if entry.problem is None and (number := _missing_filter(node)) is not None:
            return entry._replace(problem=f"in need of HDF5 filter {number}; import hdf5plugin")
        if entry.problem is None and not hdf5.is_written(node, self._what):
            if node.nbytes > self._unwritten_left:
                return entry._replace(problem="large, and never written")
            self._unwritten_left -= node.nbytes
            self._report.unwritten.append(name)
        return entry

    def number(self, attribute: str) -> int | None:
        """An attribute of the root, if it is one integer."""
        with hdf5.reading(self._what):
            if attribute not in self._file.attrs:
                return None
            found = self._file.attrs.get_id(attribute)
            plain = found.shape == () and found.dtype.kind in "iu"
            return int(self._file.attrs[attribute]) if plain else None

    def read(self, name: str, start: int, stop: int) -> Array:
        with hdf5.reading(self._what):
            dataset = self._unfinished.pop(name, None) or self._file[name]
            if not dataset.shape:
                return np.atleast_1d(dataset[()])
            if stop < dataset.shape[0] - 1:
                self._unfinished[name] = dataset
            kind = _dtype_of(dataset).kind
            rows: Array = (dataset.asstr() if kind == "U" else dataset)[start:stop]
            return rows.astype(object) if kind == "S" else rows

    def close(self) -> None:
        self._unfinished.clear()
        hdf5.close(self._file)


def _dtype_of(dataset: Any) -> Any:
    """h5py writes a str as UTF-8, and calls any bytes ASCII."""
    if text := h5py.check_string_dtype(dataset.dtype):
        return np.dtype(str if text.encoding == "utf-8" else bytes)
    return dataset.dtype


def _missing_filter(dataset: Any) -> int | None:
    options = dataset.id.get_create_plist()
    numbers = [options.get_filter(i)[0] for i in range(options.get_nfilters())]
    return next((number for number in numbers if not h5py.h5z.filter_avail(number)), None)
