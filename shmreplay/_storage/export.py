"""Copying rows from a ring into blocks, for checkpoints and logs."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core
from .._ring.layout import Column, length_in
from .._ring.plan import Plan
from .._ring.priorities import LeafValues, masses_of
from .._ring.ring import Ring
from .._ring.steps import STEP_HEAD, StepLayout
from .._values.types import Ids
from . import blocks
from .blocks import Block


def _as_stored(column: Column) -> Column:
    if column.images:
        return dataclasses.replace(column, images=None, dtype=np.dtype(bytes))
    return column if column.dtype.kind in "SU" else dataclasses.replace(column, dtype=column.stored)


class BlockReader:
    def __init__(self, ring: Ring) -> None:
        self._ring, self._core, self._layout = ring, ring.core, ring.layout
        as_stored = map(_as_stored, self._layout.columns.values())
        self._fixed_bytes = blocks.row_bytes(ring.layout)
        self._head = STEP_HEAD if isinstance(ring.layout, StepLayout) else {}
        self._plan = Plan.of_columns({"fields": tuple(as_stored), **self._head})
        any_length = [c.reference for c in self._layout.columns.values() if c.lengths]
        self._references = Plan.of_columns({"all": tuple(any_length)}) if any_length else None

    def row_bytes(self) -> int:
        """In a file. Values of any length count as those that are stored now do on average."""
        span, (grown, unused, _) = self._ring.span(), self._core.store_totals()
        variable = 0 if self._plan.is_direct else grown - unused
        return self._fixed_bytes + max(0, variable) // max(1, span.end - span.first)

    def block_rows(self) -> int:
        return max(1, blocks.BLOCK_BYTES // self.row_bytes())

    def in_blocks(self, ids: Ids) -> list[Ids]:
        """Cuts up to `block_rows` ids further, where their slots' values are above the average."""
        if self._references is None:
            return [ids]
        arrays = self._ring.read(self._references, ids, any_lap=True)
        sizes = np.sum([length_in(words) for words in arrays.outputs], 0)
        return blocks.cut_by_size(ids, np.where(arrays.ids >= 0, sizes, 0), 2 * blocks.BLOCK_BYTES)

    def read(self, ids: Ids, *, any_lap: bool = False) -> Block:
        """Those of these rows that are stored; with `any_lap`, whatever their slots hold."""
        # Leaves first: a row that is still there afterwards was there for its leaf too.
        leaf_values = None if self._layout.alpha is None else self._core.leaf_values(ids)
        arrays = self._ring.read(self._plan, ids, any_lap=any_lap)
        found = arrays.found()
        row = self._plan.nest(found.outputs)
        block = Block(list(row["fields"]), {"id": found.ids})
        if leaf_values is not None:
            leaf_values[arrays.ids != ids] = 0
            self._note_priorities(block, leaf_values[arrays.ids >= 0])
        if self._head:
            self._note_head(block, row)
        return block

    def _note_priorities(self, block: Block, values: LeafValues) -> None:
        if not values.all():  # committed meanwhile, or deferred: these get the default
            values = np.where(values, values, self._core.leaf_values(block.notes["id"]))
            values[values == 0] = self._core.default_leaf_value()
        block.notes["mass"] = masses_of(values).astype(np.float32)
        block.notes["given"] = values >= _core.GIVEN

    def _note_head(self, block: Block, head: dict[str, Any]) -> None:
        opening = head["stamp"] & _core.COUNTED == 0
        block.notes |= {
            "writer": head["writer"],
            "previous": head["previous"],
            "index": np.where(opening, -1, head["index"].astype(np.int64)),
            "last": head["next"] == _core.LINK_CUT,
        }
        for (path, column), array in zip(self._layout.columns.items(), block.fields, strict=True):
            if path[0] != "obs" and not column.lengths:
                array[opening] = 0  # it was never written

    def lead_in(self, block: Block, start: int) -> Iterator[Block]:
        """An episode that began before id `start` needs its last observation, as no step."""
        for _ in range(self._layout.frame_stack if self._head else 0):
            previous = block.notes["previous"]
            earlier = previous[(previous >= 0) & (previous < start)]
            if not len(earlier):
                return
            block = self.read(earlier)
            block.notes["index"][:] = -1
            yield block
