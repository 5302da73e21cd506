"""The ring of bytes that holds compressed fields which are written once: episodes' observations.

It wastes nothing, but a rewritten value would need new room, so other fields go to a pool. Layout
version 1 has no pool, and keeps all of them here.

A writer takes a stretch with one fetch-and-add on the heap's cursor, evicts the rows whose bytes
lay there, fills it, and only then writes its row. The row holds a reference: their position,
and their length with a checksum. Dying on the way wastes the stretch until the cursor comes round.

A reader copies the bytes, checks that the cursor has not come round, checks the sum, and then
decompresses. The sum is for a stopped writer that wakes over newer bytes: those rows are dropped.
"""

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
        self.size, cursor_at = layout.heap_bytes, segment.header.body_at + layout.heap_at
        self._place = cursor_at, cursor_at + HEAP_HEAD, self.size, layout.birth.offset

    def position(self) -> int:
        """The bytes taken so far. Those more than `size` before it have been taken again."""
        return self._core.load(self._place[0])

    def store(self, pieces: list[bytes]) -> Array:
        """Returns a reference to each. Together they must fit the heap."""
        return self._core.heap_store(self._place, pieces, list(map(self._hash, pieces)))

    def _fetcher(self, column: Column) -> Callable[[int, int], bytes | None]:
        return self._fetch

    def _fetch(self, position: int, seal: int) -> bytes | None:
        data = self._core.heap_fetch(self._place, position, seal >> 32)
        return None if data is None or (self._hash(data) ^ seal) & 0xFFFFFFFF else data

    def _discard(self, column: Column, places: list[int]) -> None:
        body = self._segment.body()
        ids, held = self._layout.view(body, ID), self._layout.view(body, column)[:, 0]
        for slot in np.flatnonzero(np.isin(held, places)).tolist():
            row_id = int(ids[slot])
            stored = self._core.stamps(np.array([row_id]))[0]
            if stored and held[slot] in places:  # or else a new row has taken the slot
                self._core.remove(row_id)
