"""A ring of episodes: its layout, and the words that link each row to its writer's others."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from .. import _core
from .._arguments import brief, integer, suggestion
from .._shm.segment import Parser
from .._values.field import Field
from .._values.nesting import Path
from .._values.schema import Schema, with_extras
from .._values.types import Ids
from .layout import STAMP, Column, RingLayout

MAX_STACK = 1024
# A row of `new_chains`: struct chain in csrc/ring/write.h.
WRITER, TAIL, INDEX, DROPPING, _RETURN = range(5)

# The head of each row: struct step in csrc/base/layout.h.
STEP_HEAD = {
    "stamp": STAMP,
    "previous": Column.word(_core.PREVIOUS_AT),
    "next": Column.word(_core.NEXT_AT),
    "writer": Column.word(_core.WRITER_AT),
    "index": Column.word(_core.INDEX_AT, "uint32"),
    "terminated": Column.word(_core.TERMINATED_AT, "bool"),
    "truncated": Column.word(_core.TRUNCATED_AT, "bool"),
}
_OUTCOME = {"reward": Field(), "terminated": Field((), "bool"), "truncated": Field((), "bool")}
RESERVED_IN_EPISODES = ("obs", "action", *_OUTCOME, "next_obs", "discount", "mask", "info")


def needs_episodes(what: str) -> TypeError:
    return TypeError(f"{what} needs episodes, and these are rows; use a TrajectoryBuffer")


def new_chains(tokens: Sequence[int]) -> Ids:
    """The state of a chain for each writer's token, before its first row."""
    chains = np.full((len(tokens), 5), -1, np.int64)
    chains[:, WRITER], chains[:, DROPPING], chains[:, _RETURN] = tokens, 0, 0
    return chains


def episode_schema(observation: Any, action: Any, extras: Any, reward: Any = None) -> Schema:
    reward = Field() if reward is None else reward
    if not isinstance(reward, Field):
        raise TypeError(f"reward: expected a Field, such as Field(3), got {brief(reward)}")
    if reward != Field(reward.shape) or reward.is_variable:
        raise ValueError(
            f"reward: expected plain float32 of a fixed shape, to be summed; got {reward}"
        )
    fixed = {"obs": observation, "action": action, **_OUTCOME, "reward": reward}
    return with_extras(fixed, extras, RESERVED_IN_EPISODES)


def _extras_in(schema: Schema) -> dict[str, Any]:
    fixed = ("obs", "action", *_OUTCOME)
    return {name: field for name, field in schema.tree().items() if name not in fixed}


def _parse_stacks(given: Any, observation: Any) -> int | dict[str, int]:
    """One number for all of the observation, or those of its entries that are stacks."""
    if not isinstance(given, Mapping):
        return integer("frame_stack", given, 1, MAX_STACK)
    if not isinstance(observation, dict):
        raise ValueError("frame_stack: the observation is no dict, so expected one number")
    for key in given.keys() - observation.keys():
        raise ValueError(
            f"frame_stack: no observation is {brief(key)}; {suggestion(key, observation)}"
        )
    stacks = {key: integer("frame_stack", given.get(key, 1), 1, MAX_STACK) for key in observation}
    return {key: frames for key, frames in stacks.items() if frames > 1} or 1


class StepLayout(RingLayout):
    """A row is a step with the frame that it led to, or only a frame that opens an episode."""

    kind = "TrajectoryBuffer"
    field_arguments = ("observation", "action", "extras", "reward", "frame_stack")
    required_arguments = ("observation", "action")
    head_bytes = _core.STEP_BYTES
    has_episodes = True

    def __init__(
        self, schema: Schema, capacity: int, *, frame_stack: int | Mapping[str, int], **options: Any
    ) -> None:
        self._stacks = _parse_stacks(frame_stack, schema.tree()["obs"])
        self.frame_stack = (
            max(self._stacks.values()) if isinstance(self._stacks, dict) else self._stacks
        )
        self.in_head = {("terminated",): _core.TERMINATED_AT, ("truncated",): _core.TRUNCATED_AT}
        if not schema.fields["reward",].shape:
            self.in_head = {("reward",): _core.REWARD_AT, **self.in_head}
        self.extras = tuple(_extras_in(schema))
        # The observation's arrays come first in every list of a row's arrays.
        self.observation_arrays = sum(path[0] == "obs" for path in schema.fields)
        super().__init__(schema, capacity, **options)

    @classmethod
    def of(cls, capacity: int, **arguments: Any) -> Self:
        schema = episode_schema(
            arguments.pop("observation"),
            arguments.pop("action"),
            arguments.pop("extras", None),
            arguments.pop("reward", None),
        )
        return cls(schema, capacity, **{"frame_stack": 1} | arguments)

    def frames(self, path: Path) -> int:
        if path[0] != "obs":
            return 1
        return self._stacks.get(str(path[1]), 1) if isinstance(self._stacks, dict) else self._stacks

    def observation_in(self, path: Path, frames: Any, rows: Ids) -> Any:
        """One array of n observations. `rows`, `[n, frame_stack]`, are places among its frames."""
        stack = self.columns[path].stack
        return stack.join(frames[rows[:, -stack.frames :]]) if stack else frames[rows[:, -1]]

    def options(self) -> dict[str, Any]:
        return super().options() | {"frame_stack": self._stacks}

    @staticmethod
    def _parse_schema(document: Any) -> Schema:
        """Built afresh, so that a description with other fixed fields does not match itself."""
        stored = Schema.from_json(document)
        tree = stored.tree()
        return episode_schema(tree["obs"], tree["action"], _extras_in(stored), tree["reward"])


RING_LAYOUTS: tuple[type[RingLayout], ...] = (RingLayout, StepLayout)
RING_PARSERS: dict[str, Parser] = {layout.kind: layout.parse for layout in RING_LAYOUTS}
