"""A mixture's two ways to draw: in fixed shares, or as if its buffers were one."""

import collections
import functools
import itertools
import operator
from abc import abstractmethod
from typing import Any

import numpy as np

from .. import _core
from .._arguments import require_memory
from .._errors import EmptyError
from .._reading.at_random import Draws
from .._reading.calls import Stored
from .._reading.destinations import copy_into, require_device
from .._reading.patience import patiently
from .._reading.planned import CountedRows, Planned
from .._reading.pooled import draw_as_one, joined_in_order, require_one_law
from .._reading.source import RingSource, Source, ids_within
from .._reading.windows.window import Window, window_of
from .._ring.limiter import starve, wait_to_sample
from .._ring.ring import Ring
from .._shm.waiting import Deadline
from .._values.batch import Batch, first_of_pair, from_halves, halves
from .._values.convert import as_array
from .._values.tensors import largest
from .._values.types import Array
from .batches import mixed_from
from .parts import Agreement

_ROUNDS = 6  # of trials, each twice as many, before the rings are scanned


class _Attempt:
    """One try at a batch. Its rows count as sampled only once all of it is there."""

    def __init__(
        self, parts: list[RingSource], device: Any, deadline: Deadline, lacking: list[Ring]
    ) -> None:
        self.parts, self.device, self.deadline, self.lacking = parts, device, deadline, lacking
        self.cores: list[_core.Ring] = []  # for each of the following
        self.drawn: list[CountedRows] = []

    def wait_for_limiters(self, rows: list[int]) -> None:
        """Several parts may be selections of one buffer."""
        of_each = collections.Counter[_core.Ring]()
        for part, count in zip(self.parts, rows, strict=True):
            if count and part.core.limiter():
                of_each[part.core] += count
        for core, count in of_each.items():
            wait_to_sample(core, count, self.deadline)

    def draw(self, source: int, planned: Planned, draws: Draws, share: float) -> Any:
        result = self.parts[source].draw(
            planned, draws, self.device, None, self.deadline, self.drawn
        )
        self.cores.append(self.parts[source].core)
        for half in halves(result):
            half.probabilities = half.probabilities * share
        return result

    def of_the_same_ring(self, source: int, results: dict[int, Any]) -> list[Any]:
        identities = [part.ring.segment.header.identity for part in self.parts]
        return [result for i, result in results.items() if identities[i] == identities[source]]

    def draw_others(
        self, source: int, planned: Planned, draws: Draws, share: float, earlier: list[Any]
    ) -> Any:
        """Rows that no earlier part has drawn: it draws as many more, and passes over theirs."""
        if draws.batches:
            raise ValueError("with parts of one buffer, replace=False takes no batches=")
        taken = np.concatenate([as_array(first_of_pair(each).ids, "ids") for each in earlier])
        more = Draws(draws.size + len(taken), draws.beta, False, True, draws.newest)
        result = self.draw(source, planned, more, share)
        is_new = ~np.isin(as_array(first_of_pair(result).ids, "ids"), taken)
        kept = np.flatnonzero(is_new)[: draws.size]
        if len(kept) < draws.size and not draws.partial:
            raise EmptyError(
                f"part {source} has {len(kept)} of its {draws.size} rows to draw, beside those "
                f"that earlier parts have drawn{starve(self.parts[source].core)}"
            )
        self.drawn[-1].size = len(kept)
        return from_halves([half.take(kept) for half in halves(result)])

    def mixed(self, results: dict[int, Any], first: Planned) -> Any:
        """One batch or pair from each buffer's, with the keys in the first buffer's order."""
        sides = zip(*map(halves, results.values()), strict=True)
        mixed = [
            mixed_from(dict(zip(results, side, strict=True)), first.fields, self.device)
            for side in sides
        ]
        return from_halves(mixed)


