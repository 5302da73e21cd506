"""Compressed fields: their bytes lie outside the row, which holds a reference of two words.

The first word says where. The second has their length in its high half, and is 0 for no value.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from .. import _core
from .._values.types import Array
from .layout import Column, RingLayout
from .plan import Arrays, Plan

Known = dict[tuple[int, int], bytes | None]  # values by reference; stacks share most of theirs
_SIZE_BYTES = 4  # before LZ4's block; cutting them off is quicker than passing store_size=False


class CompressedStore(ABC):
    """Where the bytes lie: a `Heap` or a `Pool`."""

    def __init__(self) -> None:
        from lz4 import block

        self._lz4 = block

    def compress(self, values: Array, column: Column) -> list[bytes]:
        """Each row, or of a stack the newest frame. Data that does not shrink is kept as it is."""
        raw, compress = column.nbytes, self._lz4.compress
        data = values.reshape(-1).view(np.uint8).data
        step = len(data) // len(values) if len(values) else raw
        pieces = []
        for end in range(step, len(data) + 1, step):
            packed = compress(value := data[end - raw : end])[_SIZE_BYTES:]
            pieces.append(packed if len(packed) < raw else bytes(value))
        return pieces

    def _decompress(self, data: bytes | None, raw: int) -> bytes | None:
        try:
            data = self._lz4.decompress(data, raw) if data and len(data) < raw else data
        except self._lz4.LZ4BlockError:
            return None
        return data if data and len(data) == raw else None

    @abstractmethod
    def _fetcher(self, column: Column) -> Callable[[int, int], bytes | None]:
        """A function from a reference in this column to its bytes, or None if they are gone."""

    @abstractmethod
    def _discard(self, column: Column, places: list[int]) -> None:
        """Removes the rows that still refer to these places, whose bytes were gone."""

    def unpack(self, plan: Plan, arrays: Arrays, known: Known, *, tidy: bool) -> Arrays:
        """A batch with data in place of references. Where some is gone, the id becomes -1.

        `known` is kept between a call's tries, so that what was once read cannot be lost again.
        With `tidy`, rows that have lost their bytes are also removed, at the cost of a scan.
        """
        unpacked, found = list(arrays.outputs), np.flatnonzero(arrays.ids >= 0).tolist()
        for i in plan.packed:
            output, fetch = plan.outputs[i], self._fetcher(plan.outputs[i].column)
            column = output.unpacked().column
            values = np.empty((*arrays.outputs[i].shape[:-1], *column.shape), column.stored)
            references = arrays.outputs[i].reshape(len(values), math.prod(output.axes), 2)
            raw, parts, lost = column.nbytes, references.shape[1], []
            target = values.reshape(-1).view(np.uint8).data
            for row, keys in zip(found, references[found].tolist(), strict=True):
                for at, (place, seal) in enumerate(keys, row * parts):
                    data = known.get((place, seal)) if seal else bytes(raw)  # or it is padding
                    if data is None and 0 < seal >> 32 <= raw:
                        data = known[place, seal] = self._decompress(fetch(place, seal), raw)
                    if data is None:
                        lost.append(place)
                        arrays.ids[row] = -1
                    else:
                        target[at * raw : (at + 1) * raw] = data
            if tidy and lost:
                self._discard(output.column, lost)
            unpacked[i] = values.astype(column.dtype, copy=False)
        return arrays._replace(outputs=unpacked)


class Pool(CompressedStore):
    """Blocks that the core hands to rows, and takes back. See csrc/ring/pool.h."""

    def __init__(self, core: _core.Ring, layout: RingLayout) -> None:
        super().__init__()
        self._core = core
        self._fields = {layout.columns[path].offset: i for i, path in enumerate(layout.compressed)}

    def _fetcher(self, column: Column) -> Callable[[int, int], bytes | None]:
        return functools.partial(self._core.fetch, self._fields[column.offset])

    def _discard(self, column: Column, places: list[int]) -> None:
        """None does: a value's blocks go only when its row changes."""
