"""Writing rows whose compressed fields are in a heap: first the bytes, and then the row."""

from collections.abc import Iterator

import numpy as np

from .._shm.waiting import Deadline
from .._values.field import Field
from .._values.schema import Schema
from .._values.types import Array, Ids
from .heap import Heap
from .priorities import LeafValues
from .ring import Ring
from .write import BaseRowWriter, Links, RowWriter

_MOST_AT_ONCE = 4 << 20


class HeapRowWriter(BaseRowWriter):
    def __init__(self, ring: Ring, heap: Heap, schema: Schema, *, updates: bool) -> None:
        super().__init__(ring, schema)
        self._heap = heap
        columns = [ring.layout.columns[path] for path in schema.fields]
        self._packed = {i: column.packed for i, column in enumerate(columns) if column.packed}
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
        ids = np.empty(len(arrays[0]), np.int64)
        for rows, stored in self._store(arrays):
            part = None if leaf_values is None else leaf_values[rows]
            ids[rows] = self._rows.write_arrays(stored, part, deadline, links and links.part(rows))
        return ids

    def update(self, ids: Ids, arrays: list[Array]) -> int:
        stored_now = self.core.stamps(ids) != 0  # bytes for the others would only evict rows
        ids, arrays = ids[stored_now], [array[stored_now] for array in arrays]
        return sum(self._rows.update(ids[rows], stored) for rows, stored in self._store(arrays))

    def _store(self, arrays: list[Array]) -> Iterator[tuple[slice, list[Array]]]:
        """Fills the heap a little at a time, and yields what those rows hold, births last."""
        self.core.require_writable()
        count, pieces, size, start = len(arrays[0]), [], 0, 0
        for row in range(count):
            for i, column in self._packed.items():
                pieces.append(self._heap.compress(arrays[i][row], column))
                size += len(pieces[-1])
            if row + 1 < count and size < min(self._heap.size // 8, _MOST_AT_ONCE):
                continue
            rows = slice(start, row + 1)
            birth, references = self._heap.store(pieces)
            references = references.reshape(row + 1 - start, len(self._packed), 2)
            stored = [array[rows] for array in arrays]
            for j, i in enumerate(self._packed):
                stored[i] = references[:, j]
            births = references[:, 0, 0] if self._packed else np.full(len(references), birth)
            yield rows, [*stored, births]
            pieces, size, start = [], 0, row + 1
