"""Tianshou saves its ring as it lies, wrapped round or partly filled; or each environment's."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._values.types import Array
from ..arrays import Entry
from ..part import Part
from ..report import Report
from .h5 import Hdf5File

_ROWS = "_meta/"
_MOST_RINGS = 1 << 20


class _Ring(NamedTuple):
    offset: int
    size: int  # of what is filled
    oldest: int  # counted from the offset


def is_its(file: Hdf5File, entries: dict[str, Entry]) -> bool:
    return f"{_ROWS}act" in entries and file.number("maxsize") is not None


def parts(
    file: Hdf5File,
    entries: dict[str, Entry],
    read: Callable[[str, int, int], Array],
    report: Report,
) -> list[Part]:
    slots, rings = entries[f"{_ROWS}act"].rows, _rings(file, entries)
    limits = [ring.offset for ring in rings[1:]] + [slots]
    if not rings or not all(
        ring.offset >= 0 and 0 <= ring.size <= limit - ring.offset
        for ring, limit in zip(rings, limits, strict=True)
    ):
        raise report.refusal(
            "it is a buffer of Tianshou's that does not say which of its slots are filled"
        )
    if (file.number("stack_num") or 1) > 1:
        report.remark("Tianshou stacks observations when it samples; these are single")
    inside = {n.removeprefix(_ROWS): e for n, e in entries.items() if n.startswith(_ROWS)}
    return [
        Part(
            f"environment {i}" if len(rings) > 1 else "",
            {
                name: entry._replace(shape=(ring.size, *entry.shape[1:]))
                if entry.rows == slots
                else entry._replace(problem=entry.problem or "not a row for each slot")
                for name, entry in inside.items()
            },
            functools.partial(_read, read, ring),
        )
        for i, ring in enumerate(rings)
    ]


def _rings(file: Hdf5File, entries: dict[str, Entry]) -> list[_Ring]:
    """None, if the file's account of them is not whole."""
    if "_lengths" not in entries:
        size, following = file.number("_size"), file.number("_insertion_idx")
        following = file.number("_index") if following is None else following  # before Tianshou 2
        if size is None or following is None:
            return []
        return [_Ring(0, size, following % max(size, 1))]
    names = ("_offset", "_lengths", "last_index")
    count = entries["_lengths"].rows
    if count > _MOST_RINGS or any(entries.get(n) != Entry((count,), np.dtype("i8")) for n in names):
        return []
    return [
        _Ring(offset, size, (newest + 1 - offset) % max(size, 1))
        for offset, size, newest in zip(
            *(file.read(name, 0, count).tolist() for name in names), strict=True
        )
    ]


def _read(
    read: Callable[[str, int, int], Array], ring: _Ring, name: str, start: int, stop: int
) -> Array:
    """By age."""
    first, end = ring.oldest + start, ring.oldest + min(stop, ring.size)
    before = min(first, ring.size), min(end, ring.size)
    after = max(first - ring.size, 0), max(end - ring.size, 0)
    return np.concatenate(
        [read(_ROWS + name, ring.offset + a, ring.offset + b) for a, b in (before, after)]
    )
