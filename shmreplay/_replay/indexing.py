"""Indexing by age: from `buffer[...]`'s key to rows."""

from operator import index, itemgetter
from typing import Any

import numpy as np

from .._arguments import brief
from .._reading.source import RingSource
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._values.batch import Batch
from .._values.convert import as_array
from .._values.types import Array, Ids

_SLACK = 16  # a first guess at how many rows at an end are being written


def read_by_age(source: RingSource, key: Any) -> Batch:
    ring, planned, is_one = source.ring, source.window({}), False
    if isinstance(key, slice):
        arrays = _read_slice(ring, planned.plan, key)
    else:
        ages = _as_ages(key)
        arrays, is_one = _read_ages(ring, planned.plan, ages.reshape(-1)), not ages.ndim
    ring.core.set_probabilities(arrays)
    batch: Batch = planned.batch(arrays.map(itemgetter(0)) if is_one else arrays)
    return batch


def _ids_by_age(ring: Ring, newest: int | None, oldest: int | None) -> range | Ids:
    """The stored ids. If only so many of the `newest` or `oldest` are needed, perhaps only those.

    They come as a range, in constant time, unless some id is missing.
    """
    span = ring.span()
    in_order = span.gaps_end <= span.first  # or else the oldest rows may be in any slot
    if in_order and ring.core.size() == span.end - span.first:
        return range(span.first, span.end)
    needed = newest or (oldest if in_order else None)
    looked_at = (needed or span.end) + _SLACK
    while needed and looked_at < span.end - span.first:
        start = span.end - looked_at if newest else span.first
        ids = np.arange(start, start + looked_at)
        stored: Ids = ids[ring.core.occupants(ids) == ids]
        if len(stored) >= needed:
            return stored
        looked_at *= 16
    return ring.stored_ids()


def _read_slice(ring: Ring, plan: Plan, key: slice) -> Arrays:
    """Rows that writers evict meanwhile are left out."""
    start, stop, step = (None if n is None else index(n) for n in (key.start, key.stop, key.step))
    newest = oldest = None
    if step is None or step > 0:
        newest = -start if start and start < 0 and (stop is None or stop < 0) else None
        oldest = stop if stop and stop > 0 and (start is None or start >= 0) else None
    ids = _ids_by_age(ring, newest, oldest)[key]
    ids = np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids.copy()
    return ring.read(plan, ids).found()


def _as_ages(key: Any) -> Array:
    ages = None if isinstance(key, str | tuple) else as_array(key, "index")
    if ages is None or ages.ndim > 1 or (ages.size and ages.dtype.kind not in "iu"):
        hint = "; for a field, write buffer[:][name]" if isinstance(key, str) else ""
        raise TypeError(
            f"expected an int, a slice or a vector of ints as index, got {brief(key)}{hint}"
        )
    return ages


def _read_ages(ring: Ring, plan: Plan, ages: Array) -> Arrays:
    """Writers evict the oldest rows as we reach for them, so each retry reaches a little newer."""
    margin = 0
    least, most = (int(ages.min()), int(ages.max())) if len(ages) else (0, -1)
    newest, oldest = -least if most < 0 else None, most + 1 if least >= 0 else None
    for attempt in range(64):
        ids = (
            _ids_by_age(ring, newest, oldest and oldest + margin)
            if attempt < 8
            else ring.stored_ids()
        )
        if len(ages) and (least < -len(ids) or most >= len(ids)):
            if attempt < 8 and ring.core.size() > len(ids):
                continue  # the scan missed rows that were being replaced
            outside = least if least < -len(ids) else most
            raise IndexError(f"index {outside} is out of range for {len(ids)} rows")
        wanted = np.maximum(ages.astype(np.int64) % max(len(ids), 1), margin)
        wanted = np.minimum(wanted, len(ids) - 1)
        arrays = ring.read(plan, ids.start + wanted if isinstance(ids, range) else ids[wanted])
        if (arrays.ids >= 0).all():
            return arrays
        margin = min(4 * margin + 1, len(ids))
    raise TimeoutError("writers replace these rows faster than they can be read")
