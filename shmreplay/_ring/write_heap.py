"""Writing rows whose compressed fields are in a heap: first the bytes, and then the row."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from .._shm.waiting import Deadline
from .._values.field import Field
from .._values.schema import Schema
from .._values.types import Array, Ids
from .heap import Heap
from .priorities import LeafValues
from .ring import Ring
from .write import BaseRowWriter, Links, RowWriter

_MOST_AT_ONCE = 4 << 20  # raw bytes


class HeapRowWriter(BaseRowWriter):
    def __init__(self, ring: Ring, heap: Heap, schema: Schema, *, updates: bool) -> None:
        super().__init__(ring, schema)
        self._heap = heap
        columns = [ring.layout.columns[path] for path in schema.fields]
        self._packed = {i: column.packed for i, column in enumerate(columns) if column.packed}
        # The heap fills a little at a time, so that rows never evict those that come with them.
        raw = sum(column.nbytes for column in self._packed.values())
        self._at_once = max(1, min(heap.size // 8, _MOST_AT_ONCE) // max(raw, 1))
        fields = [
            Field(c.shape, c.dtype) if c.packed else f
            for c, f in zip(columns, schema.fields.values(), strict=True)
        ]
        if not updates:  # an update does not make a row younger
            columns.append(ring.layout.birth)
            fields.append(Field((), "int64"))
        self._rows = RowWriter(ring, Schema({str(i): f for i, f in enumerate(fields)}), columns)

    def _write(
        self,
        arrays: list[Array],
        leaf_values: LeafValues | None,
        deadline: Deadline,
        links: Links | None,
    ) -> Ids:
        if len(arrays[0]) <= self._at_once:
            return self._rows.write_arrays(self._store(arrays), leaf_values, deadline, links)
        ids = np.empty(len(arrays[0]), np.int64)
        for rows in self._parts(len(ids)):
            stored = self._store([array[rows] for array in arrays])
            part = None if leaf_values is None else leaf_values[rows]
            ids[rows] = self._rows.write_arrays(stored, part, deadline, links and links.part(rows))
        return ids

    def update(self, ids: Ids, arrays: list[Array]) -> int:
        self.core.require_writable()
        stored_now = self.core.stamps(ids) != 0  # bytes for the others would only evict rows
        ids, arrays = ids[stored_now], [array[stored_now] for array in arrays]
        return sum(
            self._rows.update(ids[rows], self._store([array[rows] for array in arrays]))
            for rows in self._parts(len(ids))
        )

    def _parts(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self._at_once) for start in range(0, count, self._at_once))

    def _store(self, arrays: list[Array]) -> list[Array]:
        """Puts some rows' bytes in the heap, and returns what the rows then hold, births last."""
        by_field = [self._heap.compress(arrays[i], column) for i, column in self._packed.items()]
        if not by_field:
            return [*arrays, np.full(len(arrays[0]), self._heap.position())]
        stored, fields = list(arrays), len(by_field)
        pieces = by_field[0] if fields == 1 else list(chain(*zip(*by_field, strict=True)))
        references = self._heap.store(pieces)
        for place, i in enumerate(self._packed):
            stored[i] = references[place::fields]
        return [*stored, references[::fields, 0]]
