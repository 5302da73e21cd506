"""A mixture's batches, which say which buffer each row is from."""

import functools
from typing import Any, TypeVar

import numpy as np

from .._arguments import brief
from .._values.batch import Batch, SequenceBatch, first_of_pair, map_batches
from .._values.ragged import join
from .._values.tensors import to_device
from .._values.types import Device


class MixedBatch(Batch):
    """A batch whose `source` gives, for each row, its buffer's place in the mixture."""

    __slots__ = ("source",)
    _attributes = (*Batch._attributes, "source")
    source: Any


class MixedSequences(MixedBatch):
    """A `MixedBatch` with a `SequenceBatch`'s `step_ids`."""

    __slots__ = ("step_ids",)
    _attributes = (*MixedBatch._attributes, "step_ids")
    step_ids: Any


MixedPair = tuple[MixedBatch, MixedBatch]
Mixed = TypeVar("Mixed", bound=MixedBatch)


def mixed_from(kind: type[Mixed], parts: dict[int, Batch], device: Device | None) -> Mixed:
    """With `batches=`, the buffers' rows lie side by side within each batch."""
    first, *others = parts.values()
    axis = first.ids.ndim - 1
    joined = map_batches(functools.partial(join, axis=axis) if axis else join, first, *others)
    mixed = kind(joined._values, joined.ids, joined.weights, joined.probabilities)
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
