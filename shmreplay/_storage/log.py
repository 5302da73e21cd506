"""The log format: a header, then frames that each stand alone, so a cut costs only the last."""

import json
import math
import os
import struct
from typing import BinaryIO

import numpy as np

from .._errors import FormatError
from .._ring.layout import RingLayout
from .._shm.header import MAX_DESCRIPTION_BYTES
from .._values.types import Ids
from .blocks import Block, array_specs, row_bytes
from .formats import Source, checksum, layout_in, require_version

MAGIC = b"SHMRPLOG"
VERSION = 1
_HEADER = struct.Struct("<8sIIQ")  # magic, version, description bytes, their checksum
_FRAME = struct.Struct("<IIQ")  # rows, their complement, the checksum of the arrays that follow


def _write(file: BinaryIO, data: bytes | memoryview) -> None:
    """The file is unbuffered, so that a forked child has nothing of ours to flush."""
    while len(data):
        data = data[file.write(data) :]


def write_header(file: BinaryIO, layout: RingLayout) -> None:
    text = json.dumps(layout.describe()).encode()
    _write(file, _HEADER.pack(MAGIC, VERSION, len(text), checksum(text)) + text)


def write_frame(file: BinaryIO, block: Block) -> None:
    _write(file, _FRAME.pack(len(block), len(block) ^ 0xFFFFFFFF, checksum(*block.arrays())))
    for array in block.arrays():
        _write(file, array.reshape(-1).view(np.uint8).data)


class Log(Source):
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
        self._frames: list[tuple[int, int, int]] = []  # where its arrays start, rows, checksum
        at = _HEADER.size + length
        while at + _FRAME.size <= size:
            rows, complement, expected = _FRAME.unpack(os.pread(fd, _FRAME.size, at))
            if rows ^ complement != 0xFFFFFFFF or not rows:
                raise self._damaged(at)
            if at + _FRAME.size + rows * width > size:
                break  # the recorder is writing it, or was killed
            self._frames.append((at + _FRAME.size, rows, expected))
            at += _FRAME.size + rows * width
        self.bounds = np.cumsum([0, *(rows for _, rows, _ in self._frames)])

    def _damaged(self, at: int) -> FormatError:
        return FormatError(f"{self.what} is damaged at byte {at}; cut it there to keep its start")

    def ids(self, block: int) -> Ids:
        at, rows, _ = self._frames[block]
        fields = self._specs[: len(self.layout.columns)]
        at += rows * sum(math.prod(shape) * dtype.itemsize for shape, dtype in fields)
        return np.frombuffer(os.pread(self._fd, 8 * rows, at), np.int64)

    def read(self, block: int) -> Block:
        start, rows, expected = self._frames[block]
        arrays, at = [np.empty((rows, *shape), dtype) for shape, dtype in self._specs], start
        for array in arrays:
            at += os.preadv(self._fd, [array.reshape(-1).view(np.uint8).data], at)
        if checksum(*arrays) != expected:
            raise self._damaged(start - _FRAME.size)
        return Block.of(self.layout, arrays)
