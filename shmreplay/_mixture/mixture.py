"""`Mixture`: batches drawn from several buffers, in fixed shares or as if they were one."""

import collections
import functools
import operator
from collections.abc import Iterable
from typing import Any, Literal, Unpack, overload

import numpy as np

from .. import _core
from .._arguments import brief, integer, require_memory
from .._buffer import RingBuffer
from .._errors import EmptyError
from .._ring.ring import Ring
from .._sampling.loader import Loader
from .._sampling.options import BatchOptions, PairOptions, SequenceOptions, TransitionOptions
from .._sampling.patience import patiently
from .._sampling.shares import counts_by_mass, fixed_counts
from .._sampling.window import weights_of
from .._shm.waiting import Deadline, wait
from .._values.batch import Batch, map_batches
from .._values.convert import as_id_array, one_row_each
from .._values.nesting import Keys, as_keys
from .._values.ragged import join, take_rows
from .._values.tensors import largest
from .._values.types import Array, Device, Numbers
from .batches import (
    Mixed,
    MixedBatch,
    MixedPair,
    MixedSequences,
    ids_and_sources,
    mixed_from,
)
from .parts import as_one, differences_between, in_shares, stored_path


def _in_order(order: Array, *arrays: Any) -> Any:
    return take_rows(join(*arrays), order)


