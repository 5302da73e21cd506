"""`Mixture`: batches drawn from several buffers in fixed proportions."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar, Unpack, overload

import numpy as np

from ._arguments import brief, integer, real
from ._buffer import RingBuffer
from ._sampling.loader import Loader
from ._sampling.options import BatchOptions, PairOptions, SequenceOptions, TransitionOptions
from ._shm.waiting import Deadline
from ._values.batch import Batch, SequenceBatch, map_batches
from ._values.convert import as_id_array, one_row_each
from ._values.nesting import Keys, as_keys
from ._values.schema import label
from ._values.tensors import join, to_device
from ._values.types import Device, Numbers


class MixedBatch(Batch):
    """A batch whose `source` gives, for each row, its buffer's place in the mixture."""

    __slots__ = ("source",)
    _attributes = (*Batch._attributes, "source")
    source: Any


class MixedSequences(MixedBatch):
    __slots__ = ("step_ids",)
    _attributes = (*MixedBatch._attributes, "step_ids")
    step_ids: Any


MixedPair = tuple[MixedBatch, MixedBatch]
Mixed = TypeVar("Mixed", bound=MixedBatch)
_OBSERVATIONS = ("next_obs", "future_obs")  # keys of a batch that hold the field obs


class _Part(NamedTuple):
    """What one buffer gave."""

    source: int
    share: float
    result: Any


def _mixed(kind: type[Mixed], parts: list[_Part], device: Device | None) -> Mixed:
    """With `batches=`, the buffers' shares lie side by side within each batch."""
    batches: list[Batch] = [part.result for part in parts]
    for part, batch in zip(parts, batches, strict=True):
        batch.probabilities *= part.share
    axis = batches[0].ids.ndim - 1
    joined = map_batches(functools.partial(join, axis=axis), *batches)
    mixed = kind(dict(joined.items()), joined.ids, joined.weights, joined.probabilities)
    sources = [np.full(tuple(part.result.ids.shape), part.source) for part in parts]
    (mixed.source,) = to_device([np.concatenate(sources, axis)], device)
    if isinstance(mixed, MixedSequences) and isinstance(joined, SequenceBatch):
        mixed.step_ids = joined.step_ids
    return mixed


