"""A row of figures for each stored episode."""

import math
from typing import Any

import numpy as np

from .._ring.layout import RingLayout
from .._ring.ring import Ring
from .._values.batch import Batch
from .._values.types import Ids
from .tally import Tally

_SHOWN = "first", "length", "return", "finished", "terminated", "whole"


def rewards_in(layout: RingLayout) -> tuple[int, int]:
    """`struct rewards` in csrc/ring/head.h."""
    if not layout.has_episodes:
        return 0, 0
    return layout.columns["reward",].offset, math.prod(layout.columns["reward",].shape)


def episode_table(ring: Ring, among: Ids | None) -> Batch:
    """Of all the ring's episodes, or of those that have a step `among` these."""
    layout, ids = ring.layout, ring.readable_ids()
    numbers = [(name, np.int64) for name in ("first", "last", "length")]
    flags = [(name, bool) for name in ("finished", "terminated", "whole", "is_marked")]
    returns = ("return", np.float64, layout.columns["reward",].shape)
    row = np.dtype([*numbers, *flags, returns], align=True)  # struct table_row in index/table.h
    marked = ids[:0] if among is None else among
    rows = np.frombuffer(ring.core.episode_table(ids, marked, rewards_in(layout)), row)
    rows = rows if among is None else rows[rows["is_marked"]]
    odds = np.ones(len(rows), np.float32), np.zeros(len(rows), np.float32)
    return Batch({name: rows[name].copy() for name in _SHOWN}, rows["first"].copy(), *odds)


def episode_figures(table: Batch) -> dict[str, Any]:
    """For `describe`: the lengths and returns of those that are finished and whole."""

    def figures(numbers: Any) -> dict[str, Any]:
        (tally := Tally()).add(numbers[table["finished"] & table["whole"]])
        return tally.figures()

    returns = {
        ".".join(map(str, ("return", *place))): figures(table["return"][:, *place])
        for place in np.ndindex(table["return"].shape[1:])
    }
    return {"length": figures(table["length"]), **returns}
