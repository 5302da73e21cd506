"""`Mixture`: batches drawn from several buffers in fixed proportions."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from ._arguments import brief, integer, real
from ._buffer import RingBuffer
from ._sampling.loader import Loader
from ._sampling.options import BatchOptions, PairOptions, SequenceOptions, TransitionOptions
from ._shm.waiting import Deadline
from ._values.batch import Batch, map_batches
from ._values.convert import as_ids
from ._values.schema import label
from ._values.tensors import join, to_device
from ._values.types import Device, Numbers


class MixedBatch(Batch):
    """A batch whose `source` gives, for each row, its buffer's place in the mixture."""

    __slots__ = ("source",)
    _attributes = (*Batch._attributes, "source")
    source: Any


MixedPair = tuple[MixedBatch, MixedBatch]


class _Part(NamedTuple):
    """What one buffer gave."""

    source: int
    share: float
    result: Any


def _mixed(parts: list[_Part], device: Device | None) -> MixedBatch:
    batches: list[Batch] = [part.result for part in parts]
    for part, batch in zip(parts, batches, strict=True):
        batch.probabilities *= part.share
    joined = map_batches(join, *batches)  # the buffers' fields are known to agree
    mixed = MixedBatch(dict(joined.items()), joined.ids, joined.weights, joined.probabilities)
    sources = np.repeat([part.source for part in parts], [batch.size for batch in batches])
    (mixed.source,) = to_device([sources], device)
    return mixed


class Mixture:
    """Draws a fixed share of each batch from each buffer, such as live data and demonstrations.

    `parts` are (buffer, share) pairs. The buffers must be of one kind, with the same fields.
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
        for buffer in self._buffers[1:]:
            _require_alike(self._buffers[0], buffer)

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
        return _mixed(self._draw("sample", batch_size, device=device, **sample_arguments), device)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        device: Device | None = None,
        **sample_arguments: Unpack[SequenceOptions],
    ) -> MixedBatch:
        """As `sample`, from each buffer's `sample_sequences`."""
        parts = self._draw(
            "sample_sequences", batch_size, length=length, device=device, **sample_arguments
        )
        return _mixed(parts, device)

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
        return _mixed(firsts, device), _mixed(seconds, device)

    def _draw(
        self, method: str, batch_size: int, *, timeout: float | None = None, **arguments: Any
    ) -> list[_Part]:
        n, deadline = integer("batch_size", batch_size, 1), Deadline(timeout)
        if "out" in arguments:
            raise TypeError("a mixture takes no out=")
        if not hasattr(self._buffers[0], method):
            raise TypeError(f"{method} needs episodes, and this mixes {self._buffers[0]!r}")
        counts = {i: count for i, count in enumerate(self._counts(n)) if count}
        for i, count in counts.items():  # so that a timeout comes before any row is counted
            self._buffers[i]._access.wait_to_sample(count, deadline)
        parts = []
        for i, count in counts.items():
            sample = getattr(self._buffers[i], method)
            result = sample(count, timeout=max(0, deadline.left()), **arguments)
            parts.append(_Part(i, count / n, result))
        return parts

    def update_priorities(self, batch: MixedBatch, priorities: Numbers) -> int:
        """Send each row's priority to its buffer, and return how many were applied.

        Uniform buffers are passed over.
        """
        if not isinstance(batch, MixedBatch):
            raise TypeError(f"batch: expected one from this mixture's sample(), got {brief(batch)}")
        ids, source = as_ids(batch.ids), as_ids(batch.source)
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
        **sample_arguments: Unpack[BatchOptions],
    ) -> Loader[MixedBatch]: ...
    def loader(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        **sample_arguments: Any,
    ) -> Loader[MixedBatch | MixedPair]:
        """As a buffer's `loader`."""
        sample = getattr(self, self._buffers[0]._sampling_method(sample_arguments))
        return Loader(sample, batch_size, device, prefetch, sample_arguments)


def _require_alike(first: RingBuffer, other: RingBuffer) -> None:
    if first._access.kind != other._access.kind:
        raise TypeError(f"expected buffers of one kind, got {first!r} and {other!r}")
    ours, theirs = (
        {p: (f.shape, f.dtype.name) for p, f in b._access.schema.fields.items()}
        for b in (first, other)
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            raise ValueError(
                f"{label(path)}: {first!r} has {ours.get(path)}, {other!r} has {theirs.get(path)}"
            )
