"""Copying rows from a ring into blocks, for checkpoints and logs."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from .. import _core
from .._ring.layout import Column
from .._ring.plan import Plan
from .._ring.priorities import LeafValues, masses_of
from .._ring.read import RowReader
from .._ring.steps import STEP_HEAD, StepLayout
from .._values.field import stored_dtype
from .._values.types import Ids
from .blocks import Block


def block_reader(reader: RowReader) -> "BlockReader":
    episodes = isinstance(reader.ring.layout, StepLayout)
    return StepBlockReader(reader) if episodes else BlockReader(reader)


class BlockReader:
    _head: ClassVar[Mapping[str, Column]] = {}  # the words of a row's head that its notes need

    def __init__(self, reader: RowReader) -> None:
        self._reader, self._core, self._layout = reader, reader.ring.core, reader.ring.layout
        self._dtypes = [stored_dtype(field) for field in self._layout.schema.fields.values()]
        as_stored = [dataclasses.replace(c, dtype=c.stored) for c in self._layout.columns.values()]
        self._plan = Plan.of_columns({"fields": tuple(as_stored), **self._head})

    def read(self, ids: Ids, *, any_lap: bool = False) -> Block:
        """Those of these rows that are stored; with `any_lap`, whatever their slots hold."""
        # Leaves first: a row that is still there afterwards was there for its leaf too.
        leaf_values = None if self._layout.alpha is None else self._core.leaf_values(ids)
        arrays = self._reader.read(self._plan, ids, any_lap=any_lap)
        found = arrays.found()
        row = self._plan.nest(found.outputs)
        fields = [
            array.astype(dtype, copy=False)
            for array, dtype in zip(row["fields"], self._dtypes, strict=True)
        ]
        block = Block(fields, {"id": found.ids})
        if leaf_values is not None:
            leaf_values[arrays.ids != ids] = 0
            self._note_priorities(block, leaf_values[arrays.ids >= 0])
        self._note_head(block, row)
        return block

    def lead_in(self, block: Block, start: int) -> Iterator[Block]:
        """The rows before id `start` without which those in `block` would be of no use."""
        return iter(())

    def _note_priorities(self, block: Block, values: LeafValues) -> None:
        if not values.all():  # committed meanwhile, or deferred: these get the default
            values = np.where(values, values, self._core.leaf_values(block.notes["id"]))
            values[values == 0] = self._core.default_leaf_value()
        block.notes["mass"] = masses_of(values).astype(np.float32)
        block.notes["given"] = values >= _core.GIVEN

    def _note_head(self, block: Block, head: dict[str, Any]) -> None:
        """An independent row has nothing there but its id."""


class StepBlockReader(BlockReader):
    _head = STEP_HEAD

    def _note_head(self, block: Block, head: dict[str, Any]) -> None:
        opening = head["stamp"] & _core.COUNTED == 0
        block.notes |= {
            "writer": head["writer"],
            "previous": head["previous"],
            "index": np.where(opening, -1, head["index"].astype(np.int64)),
            "last": head["next"] == _core.LINK_CUT,
        }
        for path, array in zip(self._layout.columns, block.fields, strict=True):
            if path[0] != "obs":
                array[opening] = 0  # it was never written

    def lead_in(self, block: Block, start: int) -> Iterator[Block]:
        """An episode that began earlier needs its last observation, which counts as no step."""
        for _ in range(self._layout.frame_stack):
            previous = block.notes["previous"]
            earlier = previous[(previous >= 0) & (previous < start)]
            if not len(earlier):
                return
            block = self.read(earlier)
            block.notes["index"][:] = -1
            yield block
