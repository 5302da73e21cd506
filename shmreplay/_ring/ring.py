"""`Ring`: one handle's view of a ring, which its readers and writers share."""

from typing import NamedTuple

import numpy as np

from .. import _core
from .._shm.segment import Segment
from .._values.types import Ids
from .heap import Heap
from .layout import RingLayout


class Span(NamedTuple):
    """The ids whose slots cover every stored row are `first` up to `end`."""

    first: int
    end: int
    gaps_end: int  # no id from here on was skipped
    evicted: int  # rows below have been removed to make room in the heap


class Ring:
    def __init__(self, segment: Segment) -> None:
        assert isinstance(segment.core, _core.Ring) and isinstance(segment.blueprint, RingLayout)
        self.segment, self.core, self.layout = segment, segment.core, segment.blueprint
        self.heap = Heap(segment, self.core, self.layout) if self.layout.heap_bytes else None

    def span(self) -> Span:
        return Span._make(self.core.span())

    def stored_ids(self) -> Ids:
        """Oldest first. It costs a pass over the ring."""
        span = self.span()
        ids = self.core.occupants(np.arange(span.first, span.end))
        return np.sort(ids[ids >= 0], kind="stable")  # nearly sorted already, which this sort likes
