"""Arrays whose rows are JPEG files: as bytes, as lists of any length, or padded with zeros."""

import dataclasses

import numpy as np

from ..._values.jpeg import START, size_of
from ..._values.types import Array
from ..arrays import JPEG, Entry
from ..names import Keys
from ..part import Part
from ..report import Report, some

_SHORTEST = 100  # bytes


def with_jpegs(parts: list[Part], keys: Keys, report: Report) -> list[Part]:
    """An array is a column of images if it begins with a JPEG in every part."""
    filled = [part for part in parts if any(entry.rows for entry in part.entries.values())]
    if not filled or keys.settings.get("jpegs") == "bytes":
        return parts
    shapes = {name: _first_image(filled[0], name) for name in filled[0].entries if keys.wants(name)}
    for part in filled[1:]:
        shapes = {
            n: shape for n, shape in shapes.items() if shape and shape == _first_image(part, n)
        }
    if not (images := {name: shape for name, shape in shapes.items() if shape}):
        return parts
    report.remark(
        f"the JPEGs in {some(images)} are read as RGB; if OpenCV was given RGB to encode, as by "
        "ALOHA and RoboTwin, their red and blue are swapped"
    )
    return [_with_images(part, images) for part in parts]


def _may_hold_files(entry: Entry) -> bool:
    if entry.dtype.metadata and entry.dtype.metadata.get("vlen") == np.uint8:
        return len(entry.shape) == 1
    if entry.problem:
        return False
    if entry.dtype == np.uint8:
        return len(entry.shape) == 2 and entry.shape[1] >= _SHORTEST
    return entry.dtype.kind == "S" and len(entry.shape) == 1


def _first_image(part: Part, name: str) -> tuple[int, ...] | None:
    entry = part.entries.get(name)
    if not (entry and entry.rows and _may_hold_files(entry)):
        return None
    return shape_of(_files_in(part.read(name, 0, 1))[0])


def shape_of(data: bytes) -> tuple[int, ...] | None:
    """Of its image, if it is a JPEG."""
    if not data.startswith(START):
        return None
    try:
        height, width, colours = size_of(data)
    except ValueError:
        return None
    return height, width, 1 if colours == "Gray" else 3


def _files_in(rows: Array) -> Array:
    return np.fromiter((bytes(row).rstrip(b"\0") for row in rows), object, len(rows))


def _with_images(part: Part, shapes: dict[str, tuple[int, ...]]) -> Part:
    def read(name: str, start: int, stop: int) -> Array:
        rows = part.read(name, start, stop)
        return _files_in(rows) if name in shapes else rows

    images = {
        name: Entry((entry.rows, *shapes[name]), np.dtype(np.uint8), encoding=JPEG)
        for name, entry in part.entries.items()
        if name in shapes
    }
    return dataclasses.replace(part, entries=part.entries | images, read=read)