class Mixed(Source[Window]):
    def __init__(self, buffers: list[Stored]) -> None:
        self.buffers, self._agreement = buffers, Agreement(buffers)

    def window(self, keywords: dict[str, Any]) -> Window:
        first = self.buffers[0]._source
        window = window_of(keywords, first.ring.layout.has_episodes)
        self._agreement.require(window.fields)
        first.windows.planned(window)  # for its errors, which a loader should raise at once
        return window

    def rings(self) -> list[Ring]:
        return list(dict.fromkeys(buffer._source.ring for buffer in self.buffers))

    def has_removed_rows(self, result: Any) -> bool:
        ids, sources = ids_within(result), as_array(first_of_pair(result).source, "source")
        rings = enumerate(buffer._source.ring for buffer in self.buffers)
        return any(ring.were_removed(ids[sources == i].ravel()).any() for i, ring in rings)

    def draw(self, window: Window, draws: Draws, device: Any, out: Any, deadline: Deadline) -> Any:
        return self._draw(window, draws, device, out, deadline, [])

    def draw_patiently(
        self, window: Window, draws: Draws, device: Any, out: Any, deadline: Deadline
    ) -> Any:
        lacking = [buffer._source.ring for buffer in self.buffers]
        draw = functools.partial(self._draw, window, draws, device, out, deadline, lacking)
        return patiently(draw, lacking, deadline)

    def _draw(
        self,
        window: Window,
        draws: Draws,
        device: Any,
        out: Any,
        deadline: Deadline,
        lacking: list[Ring],
    ) -> Any:
        parts = [buffer._source for buffer in self.buffers]
        require_memory("batch_size", draws.size * (draws.batches or 1), 16 * len(parts))
        if out is not None:
            require_device(out, device)
        attempt = _Attempt(parts, device if out is None else None, deadline, lacking)
        result = _core.in_batch_memory(self._mix, attempt, window, draws)
        if out is not None:
            result = copy_into(out, result, draws.missing_from(result))
        drawn = zip(attempt.cores, attempt.drawn, strict=True)
        counts = [functools.partial(core.count_sampled, r.size, r.filled) for core, r in drawn]
        list(map(operator.call, counts))  # all in C, so Ctrl-C cannot come in between
        return result

    @abstractmethod
    def _mix(self, attempt: _Attempt, window: Window, draws: Draws) -> Any:
        """The batch or the pair."""


class InShares(Mixed):
    def __init__(self, buffers: list[Stored], shares: Array, skips_empty: bool) -> None:
        super().__init__(buffers)
        self._shares, self._skips_empty = shares, skips_empty

    def _mix(self, attempt: _Attempt, window: Window, draws: Draws) -> Any:
        planned = [part.windows.planned(window) for part in attempt.parts]
        shares = self._shares_now(attempt, planned, draws) if self._skips_empty else self._shares
        counts = self._counts(
            shares, draws.size, attempt.parts[0].core.fractions(draws.batches or 1)
        )
        attempt.wait_for_limiters(list(map(sum, zip(*counts, strict=True))))
        if counts.count(counts[0]) == len(counts):
            return self._with_counts(attempt, planned, draws, shares, counts[0])
        repeats = collections.Counter(counts)
        groups = [
            self._with_counts(attempt, planned, draws.resized(draws.size, batches), shares, pattern)
            for pattern, batches in repeats.items()
        ]
        group_of = {pattern: i for i, pattern in enumerate(repeats)}
        order = np.argsort(np.argsort([group_of[pattern] for pattern in counts], kind="stable"))
        return joined_in_order(groups, order)

    def _shares_now(self, attempt: _Attempt, planned: list[Planned], draws: Draws) -> Array:
        """If all parts are empty they keep their shares, and the first one asked says why."""
        parts = zip(attempt.parts, planned, self._shares.tolist(), strict=True)
        shares = np.array([share and share * _is_ready(p, w, draws) for p, w, share in parts])
        return shares / shares.sum() if shares.any() else self._shares

    def _counts(self, shares: Array, size: int, chances: Array) -> list[tuple[int, ...]]:
        """For each batch, each buffer's rows: its share, rounded so as to be right on average.

        The batch is cut at the shares' running sums, all moved by one chance from 0 to 1.
        """
        # Rounded, so that a whole number stays one.
        cuts = [round(total * size, 9) for total in itertools.accumulate(shares.tolist())]
        moved = ([min(int(cut + chance), size) for cut in cuts] for chance in chances.tolist())
        return [tuple(map(operator.sub, ends, [0, *ends])) for ends in moved]

    def _with_counts(
        self,
        attempt: _Attempt,
        planned: list[Planned],
        draws: Draws,
        shares: Array,
        counts: tuple[int, ...],
    ) -> Any:
        results, is_weighed = dict[int, Any](), False
        for source, (part, rows) in enumerate(zip(attempt.parts, counts, strict=True)):
            if not rows:
                continue
            if not self._skips_empty:
                attempt.lacking[:] = [part.ring]  # if it raises `EmptyError`
            own, share = draws.resized(rows, draws.batches), float(shares[source])
            if not draws.replace and (earlier := attempt.of_the_same_ring(source, results)):
                result = attempt.draw_others(source, planned[source], own, share, earlier)
            else:
                result = attempt.draw(source, planned[source], own, share)
            results[source] = result
            for half in halves(result) if part.is_prioritized else ():
                is_weighed |= _give_each_row_a_weight_of_one_on_average(half)
        mixed = attempt.mixed(results, planned[0])
        for half in halves(mixed) if is_weighed else ():
            half.weights = half.weights / largest(half.weights)[..., None]
        return mixed


