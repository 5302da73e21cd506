"""A mixture's batches, which say whose each row is."""

import functools
import weakref
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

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

    def take(self, index: slice | ArrayLike) -> Self:
        return remember(super().take(index))

    def to(self, device: Device | None) -> Self:
        return remember(super().to(device))


class MixedSequences(MixedBatch):
    """A `MixedBatch` with a `SequenceBatch`'s `step_ids`."""

    __slots__ = ("step_ids",)
    _attributes = (*MixedBatch._attributes, "step_ids")
    step_ids: Any


MixedPair = tuple[MixedBatch, MixedBatch]
Mixed = TypeVar("Mixed", bound=MixedBatch)
# By the identity of a living batch's ids: its sources, and a weak reference that removes the entry.
_sources: dict[int, tuple[Any, object]] = {}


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


def remember(batch: Mixed) -> Mixed:
    """So that its ids can stand for it."""
    forget = functools.partial(_sources.pop, id(batch.ids))
    _sources[id(batch.ids)] = batch.source, weakref.ref(batch.ids, forget)
    return batch


def ids_and_sources(batch: object) -> tuple[Any, Any]:
    if isinstance(batch := first_of_pair(batch), MixedBatch):
        return batch.ids, batch.source
    if id(batch) not in _sources:
        raise TypeError(
            "batch: expected one from a mixture, or its ids as they came, since other ids do not "
            f"say whose they are; got {brief(batch)}"
        )
    return batch, _sources[id(batch)][0]
