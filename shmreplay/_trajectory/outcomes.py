"""The lengths and returns of the finished episodes, for `describe`."""

from typing import Any

import numpy as np

from .. import _core
from .._ring.plan import Plan
from .._ring.ring import Ring
from .._ring.steps import STEP_HEAD
from .._summary.tally import Tally
from .whole_episodes import ends_an_episode, read_heads

_IDS_AT_ONCE = 1 << 15
_BYTES_AT_ONCE = 4 << 20


def episode_figures(ring: Ring) -> dict[str, Any]:
    """Of those whose steps are all stored. It goes from the newest id back, away from eviction.

    A **run** is some consecutive steps of an episode, and at first each step is one. Those runs
    that reach their episode's end but not yet its start are carried on: at most one an environment.
    """
    reward = ring.layout.columns["reward",]
    plan, span = Plan.of_columns({**STEP_HEAD, "reward": reward}), ring.span()
    at_once = max(1, min(_IDS_AT_ONCE, _BYTES_AT_ONCE // plan.position_bytes))
    lengths, returns = Tally(), {place: Tally() for place in np.ndindex(reward.shape)}
    carried: dict[str, Any] = {}
    for end in range(span.end, span.first, -at_once):
        ids, head = read_heads(ring, np.arange(start := max(end - at_once, span.first), end), plan)
        steps = {key: head[key] for key in ("writer", "previous", "index")}
        steps |= {"id": ids, "ends": ends_an_episode(head), "length": np.ones(len(ids), int)}
        steps["return"] = head["reward"].astype(np.float64)
        steps = _where(steps, head["stamp"] & _core.COUNTED != 0)
        runs = _joined(
            {key: np.concatenate([a, carried.get(key, a[:0])]) for key, a in steps.items()}
        )
        whole = _where(runs, runs["ends"] & (runs["index"] == 0))
        lengths.add(whole["length"])
        for place, tally in returns.items():
            tally.add(whole["return"][:, *place])
        carried = _where(runs, runs["ends"] & (runs["index"] > 0) & (runs["previous"] < start))
    named = {".".join(map(str, ("return", *place))): t.figures() for place, t in returns.items()}
    return {"length": lengths.figures(), **named}


def _where(runs: dict[str, Any], index: Any) -> dict[str, Any]:
    return {key: array[index] for key, array in runs.items()}


def _joined(runs: dict[str, Any]) -> dict[str, Any]:
    """A run has the `id`, `previous` and `index` of its first step."""
    if not len(runs["id"]):
        return runs
    runs = _where(runs, np.argsort(runs["writer"], kind="stable"))
    goes_on = (runs["previous"][1:] == runs["id"][:-1]) & (runs["index"][1:] > 0)
    starts = np.flatnonzero(np.append(True, ~goes_on))
    with np.errstate(invalid="ignore"):
        sums = {key: np.add.reduceat(runs[key], starts) for key in ("length", "return")}
    return _where(runs, starts) | sums | {"ends": np.logical_or.reduceat(runs["ends"], starts)}
