"""From a call's keywords to its window. The last ones are kept, since planning takes long."""

import functools
from typing import Any

from .._arguments import brief, flag, integer, real
from .._ring.steps import StepLayout
from .._sampling.hindsight import Hindsight, parse_future
from .._values.nesting import as_keys
from .relabel import Relabelling
from .windows import MAX_STEPS, NO_FUTURE, Pairs, Sequences, Transitions, plan_pairs

_KEPT = 32


class Windows:
    """Those of one layout."""

    def __init__(self, layout: StepLayout) -> None:
        cached = functools.lru_cache(_KEPT)
        self._transitions = cached(functools.partial(Transitions.of, layout))
        self._relabellings = cached(functools.partial(Relabelling, layout))
        self._sequences = cached(functools.partial(Sequences, layout))
        self._pair_plans = cached(functools.partial(plan_pairs, layout))

    def transitions(self, n_step: Any, gamma: Any, future: Any, fields: Any) -> Transitions:
        usual = type(n_step) is int and type(gamma) is float
        if not (usual and 0 < n_step <= MAX_STEPS and 0 <= gamma <= 1):
            n_step, gamma = integer("n_step", n_step, 1, MAX_STEPS), real("gamma", gamma, 0, 1)
        future = NO_FUTURE if future is None else parse_future(future)
        return self._transitions(n_step, gamma, future, None if fields is None else as_keys(fields))

    def relabelling(
        self, hindsight: Any, n_step: Any, gamma: Any, future: Any, fields: Any
    ) -> Relabelling:
        if not isinstance(hindsight, Hindsight):
            raise TypeError(f"hindsight: expected a Hindsight, got {brief(hindsight)}")
        if integer("n_step", n_step, 1) > 1:
            raise ValueError("hindsight= takes no n_step above 1, whose rewards would all change")
        if future is not None:
            raise ValueError("hindsight= takes no future=; pass it as Hindsight(future=...)")
        return self._relabellings(
            hindsight.achieved,
            hindsight.desired,
            parse_future(hindsight.future),
            real("gamma", gamma, 0, 1),
            as_keys(fields),
        )

    def sequences(
        self,
        length: Any,
        burn_in: Any,
        stride: Any,
        pad: Any,
        first_only: Any,
        same_episode: Any,
        fields: Any,
    ) -> Sequences:
        return self._sequences(
            integer("length", length, 1, MAX_STEPS),
            burn_in=integer("burn_in", burn_in, 0, MAX_STEPS),
            stride=integer("stride", stride, 1),
            pad=flag("pad", pad),
            first_only=(first_only,) if isinstance(first_only, str) else tuple(first_only),
            same_episode=flag("same_episode", same_episode),
            fields=as_keys(fields),
        )

    def pairs(
        self, min_gap: Any, max_gap: Any, same_episode: Any, gamma: Any, fields: Any
    ) -> Pairs:
        least = integer("min_gap", min_gap, 0)
        gaps = least, integer("max_gap", max_gap, least)
        plan = self._pair_plans(
            flag("same_episode", same_episode), real("gamma", gamma, 0, 1), as_keys(fields)
        )
        return Pairs(plan, gaps)
