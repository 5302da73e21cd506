"""Writing rows whose compressed fields are in a pool: the core stores their bytes with the row."""

from itertools import chain

import numpy as np

from .. import _core
from .._shm.waiting import Deadline
from .._values.field import Field
from .._values.schema import Schema
from .._values.types import Array, Ids
from .compression import Pool
from .layout import Column
from .priorities import LeafValues
from .ring import Ring
from .write import BaseRowWriter, Links, RowWriter, write_until_done

_MOST_AT_ONCE = 4 << 20  # raw bytes
_NOTHING = Field((0,))  # gives the core the number of rows, even if every field is compressed


class PoolRowWriter(BaseRowWriter):
    def __init__(self, ring: Ring, pool: Pool, schema: Schema, *, updates: bool) -> None:
        super().__init__(ring, schema)
        self._pool, layout = pool, ring.layout
        position = {path: i for i, path in enumerate(schema.fields)}
        # For each of the pool's fields: its place among our arrays, if any, and its column.
        self._packed = [
            (position.get(path), layout.columns[path].packed) for path in layout.compressed
        ]
        self._absent = None if updates else b""  # an opening frame's slot gives up other fields
        self._at_once = max(1, _MOST_AT_ONCE // sum(c.nbytes for _, c in self._packed if c))
        plain = [path for path in schema.fields if path not in layout.compressed]
        self._plain = [position[path] for path in plain]
        fields = [_NOTHING, *(schema.fields[path] for path in plain)]
        columns = [Column(_core.ROW_BYTES, (0,), _NOTHING.dtype, _NOTHING.dtype)]
        columns += [layout.columns[path] for path in plain]
        self._form = RowWriter(
            ring, Schema({str(i): f for i, f in enumerate(fields)}), columns
        ).form

    def _write(
        self,
        arrays: list[Array],
        leaf_values: LeafValues | None,
        deadline: Deadline,
        links: Links | None,
    ) -> Ids:
        def write(rest: slice) -> Ids | None:
            rows = slice(rest.start, rest.start + self._at_once)
            values, pieces = self._split(arrays, rows)
            part = None if leaf_values is None else leaf_values[rows]
            return self.core.write_many(
                self._form, values, {}, False, part, links and links.part(rows), pieces
            )

        ids = np.empty(len(arrays[0]), np.int64)
        write_until_done(self.core, write, ids, 0, deadline)
        return ids

    def update(self, ids: Ids, arrays: list[Array]) -> int:
        self.core.require_writable()
        changed = 0
        for start in range(0, len(ids), self._at_once):
            rows = slice(start, start + self._at_once)
            values, pieces = self._split(arrays, rows)
            changed += self.core.update(self._form, values, {}, ids[rows], pieces)
        return changed

    def _split(
        self, arrays: list[Array], rows: slice
    ) -> tuple[tuple[Array, ...], tuple[bytes | None, ...]]:
        """These rows as the core takes them: values for the form, and pieces for the pool."""
        chosen = [array[rows] for array in arrays]
        count = len(chosen[0])
        by_field = [
            [self._absent] * count
            if i is None or column is None
            else self._pool.compress(chosen[i], column)
            for i, column in self._packed
        ]
        pieces = chain.from_iterable(zip(*by_field, strict=True))
        nothing = np.empty((count, 0), _NOTHING.dtype)
        return (nothing, *[chosen[i] for i in self._plain]), tuple(pieces)
