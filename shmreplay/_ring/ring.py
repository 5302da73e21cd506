"""`Ring`: one handle's view of a ring, which its readers and writers share."""

from typing import NamedTuple

import numpy as np

from .. import _core
from .._shm.segment import Segment
from .._values.types import Ids
from .compression import CompressedStore, Pool
from .heap import Heap
from .layout import RingLayout

NO_ROW, BEING_WRITTEN = -1, -2  # what the core's `occupants` gives instead of an id


class Span(NamedTuple):
    """The ids whose slots cover every stored row are `first` up to `end`."""

    first: int
    end: int
    gaps_end: int  # no id from here on was skipped
    evicted: int  # rows below have been removed to make room for compressed bytes


class Ring:
    def __init__(self, segment: Segment) -> None:
        assert isinstance(segment.core, _core.Ring) and isinstance(segment.blueprint, RingLayout)
        self.segment, self.core, self.layout = segment, segment.core, segment.blueprint
        self.compressed: CompressedStore | None = None
        if self.layout.pooled:
            self.compressed = Pool(self.core, self.layout)
        elif self.layout.compressed:
            self.compressed = Heap(segment, self.core, self.layout)

    def span(self) -> Span:
        return Span._make(self.core.span())

    def stored_ids(self) -> Ids:
        """Oldest first. It costs a pass over the ring."""
        span = self.span()
        ids = self.core.occupants(np.arange(span.first, span.end))
        return np.sort(ids[ids >= 0], kind="stable")  # nearly sorted already, which this sort likes
