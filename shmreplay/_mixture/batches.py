"""A mixture's batches, which say which buffer each row is from."""

import functools
from typing import Any, ClassVar

import numpy as np

from .._arguments import brief
from .._values.batch import Batch, SequenceBatch, first_of_pair, map_batches
from .._values.nesting import Nesting, map_tree
from .._values.ragged import join
from .._values.tensors import to_device
from .._values.types import Device


class MixedBatch(Batch):
    """A batch whose `source` gives, for each row, its buffer's place in the mixture."""

    # It has no `__slots__`, since a class cannot inherit slots from two bases.
    _attributes: ClassVar[tuple[str, ...]] = (*Batch._attributes, "source")
    source: Any


class MixedSequences(MixedBatch, SequenceBatch):
    """Both a `MixedBatch` and a `SequenceBatch`."""

    _attributes = (*MixedBatch._attributes, "step_ids")


MixedPair = tuple[MixedBatch, MixedBatch]


def mixed_from(parts: dict[int, Batch], fields: Nesting, device: Device | None) -> MixedBatch:
    """With `batches=`, the buffers' rows lie side by side within each batch.

    `fields` has the first buffer's order of keys, which holds even if that buffer gave no row.
    """
    first, *others = parts.values()
    axis = first.ids.ndim - 1
    joined = map_batches(functools.partial(join, axis=axis) if axis else join, first, *others)
    kind, values = (
        MixedSequences if isinstance(joined, SequenceBatch) else MixedBatch,
        joined._values,
    )
    if 0 not in parts:
        values = map_tree(lambda _, array: array, fields.structure, values)
    mixed = kind(values, joined.ids, joined.weights, joined.probabilities)
    sources, end = np.empty(joined.ids.shape, np.int64), 0
    for source, part in parts.items():
        start, end = end, end + part.ids.shape[-1]
        sources[..., start:end] = source
    (mixed.source,) = to_device([sources], device)
    if isinstance(mixed, MixedSequences) and isinstance(joined, SequenceBatch):
        mixed.step_ids = joined.step_ids
    return mixed


def ids_and_sources(batch: object) -> tuple[Any, Any]:
    if not isinstance(batch := first_of_pair(batch), MixedBatch):
        raise TypeError(
            f"batch: expected one from a mixture, got {brief(batch)}; pass the batch, since ids "
            "lack its `source`"
        )
    return batch.ids, batch.source
