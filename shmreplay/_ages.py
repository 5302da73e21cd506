"""Indexing by age: from `buffer[...]`'s key to rows."""

from typing import Any

import numpy as np

from . import _core
from ._arguments import brief
from ._batch import Batch
from ._recipe import IDS, Recipe
from ._sampler import Sampler, survivors
from ._scan import Ids, stored_ids
from ._values import Array, as_array


def read(sampler: Sampler, recipe: Recipe, key: Any) -> Batch:
    if isinstance(key, slice):
        return sampler.batch(recipe, _read_slice(sampler, recipe, key))
    ages = _as_ages(key)
    batch = sampler.batch(recipe, _read_ages(sampler, recipe, ages.reshape(-1)))
    return batch if ages.ndim else recipe.batch([array[0] for array in batch._arrays])


def _ids_by_age(ring: _core.Ring, scan: bool) -> range | Ids:
    """A range, in constant time, unless some id in it was skipped."""
    first, end, gaps_end, _ = ring.span()
    if not scan and gaps_end <= first and ring.size() == end - first:
        return range(first, end)
    return stored_ids(ring)


def _read_slice(sampler: Sampler, recipe: Recipe, key: slice) -> list[Array]:
    """Rows that writers evict meanwhile are left out."""
    ids = _ids_by_age(sampler.ring, scan=False)[key]
    ids = np.arange(ids.start, ids.stop, ids.step) if isinstance(ids, range) else ids.copy()
    return survivors(sampler.read(recipe, ids))


def _as_ages(key: Any) -> Array:
    ages = None if isinstance(key, str | tuple) else as_array(key, "index")
    if ages is None or ages.ndim > 1 or (ages.size and ages.dtype.kind not in "iu"):
        raise TypeError(
            f"expected an int, a slice or a vector of ints as index, got {brief(key)}"
            + "; for a field, write buffer[:][name]" * isinstance(key, str)
        )
    return ages


def _read_ages(sampler: Sampler, recipe: Recipe, ages: Array) -> list[Array]:
    """Writers evict the oldest rows as we reach for them, so each retry reaches a little newer."""
    margin = 0
    for attempt in range(64):
        ids = _ids_by_age(sampler.ring, scan=attempt >= 8)
        outside = ages[(ages < -len(ids)) | (ages >= len(ids))]
        if len(outside):
            if attempt < 8 and sampler.ring.size() > len(ids):
                continue  # the scan missed rows that were being replaced
            raise IndexError(f"index {outside[0]} is out of range for {len(ids)} rows")
        wanted = np.maximum(ages.astype(np.int64) % max(len(ids), 1), margin)
        wanted = np.minimum(wanted, len(ids) - 1)
        arrays = sampler.read(recipe, ids.start + wanted if isinstance(ids, range) else ids[wanted])
        if (arrays[IDS] >= 0).all():
            return arrays
        margin = min(4 * margin + 1, len(ids))
    raise TimeoutError("writers replace these rows faster than they can be read")
