"""The ring of bytes that holds compressed fields.

A writer takes a stretch with one fetch-and-add on the heap's cursor, evicts the rows whose bytes
lay there, fills it, and only then writes its row. The row holds a reference: their position,
and their length with a checksum. Dying on the way wastes the stretch until the cursor comes round.

A reader copies the bytes, checks that the cursor has not come round, checks the sum, and then
decompresses. The sum is for a stopped writer that wakes over newer bytes: those rows are dropped.
"""

import numpy as np

from .. import _core
from .._shm.segment import Segment
from .._values.types import Array
from .layout import HEAP_HEAD, ID, Column, RingLayout
from .plan import Arrays, Plan


class Heap:
    def __init__(self, segment: Segment, core: _core.Ring, layout: RingLayout) -> None:
        from lz4 import block
        from xxhash import xxh3_64_intdigest

        self._lz4, self._hash = block, xxh3_64_intdigest
        self._segment, self._core, self._layout = segment, core, layout
        self._cursor = segment.header.body_at + layout.heap_at
        self.size = layout.heap_bytes

    def position(self) -> int:
        """The bytes taken so far. Those more than `size` before it have been taken again."""
        return self._core.load(self._cursor)

    def _bytes(self) -> memoryview:
        start = self._layout.heap_at + HEAP_HEAD
        return self._segment.body().data[start : start + self.size]

    def _seal(self, data: bytes) -> int:
        return len(data) << 32 | self._hash(data) & 0xFFFFFFFF

    def compress(self, value: Array) -> bytes:
        """Data that does not shrink is kept as it is, which its length shows."""
        raw = value.tobytes()
        packed: bytes = self._lz4.compress(raw, store_size=False)
        return packed if len(packed) < len(raw) else raw

    def store(self, pieces: list[bytes]) -> tuple[int, Array]:
        """Returns where they start, and a reference to each. Together they must fit the heap."""
        data = b"".join(pieces)
        birth = position = self._core.fetch_add(self._cursor, len(data))
        self._core.evict(self._layout.birth.offset, position + len(data) - self.size)
        heap, start = self._bytes(), position % self.size
        first = min(len(data), self.size - start)
        heap[start : start + first] = data[:first]
        heap[: len(data) - first] = data[first:]
        references = []
        for piece in pieces:
            references.append((position, self._seal(piece)))
            position += len(piece)
        return birth, np.array(references, np.int64)

    def _fetch(self, heap: memoryview, position: int, seal: int, raw: int) -> bytes | None:
        start, length = position % self.size, seal >> 32
        if not 0 < length <= raw:
            return None
        data = bytes(heap[start : start + length]) + heap[: max(0, start + length - self.size)]
        if self._seal(data) != seal:
            return None
        try:
            data = data if length == raw else self._lz4.decompress(data, raw)
        except self._lz4.LZ4BlockError:
            return None
        return data if len(data) == raw else None

    def unpack(self, plan: Plan, arrays: Arrays, *, tidy: bool) -> Arrays:
        """A batch with data in place of references. Where some is gone, the id becomes -1.

        With `tidy`, rows that have lost their bytes are also removed, at the cost of a scan.
        """
        unpacked, heap = list(arrays.outputs), self._bytes()
        found = np.flatnonzero(arrays.ids >= 0).tolist()
        fetched: dict[tuple[int, int], bytes | None] = {}  # stacks share most of their frames
        for i in plan.packed:
            output = plan.outputs[i]
            column = output.unpacked().column
            values = np.empty((*arrays.outputs[i].shape[:-1], *column.shape), column.stored)
            references = arrays.outputs[i].reshape(len(values), int(np.prod(output.axes)), 2)
            raw, parts, lost = column.nbytes, references.shape[1], []
            target = values.reshape(-1).view(np.uint8).data
            for row, keys in zip(found, references[found].tolist(), strict=True):
                for at, (position, seal) in enumerate(keys, row * parts):
                    if (position, seal) not in fetched:
                        fetched[position, seal] = self._fetch(heap, position, seal, raw)
                    data = fetched[position, seal] if seal else bytes(raw)  # or it is padding
                    if data is None:
                        lost.append(position)
                        arrays.ids[row] = -1
                    else:
                        target[at * raw : (at + 1) * raw] = data
            overrun = (references[..., 0] < self.position() - self.size) & (references[..., 1] != 0)
            overrun[arrays.ids < 0] = False
            arrays.ids[overrun.any(axis=1)] = -1
            if tidy:
                self._remove_rows(output.column, lost + references[overrun, 0].tolist())
            unpacked[i] = values.astype(column.dtype, copy=False)
        return arrays._replace(outputs=unpacked)

    def _remove_rows(self, column: Column, positions: list[int]) -> None:
        if not positions:
            return
        body = self._segment.body()
        ids, held = self._layout.view(body, ID), self._layout.view(body, column)[:, 0]
        for slot in np.flatnonzero(np.isin(held, positions)).tolist():
            row_id = int(ids[slot])
            stored = self._core.stamps(np.array([row_id]))[0]
            if stored and held[slot] in positions:  # or else a new row has taken the slot
                self._core.remove(row_id)