class Mixture:
    """Draws a fixed share of each batch from each buffer, such as live data and demonstrations.

    `parts` are (buffer, share) pairs. The buffers must be of one kind, and agree in the fields
    that are sampled: all, or those that `fields=` names.
    """

    def __init__(self, parts: Iterable[tuple[RingBuffer, float]]) -> None:
        pairs = list(parts)
        if not pairs or not all(
            isinstance(p, tuple | list) and len(p) == 2 and isinstance(p[0], RingBuffer)
            for p in pairs
        ):
            raise TypeError(f"expected (buffer, share) pairs, got {brief(pairs)}")
        self._buffers = [buffer for buffer, _ in pairs]
        shares = np.array([real("share", share, 0) for _, share in pairs])
        if not shares.any():
            raise ValueError("expected some share above 0")
        self._shares = shares / shares.sum()
        in_common = set(self._buffers[0]._access.schema.names) - self._differences.keys()
        if not in_common:
            raise ValueError(next(iter(self._differences.values())))

    def _counts(self, n: int) -> list[int]:
        """What is left after rounding down goes to the largest remainders."""
        exact = self._shares * n
        counts = np.floor(exact).astype(int)
        counts[np.argsort(counts - exact, kind="stable")[: n - counts.sum()]] += 1
        return list(map(int, counts))

    def sample(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        **sample_arguments: Unpack[TransitionOptions],
    ) -> MixedBatch:
        """Each buffer's rows in turn. It takes the buffers' `sample` arguments, but no `out`.

        The batch's `source` is each row's buffer's place in the mixture. A row's weight corrects
        for priorities within its own buffer, and not for the shares.
        """
        return _mixed(
            MixedBatch, self._draw("sample", batch_size, device=device, **sample_arguments), device
        )

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        device: Device | None = None,
        **sample_arguments: Unpack[SequenceOptions],
    ) -> MixedSequences:
        """As `sample`, from each buffer's `sample_sequences`."""
        parts = self._draw(
            "sample_sequences", batch_size, length=length, device=device, **sample_arguments
        )
        return _mixed(MixedSequences, parts, device)

    def sample_pairs(
        self,
        batch_size: int,
        min_gap: int,
        max_gap: int,
        *,
        device: Device | None = None,
        **sample_arguments: Unpack[PairOptions],
    ) -> MixedPair:
        """As `sample`, from each buffer's `sample_pairs`. Both of a pair are from one buffer."""
        parts = self._draw(
            "sample_pairs",
            batch_size,
            min_gap=min_gap,
            max_gap=max_gap,
            device=device,
            **sample_arguments,
        )
        firsts = [part._replace(result=part.result[0]) for part in parts]
        seconds = [part._replace(result=part.result[1]) for part in parts]
        return _mixed(MixedBatch, firsts, device), _mixed(MixedBatch, seconds, device)

    def _draw(
        self, method: str, batch_size: int, *, timeout: float | None = None, **arguments: Any
    ) -> list[_Part]:
        n, deadline = integer("batch_size", batch_size, 1), Deadline(timeout)
        if "out" in arguments:
            raise TypeError("a mixture takes no out=")
        if not hasattr(self._buffers[0], method):
            raise TypeError(f"{method} needs episodes, and this mixes {self._buffers[0]!r}")
        if arguments.get("fields") is not None:
            arguments["fields"] = as_keys(arguments["fields"])
        self._require_agreement(arguments.get("fields"))
        batches = (
            1 if arguments.get("batches") is None else integer("batches", arguments["batches"], 1)
        )
        counts = {i: count for i, count in enumerate(self._counts(n)) if count}
        for i, count in counts.items():  # so that a timeout comes before any row is counted
            self._buffers[i]._access.wait_to_sample(count * batches, deadline)
        parts = []
        for i, count in counts.items():
            sample = getattr(self._buffers[i], method)
            result = sample(count, timeout=max(0, deadline.left()), **arguments)
            parts.append(_Part(i, count / n, result))
        return parts

    def _require_agreement(self, fields: Keys) -> None:
        of_steps = hasattr(self._buffers[0], "sample_sequences")
        names = [
            ("obs" if of_steps and key in _OBSERVATIONS else key)
            for key in fields or self._differences
        ]
        for name in self._differences.keys() & names:
            raise ValueError(f"{self._differences[name]}; sample the others with fields=")

    @functools.cached_property
    def _differences(self) -> dict[str, str]:
        return _differences(self._buffers)

    def update_priorities(self, batch: MixedBatch, priorities: Numbers) -> int:
        """Send each row's priority to its buffer, and return how many were applied.

        Uniform buffers are passed over.
        """
        if not isinstance(batch, MixedBatch):
            raise TypeError(f"batch: expected one from this mixture's sample(), got {brief(batch)}")
        (ids, axes), (source, _) = as_id_array(batch.ids), as_id_array(batch.source)
        priorities = one_row_each(priorities, axes, ())
        buffers = {i: b for i, b in enumerate(self._buffers) if b._access.prioritized}
        checked = {
            i: b._access.checked_priorities(priorities, len(ids)) for i, b in buffers.items()
        }
        return sum(
            buffer.update_priorities(ids[source == i], checked[i][source == i])
            for i, buffer in buffers.items()
        )

    @overload
    def loader(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        workers: int = 1,
        min_gap: int,
        max_gap: int,
        **sample_arguments: Unpack[PairOptions],
    ) -> Loader[MixedPair]: ...
    @overload
    def loader(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        workers: int = 1,
        **sample_arguments: Unpack[BatchOptions],
    ) -> Loader[MixedBatch]: ...
    def loader(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        workers: int = 1,
        **sample_arguments: Any,
    ) -> Loader[MixedBatch | MixedPair]:
        """As a buffer's `loader`."""
        sample = getattr(self, self._buffers[0]._sampling_method(sample_arguments))
        return Loader(sample, batch_size, device, prefetch, workers, sample_arguments)


def _differences(buffers: list[RingBuffer]) -> dict[str, str]:
    """For each top-level field in which some buffer differs from the first: how."""
    first, found = buffers[0], {}
    for other in buffers[1:]:
        if first._access.kind != other._access.kind:
            raise TypeError(f"expected buffers of one kind, got {first!r} and {other!r}")
        ours, theirs = (
            {p: (f.shape, f.dtype.name) for p, f in b._access.schema.fields.items()}
            for b in (first, other)
        )
        for path in ours | theirs:
            if ours.get(path) != theirs.get(path):
                found[str(path[0])] = (
                    f"{label(path)}: {first!r} has {ours.get(path)}, "
                    f"{other!r} has {theirs.get(path)}"
                )
    return found
