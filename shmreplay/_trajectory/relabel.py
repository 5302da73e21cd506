"""`hindsight=`: transitions that carry a future goal, and their relabelling on the host."""

import dataclasses
from typing import Any

import numpy as np

from .. import _core
from .._arguments import brief, suggestion
from .._ring.plan import Plan
from .._ring.steps import StepLayout
from .._sampling.hindsight import Hindsight
from .._values.batch import Batch
from .._values.convert import fit
from .._values.field import Field
from .._values.nesting import Keys, chosen
from .._values.types import Array
from .windows import Future, Transitions, transition_outputs, transition_walk, with_keys

_GOAL, _ACHIEVED = "_goal", "_achieved"  # names that no field can have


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
        self._desired, self._reward_shape = desired, layout.schema.fields["reward",].shape
        outputs = transition_outputs(layout, _core.NO_FUTURE)
        keys = chosen(with_keys(outputs, {"relabelled": None}, "hindsight="), fields)
        self._keys = tuple(keys)
        tree = {key: output for key, output in keys.items() if output is not None}
        tree[_ACHIEVED] = outputs["next_obs"][achieved]
        tree[_GOAL] = dataclasses.replace(tree[_ACHIEVED], of_partner=True)
        self.window = Transitions(Plan(tree, transition_walk(layout, 1, gamma, future)))

    def relabel(self, drawn: Batch, hindsight: Hindsight, chances: Array) -> Batch:
        """From what `window` gave, as NumPy arrays, which this changes.

        `chances` has a random number from 0 to 1 for each row.
        """
        values, axes = dict(drawn.items()), drawn.ids.ndim
        chosen_rows = chances < hindsight.share
        values["relabelled"], rows = chosen_rows.reshape(drawn.ids.shape), chosen_rows.nonzero()[0]

        def by_row(array: Array) -> Array:
            return array if axes == 1 else array.reshape(len(chances), *array.shape[axes:])

        goals = by_row(values[_GOAL]).take(rows, 0)
        for key in values.keys() & {"obs", "next_obs"}:
            by_row(values[key][self._desired])[rows] = goals
        if "reward" in values and len(rows):
            achieved = by_row(values[_ACHIEVED]).take(rows, 0)
            rewards = hindsight.compute_reward(achieved, goals, [{} for _ in range(len(rows))])
            by_row(values["reward"])[rows] = self._checked(rewards, len(rows))
        return Batch(
            {key: values[key] for key in self._keys}, drawn.ids, drawn.weights, drawn.probabilities
        )

    def _checked(self, rewards: Any, count: int) -> Array:
        name = "compute_reward's result"
        hint = "; it gets all rows at once, and must return a reward for each"
        array = fit(rewards, self._reward_shape, np.dtype(np.float32), name, True, hint)
        if len(array) != count:
            raise ValueError(f"{name}: expected {count} rewards, got {len(array)}{hint}")
        return array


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
        or source.shape != target.shape
        or not np.can_cast(source.dtype, target.dtype, "same_kind")
    ):
        raise ValueError(
            f"hindsight: expected two entries, of which the second can hold the first; got "
            f"{achieved!r}, {source}, and {desired!r}, {target}"
        )
