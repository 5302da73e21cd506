"""`min_gap=` and `max_gap=`: two transitions, the second some steps after the first."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import _core
from ..._arguments import flag, integer
from ..._ring.layout import ID
from ..._ring.plan import Arrays, Output, Plan, Walk
from ..._ring.ring import Ring
from ..._values.batch import Batch, Pair, first_rows
from ..._values.nesting import Keys, Nesting, chosen, flatten_tree
from ..._values.tensors import copied, write_to
from ..planned import Planned, require_array, require_pair, require_refillable
from .transitions import as_gamma, step_layout, transition_outputs
from .window import Kept, Window, keyword

_SECOND_IDS = Output(_core.FIRST, ID, of_partner=True)
_as_gap = functools.partial(integer, least=0)


@dataclass(frozen=True, kw_only=True)
class Pairs(Window):
    chosen_by = ("min_gap", "max_gap")

    min_gap: int = keyword(None, _as_gap)
    max_gap: int = keyword(None, _as_gap)
    same_episode: bool = keyword(True, flag)
    gamma: float = keyword(0.99, as_gamma)

    def __post_init__(self) -> None:
        if None in (self.min_gap, self.max_gap):
            raise TypeError("pairs need both min_gap= and max_gap=")
        integer("max_gap", self.max_gap, self.min_gap)

    def planned(self, kept: Kept) -> Planned:
        plan, fields = kept(_plan, self.same_episode, self.gamma, self.fields)  # for any gaps
        return _PlannedPairs(plan, fields, (self.min_gap, self.max_gap))


def _plan(ring: Ring, same_episode: bool, gamma: float, fields: Keys) -> tuple[Plan, Nesting]:
    layout = step_layout(ring)
    tree: dict[str, Any] = {
        "first": chosen(transition_outputs(layout), fields),
        "second": chosen(transition_outputs(layout, partner=True), fields),
        "second_ids": _SECOND_IDS,
    }
    walk = Walk(layout.frame_stack, across_episodes=not same_episode, gamma=gamma)
    return Plan(tree, walk), Nesting(tree["first"])


class _PlannedPairs(Planned):
    """The second batch has copies of the first's weights and probabilities."""

    def __init__(self, plan: Plan, fields: Nesting, gaps: tuple[int, int]) -> None:
        super().__init__(plan)
        self.fields = fields
        self.gaps, self.horizon = gaps, gaps[1] + 1

    def batch(self, arrays: Arrays) -> Pair:
        outputs, ids, weights, probabilities = arrays
        tree = self.plan.nest(outputs)
        return (
            Batch(tree["first"], ids, weights, probabilities),
            Batch(tree["second"], tree["second_ids"], copied(weights), copied(probabilities)),
        )

    def arrays_in(self, out: object) -> Arrays:
        first, second = (
            require_refillable(batch, self.fields.names) for batch in require_pair(out)
        )
        for name in "weights", "probabilities":  # which the core does not see
            like = np.empty(getattr(first.ids, "shape", 0) or 0, np.float32)
            require_array(getattr(second, name), like, f"the second batch's `{name}`")
        outputs = list(flatten_tree((dict(first), dict(second), second.ids)))
        return Arrays(outputs, first.ids, first.weights, first.probabilities)

    def refilled(self, out: Pair, size: int | None) -> Pair:
        first, second = out
        for name in "weights", "probabilities":
            write_to(getattr(second, name), getattr(first, name))
        return out if size is None else (first_rows(first, size), first_rows(second, size))

    def probe(self) -> Plan:
        return _only_both_ids(self.plan.walk)


@functools.lru_cache(32)
def _only_both_ids(walk: Walk) -> Plan:
    return Plan({"second_ids": _SECOND_IDS}, walk)
