"""Choosing the writer for some of a ring's fields."""

from .._values.schema import Schema
from .compression import Pool
from .heap import Heap
from .ring import Ring
from .write import BaseRowWriter, RowWriter
from .write_heap import HeapRowWriter
from .write_pool import PoolRowWriter


def row_writer(ring: Ring, schema: Schema, *, updates: bool = False) -> BaseRowWriter:
    """For new rows, or with `updates` for stored ones."""
    columns, store = [ring.layout.columns[path] for path in schema.fields], ring.compressed
    if not updates or any(column.packed for column in columns):
        if isinstance(store, Pool):
            return PoolRowWriter(ring, store, schema, updates=updates)
        if isinstance(store, Heap):
            return HeapRowWriter(ring, store, schema, updates=updates)
    return RowWriter(ring, schema, columns)
