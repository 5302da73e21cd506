"""A selection as a source of rows."""

import dataclasses
import functools

import numpy as np

from .. import _core
from .._reading.at_random import Draws, RandomRows
from .._reading.planned import CountedRows, Folded, Planned
from .._reading.reasons import reason_for
from .._reading.source import RingSource
from .._ring.plan import Arrays, Plan
from .._shm.waiting import read_attempts
from .._values.types import Array, Ids
from .index import Index
from .rule import Rule

_CHANGING = "the selected rows keep changing before they can be read"


class SelectedSource(RingSource):
    def __init__(self, whole: RingSource, rule: Rule) -> None:
        vars(self).update(vars(whole))  # its plans, its destinations and its turns at epochs
        self.index, self.name = Index(whole, rule), rule.words
        self.has_the_rings_masses = rule.only_chooses
        self.is_prioritized = rule.weight >= 0 or whole.is_prioritized

    @functools.cached_property
    def number(self) -> int:
        """Ranks come to their selections' first epochs in one order."""
        return next(self.epoch_turns.source_numbers)

    def random_rows(self, planned: Planned, size: int, draws: Draws) -> CountedRows:
        if draws.newest is not None:
            raise ValueError("a selection takes no newest=; prefer new rows with half_life=")
        return SelectedRows(self.core, planned, size, draws, None, self, np.empty(size))

    def in_batches(self, planned: Planned, draws: Draws, batches: int) -> Planned:
        return Folded(planned, (batches, draws.size))

    def count(self, planned: Planned) -> int:
        return self.index.about(self.index.selector.count, planned)

    def all_ids(self) -> Ids:
        return self.ids(self.window({}))

    def ids(self, planned: Planned) -> Ids:
        (ids := self.index.about(self.index.selector.ids, planned)).sort()
        return ids

    def mass(self, planned: Planned) -> float:
        return self.index.about(self.index.selector.mass, planned)

    def has_any(self, planned: Planned, draws: Draws) -> bool:
        return self.mass(planned) > 0

    def drawable_among(self, planned: Planned, trials: int) -> int:
        return trials

    def drawable_share(self, planned: Planned) -> float:
        return 1.0

    def why_no_more(self, planned: Planned, found: int) -> str:
        other, end = "other " * bool(found), self.ring.end()
        if self.count(planned) > found:
            return f"the selection's {other}rows have a weight or priority of 0, or are deferred"
        if self.count(self.window({})) > found:
            return reason_for(_core.TOO_SHORT, planned)
        if not self.core.size():
            return "the buffer is empty"
        if self.ring.end() - end >= self.ring.layout.capacity:
            return "writers replace the rows faster than the selection can go through them"
        return f"no {other}stored row is selected by {self.name}"


@dataclasses.dataclass(slots=True)
class SelectedRows(RandomRows):
    source: SelectedSource
    corrections: Array  # for each position: its weight, before `beta` and the batch's scale

    def _draw(self, plan: Plan, arrays: Arrays, used: bool, start: int) -> Arrays:
        index, draws = self.source.index, self.draws
        corrections = self.corrections[start : start + len(arrays.ids)]
        options = draws.beta, draws.replace, self.planned.gaps, corrections, draws.size
        index.catch_up()
        if (shortfall := index.selector.draw(plan.core, arrays, used, *options)) is None:
            return arrays
        for _ in read_attempts(self.core):
            may_do_better, used = shortfall
            if not may_do_better:
                break
            index.catch_up()
            if (shortfall := index.selector.draw(plan.core, arrays, used, *options)) is None:
                return arrays
        may_do_better, used = shortfall
        arrays = arrays.as_numpy()
        filled = (arrays.ids >= 0) & (not used)  # whose ids are still those of an earlier batch
        found = int(filled.sum())
        reason = _CHANGING if may_do_better else self.source.why_no_more(self.planned, found)
        arrays = self._closed_up(arrays, filled, [reason])
        corrections[:found] = corrections[filled]
        index.selector.draw(plan.core, arrays, False, *options[:3], corrections[:found], found)
        return arrays
