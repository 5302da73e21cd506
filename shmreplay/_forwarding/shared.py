"""`Shared`: one handle of a job, and how a node makes and finds what stands in for it."""

import json
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._queue.queue import SharedQueue
from .._replay.buffer import ReplayBuffer
from .._shm.handle import Handle
from .._shm.names import Name
from .._shm.segment import parse_description
from .._trajectory.buffer import TrajectoryBuffer
from .._weights.weights import SharedWeights
from .layout import StandInLayout, StepStandInLayout, Word, notes_layout
from .messages import Outbox
from .nameless import create_nameless, find
from .outbox import RowOutbox
from .stand_ins import (
    Notes,
    QueueStandIn,
    ReplayStandIn,
    StandIn,
    TrajectoryStandIn,
    WeightsStandIn,
)
from .weights import WeightsOutbox

# A stand-in's ids lie far above the buffer's, and apart from other nodes', so that an id which
# reaches the wrong handle means no row there. All are exact as float64.
_FIRST_ID, _IDS_A_NODE, _NODES = 1 << 52, 1 << 40, 1 << 12
_KINDS: dict[type[Handle], type[Handle]] = {
    ReplayBuffer: ReplayStandIn,
    TrajectoryBuffer: TrajectoryStandIn,
    SharedQueue: QueueStandIn,
    SharedWeights: WeightsStandIn,
}


def kind_standing_for(handle: Handle) -> type[Handle]:
    for kind, stand_in in _KINDS.items():
        if isinstance(handle, kind):
            return stand_in
    raise TypeError(
        f"a {type(handle).__name__} cannot reach other nodes, since its users wait for each other "
        "at every step; use shmreplay.Collectors, or send unrolls through a SharedQueue"
    )


@dataclass(frozen=True)
class Shared:
    """For one node."""

    kind: type[Handle]
    identity: bytes  # of the owner's segment
    name: str
    description: str
    first_id: int
    rows: int

    @staticmethod
    def of(handle: Handle, node: int, nbytes: int) -> "Shared":
        blueprint: Any = handle._segment.blueprint
        first_id = rows = 0
        if issubclass(kind := kind_standing_for(handle), StandIn):
            layout = StepStandInLayout if blueprint.has_episodes else StandInLayout
            blueprint = layout.standing_for(blueprint, nbytes)
            first_id, rows = _FIRST_ID + node % _NODES * _IDS_A_NODE, blueprint.capacity
        name, description = Name.automatic("stand-in-").name, json.dumps(blueprint.describe())
        return Shared(kind, handle._segment.header.identity, name, description, first_id, rows)

    @property
    def remembered(self) -> int:
        """The ids that an inbox must know: those in the stand-in, and as many on their way."""
        return 2 * self.rows

    def create(self) -> Handle:
        parsers, version = self.kind._parsers, _core.LAYOUT_VERSION
        blueprint: Any = parse_description(self.description, version, parsers, self.name)
        handle = create_nameless(self.kind, self.name, blueprint, self.first_id)
        if isinstance(handle, StandIn):
            handle._words[Word.SENT] = self.first_id
            has_notes = blueprint.has_episodes or blueprint.alpha is not None
            notes = notes_layout(self.rows * has_notes)
            handle._notes = create_nameless(Notes, f"{self.name}-notes", notes)
        return handle

    def find(self) -> Handle:
        if isinstance(handle := find(self.kind, self.name), StandIn):
            handle._notes = find(Notes, f"{self.name}-notes")
        return handle


def outbox_of(handle: Any) -> Outbox:
    return (
        RowOutbox(handle, handle._notes) if isinstance(handle, StandIn) else WeightsOutbox(handle)
    )


def has_news(handle: Any) -> bool:
    """Whether it is fit for a worker."""
    return bool(handle._words[Word.HAS_NEWS] if isinstance(handle, StandIn) else handle.version)
