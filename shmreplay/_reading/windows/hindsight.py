"""`hindsight=`: transitions that carry a future goal, and their relabelling in Python."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from ... import _core
from ..._arguments import brief, real, suggestion
from ..._ring.layout import STAMP, Column
from ..._ring.plan import Arrays, Output, Plan
from ..._ring.ring import Ring
from ..._values.convert import fit, outline
from ..._values.field import Field
from ..._values.nesting import Keys, Nesting, chosen, flatten_tree, map_tree
from ..._values.ragged import take_rows
from ..._values.types import Array
from ..planned import Planned
from .transitions import (
    Future,
    as_future,
    as_gamma,
    horizon_of,
    step_layout,
    transition_outputs,
    transition_walk,
    with_keys,
)
from .window import Kept, Window, keyword

_GOAL, _ACHIEVED = "_goal", "_achieved"  # names that no field can have
_LOOK_EVERY, _SCANNED_AT_ONCE = 1024, 1 << 16  # rows
_FLAG = Field((), "bool")


@dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay, for `hindsight=` in any call that reads episodes.

    Each row is relabelled with probability `share`: the entry `desired` of its `obs` and `next_obs`
    becomes the entry `achieved` of a later observation, chosen as `future` says. Its reward becomes
    `compute_reward(next_obs[achieved], goal, infos)`, which is called once for all those rows, on
    NumPy arrays and a list with a dict of each step's extras.

    `terminated` is called in the same way, and gives a relabelled step its flag and its discount.
    "stored" keeps those as they are, which is right if endings do not depend on the goal. Without
    it, a buffer that has terminal steps is refused.
    """

    compute_reward: Callable[[Any, Any, Any], Any]
    _: KW_ONLY
    terminated: Callable[[Any, Any, Any], Any] | Literal["stored"] | None = None
    share: float = 0.8
    future: str | float = "uniform"
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"

    def __post_init__(self) -> None:
        if not callable(self.compute_reward):
            raise TypeError(
                f"compute_reward: expected a function, got {brief(self.compute_reward)}"
            )
        if not (callable(self.terminated) or self.terminated in (None, "stored")):
            raise TypeError(
                f"terminated: expected a function or 'stored', got {brief(self.terminated)}"
            )
        for name in ("achieved", "desired"):
            if not isinstance(key := getattr(self, name), str):
                raise TypeError(f"{name}: expected a key of the observation, got {brief(key)}")
        as_future("future", self.future)
        vars(self).update(share=real("share", self.share, 0, 1))


def _as_hindsight(name: str, given: Any) -> Hindsight:
    if not isinstance(given, Hindsight):
        raise TypeError(f"{name}: expected a Hindsight, got {brief(given)}")
    return given


@dataclass(frozen=True, kw_only=True)
class Relabelled(Window):
    chosen_by = ("hindsight",)
    refusals = {  # noqa: RUF012
        "n_step": "n_step above 1, whose rewards would all change",
        "offsets": "offsets=, whose rewards would all change",
        "future": "future=; pass it as Hindsight(future=...)",
    }

    hindsight: Hindsight = keyword(None, _as_hindsight)
    gamma: float = keyword(0.99, as_gamma)

    def planned(self, kept: Kept) -> Planned:
        """The user's functions are not kept: they may be new in each call, or hold the buffer."""
        hindsight = self.hindsight
        goals = hindsight.achieved, hindsight.desired, as_future("future", hindsight.future)
        return kept(_Relabelling, *goals, self.gamma, self.fields).planned(hindsight)


