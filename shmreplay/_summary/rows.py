"""The figures of a ring's fields and priorities, from one pass over its slots."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .. import _core
from .._ring.layout import STAMP
from .._ring.plan import Arrays, Plan
from .._ring.priorities import masses_of, priorities_from
from .._ring.ring import Ring
from .._ring.steps import StepLayout
from .._storage.blocks import cut_by_size
from .._values.nesting import Key, Path, as_keys, chosen, with_paths
from .._values.types import Array, Ids
from .description import Description
from .tally import Tally

_SLOTS_AT_ONCE = 1 << 15
_BYTES_AT_ONCE = 4 << 20  # or one value, if that is larger
_STAMPS = Plan.of_columns({"stamp": STAMP})


def describe_ring(ring: Ring, fields: Iterable[Key] | None, **parts: Any) -> Description:
    layout = ring.layout
    paths = [path for path, _ in with_paths(chosen(layout.schema.structure, as_keys(fields)))]
    surveys = {path: _FieldSurvey(ring, path) for path in paths}
    priorities, rows = _PrioritySurvey(ring), 0
    for slots in _slots(ring):
        stored = _read(ring, _STAMPS, slots)
        counted = stored.ids[~_are_openings(ring, stored)]
        rows += len(counted)
        priorities.add(counted)
        for survey in surveys.values():
            survey.add(stored.ids)
    if layout.alpha:
        parts["priorities"] = priorities.figures()
    return Description(rows, {path: each.figures() for path, each in surveys.items()}, **parts)


def _slots(ring: Ring) -> Iterator[Ids]:
    """An id for each slot that may hold a row."""
    span = (
        range(ring.layout.capacity)
        if isinstance(ring.core, _core.Queue)
        else range(*ring.span()[:2])
    )
    for start in span[::_SLOTS_AT_ONCE]:
        yield np.arange(start, min(start + _SLOTS_AT_ONCE, span.stop))


def _read(ring: Ring, plan: Plan, slots: Ids) -> Arrays:
    """The rows that are there now. A queue's slots also keep those that it has delivered."""
    arrays = ring.read(plan, slots, any_lap=True)
    if isinstance(ring.core, _core.Queue):
        arrays.ids[arrays.ids < ring.core.first()] = -1
    return arrays.found()


def _are_openings(ring: Ring, rows: Arrays) -> Array:
    """Such a row has only an episode's first frame, and is no step."""
    uncounted: Array = rows.outputs[0] & _core.COUNTED == 0
    return uncounted & isinstance(ring.layout, StepLayout)


class _FieldSurvey:
    def __init__(self, ring: Ring, path: Path) -> None:
        self._ring, self._column = ring, ring.layout.columns[path]
        column, self._is_text = self._column, self._column.dtype.kind in "SU"
        self._store = ring.layout.in_store.index(path) if column.in_store else None
        self._in_every_row = path[0] == "obs"
        self._numbers, self._lengths, self._bytes = Tally(), Tally(), 0
        self._values = Plan.of_columns({"stamp": STAMP, "value": column})
        lengths = {"lengths": column.lengths} if column.is_variable else {}
        self._places = Plan.of_columns({"stamp": STAMP, "reference": column.reference, **lengths})

    def add(self, slots: Ids) -> None:
        if self._store is None:
            self._add_values(slots, np.full(len(slots), self._values.position_bytes))
            return
        sizes = np.full(len(slots), self._places.position_bytes)
        for part in cut_by_size(slots, sizes, _BYTES_AT_ONCE):
            _, references, *lengths = (places := self._read(self._places, part)).outputs
            self._bytes += self._ring.core.stored_bytes(self._store, references)
            sizes = np.full(len(references), self._values.position_bytes)
            for each in lengths:
                self._lengths.add(each)
                item_bytes = self._column.nbytes // self._column.stored.itemsize * 8
                sizes += each.sum(tuple(range(1, each.ndim))) * item_bytes
            if not self._is_text:
                self._add_values(places.ids, sizes)

    def _add_values(self, slots: Ids, sizes: Array) -> None:
        for part in cut_by_size(slots, sizes, _BYTES_AT_ONCE):
            _, values = self._read(self._values, part).outputs
            self._numbers.add(values.values if self._column.is_variable else values)
            self._bytes += 0 if self._column.in_store else len(values) * self._column.nbytes

    def _read(self, plan: Plan, slots: Ids) -> Arrays:
        arrays = _read(self._ring, plan, slots)
        if not self._in_every_row:
            arrays.ids[_are_openings(self._ring, arrays)] = -1
        return arrays.found()

    def figures(self) -> dict[str, Any]:
        figures = ({} if self._is_text else self._numbers.figures()) | {"bytes": self._bytes}
        return figures | ({"length": self._lengths.figures()} if self._column.is_variable else {})


class _PrioritySurvey:
    def __init__(self, ring: Ring) -> None:
        self._ring, self._priorities, self._mass, self._squares = ring, Tally(), 0.0, 0.0

    def add(self, ids: Ids) -> None:
        if alpha := self._ring.layout.alpha:
            masses = masses_of(self._ring.core.leaf_values(ids))
            masses = masses[self._ring.core.occupants(ids) == ids]
            self._priorities.add(priorities_from(masses, alpha, self._ring.layout.eps))
            self._mass += float(masses.sum())
            self._squares += float(np.square(masses).sum())

    def figures(self) -> dict[str, Any]:
        effective = self._mass**2 / self._squares if self._squares else 0.0
        return self._priorities.figures() | {"effective_rows": effective}
