"""Rows as files hold them: blocks of equally long arrays, the fields and then some notes."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _core, _priorities
from .._errors import FormatError
from .._field import stored_dtype
from .._layout import STAMP, Column, RingLayout
from .._recipe import IDS, Output, Recipe
from .._sampler import Sampler, survivors
from .._scan import Ids
from .._segment import parse_description
from .._values import Array

BLOCK_BYTES = 2 << 20
MAX_ID = 2**60
_HEADS = {
    "stamp": STAMP,
    "previous": Column.word(_core.PREVIOUS_AT),
    "next": Column.word(_core.NEXT_AT),
    "writer": Column.word(_core.WRITER_AT),
    "index": Column.word(_core.INDEX_AT, "uint32"),
}

Spec = tuple[tuple[int, ...], np.dtype[Any]]


def note_types(layout: RingLayout) -> dict[str, str]:
    notes = {"id": "int64"}
    if layout.alpha is not None:
        notes |= {"mass": "float32", "given": "bool"}
    if layout.episodes:
        notes |= {"writer": "int64", "previous": "int64", "index": "int64", "last": "bool"}
    return notes


def specs(layout: RingLayout) -> list[Spec]:
    """The shape and dtype of one row of each array."""
    fields = [(f.shape, stored_dtype(f)) for f in layout.row_schema().leaves.values()]
    return fields + [((), np.dtype(dtype)) for dtype in note_types(layout).values()]


def row_bytes(layout: RingLayout) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs(layout))


def block_rows(layout: RingLayout) -> int:
    return max(1, BLOCK_BYTES // row_bytes(layout))


@dataclass
class Block:
    fields: list[Array]
    notes: dict[str, Array]

    @staticmethod
    def of(layout: RingLayout, arrays: list[Array]) -> "Block":
        fields = len(layout.schema.leaves)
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


def checksum(*parts: Array | bytes) -> int:
    import xxhash

    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part if isinstance(part, bytes) else part.reshape(-1).view(np.uint8).data)
    return digest.intdigest()


def layout_in(description: str | bytes, what: str) -> RingLayout:
    parsers = dict.fromkeys(("ReplayBuffer", "TrajectoryBuffer"), RingLayout.parse)
    layout = parse_description(description, _core.LAYOUT_VERSION, parsers, what)
    assert isinstance(layout, RingLayout)
    return layout


def require_version(found: Any, known: int, what: str) -> None:
    if isinstance(found, int | np.integer) and found > known:
        raise FormatError(
            f"{what} has format version {found}, from a newer shmreplay; upgrade to read it"
        )
    if not isinstance(found, int | np.integer) or found < 1:
        raise FormatError(f"{what} is damaged: it has no valid format version")


class Source:
    """A file of rows. Block i holds rows `bounds[i]` to `bounds[i + 1]`."""

    what: str
    layout: RingLayout
    bounds: Ids
    counts: tuple[int, int] | None = None  # rows added and sampled, if the file remembers them
    sized = False  # whether the layout's capacity was chosen for these rows

    def read(self, block: int) -> Block:
        """Verified, where the format has checksums."""
        raise NotImplementedError

    def ids(self, block: int) -> Ids:
        """Quicker than `read`, and perhaps not verified."""
        return np.arange(self.bounds[block], self.bounds[block + 1])


class Reader:
    """Copies rows from a ring into blocks."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._layout = sampler, sampler.layout
        self._dtypes = [dtype for _, dtype in specs(self._layout)]
        columns = [
            Column(c.offset, c.shape, c.stored, c.stored, c.packed)
            for c in self._layout.columns.values()
        ]
        outputs = {"fields": tuple(Output(_core.FIRST, column) for column in columns)}
        heads = {name: Output(_core.FIRST, column) for name, column in _HEADS.items()}
        self._recipe = Recipe({**outputs, **(heads if self._layout.episodes else {})})

    def read(self, ids: Ids, *, any_lap: bool = False) -> Block:
        """Those of these rows that are stored; with `any_lap`, whatever their slots hold."""
        ring, prioritized = self._sampler.ring, self._layout.alpha is not None
        # Leaves first: a row that is still there afterwards was there for its leaf too.
        leaves = [ring.leaf_values(ids)] if prioritized else []
        arrays = self._sampler.read(self._recipe, ids, any_lap)
        leaves = [values * (arrays[IDS] == ids) for values in leaves]
        arrays = survivors(arrays[:IDS] + leaves + arrays[IDS:])
        row = self._recipe.nest(arrays)
        fields = [
            a.astype(dtype, copy=False)
            for a, dtype in zip(row["fields"], self._dtypes, strict=False)
        ]
        notes = {"id": arrays[IDS]}
        if prioritized:
            values = arrays[IDS - 1]
            if not values.all():  # committed meanwhile, or deferred: these get the default
                values = np.where(values, values, ring.leaf_values(notes["id"]))
                values[values == 0] = ring.default_leaf_value()
            notes |= {
                "mass": _priorities.masses(values).astype(np.float32),
                "given": values >= _core.GIVEN,
            }
        if self._layout.episodes:
            opening = row["stamp"] & _core.COUNTED == 0
            notes |= {"writer": row["writer"], "previous": row["previous"]}
            notes |= {
                "index": np.where(opening, -1, row["index"].astype(np.int64)),
                "last": row["next"] == _core.LINK_CUT,
            }
            for path, array in zip(self._layout.columns, fields, strict=True):
                if path[0] != "obs":
                    array[opening] = 0  # it was never written
        return Block(fields, notes)


@contextlib.contextmanager
def progress_bar(shown: bool, title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the rows just done."""
    if not shown:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(title, total=total)
        yield lambda rows: progress.advance(task, rows)
