"""The ring of bytes that holds compressed fields which are written once: episodes' observations.

It wastes nothing, but a rewritten value would need new room, so other fields go to a pool. Layout
version 1 has no pool, and keeps all of them here.

A writer takes a stretch with one fetch-and-add on the heap's cursor, evicts the rows whose bytes
lay there, fills it, and only then writes its row. The row holds a reference: their position,
and their length with a checksum. Dying on the way wastes the stretch until the cursor comes round.

A reader copies the bytes, checks that the cursor has not come round, checks the sum, and then
decompresses. The sum is for a stopped writer that wakes over newer bytes: those rows are dropped.
"""

import functools
from collections.abc import Callable

import numpy as np

from .. import _core
from .._shm.segment import Segment
from .._values.types import Array
from .compression import CompressedStore
from .layout import HEAP_HEAD, ID, Column, RingLayout


class Heap(CompressedStore):
    def __init__(self, segment: Segment, core: _core.Ring, layout: RingLayout) -> None:
        from xxhash import xxh3_64_intdigest

        super().__init__()
        self._hash = xxh3_64_intdigest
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

    def _fetcher(self, column: Column) -> Callable[[int, int], bytes | None]:
        return functools.partial(self._fetch, self._bytes())

    def _fetch(self, heap: memoryview, position: int, seal: int) -> bytes | None:
        start, length = position % self.size, seal >> 32
        data = bytes(heap[start : start + length]) + heap[: max(0, start + length - self.size)]
        overrun = position < self.position() - self.size
        return None if overrun or self._seal(data) != seal else data

    def _discard(self, column: Column, places: list[int]) -> None:
        body = self._segment.body()
        ids, held = self._layout.view(body, ID), self._layout.view(body, column)[:, 0]
        for slot in np.flatnonzero(np.isin(held, places)).tolist():
            row_id = int(ids[slot])
            stored = self._core.stamps(np.array([row_id]))[0]
            if stored and held[slot] in places:  # or else a new row has taken the slot
                self._core.remove(row_id)
