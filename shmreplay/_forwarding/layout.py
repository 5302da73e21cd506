"""A stand-in's segment: its size, the words after its rows, and how its stores grow."""

from enum import IntEnum
from typing import Any, Self

import numpy as np

from .. import _core
from .._ring.layout import RingLayout
from .._ring.room import Room, Shortage
from .._ring.steps import StepLayout
from .._shm.segment import Segment
from .._values.field import Field
from .._values.schema import Schema

_WORDS_BYTES = 128
_FEWEST_OBSERVATIONS, _FEW_ROWS, _MOST_ROWS = 16, 1 << 12, 1 << 19
_LARGEST_ROWS_KEPT = 8  # by a store, whatever its limit


class Word(IntEnum):
    """The outbox writes them all. The first two are `struct gate`."""

    SENT = 0
    ADMITTED = 1
    LENGTH = 2  # of the buffer
    OTHERS = 3  # what it has collected from anywhere else
    HAS_NEWS = 4


class Words:
    def __init__(self, segment: Segment) -> None:
        self._core = segment.core
        self._at = segment.header.body_at + segment.header.body_bytes - _WORDS_BYTES

    def __getitem__(self, word: Word) -> int:
        return self._core.load(self._at + 8 * word)

    def __setitem__(self, word: Word, value: int) -> None:
        if (old := self[word]) != value:  # a swap wakes the sleepers
            self._core.compare_swap(self._at + 8 * word, old, value)


class StandInLayout(RingLayout):
    """Its rows lie as those of the buffer that it stands for, which has `whole_capacity`."""

    kind = "StandIn"

    def __init__(self, *given: Any, whole_capacity: int, store_bytes: int, **options: Any) -> None:
        super().__init__(*given, **options)
        self.whole_capacity, self.store_bytes = whole_capacity, store_bytes
        self.body_bytes += _WORDS_BYTES

    @classmethod
    def standing_for(cls, whole: RingLayout, nbytes: int) -> Self:
        """With about so many bytes of rows, and as many for a store that grows."""
        fitting = nbytes * whole.capacity // whole.body_bytes
        capacity = min(fitting, max(whole.capacity, _FEW_ROWS), _MOST_ROWS)
        options = whole.options() | {
            "capacity": max(capacity, _FEWEST_OBSERVATIONS * whole.frame_stack),
            "limiter": None,
        }
        return cls(whole.schema, whole_capacity=whole.capacity, store_bytes=nbytes, **options)

    def room_for_values(self) -> int:
        """The bytes of its smaller store."""
        ratios = [self.schema.fields[path].ratio for path in self.in_store]
        budget = self.pages * self.page_bytes
        return min((budget if ratio else self.store_bytes for ratio in ratios), default=0)

    def options(self) -> dict[str, Any]:
        own = {"whole_capacity": self.whole_capacity, "store_bytes": self.store_bytes}
        return super().options() | own

    def core(self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int) -> _core.Ring:
        core = super().core(mapping, lock_fd, probe_fd, body_at)
        core.use_gate(body_at + self.body_bytes - _WORDS_BYTES)
        return core


class StepStandInLayout(StandInLayout, StepLayout):
    kind = "StepStandIn"


class Kind(IntEnum):
    """Of a note. Its subject is an id for the first, and otherwise a writer's token."""

    PRIORITY = 0  # with a leaf value
    DISCARD = 1  # with one of the three values below
    END = 2
    DEATH = 3  # of all writers on that seat


UNDER_WAY, ENDED, REOPENED = range(3)
_NOTE = {"at": "int64", "subject": "int64", "value": "uint32", "kind": "uint8"}


def notes_layout(rows: int) -> StandInLayout:
    schema = Schema({name: Field((), dtype) for name, dtype in _NOTE.items()})
    return StandInLayout(schema, max(rows, _FEW_ROWS), whole_capacity=0, store_bytes=0)


def sent_row(layout: RingLayout, **columns: tuple[Any, int]) -> np.dtype[Any]:
    """`struct sent_row` in csrc/ring/outbox.h, and these further dtypes and offsets."""
    head = {"leaf_value": ("uint32", 0), "is_counted": ("uint32", 4), "id": ("int64", 8)}
    formats, offsets = zip(*(head | columns).values(), strict=True)
    names = [*head, *columns]
    return np.dtype(
        {"names": names, "formats": formats, "offsets": offsets, "itemsize": layout.stride}
    )


def _sent_note() -> np.dtype[Any]:
    layout = notes_layout(0)
    return sent_row(layout, **{str(p[0]): (c.stored, c.offset) for p, c in layout.columns.items()})


SENT_NOTE = _sent_note()


class StandInRoom(Room):
    """Its store stays small, and so evicts rows that have been sent."""

    def __init__(self, segment: Segment, core: _core.Ring, layout: StandInLayout) -> None:
        super().__init__(segment, core, in_small_steps=True)
        self._limit = layout.store_bytes

    def _obstacle(self) -> tuple[str, tuple[()]]:
        return "this node's rows to be taken: the learner or the network is behind", ()

    def _room_to_grow(self, shortage: Shortage) -> int:
        limit = max(self._limit, _LARGEST_ROWS_KEPT * shortage.least + _core.LARGEST_PAGE)
        return max(0, min(super()._room_to_grow(shortage), limit - shortage.size))

    def _warn_of_evictions(self) -> None:
        pass
