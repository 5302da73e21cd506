"""`Mixture`: batches drawn from several buffers, in fixed shares or as if they were one."""

import functools
import operator
from collections.abc import Iterable
from typing import Any, Literal

from .._arguments import brief, flag, integer
from .._buffer import RingBuffer
from .._reading.calls import SampledSteps
from .._ring.limiter import starve
from .._ring.priorities import encode_priorities, one_each
from .._selection.selection import Selection
from .._shm.waiting import Deadline, wait
from .._values.convert import as_id_array, one_row_each
from .._values.types import Numbers
from .batches import MixedBatch, MixedPair, MixedSequences, ids_and_sources
from .parts import as_one, in_shares
from .sources import ByPriority, InShares


class Mixture(SampledSteps[MixedBatch, MixedSequences]):
    """Draws each batch from several buffers, such as live data and demonstrations.

    `parts` are (buffer, share) pairs. With `by="priority"` they are just buffers, and rows are
    drawn as if they were all in one. The buffers must be of one kind, and agree in the fields that
    are sampled: all, or those that `fields=` names. A selection will do for a buffer. With
    `skip_empty`, the share of a part that has nothing to draw goes to the others.

    A batch has each buffer's rows in turn, and its `source` is each row's buffer's place in the
    mixture. A share that is no whole number of rows is rounded at random. Weights correct for
    priorities within each buffer, and each buffer's rows together carry its share of the weight.
    """

    def __init__(
        self,
        parts: Iterable[tuple[RingBuffer | Selection, float]] | Iterable[RingBuffer | Selection],
        *,
        by: Literal["share", "priority"] = "share",
        skip_empty: bool = False,
    ) -> None:
        if by not in ("share", "priority"):
            raise ValueError(f"by: expected 'share' or 'priority', got {brief(by)}")
        self._skips_empty = flag("skip_empty", skip_empty)
        given: list[Any] = list(parts)
        self._buffers, self._shares = in_shares(given) if by == "share" else (as_one(given), None)
        self._source = (
            ByPriority(self._buffers)
            if self._shares is None
            else InShares(self._buffers, self._shares, self._skips_empty)
        )

    def __len__(self) -> int:
        """The rows of all its buffers."""
        return sum(map(len, self._buffers))

    def __repr__(self) -> str:
        if self._shares is None:
            return f"<Mixture by priority of {', '.join(map(repr, self._buffers))}>"
        parts = zip(self._shares, self._buffers, strict=True)
        return f"<Mixture of {', '.join(f'{share:.3g} {buffer!r}' for share, buffer in parts)}>"

    def wait_for(self, size: int, timeout: float | None = None) -> None:
        """Sleep until `len(self) >= size` and each part with a share has rows, unless `skip_empty`.

        As for a buffer, being as full as it can get will do, and `timeout` raises `TimeoutError`.
        """
        size = integer(
            "size", size, 0, sum(buffer._source.ring.layout.capacity for buffer in self._buffers)
        )
        shares = () if self._shares is None or self._skips_empty else self._shares
        needed = [buffer for buffer, share in zip(self._buffers, shares, strict=False) if share]

        cores = [buffer._source.core for buffer in (*needed, *self._buffers)]

        def is_ready() -> bool:
            for core in cores:
                core.require_writable()
            has_enough = len(self) >= size or all(core.is_full() for core in cores)
            lacking = [part for part in needed if not len(part)]
            for part in lacking if has_enough else self._buffers:
                if isinstance(part, Selection):  # which a limiter's `min_size` knows nothing of
                    starve(part._source.core)
            return has_enough and not lacking

        # It can sleep on only one buffer, and so looks at the others only now and then.
        emptiest = min(cores, key=lambda core: (core.is_full(), core.size()))
        wait(emptiest, is_ready, Deadline(timeout), f"{size} rows", rows_of=cores)

    def update_priorities(self, batch: MixedBatch | MixedPair, priorities: Numbers) -> int:
        """Send each row's priority to its buffer, and return how many were applied.

        It takes the batch, since ids do not say which buffer they are from. Uniform buffers are
        passed over.
        """
        given, sources = ids_and_sources(batch)
        rings = [buffer._source.ring for buffer in self._buffers]
        ids, axes = as_id_array(given, lambda: max(ring.end() for ring in rings))
        source, _ = as_id_array(sources)
        priorities, updates = one_row_each(priorities, axes, ()), []
        for i, ring in enumerate(rings):
            if ring.layout.alpha is not None:
                ring.core.require_writable()
                values = one_each(encode_priorities(ring.core, priorities, len(ids)), len(ids))
                own = source == i
                updates.append(functools.partial(ring.core.set_leaf_values, ids[own], values[own]))
        # All are checked by now, and run in C, so neither an error nor Ctrl-C can come in between.
        return sum(map(operator.call, updates))
