"""A ring of episodes: its layout, and the words that link each row to its writer's others."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from .. import _core
from .._arguments import integer
from .._shm.segment import Parser
from .._values.field import Field
from .._values.nesting import Path
from .._values.schema import Schema, label, with_extras
from .._values.types import Ids
from .layout import STAMP, Column, RingLayout

MAX_STACK = 1024
WRITER, TAIL, INDEX = range(3)  # a row of `new_chains`: struct chain in csrc/ring/write.h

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


def new_chains(tokens: Sequence[int]) -> Ids:
    """The state of a chain for each writer's token, before its first row."""
    chains = np.full((len(tokens), 3), -1, np.int64)
    chains[:, WRITER] = tokens
    return chains


def episode_schema(observation: Any, action: Any, extras: Any) -> Schema:
    fixed = {"obs": observation, "action": action, **_OUTCOME}
    return with_extras(fixed, extras, ("next_obs", "discount", "mask", "info"))


def _extras_in(schema: Schema) -> dict[str, Any]:
    fixed = ("obs", "action", *_OUTCOME)
    return {name: field for name, field in schema.tree().items() if name not in fixed}


class StepLayout(RingLayout):
    """A row is a step with the frame that it led to, or only a frame that opens an episode."""

    kind = "TrajectoryBuffer"
    field_arguments = ("observation", "action", "extras", "frame_stack")
    required_arguments = ("observation", "action")
    head_bytes = _core.STEP_BYTES
    in_head: ClassVar[Mapping[Path, int]] = {
        ("reward",): _core.REWARD_AT,
        ("terminated",): _core.TERMINATED_AT,
        ("truncated",): _core.TRUNCATED_AT,
    }

    def __init__(self, schema: Schema, capacity: int, *, frame_stack: int, **options: Any) -> None:
        self.frame_stack = integer("frame_stack", frame_stack, 1, MAX_STACK)
        self.extras = tuple(_extras_in(schema))
        # The observation's arrays come first in every list of a row's arrays.
        self.observation_arrays = sum(path[0] == "obs" for path in schema.fields)
        super().__init__(schema, capacity, **options)

    @classmethod
    def of(cls, capacity: int, **arguments: Any) -> Self:
        schema = episode_schema(
            arguments.pop("observation"), arguments.pop("action"), arguments.pop("extras", None)
        )
        return cls(schema, capacity, **{"frame_stack": 1} | arguments)

    def frames(self, path: Path) -> int:
        return self.frame_stack if path[0] == "obs" else 1

    def row_shape(self, path: Path, field: Field) -> tuple[int, ...]:
        if self.frames(path) == 1:
            return field.shape
        if field.shape[:1] != (self.frame_stack,):
            raise ValueError(
                f"{label(path)}: frame_stack={self.frame_stack} needs a first axis of that length, "
                f"got shape {field.shape}"
            )
        return field.shape[1:]

    def _may_be_updated(self, path: Path) -> bool:
        return path[0] != "obs"

    def options(self) -> dict[str, Any]:
        return super().options() | {"frame_stack": self.frame_stack}

    @staticmethod
    def _parse_schema(document: Any) -> Schema:
        """Built afresh, so that a description with other fixed fields does not match itself."""
        stored = Schema.from_json(document)
        tree = stored.tree()
        return episode_schema(tree["obs"], tree["action"], _extras_in(stored))


RING_LAYOUTS: tuple[type[RingLayout], ...] = (RingLayout, StepLayout)
RING_PARSERS: dict[str, Parser] = {layout.kind: layout.parse for layout in RING_LAYOUTS}
