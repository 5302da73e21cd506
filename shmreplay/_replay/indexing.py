"""Indexing by age: from `buffer[...]`'s key to rows."""

from operator import itemgetter
from typing import Any

import numpy as np

from .._arguments import brief
from .._ring.plan import Arrays, Plan
from .._ring.read import RowReader
from .._ring.ring import Ring
from .._sampling.sampler import Sampler
from .._sampling.window import Rows
from .._values.batch import Batch
from .._values.convert import as_array
from .._values.types import Array, Ids


def read_by_age(sampler: Sampler, rows: Rows, key: Any) -> Batch:
    if isinstance(key, slice):
        return rows.batch(sampler.with_probabilities(_read_slice(sampler.reader, rows.plan, key)))
    ages = _as_ages(key)
    arrays = sampler.with_probabilities(_read_ages(sampler.reader, rows.plan, ages.reshape(-1)))
    return rows.batch(arrays if ages.ndim else arrays.map(itemgetter(0)))


def _ids_by_age(ring: Ring, scan: bool) -> range | Ids:
    """A range, in constant time, unless some id in it was skipped."""
    span = ring.span()
    if not scan and span.gaps_end <= span.first and ring.core.size() == span.end - span.first:
        return range(span.first, span.end)
    return ring.stored_ids()


def _read_slice(reader: RowReader, plan: Plan, key: slice) -> Arrays:
    """Rows that writers evict meanwhile are left out."""
    ids = _ids_by_age(reader.ring, scan=False)[key]
    ids = np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids.copy()
    return reader.read(plan, ids).found()


def _as_ages(key: Any) -> Array:
    ages = None if isinstance(key, str | tuple) else as_array(key, "index")
    if ages is None or ages.ndim > 1 or (ages.size and ages.dtype.kind not in "iu"):
        hint = "; for a field, write buffer[:][name]" if isinstance(key, str) else ""
        raise TypeError(
            f"expected an int, a slice or a vector of ints as index, got {brief(key)}{hint}"
        )
    return ages


def _read_ages(reader: RowReader, plan: Plan, ages: Array) -> Arrays:
    """Writers evict the oldest rows as we reach for them, so each retry reaches a little newer."""
    margin = 0
    for attempt in range(64):
        ids = _ids_by_age(reader.ring, scan=attempt >= 8)
        outside = ages[(ages < -len(ids)) | (ages >= len(ids))]
        if len(outside):
            if attempt < 8 and reader.ring.core.size() > len(ids):
                continue  # the scan missed rows that were being replaced
            raise IndexError(f"index {outside[0]} is out of range for {len(ids)} rows")
        wanted = np.maximum(ages.astype(np.int64) % max(len(ids), 1), margin)
        wanted = np.minimum(wanted, len(ids) - 1)
        arrays = reader.read(plan, ids.start + wanted if isinstance(ids, range) else ids[wanted])
        if (arrays.ids >= 0).all():
            return arrays
        margin = min(4 * margin + 1, len(ids))
    raise TimeoutError("writers replace these rows faster than they can be read")
