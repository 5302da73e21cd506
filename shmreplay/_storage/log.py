"""The log format: a header, then frames that each stand alone, so a cut costs only the last."""

import contextlib
import json
import operator
import os
import struct
from typing import BinaryIO

import numpy as np

from .._errors import FormatError
from .._ring.layout import RingLayout
from .._shm.header import MAX_DESCRIPTION_BYTES
from .._values.types import Ids
from .blocks import Block, array_specs, row_bytes, spec_bytes, value_specs
from .formats import RowFile, checksum, layout_in, require_version

MAGIC = b"SHMRPLOG"
VERSION = 2
_HEADER = struct.Struct("<8sIIQ")  # magic, version, description bytes, their checksum
_FRAME = struct.Struct("<IIQ")  # rows, their complement, the checksum of the arrays that follow
_COUNT = struct.Struct("<qq")  # for each field of any length: its items, and their complement


def _write(file: BinaryIO, data: bytes | memoryview) -> None:
    """The file is unbuffered, so that a forked child has nothing of ours to flush."""
    while len(data):
        data = data[file.write(data) :]


def write_header(file: BinaryIO, layout: RingLayout) -> None:
    text = json.dumps(layout.describe()).encode()
    _write(file, _HEADER.pack(MAGIC, VERSION, len(text), checksum(text)) + text)


def write_frame(file: BinaryIO, block: Block) -> None:
    arrays = block.arrays()
    values = arrays[len(block.fields) + len(block.notes) :]
    counts = b"".join(_COUNT.pack(len(array), ~len(array)) for array in values)
    _write(file, _FRAME.pack(len(block), len(block) ^ 0xFFFFFFFF, checksum(*arrays)) + counts)
    for array in arrays:
        _write(file, array.reshape(-1).view(np.uint8).data)


class Log(RowFile):
    def __init__(self, fd: int, what: str) -> None:
        self._fd, self.what, size = fd, what, os.fstat(fd).st_size
        _, version, length, expected = _HEADER.unpack(
            os.pread(fd, _HEADER.size, 0).ljust(_HEADER.size)
        )
        if size >= _HEADER.size:
            require_version(version, VERSION, what)
        if size < _HEADER.size + length:
            raise FormatError(f"{what} is cut short or damaged: it ends within its header")
        text = os.pread(fd, min(length, 2 * MAX_DESCRIPTION_BYTES), _HEADER.size)
        if checksum(text) != expected:
            raise FormatError(f"{what} is damaged: its description fails its checksum")
        self.layout = layout_in(text, what)
        self._specs, width = array_specs(self.layout), row_bytes(self.layout)
        self._items = list(value_specs(self.layout).values())
        self._head = _FRAME.size + _COUNT.size * len(self._items)
        # Where its arrays start, its rows, its checksum, and the items of each field of any length.
        self._frames: list[tuple[int, int, int, list[int]]] = []
        at = _HEADER.size + length
        while at + self._head <= size:
            head = os.pread(fd, self._head, at)
            rows, complement, expected = _FRAME.unpack_from(head)
            pairs = list(_COUNT.iter_unpack(head[_FRAME.size :]))
            if (
                rows ^ complement != 0xFFFFFFFF
                or not rows
                or any(n < 0 or n != ~m for n, m in pairs)
            ):
                raise self._damaged(at)
            counts = [count for count, _ in pairs]
            nbytes = rows * width + sum(map(operator.mul, counts, map(spec_bytes, self._items)))
            if at + self._head + nbytes > size:
                break  # the recorder is writing it, or was killed
            self._frames.append((at + self._head, rows, expected, counts))
            at += self._head + nbytes
        self.bounds = np.cumsum([0, *(frame[1] for frame in self._frames)])

    def _damaged(self, at: int) -> FormatError:
        return FormatError(f"{self.what} is damaged at byte {at}; cut it there to keep its start")

    def ids(self, block: int) -> Ids:
        at, rows, *_ = self._frames[block]
        fields = self._specs[: len(self.layout.columns)]
        at += rows * sum(map(spec_bytes, fields))
        return np.frombuffer(os.pread(self._fd, 8 * rows, at), np.int64)

    def read(self, block: int) -> Block:
        start, rows, expected, counts = self._frames[block]
        sizes = zip([rows] * len(self._specs) + counts, self._specs + self._items, strict=True)
        arrays, at = [np.empty((n, *shape), dtype) for n, (shape, dtype) in sizes], start
        for array in arrays:
            data = array.reshape(-1).view(np.uint8).data
            while len(data) and (count := os.preadv(self._fd, [data], at)):  # 2 GiB at most
                data, at = data[count:], at + count
        if checksum(*arrays) == expected:
            with contextlib.suppress(ValueError):
                return Block.of(self.layout, arrays)
        raise self._damaged(start - self._head)