class Mixture:
    """Draws each batch from several buffers, such as live data and demonstrations.

    `parts` are (buffer, share) pairs. With `by="priority"` they are just buffers, and rows are
    drawn as if they were all in one. The buffers must be of one kind, and agree in the fields that
    are sampled: all, or those that `fields=` names.
    """

    def __init__(
        self,
        parts: Iterable[tuple[RingBuffer, float]] | Iterable[RingBuffer],
        *,
        by: Literal["share", "priority"] = "share",
    ) -> None:
        if by not in ("share", "priority"):
            raise ValueError(f"by: expected 'share' or 'priority', got {brief(by)}")
        given: list[Any] = list(parts)
        self._buffers, self._shares = in_shares(given) if by == "share" else (as_one(given), None)
        self._differences = differences_between(self._buffers)
        self._agreed: set[Keys] = set()
        if not self._buffers[0]._access.schema.fields.keys() - self._differences.keys():
            raise ValueError(next(iter(self._differences.values())))

    def __len__(self) -> int:
        """The rows of all its buffers."""
        return sum(map(len, self._buffers))

    def __repr__(self) -> str:
        if self._shares is None:
            return f"<Mixture by priority of {', '.join(map(repr, self._buffers))}>"
        parts = zip(self._shares, self._buffers, strict=True)
        return f"<Mixture of {', '.join(f'{share:.3g} {buffer!r}' for share, buffer in parts)}>"

    def wait_for(self, size: int, timeout: float | None = None) -> None:
        """Sleep until `len(self) >= size` and each buffer with a share has rows.

        As for a buffer, being as full as it can get will do, and `timeout` raises `TimeoutError`.
        """
        size = integer("size", size, 0, sum(buffer.capacity for buffer in self._buffers))
        shares = () if self._shares is None else self._shares
        needed = [buffer for buffer, share in zip(self._buffers, shares, strict=False) if share]

        cores = [buffer._access.ring.core for buffer in (*needed, *self._buffers)]

        def is_ready() -> bool:
            for core in cores:
                core.require_writable()
            has_enough = len(self) >= size or all(core.is_full() for core in cores)
            return has_enough and all(map(len, needed))

        # It sleeps on one, and so looks at the others only now and then.
        emptiest = min(cores, key=lambda core: (core.is_full(), core.size()))
        wait(emptiest, is_ready, Deadline(timeout), f"{size} rows", rows_of=cores)

    def sample(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        **sample_arguments: Unpack[TransitionOptions],
    ) -> MixedBatch:
        """Each buffer's rows in turn. It takes the buffers' `sample` arguments, but no `out`.

        The batch's `source` is each row's buffer's place in the mixture. A share that is no whole
        number of rows is rounded at random. Weights correct for priorities within each buffer, and
        each buffer's rows together carry its share of the weight.
        """
        return self._draw(MixedBatch, "sample", batch_size, device=device, **sample_arguments)[0]

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        device: Device | None = None,
        **sample_arguments: Unpack[SequenceOptions],
    ) -> MixedSequences:
        """As `sample`, from each buffer's `sample_sequences`."""
        arguments = {"length": length, "device": device, **sample_arguments}
        return self._draw(MixedSequences, "sample_sequences", batch_size, **arguments)[0]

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
        arguments = {"min_gap": min_gap, "max_gap": max_gap, "device": device, **sample_arguments}
        first, second = self._draw(MixedBatch, "sample_pairs", batch_size, **arguments)
        return first, second

    def _draw(
        self,
        kind: type[Mixed],
        method: str,
        batch_size: int,
        /,
        timeout: Any = None,
        **arguments: Any,
    ) -> list[Mixed]:
        """One batch, or the two of a pair."""
        n, deadline = integer("batch_size", batch_size, 1), Deadline(timeout)
        if "out" in arguments:
            raise TypeError("a mixture takes no out=")
        if not hasattr(self._buffers[0], method):
            raise TypeError(f"{method} needs episodes, and this mixes {self._buffers[0]!r}")
        if arguments.get("fields") is not None:
            arguments["fields"] = as_keys(arguments["fields"])
        self._require_agreement(arguments.get("fields"))
        given = arguments.get("batches")
        batches = 1 if given is None else integer("batches", given, 1, 2**31 // n)
        require_memory("batch_size", n * batches, 16 * len(self._buffers))
        lacking = [buffer._access.ring for buffer in self._buffers]
        attempt = self._try, kind, method, n, batches, arguments, deadline, lacking
        draw = functools.partial(_core.in_batch_memory, *attempt)
        drawn: list[Mixed] = draw() if timeout is None else patiently(draw, lacking, deadline)
        return drawn

    def _try(
        self,
        kind: type[Mixed],
        method: str,
        n: int,
        batches: int,
        arguments: dict[str, Any],
        deadline: Deadline,
        lacking: list[Ring],
    ) -> list[Mixed]:
        """With shares, it leaves in `lacking` the buffer that it asked last."""
        counts, shares = self._counts(n, batches, arguments, deadline)
        for buffer, rows in zip(self._buffers, map(sum, zip(*counts, strict=True)), strict=True):
            if rows:  # all first, so that a timeout comes before any row is counted
                buffer._access.wait_to_sample(rows, deadline)

        counted: list[tuple[RingBuffer, int]] = []

        def draw(pattern: tuple[int, ...], repeats: int) -> list[Mixed]:
            results, options = {}, arguments | {"batches": arguments.get("batches") and repeats}
            for i, rows in enumerate(pattern):
                if rows:
                    # Only for a limiter, since all buffers are tried again if one has nothing.
                    timeout = max(0, deadline.left()) if self._buffers[i].limiter else None
                    sample = getattr(self._buffers[i], method)
                    if self._shares is not None:
                        lacking[:] = [self._buffers[i]._access.ring]
                    results[i] = sample(
                        rows, timeout=None if deadline.forever else timeout, **options
                    )
                    counted.append((self._buffers[i], rows * repeats))
            halves = (0, 1) if method == "sample_pairs" else (None,)
            sides = [{i: r if h is None else r[h] for i, r in results.items()} for h in halves]
            return [self._joined(kind, side, shares, arguments) for side in sides]

        try:
            if counts.count(counts[0]) == batches:
                return draw(counts[0], batches)
            repeats = collections.Counter(counts)
            groups = list(zip(*map(draw, repeats, repeats.values()), strict=True))
        except (EmptyError, TimeoutError):
            for buffer, rows in counted:  # which nobody got
                buffer._access.count(0, -rows)
            raise
        group_of = {pattern: i for i, pattern in enumerate(repeats)}
        order = np.argsort(np.argsort([group_of[pattern] for pattern in counts], kind="stable"))
        return [map_batches(functools.partial(_in_order, order), *group) for group in groups]

    def _counts(
        self, n: int, batches: int, arguments: dict[str, Any], deadline: Deadline
    ) -> tuple[list[tuple[int, ...]], Array]:
        """Each batch's rows from each buffer, and the shares that probabilities are scaled by."""
        first = self._buffers[0]._access
        if self._shares is not None:
            return fixed_counts(self._shares, n, first.fractions(batches)), self._shares
        if "min_gap" in arguments or arguments.get("newest") or not arguments.get("replace", True):
            raise ValueError("by='priority' takes no pairs, newest= or replace=False")
        for buffer in self._buffers:  # whose min_size may be all that there is to wait for
            buffer._access.wait_to_sample(1, deadline)
        masses = np.array([buffer._access.mass() for buffer in self._buffers])
        drawables = [buffer._drawable(arguments) for buffer in self._buffers]
        rng = np.random.default_rng(first.random())
        counts = counts_by_mass(masses, drawables, n, batches, rng)
        return list(map(tuple, counts.tolist())), masses / (masses.sum() or 1)

    def _joined(
        self, kind: type[Mixed], parts: dict[int, Batch], shares: Array, arguments: dict[str, Any]
    ) -> Mixed:
        """As in any batch, the largest weight is 1."""
        reweighed = False
        for source, part in parts.items():
            part.probabilities = part.probabilities * float(shares[source])
            if self._shares is not None and self._buffers[source]._access.prioritized and part.size:
                part.weights = part.weights * (part.ids.shape[-1] / part.weights.sum(-1))[..., None]
                reweighed = True
        mixed = mixed_from(kind, parts, arguments.get("device"))
        if mixed.size and self._shares is None:
            mixed.weights = weights_of(mixed.probabilities, arguments.get("beta", 0.4))
        elif reweighed:
            mixed.weights = mixed.weights / largest(mixed.weights)[..., None]
        return mixed

    def _require_agreement(self, fields: Keys) -> None:
        if fields in self._agreed:
            return
        starts = [stored_path(buffer, key) for buffer in self._buffers for key in fields or ()]
        for path, difference in self._differences.items():
            if not fields or any(start and path[: len(start)] == start for start in starts):
                raise ValueError(f"{difference}; sample the others with fields=")
        self._agreed.add(fields)

    def update_priorities(self, batch: MixedBatch | MixedPair, priorities: Numbers) -> int:
        """Send each row's priority to its buffer, and return how many were applied.

        It takes the batch, since ids do not say which buffer they are from. Uniform buffers are
        passed over.
        """
        given, sources = ids_and_sources(batch)
        ids, axes = as_id_array(given, lambda: max(b._access.end() for b in self._buffers))
        source, _ = as_id_array(sources)
        priorities = one_row_each(priorities, axes, ())
        updates = [
            buffer._access.priority_update(ids, priorities, source == i)
            for i, buffer in enumerate(self._buffers)
            if buffer._access.prioritized
        ]
        return sum(map(operator.call, updates))  # all in C, so Ctrl-C cannot come in between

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