class _Relabelling:
    """For one ring and one choice of goals."""

    def __init__(
        self, ring: Ring, achieved: str, desired: str, future: Future, gamma: float, fields: Keys
    ) -> None:
        layout = step_layout(ring)
        _require_goals(layout.schema.tree()["obs"], achieved, desired)
        self._desired, self._reward = desired, Field(layout.schema.fields["reward",].shape)
        outputs = transition_outputs(layout)
        flag = Output(_core.FIRST, Column.word(_core.TERMINATED_AT, "bool"))  # to be overwritten
        tree = chosen(with_keys(outputs, {"relabelled": flag}, "hindsight="), fields)
        self._shown, self._shown_outputs = Nesting(tree), len(list(flatten_tree(tree)))
        self._gamma, self._horizon = gamma, horizon_of(future)
        self._fractions, self._terminal_steps = ring.core.fractions, _TerminalSteps(ring)
        self._extras = {  # each one's key in the plan; another, if the batch shows only a part
            name: name if tree.get(name, outputs[name]) is outputs[name] else f"_whole {name}"
            for name in layout.extras
        }
        tree["terminated"] = outputs["terminated"]
        tree |= {key: outputs[name] for name, key in self._extras.items()}
        tree[_ACHIEVED] = outputs["next_obs"][achieved]
        tree[_GOAL] = dataclasses.replace(tree[_ACHIEVED], of_partner=True)
        self._plan = Plan(tree, transition_walk(layout, 1, gamma, future))

    def planned(self, hindsight: Hindsight) -> Planned:
        planned = Planned(self._plan)
        planned.fields, planned.horizon = self._shown, self._horizon
        planned.finish = functools.partial(self._finish, hindsight)
        return planned

    def _finish(self, hindsight: Hindsight, drawn: Arrays) -> Arrays:
        try:
            return self._relabel(hindsight, drawn)
        except StopIteration as error:  # which would pass for the end of a loader
            raise RuntimeError("hindsight: one of its functions raised StopIteration") from error

    def _relabel(self, hindsight: Hindsight, drawn: Arrays) -> Arrays:
        """Changes the arrays in place. The batch's own outputs come first in the plan."""
        if hindsight.terminated is None:
            self._terminal_steps.require_none()
        outputs, ids, weights, probabilities = drawn
        values, chosen_rows = self._plan.nest(outputs), self._fractions(len(ids)) < hindsight.share
        if "relabelled" in values:
            values["relabelled"][:] = chosen_rows
        rows = chosen_rows.nonzero()[0]
        goals = values[_GOAL].take(rows, 0)
        for key in values.keys() & {"obs", "next_obs"}:
            if self._desired in values[key]:
                values[key][self._desired][rows] = goals
        if hindsight.terminated is None and np.count_nonzero(values["terminated"]):
            raise _needs_terminated()
        if len(rows):
            infos: list[dict[str, Any]] = [{} for _ in range(len(rows))]
            for name, key in self._extras.items():
                taken = map_tree(lambda array: take_rows(array, rows), values[key])
                for row, info in enumerate(infos):
                    info[name] = map_tree(itemgetter(row), taken)
            given = values[_ACHIEVED].take(rows, 0), goals, infos
            if "reward" in values:
                rewards = hindsight.compute_reward(*given)
                values["reward"][rows] = _one_each(
                    "compute_reward", rewards, self._reward, len(rows)
                )
            if callable(hindsight.terminated):
                values["terminated"][rows] = ended = _endings(hindsight.terminated, *given)
                if "discount" in values:
                    values["discount"][rows] = np.where(ended, 0, self._gamma)
        return Arrays(outputs[: self._shown_outputs], ids, weights, probabilities)


def _one_each(function: str, result: Any, field: Field, count: int) -> Array:
    name, kind = f"{function}'s result", "flags" if field is _FLAG else "rewards"
    hint = "; it gets all rows at once, and must return a value for each"
    array = fit(result, field.shape, field.dtype, name, True, hint)
    if len(array) != count:
        raise ValueError(f"{name}: expected {count} {kind}, got {len(array)}{hint}")
    return array


def _endings(function: Any, achieved: Array, goals: Array, infos: list[Any]) -> Array:
    """Gymnasium-Robotics' functions give one flag for any input, so they are called row by row."""
    if not outline(ended := function(achieved, goals, infos)):
        ended = list(map(function, achieved, goals, infos))
    return _one_each("terminated", ended, _FLAG, len(infos))


def _needs_terminated() -> ValueError:
    return ValueError(
        "hindsight: this buffer has terminal steps, and a new goal may change which those are; "
        "pass Hindsight(terminated=...) a function like compute_reward that says which steps end "
        "an episode, or 'stored' if that does not depend on the goal"
    )


class _TerminalSteps:
    """Scans new rows for terminal steps now and then, since draws could miss rare ones."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._seen = ring, 0
        columns = {"stamp": STAMP, "terminated": ring.layout.columns["terminated",]}
        self._plan = Plan.of_columns(columns)

    def require_none(self) -> None:
        span = self._ring.span()
        if span.end - self._seen <= min(_LOOK_EVERY, (self._seen - span.first) // 8):
            return
        for start in range(max(self._seen, span.first), span.end, _SCANNED_AT_ONCE):
            ids = np.arange(start, min(start + _SCANNED_AT_ONCE, span.end))
            stamps, flags = self._ring.read(self._plan, ids).found().outputs
            if (flags & (stamps & _core.COUNTED != 0)).any():
                raise _needs_terminated()
        self._seen = span.end


def _require_goals(observation: Any, achieved: str, desired: str) -> None:
    if not isinstance(observation, dict):
        raise ValueError(f"hindsight= needs a dict observation with {achieved!r} and {desired!r}")
    for key in achieved, desired:
        if not isinstance(observation.get(key), Field):
            arrays = [name for name, field in observation.items() if isinstance(field, Field)]
            raise ValueError(
                f"hindsight: the observation has no array {brief(key)}; {suggestion(key, arrays)}"
            )
    source, target = observation[achieved], observation[desired]
    if (
        achieved == desired
        or source.is_variable
        or target.is_variable
        or source.shape != target.shape
        or not np.can_cast(source.dtype, target.dtype, "same_kind")
    ):
        raise ValueError(
            "hindsight: expected two entries of one fixed shape, the second able to hold the "
            f"first; got {achieved!r}, {source}, and {desired!r}, {target}"
        )
