"""Writing rows that have compressed fields: bytes go to the heap, and references to the row."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from . import _core
from ._field import Field
from ._heap import Heap
from ._inlet import Ids, Inlet, Links
from ._layout import RingLayout
from ._priorities import LeafValues, one_each
from ._schema import Path, Schema
from ._values import Array
from ._waiting import Deadline

_MOST_AT_ONCE = 4 << 20


def inlet_for(
    ring: _core.Ring,
    layout: RingLayout,
    heap: Heap | None,
    schema: Schema,
    *,
    updates: bool = False,
) -> Inlet:
    if heap is None or (updates and not any(layout.columns[path].packed for path in schema.leaves)):
        return Inlet(ring, layout, schema, layout.columns)
    return PackedInlet(ring, layout, heap, schema, updates)


class PackedInlet(Inlet):
    def __init__(
        self, ring: _core.Ring, layout: RingLayout, heap: Heap, schema: Schema, updates: bool
    ) -> None:
        self.ring, self.layout, self.schema, self._heap = ring, layout, schema, heap
        self.form = None  # there is no fast path
        columns = [layout.columns[path] for path in schema.leaves]
        self._packed = {i: column.packed for i, column in enumerate(columns) if column.packed}
        fields = [
            Field(c.shape, c.dtype) if c.packed else f
            for c, f in zip(columns, schema.leaves.values(), strict=True)
        ]
        if not updates:  # an update does not make a row younger
            columns.append(layout.birth)
            fields.append(Field((), "int64"))
        by_number: dict[Path, Any] = {(str(i),): column for i, column in enumerate(columns)}
        self._rows = Inlet(
            ring, layout, Schema({str(i): f for i, f in enumerate(fields)}), by_number
        )

    def write_leaves(
        self,
        leaves: list[Array],
        mode: int,
        priorities: LeafValues | None,
        deadline: Deadline,
        links: Links | None = None,
        begun: tuple[Ids, int] | None = None,
    ) -> Ids:
        ids = np.empty(len(leaves[0]), np.int64)
        priorities = None if priorities is None else one_each(priorities, len(ids))
        if mode & _core.LIMITED:
            self.admit(len(ids), deadline)
        for rows, stored in self._store(leaves):
            part = None if priorities is None else priorities[rows]
            ids[rows] = self._rows.write_leaves(
                stored, 0, part, deadline, links and links.part(rows)
            )
        return ids

    def update(self, ids: Ids, leaves: list[Array]) -> int:
        stored_now = self.ring.stamps(ids) != 0  # bytes for the others would only evict rows
        ids, leaves = ids[stored_now], [leaf[stored_now] for leaf in leaves]
        return sum(self._rows.update(ids[rows], stored) for rows, stored in self._store(leaves))

    def _store(self, leaves: list[Array]) -> Iterator[tuple[slice, list[Array]]]:
        """Fills the heap a little at a time, and yields what those rows hold, births last."""
        self.ring.require_writable()
        count, pieces, size, start = len(leaves[0]), [], 0, 0
        for row in range(count):
            for i, column in self._packed.items():
                value = leaves[i][row]
                pieces.append(
                    self._heap.compress(value if value.shape == column.shape else value[-1])
                )
                size += len(pieces[-1])
            if row + 1 < count and size < min(self._heap.size // 8, _MOST_AT_ONCE):
                continue
            rows = slice(start, row + 1)
            birth, references = self._heap.store(pieces)
            references = references.reshape(row + 1 - start, len(self._packed), 2)
            stored = [leaf[rows] for leaf in leaves]
            for j, i in enumerate(self._packed):
                stored[i] = references[:, j]
            births = references[:, 0, 0] if self._packed else np.full(len(references), birth)
            yield rows, [*stored, births]
            pieces, size, start = [], 0, row + 1
