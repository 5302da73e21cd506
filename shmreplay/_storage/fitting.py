"""`load`'s `compress=`, and knowing in time whether a file's rows will fit."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._arguments import brief
from .._ring.layout import Column, RingLayout
from .._shm.names import Place
from .._shm.room import FULL
from .._values.field import Field
from .._values.nesting import Path, path_in
from .._values.ragged import bytes_in, is_text
from .._values.schema import Schema, label
from .blocks import BLOCK_BYTES, Block
from .formats import RowFile

_LEAST_SIDE = 32  # a smaller array, such as a grid of symbols, is not taken for an image
_BLOCKS_TRIED = 8


def _is_image(shape: tuple[Any, ...], dtype: np.dtype[Any], codec: Any) -> bool:
    """Some writers keep RGB as floats from 0 to 255, which JPEG needs as bytes."""
    if None in shape or len(shape) < 2:
        return False
    has_channels_last = shape[-1] in (1, 3)
    sides = shape[-3:-1] if has_channels_last else shape[-2:]
    if dtype.kind == "f":
        return codec == "jpeg" and len(sides) == 2 and min(sides) >= _LEAST_SIDE and shape[-1] == 3
    return dtype == np.uint8 and len(sides) == 2 and min(sides) >= _LEAST_SIDE


def compressed(layout: RingLayout, compress: Any, quality: Any) -> RingLayout:
    """`compress` is a codec for every image, or a dict from paths to codecs."""
    fields, codecs = layout.row_schema().fields, dict[Path, Any]()
    if isinstance(compress, Mapping):
        for key, codec in compress.items():
            start = path_in(layout.schema.structure, key, "compress")
            codecs |= {path: codec for path in fields if path[: len(start)] == start}
    elif compress in ("jpeg", "lz4"):
        codecs = {p: compress for p, f in fields.items() if _is_image(f.shape, f.dtype, compress)}
        if not codecs:
            raise ValueError(
                f"compress: no field is an image of {_LEAST_SIDE} pixels a side or more; name the "
                f"fields, as in compress={{'obs': {compress!r}}}"
            )
    elif compress is not None:
        raise ValueError(f"compress: expected 'jpeg', 'lz4' or a dict, got {brief(compress)}")
    if quality is not None and "jpeg" not in codecs.values():
        raise ValueError("quality: only compress='jpeg' has one")

    def changed(path: Path, field: Field) -> Field:
        if path not in codecs:
            return field
        try:
            if codecs[path] == "jpeg":
                kept = field.quality if quality is None else quality
                return Field(field.shape, "uint8", compress="jpeg", quality=kept)
            return dataclasses.replace(field, compress=codecs[path], ratio=None, quality=None)
        except ValueError as error:
            raise ValueError(f"{label(path)}: {error}") from None

    return type(layout)(Schema(layout.schema.tree(changed)), **layout.options())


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
        block = source.read(int(number))
        for path, entry in zip(source.layout.columns, block.fields, strict=True):
            nbytes += _packed_bytes(entry, growing[path]) if path in growing else 0
        seen += len(block)
    return nbytes * rows // max(1, seen)


def _packed_bytes(rows: Any, column: Column) -> int:
    import lz4.block

    if rows.dtype.hasobject:
        return sum(map(len, rows.flat))
    stored = np.ascontiguousarray(rows, column.stored)
    if column.images:
        return sum(map(len, column.images.encode(stored).flat))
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
            "camera images, compress='lz4' for drawn ones, frame_stack= for stacks, keys= for "
            "only some arrays, capacity= for only the newest rows, or path= for a file on disk",
        ) from None
