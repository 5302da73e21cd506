"""From a call's keywords to its window. The last ones are kept, since planning takes long."""

import functools
from typing import Any

from .._arguments import brief, flag, integer, real
from .._ring.steps import StepLayout
from .._sampling.hindsight import Hindsight, parse_future
from .._sampling.window import BatchWindow, Window
from .._values.nesting import Key, as_keys
from .offsets import MAX_STEPS, as_offsets
from .relabel import Relabelling
from .windows import NO_FUTURE, Pairs, Sequences, plan_pairs, transitions

_KEPT = 32


class Windows:
    """Those of one layout."""

    def __init__(self, layout: StepLayout) -> None:
        cached = functools.lru_cache(_KEPT)
        self._transitions = cached(functools.partial(transitions, layout))
        self._relabellings = cached(functools.partial(Relabelling, layout))
        self._sequences = cached(functools.partial(Sequences, layout))
        self._pair_plans = cached(functools.partial(plan_pairs, layout))

    def transitions(
        self, n_step: Any, gamma: Any, future: Any, offsets: Any, fields: Any
    ) -> BatchWindow:
        usual = type(n_step) is int and type(gamma) is float
        if not (usual and 0 < n_step <= MAX_STEPS and 0 <= gamma <= 1):
            n_step, gamma = integer("n_step", n_step, 1, MAX_STEPS), real("gamma", gamma, 0, 1)
        future = NO_FUTURE if future is None else parse_future(future)
        offsets = () if offsets is None else as_offsets(offsets)
        keys = None if fields is None else as_keys(fields)
        return self._transitions(n_step, gamma, future, offsets, keys)

    def relabelling(
        self, hindsight: Any, n_step: Any, gamma: Any, future: Any, offsets: Any, fields: Any
    ) -> Relabelling:
        if not isinstance(hindsight, Hindsight):
            raise TypeError(f"hindsight: expected a Hindsight, got {brief(hindsight)}")
        if integer("n_step", n_step, 1) > 1:
            raise ValueError("hindsight= takes no n_step above 1, whose rewards would all change")
        if offsets:
            raise ValueError("hindsight= takes no offsets=, whose rewards would all change")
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
            pad=_padding(pad),
            first_only=_some_keys(first_only),
            same_episode=flag("same_episode", same_episode),
            fields=as_keys(fields),
        )

    def by_id(
        self, n_step: Any, gamma: Any, offsets: Any, length: Any, fields: Any, *shape: Any
    ) -> Window[Any]:
        """Transitions; or with a `length`, sequences of this shape."""
        burn_in, stride, pad, first_only, same_episode = shape
        if length is not None:
            if n_step != 1 or offsets:
                raise ValueError(
                    "length= asks for sequences, and n_step= or offsets= for transitions"
                )
            return self.sequences(length, burn_in, stride, pad, first_only, same_episode, fields)
        if burn_in or stride != 1 or pad or tuple(first_only) or not same_episode:
            raise ValueError("burn_in, stride, pad, first_only and same_episode need length=")
        return self.transitions(n_step, gamma, None, offsets, fields)

    def pairs(
        self, min_gap: Any, max_gap: Any, same_episode: Any, gamma: Any, fields: Any
    ) -> Pairs:
        least = integer("min_gap", min_gap, 0)
        gaps = least, integer("max_gap", max_gap, least)
        plan = self._pair_plans(
            flag("same_episode", same_episode), real("gamma", gamma, 0, 1), as_keys(fields)
        )
        return Pairs(plan, gaps)


def _padding(pad: Any) -> bool | str:
    if not isinstance(pad, str):
        return flag("pad", pad)
    if pad != "edge":
        raise ValueError(f"pad: expected False, True for zeros, or 'edge', got {brief(pad)}")
    return pad


def _some_keys(given: Any) -> tuple[Key, ...]:
    keys = (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))
    return as_keys(keys or None, "first_only") or ()