def _is_ready(part: RingSource, planned: Planned, draws: Draws) -> bool:
    return part.core.has_min_size() and part.has_any(planned, draws)


def _give_each_row_a_weight_of_one_on_average(batch: Batch) -> bool:
    """So that each buffer has its share of the mixed batch's weight. False if it has no rows."""
    if batch.size:
        batch.weights = batch.weights * (batch.ids.shape[-1] / batch.weights.sum(-1))[..., None]
    return bool(batch.size)


class ByPriority(Mixed):
    def _mix(self, attempt: _Attempt, window: Window, draws: Draws) -> Any:
        require_one_law(draws, "by='priority'")
        attempt.wait_for_limiters([1] * len(attempt.parts))  # for their `min_size`
        rng = np.random.default_rng(attempt.parts[0].core.random())

        def draw_pieces(window: Window, size: int, partial: bool) -> list[Any]:
            planned = [part.windows.planned(window) for part in attempt.parts]
            masses = np.array([p.mass(w) for p, w in zip(attempt.parts, planned, strict=True)])
            counts = _counts_by_mass(attempt.parts, planned, masses, size, rng)
            shares, results = (masses / (masses.sum() or 1)).tolist(), {}
            for source, rows in enumerate(counts):
                if rows:
                    own = Draws(rows, draws.beta, partial=partial)
                    results[source] = attempt.draw(source, planned[source], own, shares[source])
            return [attempt.mixed(results, planned[0])]

        return draw_as_one(draw_pieces, window, draws, rng, in_turn=True)


def _counts_by_mass(
    parts: list[RingSource],
    planned: list[Planned],
    masses: Array,
    size: int,
    rng: np.random.Generator,
) -> list[int]:
    """As one buffer of all the rows would: it draws by mass, and again where there is no window."""
    if masses.any():
        found = np.zeros(len(masses), int)
        for doubling in range(_ROUNDS):
            trials = rng.multinomial(size << doubling, masses / masses.sum()).tolist()
            found += [
                p.drawable_among(w, n) for p, w, n in zip(parts, planned, trials, strict=True)
            ]
            if found.sum() >= size:
                sources = rng.permutation(np.arange(len(found)).repeat(found))[:size]
                return list(np.bincount(sources, minlength=len(found)).tolist())
        masses = masses * [part.drawable_share(w) for part, w in zip(parts, planned, strict=True)]
    # With nothing to draw, all are asked of the first buffer, which answers as it would alone.
    shares = masses / masses.sum() if masses.any() else np.eye(len(masses))[0]
    return list(rng.multinomial(size, shares).tolist())
