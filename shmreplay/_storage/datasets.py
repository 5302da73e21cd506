"""Other people's datasets: HDF5 and .npz files of equally long arrays."""

import contextlib
import math
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError
from typing import Any

import h5py
import numpy as np

from .._errors import FormatError
from .._ring.layout import RingLayout
from .._values.field import Field
from .._values.nesting import flatten_tree, map_tree
from .._values.schema import MAX_FIELDS, MAX_NESTING, Schema
from .._values.types import Array
from . import hdf5
from .blocks import Block, block_rows
from .formats import Source

_DEFLATE_AT_MOST = 1040  # times


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    with hdf5.reading(what):
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, TokenError) as error:
            raise FormatError(f"{what} is cut short or damaged: {error}") from None


class _NpyMember:
    """One array of a .npz file, read piece by piece. It never unpickles."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, file_bytes: int) -> None:
        self.name, self._stream = info.filename, archive.open(info)
        old = np.lib.format.read_magic(self._stream) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )
        self.shape, self._fortran, self.dtype = read_header(self._stream)
        self._start = self._stream.tell()
        self._whole: Array | None = None
        claimed = math.prod(self.shape) * self.dtype.itemsize
        possible = min(info.file_size - self._start, _DEFLATE_AT_MOST * file_bytes)
        if min(self.shape, default=0) < 0 or (claimed > possible and not self.dtype.hasobject):
            raise EOFError(f"{self.name!r} claims shape {self.shape}")

    def _read(self, first: int, count: int) -> Array:
        self._stream.seek(self._start + first * self.dtype.itemsize)
        return np.frombuffer(self._stream.read(count * self.dtype.itemsize), self.dtype, count)

    def __getitem__(self, rows: slice) -> Array:
        width, count = math.prod(self.shape[1:]), min(rows.stop, self.shape[0]) - rows.start
        if not self._fortran:
            return self._read(rows.start * width, count * width).reshape(count, *self.shape[1:])
        if self._whole is None:
            self._whole = self._read(0, math.prod(self.shape)).reshape(self.shape, order="F")
        return self._whole[rows]


def npz_arrays(file: Any, file_bytes: int, what: str) -> dict[str, Any]:
    with _reading(what):
        archive = zipfile.ZipFile(file)
        members = archive.infolist()
        if len(members) > MAX_FIELDS or not all(m.filename.endswith(".npy") for m in members):
            raise FormatError(
                f"{what} is a zip file, but not an .npz of at most {MAX_FIELDS} arrays"
            )
        arrays = {
            m.filename.removesuffix(".npy"): _NpyMember(archive, m, file_bytes) for m in members
        }
    return {name: array for name, array in arrays.items() if array.shape}


def hdf5_arrays(file: Any, what: str) -> dict[str, Any]:
    """Groups become nested fields. Scalars and the group `metadata` are no rows: left out."""
    seen = 0

    def collect(group: Any, depth: int) -> dict[str, Any]:
        nonlocal seen
        seen += len(group)
        if depth >= MAX_NESTING or seen > 4 * MAX_FIELDS:
            raise FormatError(f"{what} has more than {MAX_FIELDS} arrays, or {MAX_NESTING} levels")
        found: dict[str, Any] = {}
        for name in group:
            node = hdf5.member(group, name, what)
            if not isinstance(node, h5py.Group):
                found |= {name: hdf5.dataset(node, what)} if getattr(node, "shape", None) else {}
            elif (depth or name != "metadata") and (children := collect(node, depth + 1)):
                found[name] = children
        return found

    return collect(file, 0)


class Plain(Source):
    def __init__(self, arrays: dict[str, Any], what: str) -> None:
        self.what, self._arrays = what, list(flatten_tree(arrays))
        if not self._arrays:
            raise FormatError(f"{what} holds no arrays")
        first = self._arrays[0]
        for array in self._arrays:
            if array.shape[0] != first.shape[0]:
                raise FormatError(
                    f"{what}: expected equally long arrays, but {first.name!r} has "
                    f"{first.shape[0]} rows and {array.name!r} has {array.shape[0]}"
                )
            if array.dtype.kind not in "biuf":
                raise FormatError(f"{what}: {array.name!r} holds {array.dtype}, not real numbers")
        try:
            schema = Schema(map_tree(lambda array: Field(array.shape[1:], array.dtype), arrays))
            self.layout = RingLayout(schema, first.shape[0] or 1)
        except (TypeError, ValueError) as error:
            raise FormatError(f"{what} cannot be a buffer: {error}") from None
        self.bounds = np.append(
            np.arange(0, first.shape[0], block_rows(self.layout)), first.shape[0]
        )

    def rows(self, start: int, stop: int) -> list[Array]:
        with _reading(self.what):
            return [array[start:stop] for array in self._arrays]

    def read(self, block: int) -> Block:
        return Block(self.rows(*self.bounds[block : block + 2].tolist()), {"id": self.ids(block)})
