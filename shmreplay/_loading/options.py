"""`compress=` and `resize=`: from a file's fields to those that are wanted."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arguments import brief, integer
from .._ring.layout import RingLayout
from .._values.field import Field
from .._values.images import LEAST_SIDE, has_colour, height_axis, is_image
from .._values.nesting import Path, path_in
from .._values.schema import Schema, label

Sizes = Sequence[int] | Mapping[Any, Sequence[int]]
_LONGEST_SIDE = 16_384


def compressed(layout: RingLayout, compress: Any, quality: Any) -> RingLayout:
    """`compress` is a codec for every image that it suits, or a dict from paths to codecs."""
    fields, codecs = layout.row_schema().fields, dict[Path, Any]()
    if isinstance(compress, Mapping):
        for key, codec in compress.items():
            codecs |= dict.fromkeys(_paths_under(layout, key, "compress"), codec)
    elif compress in ("jpeg", "lz4"):
        for path, field in fields.items():
            suits = has_colour(path, field) if compress == "jpeg" else field.dtype.kind != "f"
            codecs |= {path: compress} if suits and is_image(path, field) else {}
        if not codecs:
            raise _no_image(
                "compress", "a colour image" if compress == "jpeg" else "an image", compress
            )
    elif compress is not None:
        raise ValueError(f"compress: expected 'jpeg', 'lz4' or a dict, got {brief(compress)}")
    if quality is not None and "jpeg" not in codecs.values():
        raise ValueError("quality: only compress='jpeg' has one")

    def changed(field: Field, codec: Any) -> Field:
        if codec == "jpeg":
            kept = field.quality if quality is None else quality
            return Field(field.shape, "uint8", compress="jpeg", quality=kept)
        return dataclasses.replace(field, compress=codec, ratio=None, quality=None)

    return _with_changed(layout, codecs, changed)


def resized(layout: RingLayout, resize: Any) -> RingLayout:
    """`resize` is a height and a width for every image, or a dict from paths to those."""
    if resize is None or resize is False:
        return layout
    fields, sizes = layout.row_schema().fields, dict[Path, Any]()
    images = [path for path, field in fields.items() if is_image(path, field)]
    if isinstance(resize, Mapping):
        for key, size in resize.items():
            paths = _paths_under(layout, key, "resize")
            paths = [path for path in paths if path in images] or paths
            sizes |= dict.fromkeys(paths, _checked_size(size))
    elif not (sizes := dict.fromkeys(images, size := _checked_size(resize))):
        raise _no_image("resize", "an image", size)

    def changed(field: Field, size: tuple[int, int]) -> Field:
        if (axis := height_axis(field.shape)) is None or field.dtype.kind not in "biuf":
            raise ValueError(f"only an image can be resized, and this is {field}")
        return dataclasses.replace(
            field, shape=(*field.shape[:axis], *size, *field.shape[axis + 2 :])
        )

    return _with_changed(layout, sizes, changed)


def sizes_of(wanted: RingLayout, saved: RingLayout) -> dict[Path, Any]:
    """The `resize` with which a file's images fit a buffer's fields."""
    sizes = {}
    for path, field in saved.schema.fields.items():
        ours = wanted.schema.fields.get(path, field)
        axis = height_axis(field.shape)
        if axis is not None and ours.shape != field.shape and len(ours.shape) == len(field.shape):
            rest = [shape[:axis] + shape[axis + 2 :] for shape in (ours.shape, field.shape)]
            if rest[0] == rest[1] and (is_image(path, field) or is_image(path, ours)):
                sizes[path] = ours.shape[axis : axis + 2]
    return sizes


def _checked_size(size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list | np.ndarray) or np.ndim(size) != 1 or len(size) != 2:
        raise TypeError(
            f"resize: expected a height and a width, such as (224, 224), got {brief(size)}"
        )
    return integer("resize", size[0], 1, _LONGEST_SIDE), integer(
        "resize", size[1], 1, _LONGEST_SIDE
    )


def _paths_under(layout: RingLayout, key: Any, option: str) -> list[Path]:
    start = path_in(layout.schema.structure, key, option)
    return [path for path in layout.schema.fields if path[: len(start)] == start]


def _no_image(option: str, kind: str, value: Any) -> ValueError:
    return ValueError(
        f"{option}: no field is {kind} of {LEAST_SIDE} pixels a side or more; name the fields, as "
        f"in {option}={{'obs': {value!r}}}"
    )


def _with_changed(
    layout: RingLayout, values: dict[Path, Any], change: Callable[[Field, Any], Field]
) -> RingLayout:
    def changed(path: Path, field: Field) -> Field:
        try:
            return change(field, values[path]) if path in values else field
        except ValueError as error:
            raise ValueError(f"{label(path)}: {error}") from None

    return type(layout)(Schema(layout.schema.tree(changed)), **layout.options())
