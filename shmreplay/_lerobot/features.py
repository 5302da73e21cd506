"""`Feature`: what LeRobot calls each of a buffer's fields, and how it keeps it."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._datasets.formats.lerobot.dataset import BOOKKEEPING, OUTCOMES
from .._values.field import Field
from .._values.images import channels_of, has_colour, height_axis, is_image
from .._values.nesting import Path
from .._values.schema import Schema, label
from .._values.types import Array

_MOST_AXES = 5
_IN_OTHER_FEATURES = ("terminated", "truncated", "task", *BOOKKEEPING)


class Feature(NamedTuple):
    name: str
    kind: str  # "video", "image", "string", or a dtype
    shape: tuple[int, ...]  # an image's has its channels last
    path: Path = ()  # of its field, unless it is made up here
    is_depth: bool = False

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
        names = ["height", "width", "channels"] if self.is_picture else None
        details = {"info": {"is_depth_map": self.is_depth}} if self.is_picture else {}
        return {"dtype": self.kind, "shape": self.shape, "names": names, **details}


MADE_UP = [
    *(Feature(OUTCOMES[role], "bool", (1,)) for role in ("done", "truncated")),
    *(Feature(name, "float32" if name == "timestamp" else "int64", (1,)) for name in BOOKKEEPING),
]


def features_of(schema: Schema, *, keeps_times: bool) -> list[Feature]:
    """Those that come from fields. `keeps_times` is for an extra that is called "timestamp"."""
    features = {feature.name: feature for feature in MADE_UP}
    for path, field in schema.fields.items():
        is_kept = keeps_times and path == ("timestamp",)
        if path[0] == "task" and (len(path) > 1 or field.shape or field.dtype.kind != "U"):
            is_kept = True
        if is_kept or len(path) > 1 or path[0] not in _IN_OTHER_FEATURES:
            feature = _unnamed(path, field)
            name = _name(path, feature) + "_" * (is_kept and len(path) == 1)
            if "/" in name or not name.isprintable() or len(name.encode()) > 200:
                raise ValueError(f"{label(path)}: LeRobot takes a short name, with no slash")
            if name in features:
                raise ValueError(f"{label(path)}: another feature is {name!r} already; rename one")
            features[name] = feature._replace(name=name)
    return [feature for feature in features.values() if feature.path]


def _unnamed(path: Path, field: Field) -> Feature:
    shape: Any = field.shape
    if field.dtype.kind == "U" and not shape:
        return Feature("", "string", (1,), path)
    if field.is_variable or len(shape) > _MOST_AXES or not math.prod(shape):
        raise TypeError(
            f"{label(path)}: LeRobot takes a str, or numbers of a fixed shape with up to "
            f"{_MOST_AXES} axes, and not {field}; leave it out with fields="
        )
    if (is_image(path, field) or field.compress == "jpeg") and len(shape) <= 3:
        axis, channels = height_axis(shape) or 0, channels_of(shape) or 1
        picture = *shape[axis : axis + 2], channels
        if field.dtype == np.uint8 and channels in (1, 3):
            return Feature("", "video" if has_colour(path, field) else "image", picture, path)
        if field.dtype in (np.uint16, np.float32) and channels == 1:
            return Feature("", "image", picture, path, is_depth=True)
    # LeRobot makes tensors of Python's numbers, and its tables lack these dtypes.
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
