"""Knowing in time whether a file's rows will fit."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._ring.layout import Column, RingLayout
from .._shm.names import Place
from .._shm.room import FULL
from .._storage.blocks import BLOCK_BYTES, Block
from .._storage.formats import RowFile
from .._values.nesting import Path
from .._values.ragged import bytes_in, is_text
from .converting import Converter

_BLOCKS_TRIED = 8


def _fixed_and_growing(layout: RingLayout) -> dict[Path, Column]:
    pairs = zip(layout.columns.items(), layout.schema.fields.values(), strict=True)
    return {path: c for (path, c), f in pairs if f.compress and not (f.ratio or f.is_variable)}


def require_room_to_grow(place: Place, layout: RingLayout, source: RowFile, rows: int) -> None:
    """For compressed fields. If they would not fit raw, blocks from all over the file tell."""
    columns = _fixed_and_growing(layout).values()
    with contextlib.suppress(OSError):
        raw = sum(math.prod(c.value_shape) * c.stored.itemsize for c in columns)
        return place.require_room(rows * raw) if raw else None
    place.require_room(min(compressed_bytes(layout, source, rows), enough_for(source)))


def enough_for(source: RowFile) -> int:
    """The bytes of a store with which a load goes on, even if it must then evict rows.

    A run that filled its memory may need a little more to load its own checkpoint than it can get
    again. With nearly what it had it keeps the newest rows, as it did while it ran.
    """
    had = source.past.store_bytes if source.past else 0
    return had - had // 10 if had else sys.maxsize


def bytes_of_any_length(layout: RingLayout, source: RowFile, block: Block) -> int:
    """About the room that this block's values take in a store."""
    import lz4.block

    total = 0
    for path, entry in zip(source.layout.columns, block.fields, strict=True):
        if (field := layout.schema.fields[path]).is_variable:
            data = np.ascontiguousarray((bytes_in(entry) if is_text(entry) else entry).values)
            raw = data.reshape(-1).view(np.uint8)
            parts = (raw[at : at + BLOCK_BYTES] for at in range(0, len(raw), BLOCK_BYTES))
            total += sum(len(lz4.block.compress(p)) for p in parts) if field.compress else len(raw)
    return total


def compressed_bytes(layout: RingLayout, source: RowFile, rows: int) -> int:
    """An estimate for so many rows, of the compressed fields with a fixed shape and no ratio."""
    if not (rows and (growing := _fixed_and_growing(layout))):
        return 0
    seen = nbytes = 0
    for number in np.unique(np.linspace(0, len(source.bounds) - 2, _BLOCKS_TRIED, dtype=int)):
        block = Converter(source, layout).convert(source.read(int(number)))
        for path, entry in zip(source.layout.columns, block.fields, strict=True):
            nbytes += _packed_bytes(entry, growing[path]) if path in growing else 0
        seen += len(block)
    return nbytes * rows // max(1, seen)


def _packed_bytes(rows: Any, column: Column) -> int:
    import lz4.block

    if rows.dtype.hasobject:
        return sum(map(len, rows.flat))
    stored = np.ascontiguousarray(rows, column.stored)
    return sum(min(row.nbytes, len(lz4.block.compress(row.tobytes()))) for row in stored)


@contextlib.contextmanager
def naming_remedies(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in FULL:
            raise
        raise OSError(
            error.errno,
            f"{what} does not fit: {error.strerror}. load() can also take compress='jpeg' for "
            "camera images, compress='lz4' for drawn ones, resize= for smaller ones, frame_stack= "
            "for stacks, keys= for only some arrays, episodes= or capacity= for only some rows, "
            "or path= for a file on disk",
        ) from None
