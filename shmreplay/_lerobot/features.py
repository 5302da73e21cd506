"""`Feature`: what LeRobot calls each of a buffer's fields, and how it keeps it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arguments import brief, suggestion, warn_the_caller
from .._datasets.formats.lerobot.dataset import BOOKKEEPING, OUTCOMES
from .._ring.layout import RingLayout
from .._values.field import Field
from .._values.images import channels_of, has_colour, height_axis, is_image
from .._values.nesting import Path
from .._values.schema import label
from .._values.types import Array

_MOST_AXES = 5
_IN_OTHER_FEATURES = ("terminated", "truncated", "task", *BOOKKEEPING)


class Feature(NamedTuple):
    name: str
    kind: str  # "video", "image", "string", or a dtype
    shape: tuple[int, ...]  # an image's has its channels last
    path: Path = ()  # of its field, unless it is made up here
    is_depth: bool = False
    unit: str | None = None  # of depth, where it is known
    names: tuple[str, ...] | None = None  # of its numbers

    @property
    def is_picture(self) -> bool:
        return self.kind in ("video", "image")

    def rows(self, values: Array) -> Array:
        """From its field's."""
        if self.is_picture and values.ndim == 4 and values.shape[1:] != self.shape:
            values = np.moveaxis(values, 1, -1)
        if not (self.is_picture or self.kind == "string"):
            values = values.astype(self.kind, copy=False)
        return values.reshape(-1, *self.shape)

    def described(self) -> dict[str, Any]:
        """For `meta/info.json`."""
        described = {"dtype": self.kind, "shape": self.shape, "names": self.names}
        if not self.is_picture:
            return described
        details = {"is_depth_map": self.is_depth} | ({"depth_unit": self.unit} if self.unit else {})
        return described | {"names": ["height", "width", "channels"], "info": details}


ENDINGS = [Feature(OUTCOMES[role], "bool", (1,)) for role in ("done", "truncated")]
COUNTERS = [Feature(n, "float32" if n == "timestamp" else "int64", (1,)) for n in BOOKKEEPING]


def features_of(
    fields: dict[Path, Field], layout: RingLayout, *, keeps_times: bool, lossless: bool
) -> list[Feature]:
    """Those that come from these fields. `keeps_times` is for an extra called "timestamp"."""
    features, no_cameras = {feature.name: feature for feature in ENDINGS + COUNTERS}, []
    for path, field in fields.items():
        is_kept = keeps_times and path == ("timestamp",)
        if path[0] == "task" and (len(path) > 1 or field.shape or field.dtype.kind != "U"):
            is_kept = True
        if not is_kept and len(path) == 1 and path[0] in _IN_OTHER_FEATURES:
            continue
        picture = _picture(path, field, lossless) if layout.frames(path) == 1 else None
        feature = picture or _plain(path, field)
        name = _name(path, feature) + "_" * (is_kept and len(path) == 1)
        if "/" in name or not name.isprintable() or len(name.encode()) > 200:
            raise ValueError(f"{label(path)}: LeRobot takes a short name, with no slash")
        if name in features:
            raise ValueError(f"{label(path)}: another feature is {name!r} already; rename one")
        features[name] = feature._replace(name=name)
        no_cameras += [repr(name)] * (not picture and is_image(path, field))
    if no_cameras:
        warn_the_caller(
            f"LeRobot will take {', '.join(no_cameras)} for plain numbers: a camera is one image "
            "of uint8, with 1 or 3 channels, or one depth map of uint16 or float32"
        )
    return [feature for feature in features.values() if feature.path]


def with_names(features: list[Feature], names: Any) -> list[Feature]:
    """`names` leads from a feature's name to one for each of its numbers."""
    if not isinstance(names, Mapping):
        raise TypeError(f"names: expected a dict such as {{'action': [...]}}, got {brief(names)}")
    named = {feature.name: feature for feature in features}
    for key, given in names.items():
        if key not in named:
            raise ValueError(f"names: no feature is {brief(key)}; {suggestion(key, named)}")
        is_text = isinstance(given, list | tuple) and all(isinstance(n, str) for n in given)
        if not is_text or (len(given),) != named[key].shape:
            raise ValueError(
                f"names: expected a str for each number of {key!r}, whose shape is "
                f"{named[key].shape}, got {brief(given)}"
            )
        named[key] = named[key]._replace(names=tuple(given))
    return list(named.values())


def _picture(path: Path, field: Field, lossless: bool) -> Feature | None:
    shape: Any = field.shape
    if not (is_image(path, field) or field.compress == "jpeg") or len(shape) > 3:
        return None
    axis, channels = height_axis(shape) or 0, channels_of(shape) or 1
    size = *shape[axis : axis + 2], channels
    if field.dtype == np.uint8 and channels in (1, 3):
        return Feature(
            "", "video" if has_colour(path, field) and not lossless else "image", size, path
        )
    if field.dtype in (np.uint16, np.float32) and channels == 1:
        unit = "mm" if field.dtype == np.uint16 else None  # as LeRobot takes whole numbers to be
        return Feature("", "image", size, path, is_depth=True, unit=unit)
    return None


def _plain(path: Path, field: Field) -> Feature:
    shape: Any = field.shape
    if field.dtype.kind == "U" and not shape:
        return Feature("", "string", (1,), path)
    if field.is_variable or len(shape) > _MOST_AXES or not math.prod(shape):
        raise TypeError(
            f"{label(path)}: LeRobot takes a str, or numbers of a fixed shape with up to "
            f"{_MOST_AXES} axes, and not {field}; leave it out with fields="
        )
    # LeRobot's tables lack these two dtypes, and float32 holds them exactly.
    kind = "float32" if field.dtype.name in ("float16", "bfloat16") else field.dtype.name
    return Feature("", kind, shape or (1,), path)


def _name(path: Path, feature: Feature) -> str:
    """A name that is LeRobot's already stays as it is."""
    top, inner = path[0], ".".join(map(str, path[1:]))
    if top == "obs" and feature.is_picture and inner.partition(".")[0] != "observation":
        return f"observation.images.{inner.removeprefix('images.') or 'camera'}"
    if top == "obs":
        is_named = inner.partition(".")[0] == "observation"
        return inner if is_named else f"observation.{inner or 'state'}"
    if top == "action" and inner.partition(".")[0] == "action":
        return inner
    return OUTCOMES["reward"] if top == "reward" else ".".join(map(str, path))
