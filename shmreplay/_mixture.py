"""`Mixture`: batches drawn from several buffers in fixed proportions."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from . import _priorities
from ._arguments import brief, integer, real
from ._batch import Batch
from ._buffer import RingBuffer
from ._device import to_device
from ._loader import Loader
from ._nesting import Nesting
from ._schema import flatten, label
from ._values import as_ids
from ._waiting import Deadline


class MixedBatch(Batch):
    """A batch whose `source` gives, for each row, its buffer's place in the mixture."""

    __slots__ = ("source",)
    source: Any


class Mixture:
    """Draws a fixed share of each batch from each buffer, such as live data and demonstrations.

    `parts` are (buffer, share) pairs. The buffers must be of one kind, with the same fields.
    """

    def __init__(self, parts: Iterable[tuple[Any, float]]) -> None:
        pairs = list(parts)
        if not pairs or not all(
            isinstance(p, tuple | list) and len(p) == 2 and isinstance(p[0], RingBuffer)
            for p in pairs
        ):
            raise TypeError(f"expected (buffer, share) pairs, got {brief(pairs)}")
        self._buffers: list[Any] = [buffer for buffer, _ in pairs]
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
        device: Any = None,
        timeout: float | None = None,
        **sample_arguments: Any,
    ) -> MixedBatch:
        """Each buffer's rows in turn. It takes the buffers' `sample` arguments, but no `out`.

        A row's weight corrects for priorities within its own buffer, and not for the shares.
        """
        n, deadline = integer("batch_size", batch_size, 1), Deadline(timeout)
        if "out" in sample_arguments:
            raise TypeError("a mixture takes no out=")
        counts = {i: count for i, count in enumerate(self._counts(n)) if count}
        for i, count in counts.items():  # so that a timeout comes before any row is counted
            self._buffers[i]._sampler.admit(count, deadline)
        parts = [
            self._buffers[i].sample(
                count, device=device, timeout=max(0, deadline.left()), **sample_arguments
            )
            for i, count in counts.items()
        ]
        for part, count in zip(parts, counts.values(), strict=True):
            part.probabilities *= count / n
        join: Any = np.concatenate
        if device is not None:
            import torch

            join = torch.cat
        nesting = Nesting(dict(parts[0]))
        columns = zip(
            *([*flatten(nesting.structure, part), *part._arrays[-3:]] for part in parts),
            strict=True,
        )
        arrays = [join(column) for column in columns]
        batch = MixedBatch(nesting.nest(arrays), arrays)
        (batch.source,) = to_device(
            [np.repeat(list(counts), [part.size for part in parts])], device
        )
        return batch

    def update_priorities(self, batch: MixedBatch, priorities: Any) -> int:
        """Send each row's priority to its buffer, and return how many were applied.

        Uniform buffers are passed over.
        """
        if not isinstance(batch, MixedBatch):
            raise TypeError(f"batch: expected one from this mixture's sample(), got {brief(batch)}")
        ids, source = as_ids(batch.ids), as_ids(batch.source)
        rings = {i: b._ring for i, b in enumerate(self._buffers) if b._layout.alpha is not None}
        for ring in rings.values():
            priorities = _priorities.checked(ring, priorities, len(ids))
        return sum(
            ring.update_priorities(ids[source == i], priorities[source == i])
            for i, ring in rings.items()
        )

    def loader(
        self, batch_size: int, *, device: Any = None, prefetch: int = 2, **sample_arguments: Any
    ) -> Loader:
        """As a buffer's `loader`."""
        return Loader(self.sample, batch_size, device, prefetch, sample_arguments)


def _require_alike(first: RingBuffer, other: RingBuffer) -> None:
    if first._episodes != other._episodes:
        raise TypeError(f"expected buffers of one kind, got {first!r} and {other!r}")
    ours, theirs = (
        {p: (f.shape, f.dtype.name) for p, f in b._layout.schema.leaves.items()}
        for b in (first, other)
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            raise ValueError(
                f"{label(path)}: {first!r} has {ours.get(path)}, {other!r} has {theirs.get(path)}"
            )
