"""What every file format has: a version, checksums, a description, and blocks of rows."""

from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._errors import FormatError
from .._ring.layout import RingLayout
from .._ring.steps import RING_PARSERS
from .._shm.segment import parse_description
from .._values.types import Array, Ids
from .blocks import Block


def checksum(*parts: Array | bytes) -> int:
    import xxhash

    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.reshape(-1).view(np.uint8).data)
    return digest.intdigest()


def layout_in(description: str | bytes, what: str) -> RingLayout:
    layout = parse_description(description, _core.LAYOUT_VERSION, RING_PARSERS, what)
    assert isinstance(layout, RingLayout)
    return layout


def require_version(found: Any, known: int, what: str) -> None:
    if isinstance(found, int | np.integer) and found > known:
        raise FormatError(
            f"{what} has format version {found}, from a newer shmreplay; upgrade to read it"
        )
    if not isinstance(found, int | np.integer) or found < 1:
        raise FormatError(f"{what} is damaged: it has no valid format version")


class Past(NamedTuple):
    """What a checkpoint remembers of its buffer, beyond the rows. Early ones have the first two."""

    added: int
    sampled: int
    backlog: float | None = None  # the samples that its rate limiter held to be due
    identity: str | None = None  # of the segment, in hex
    store_bytes: int = 0  # that its store had grown to
    next_id: int = 0  # if it was empty or had removed rows, so that its rows do not tell
    refuses_rows: bool = False  # it had been sized to a dataset
    imported: int = 0  # those among the added that had come from files


class RowFile:
    """A file of rows. Block i holds rows `bounds[i]` to `bounds[i + 1]`."""

    what: str
    layout: RingLayout
    bounds: Ids
    past: Past | None = None
    sized = False  # whether the layout's capacity was chosen for these rows
    foreign = False  # whether it is someone else's dataset
    warning: str | None = None  # what was left out or assumed in reading that

    def read(self, block: int) -> Block:
        """Verified, where the format has checksums."""
        raise NotImplementedError

    def state(self) -> Any:
        """The snapshot of a learner's state that was saved with the rows."""
        raise FormatError(f"{self.what} has no state; it gets one from save(path, state=...)")

    def take_as_stacks(self, frame_stack: Any) -> None:
        """From now on it gives rows of one frame each, as a layout with this option has them."""
        ours = self.layout.options().get("frame_stack")
        if ours is None:
            raise TypeError("frame_stack is for TrajectoryBuffer.load")
        if self.layout.changed(frame_stack=frame_stack).options()["frame_stack"] != ours:
            raise ValueError(f"frame_stack: {self.what} has {ours}, which it keeps")

    def ids(self, block: int) -> Ids:
        """Quicker than `read`, and perhaps not verified."""
        return np.arange(self.bounds[block], self.bounds[block + 1])
