"""`hindsight=`: transitions that carry a future goal, and their relabelling on the host."""

import dataclasses
import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from .. import _core
from .._arguments import brief, suggestion
from .._ring.layout import STAMP, Column
from .._ring.plan import Arrays, Output, Plan
from .._ring.ring import Ring
from .._ring.steps import StepLayout
from .._sampling.hindsight import Hindsight
from .._sampling.window import BatchWindow
from .._values.convert import fit, outline
from .._values.field import Field
from .._values.nesting import Keys, chosen, map_tree
from .._values.ragged import take_rows
from .._values.types import Array
from .windows import Future, transition_outputs, transition_walk, with_keys

_GOAL, _ACHIEVED = "_goal", "_achieved"  # names that no field can have
_LOOK_EVERY, _SCANNED_AT_ONCE = 1024, 1 << 16  # rows
_FLAG = Field((), "bool")


class Relabelling:
    """For one layout and one set of options."""

    def __init__(
        self,
        layout: StepLayout,
        achieved: str,
        desired: str,
        future: Future,
        gamma: float,
        fields: Keys,
    ) -> None:
        _require_goals(layout.schema.tree()["obs"], achieved, desired)
        self._desired, self._reward = desired, Field(layout.schema.fields["reward",].shape)
        outputs = transition_outputs(layout, _core.NO_FUTURE)
        flag = Output(_core.FIRST, Column.word(_core.TERMINATED_AT, "bool"))  # to be overwritten
        tree = chosen(with_keys(outputs, {"relabelled": flag}, "hindsight="), fields)
        self._shown, tree = Plan(tree, transition_walk(layout, 1, gamma, future)), dict(tree)
        self._gamma = gamma
        self._extras = {  # where each is whole, if the batch shows only a part
            name: name if tree.get(name, outputs[name]) is outputs[name] else f"_whole {name}"
            for name in layout.extras
        }
        tree["terminated"] = outputs["terminated"]
        tree |= {key: outputs[name] for name, key in self._extras.items()}
        tree[_ACHIEVED] = outputs["next_obs"][achieved]
        tree[_GOAL] = dataclasses.replace(tree[_ACHIEVED], of_partner=True)
        self._plan = Plan(tree, self._shown.walk)

    def window(self, hindsight: Hindsight, fractions: Callable[[int], Array]) -> BatchWindow:
        """`fractions` gives random numbers from 0 to 1."""
        window = BatchWindow(self._plan)
        window.fields, window.specs = self._shown, self._shown.specs
        window.finish = functools.partial(self._relabel, hindsight, fractions)
        return window

    def _relabel(
        self, hindsight: Hindsight, fractions: Callable[[int], Array], drawn: Arrays
    ) -> Arrays:
        """In place. The outputs that are shown come first."""
        outputs, ids, weights, probabilities = drawn
        values, chosen_rows = self._plan.nest(outputs), fractions(len(ids)) < hindsight.share
        if "relabelled" in values:
            values["relabelled"][:] = chosen_rows
        rows = chosen_rows.nonzero()[0]
        goals = values[_GOAL].take(rows, 0)
        for key in values.keys() & {"obs", "next_obs"}:
            if self._desired in values[key]:
                values[key][self._desired][rows] = goals
        if hindsight.terminated is None and np.count_nonzero(values["terminated"]):
            raise _endings_are_open()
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
        return Arrays(outputs[: len(self._shown.outputs)], ids, weights, probabilities)


def _one_each(function: str, result: Any, field: Field, count: int) -> Array:
    name, kind = f"{function}'s result", "flags" if field is _FLAG else "rewards"
    hint = "; it gets all rows at once, and must return a value for each"
    array = fit(result, field.shape, field.dtype, name, True, hint)
    if len(array) != count:
        raise ValueError(f"{name}: expected {count} {kind}, got {len(array)}{hint}")
    return array


def _endings(function: Any, achieved: Array, goals: Array, infos: list[Any]) -> Array:
    """Gymnasium-Robotics' give one flag whatever they are given, so those are asked row by row."""
    if not outline(ended := function(achieved, goals, infos)):
        ended = list(map(function, achieved, goals, infos))
    return _one_each("terminated", ended, _FLAG, len(infos))


def _endings_are_open() -> ValueError:
    return ValueError(
        "hindsight: this buffer has terminal steps, and a new goal may change which those are; "
        "pass Hindsight(terminated=...) a function like compute_reward that says which steps end "
        "an episode, or 'stored' if that does not depend on the goal"
    )


class TerminalSteps:
    """Looks through new rows now and then, so that a rare terminal step is not found by chance."""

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
                raise _endings_are_open()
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
