"""One key of some rows or steps, with the value that `get` gives for it."""

from typing import Any

from .. import _core
from .._ring.plan import Output, Plan, Walk
from .._ring.ring import Ring
from .._values.nesting import Key, Path, path_in
from .windows.transitions import FLAG, NO_FUTURE, step_layout, transition_outputs, transition_walk


class KeyPlan:
    def __init__(self, plan: Plan, path: Path) -> None:
        self.plan, self.path = plan, path
        self.is_array = plan.structure["value"] is None  # or else a dict or a tuple of them

    def value_in(self, outputs: list[Any]) -> Any:
        return outputs[0] if self.is_array else self.plan.nest(outputs)["value"]


class KeyPlans:
    """One handle's."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._plans = ring, dict[Key, KeyPlan]()

    def of(self, key: Key, keyword: str) -> KeyPlan:
        """`keyword` is for the error."""
        try:
            return self._plans[key]
        except (KeyError, TypeError):
            plan = self._planned(key, keyword)
            return self._plans.setdefault(key, plan)

    def _planned(self, key: Key, keyword: str) -> KeyPlan:
        layout = self._ring.layout
        node: Any = layout.schema.nest(layout.columns.values())
        if layout.has_episodes:
            steps = step_layout(self._ring)
            outputs = transition_outputs(steps)
            node |= {"obs": outputs["obs"], "next_obs": outputs["next_obs"]}
        for part in (path := path_in(node, key, keyword)):
            node = node[part]
        if layout.has_episodes and path == ("truncated",):  # also an episode that was cut short
            walk = Walk(layout.frame_stack, timeline=True)
            return KeyPlan(Plan({"value": Output(_core.TRUNCATED, FLAG)}, walk), path)
        if layout.has_episodes and path[0] in ("obs", "next_obs"):
            return KeyPlan(Plan({"value": node}, transition_walk(steps, 1, 1.0, NO_FUTURE)), path)
        return KeyPlan(Plan.of_columns({"value": node}), path)
