"""Rows as files hold them: blocks of equally long arrays, the fields and then some notes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _core
from .._ring.layout import Column, RingLayout
from .._ring.steps import StepLayout
from .._values.field import Field, around_the_length, stored_dtype
from .._values.ragged import Ragged, bytes_in, is_text, join, texts_in
from .._values.schema import label
from .._values.types import Array, Ids, Spec

BLOCK_BYTES = 2 << 20
MAX_ID = 2**60


def note_types(layout: RingLayout) -> dict[str, str]:
    notes = {"id": "int64"}
    if layout.alpha is not None:
        notes |= {"mass": "float32", "given": "bool"}
    if isinstance(layout, StepLayout):
        notes |= {"writer": "int64", "previous": "int64", "index": "int64", "last": "bool"}
    return notes


def _fields_in_a_file(layout: RingLayout) -> list[Field]:
    """A frame in place of a stack, and bytes in place of a JPEG's image."""
    pairs = zip(layout.row_schema().fields.values(), layout.columns.values(), strict=True)
    return [Field(c.images.leading, bytes) if c.images else field for field, c in pairs]


def array_specs(layout: RingLayout) -> list[Spec]:
    """The shape and dtype of one row of each array. A field of any length has its lengths there."""
    fields = [
        (around_the_length(f.shape)[0], np.dtype(np.int64))
        if f.is_variable
        else (f.shape, stored_dtype(f))
        for f in _fields_in_a_file(layout)
    ]
    return fields + [((), np.dtype(dtype)) for dtype in note_types(layout).values()]


def value_specs(layout: RingLayout) -> dict[int, Spec]:
    """By its place, for each field of any length: one item of the array that has its values."""
    fields = enumerate(_fields_in_a_file(layout))
    return {i: (around_the_length(f.shape)[1], stored_dtype(f)) for i, f in fields if f.is_variable}


def spec_bytes(spec: Spec) -> int:
    return math.prod(spec[0]) * spec[1].itemsize


def row_bytes(layout: RingLayout) -> int:
    """But for values of any length."""
    return sum(map(spec_bytes, array_specs(layout)))


def block_rows(layout: RingLayout) -> int:
    return max(1, BLOCK_BYTES // row_bytes(layout))


def cut_by_size(ids: Ids, sizes: Array, most: int) -> list[Ids]:
    """Into parts of about so many bytes. Each has at least one row."""
    before = (np.cumsum(sizes) - sizes) // most
    return np.split(ids, np.flatnonzero(np.diff(before)) + 1)


def items_in(lengths: Array, item: Spec) -> int:
    """For a file's lengths, whatever they claim."""
    most = _core.LONGEST_VALUE // spec_bytes(item)
    if ((lengths < 0) | (lengths > most)).any() or (
        lengths.sum(tuple(range(1, lengths.ndim))) > most
    ).any():
        raise ValueError("a length is negative, or above the limit")
    return int(lengths.sum())


def _entry_of(name: str, column: Column, lengths: Array, values: Array) -> Any:
    if items_in(lengths, (values.shape[1:], values.dtype)) != len(values):
        raise ValueError(f"the lengths of {name} do not add up")
    ragged = Ragged(values, lengths=lengths)
    if column.images:
        return column.images.checked(texts_in(ragged, np.dtype(bytes)), name, by_header=True)
    try:
        return texts_in(ragged, column.dtype) if column.dtype.kind in "SU" else ragged
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not valid Unicode") from None


@dataclass
class Block:
    """A dataset may give a field of images as `Picture`s, which are decoded on the way in."""

    fields: list[Any]
    notes: dict[str, Array]

    @staticmethod
    def of(layout: RingLayout, arrays: list[Array]) -> "Block":
        """The reverse of `arrays`. Raises `ValueError` for values that cannot be."""
        rest = iter(arrays)
        fields = [next(rest) for _ in layout.schema.fields]
        notes = {note: next(rest) for note in note_types(layout)}
        for i, (path, column) in enumerate(layout.columns.items()):
            if column.lengths:
                fields[i] = _entry_of(label(path), column, fields[i], next(rest))
        return Block(fields, notes)

    @staticmethod
    def join(blocks: list["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        fields = [join(*parts) for parts in zip(*(b.fields for b in blocks), strict=True)]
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
        """As a file has them: those of `array_specs`, and then those of `value_specs`."""
        fields: list[Any] = [bytes_in(e) if is_text(e) else e for e in self.fields]
        arrays = [entry.lengths if type(entry) is Ragged else entry for entry in fields]
        values = [entry.values for entry in fields if isinstance(entry, Ragged)]
        return [*arrays, *self.notes.values(), *values]

    def bytes_of_any_length(self) -> int:
        """About those of its values that have lengths of their own."""
        texts = (sum(map(len, entry.flat)) for entry in self.fields if is_text(entry))
        return sum(texts) + sum(e.values.nbytes for e in self.fields if type(e) is Ragged)

    def steps(self) -> Array:
        """Which rows count in a buffer's length."""
        return self.notes["index"] >= 0 if "index" in self.notes else np.ones(len(self), bool)


def reblock(blocks: Iterator[Block], rows: int, *, or_fewer: bool = False) -> Iterator[Block]:
    """The same rows, in blocks of this size but for the last; `or_fewer`, if values are large."""
    waiting: list[Block] = []
    count = nbytes = 0
    for block in blocks:
        while count + len(block) >= rows:
            yield Block.join([*waiting, block[: rows - count]])
            block, waiting, count, nbytes = block[rows - count :], [], 0, 0
        if len(block):
            waiting.append(block)
            count += len(block)
            if or_fewer and (nbytes := nbytes + block.bytes_of_any_length()) >= BLOCK_BYTES:
                yield Block.join(waiting)
                waiting, count, nbytes = [], 0, 0
    if waiting:
        yield Block.join(waiting)
