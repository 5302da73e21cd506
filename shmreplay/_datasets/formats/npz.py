"""NumPy's .npz files, read piece by piece. Nothing is unpickled."""

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Iterator
from tokenize import TokenError

import numpy as np

from ..._errors import FormatError
from ..._storage import hdf5
from ..._values.types import Array
from ..arrays import DEFLATE_AT_MOST, MAX_NAME_PARTS, Entry


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    with hdf5.reading(what):
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, SyntaxError, TokenError) as error:
            raise FormatError(f"{what} is cut short or damaged: {error!s:.200}") from None


class _Member:
    """One array. A compressed stream can only go forward, so the last piece is kept."""

    def __init__(self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, file_bytes: int) -> None:
        self._stream = archive.open(info)
        old = np.lib.format.read_magic(self._stream) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        )
        self.shape, self._fortran, self.dtype = read_header(self._stream)
        self._data_at = self._stream.tell()
        self._kept_at, self._kept = 0, b""
        claimed = math.prod(self.shape) * self.dtype.itemsize
        possible = min(info.file_size - self._data_at, DEFLATE_AT_MOST * file_bytes)
        if min(self.shape, default=0) < 0 or (claimed > possible and not self.dtype.hasobject):
            raise EOFError(f"{info.filename!r} claims shape {self.shape}")

    def rows(self, start: int, stop: int) -> Array:
        rows, *shape = self.shape or (1,)
        if self._fortran:  # no row lies in one piece
            whole = self._numbers(0, math.prod(self.shape))
            return whole.reshape((rows, *shape), order="F")[start:stop]
        width, count = math.prod(shape), max(0, min(stop, rows) - start)
        return self._numbers(start * width, count * width).reshape(count, *shape)

    def _numbers(self, first: int, count: int) -> Array:
        at, size = first * self.dtype.itemsize, count * self.dtype.itemsize
        data = self._kept[at - self._kept_at :][:size] if at >= self._kept_at else b""
        if len(data) < size:
            self._stream.seek(self._data_at + at + len(data))
            data += self._stream.read(size - len(data))
            self._kept_at, self._kept = at, data
        return np.frombuffer(data, self.dtype, count)


class NpzFile:
    nests = False

    def __init__(self, path: str, what: str) -> None:
        self._what, self._bytes = what, os.path.getsize(path)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(open(path, "rb"))
            with _reading(what):
                self._archive = zipfile.ZipFile(file)
            self._closing = stack.pop_all()
        self._infos = {i.filename.removesuffix(".npy"): i for i in self._archive.infolist()}
        self._unfinished: dict[str, _Member] = {}

    def entries(self) -> dict[str, Entry]:
        return {name: self._entry(info) for name, info in self._infos.items() if not info.is_dir()}

    def _entry(self, info: zipfile.ZipInfo) -> Entry:
        if not info.filename.endswith(".npy"):
            return Entry(problem="not an array")
        if info.filename.count("/") >= MAX_NAME_PARTS:
            return Entry(problem="nested too deeply")
        if info.flag_bits & 1:
            return Entry(problem="encrypted")
        with _reading(self._what):
            member = _Member(self._archive, info, self._bytes)
        if member.dtype.hasobject:
            return Entry(member.shape, problem="pickled objects, not real numbers")
        return Entry.of(member.shape, member.dtype)

    def read(self, name: str, start: int, stop: int) -> Array:
        with _reading(self._what):
            member = self._unfinished.pop(name, None)
            member = member or _Member(self._archive, self._infos[name], self._bytes)
            if member.shape and stop < member.shape[0] - 1:
                self._unfinished[name] = member
            rows = member.rows(start, stop)
            return rows.astype(object) if member.dtype.kind in "SU" else rows

    def close(self) -> None:
        self._unfinished.clear()
        self._closing.close()
