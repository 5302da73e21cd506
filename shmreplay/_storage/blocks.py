"""Rows as files hold them: blocks of equally long arrays, the fields and then some notes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._ring.layout import RingLayout
from .._ring.steps import StepLayout
from .._values.field import stored_dtype
from .._values.types import Array, Spec

BLOCK_BYTES = 2 << 20
MAX_ID = 2**60


def note_types(layout: RingLayout) -> dict[str, str]:
    notes = {"id": "int64"}
    if layout.alpha is not None:
        notes |= {"mass": "float32", "given": "bool"}
    if isinstance(layout, StepLayout):
        notes |= {"writer": "int64", "previous": "int64", "index": "int64", "last": "bool"}
    return notes


def array_specs(layout: RingLayout) -> list[Spec]:
    """The shape and dtype of one row of each array."""
    fields = [(f.shape, stored_dtype(f)) for f in layout.row_schema().fields.values()]
    return fields + [((), np.dtype(dtype)) for dtype in note_types(layout).values()]


def row_bytes(layout: RingLayout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in array_specs(layout))


def block_rows(layout: RingLayout) -> int:
    return max(1, BLOCK_BYTES // row_bytes(layout))


@dataclass
class Block:
    fields: list[Array]
    notes: dict[str, Array]

    @staticmethod
    def of(layout: RingLayout, arrays: list[Array]) -> "Block":
        fields = len(layout.schema.fields)
        return Block(arrays[:fields], dict(zip(note_types(layout), arrays[fields:], strict=True)))

    @staticmethod
    def join(blocks: list["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        fields = [np.concatenate(parts) for parts in zip(*(b.fields for b in blocks), strict=True)]
        return Block(
            fields, {k: np.concatenate([b.notes[k] for b in blocks]) for k in blocks[0].notes}
        )

    def __len__(self) -> int:
        return len(self.notes["id"])

    def __getitem__(self, rows: Any) -> "Block":
        return Block([a[rows] for a in self.fields], {k: a[rows] for k, a in self.notes.items()})

    def by_id(self) -> "Block":
        ids = self.notes["id"]
        return self[np.argsort(ids, kind="stable")] if (ids[1:] < ids[:-1]).any() else self

    def arrays(self) -> list[Array]:
        return [*self.fields, *self.notes.values()]

    def steps(self) -> Array:
        """Which rows count in a buffer's length."""
        return self.notes["index"] >= 0 if "index" in self.notes else np.ones(len(self), bool)


def reblock(blocks: Iterator[Block], rows: int) -> Iterator[Block]:
    """The same rows, in blocks of this size but for the last."""
    waiting: list[Block] = []
    count = 0
    for block in blocks:
        while count + len(block) >= rows:
            yield Block.join([*waiting, block[: rows - count]])
            block, waiting, count = block[rows - count :], [], 0
        if len(block):
            waiting.append(block)
            count += len(block)
    if waiting:
        yield Block.join(waiting)
