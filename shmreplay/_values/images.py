"""Which fields are images, and resizing them."""

import re
from typing import Any, Protocol

import numpy as np

from .field import Field
from .nesting import Path
from .types import Array

LEAST_SIDE = 32  # a smaller array, such as a grid of symbols, is not taken for an image
_MOST_CHANNELS = 16
_NO_PHOTOGRAPH = re.compile(r"(?<![a-z])(depth|mask|seg|segmentation|label)s?(?![a-z])", re.I)


class Picture(Protocol):
    """An image that has yet to be decoded, which any thread may do."""

    def pixels(self) -> Array: ...


def height_axis(shape: tuple[Any, ...]) -> int | None:
    """The width's follows it. A last axis of up to 16 is channels."""
    if None in shape or len(shape) < 2 or 0 in shape:
        return None
    return len(shape) - (3 if len(shape) > 2 and shape[-1] <= _MOST_CHANNELS else 2)


def channels_of(shape: tuple[Any, ...]) -> int:
    """0 if it has no axis for them."""
    if len(shape) < 3:
        return 0
    return int(shape[-1] if height_axis(shape) == len(shape) - 3 else shape[-3])


def is_named_as_a_map(path: Path) -> bool:
    """Of depth or of labels, whose values must not be blended."""
    return any(_NO_PHOTOGRAPH.search(str(key)) for key in path)


def is_image(path: Path, field: Field) -> bool:
    """A large array of 8 or 16 bits. One of another dtype needs channels or a name to show it."""
    if (axis := height_axis(field.shape)) is None or field.dtype.kind not in "biuf":
        return False
    sides: Any = field.shape[axis : axis + 2]
    is_plain = field.dtype in (np.uint8, np.uint16) or channels_of(field.shape) in (1, 3)
    return min(sides) >= LEAST_SIDE and (is_plain or is_named_as_a_map(path))


def has_colour(path: Path, field: Field) -> bool:
    """Whether an image is RGB. Some writers keep that as floats."""
    is_light = field.dtype == np.uint8 or field.dtype.kind == "f"
    return is_light and channels_of(field.shape) == 3 and not is_named_as_a_map(path)


def resized_to(values: Array, shape: tuple[int, ...], axis: int, *, blend: bool) -> Array:
    """Rows of `shape`, whose height is at `axis`. Without `blend`, pixels take the nearest."""
    height, width = shape[axis : axis + 2]
    old = values.shape[axis + 1 : axis + 3]
    if not blend:
        rows, columns = (
            (2 * np.arange(n) + 1) * was // (2 * n)
            for n, was in zip((height, width), old, strict=True)
        )
        return np.asarray(values.take(rows, axis + 1).take(columns, axis + 2))
    import torch

    dtype = values.dtype if values.dtype in (np.uint8, np.float64) else np.float32
    images = np.require(values, dtype, ["C", "W"]).reshape(
        -1, *old, shape[-1] if axis + 2 < len(shape) else 1
    )
    result = torch.nn.functional.interpolate(
        torch.from_numpy(images).permute(0, 3, 1, 2),
        (height, width),
        mode="bilinear",
        antialias=True,
    )
    return result.permute(0, 2, 3, 1).numpy().astype(values.dtype, copy=False).reshape(-1, *shape)
