"""Between a model's arrays and a slot's bytes, with no copy in between."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core
from .._values.tensors import is_tensor
from .._values.types import Array
from .layout import ArraySpec, Key, WeightsLayout, named
from .models import ModelState, memory_of

_BETWEEN_PINS = 16 << 20  # bytes


def _over(data: Array, spec: ArraySpec, like: Any) -> Any:
    """A tensor or an array, as `like` is, over these bytes."""
    shape, dtype = spec
    if is_tensor(like):
        torch = sys.modules["torch"]
        return torch.from_numpy(data).view(getattr(torch, dtype)).reshape(shape)
    if dtype == "bfloat16":
        import ml_dtypes

        return data.view(ml_dtypes.bfloat16).reshape(shape)
    return data.view(dtype).reshape(shape)


def _assign(target: Any, source: Any) -> None:
    if is_tensor(target):
        target.detach().copy_(source.detach())
    else:
        with np.errstate(over="ignore"):
            np.copyto(target, source, casting="unsafe")


def fill(state: ModelState, layout: WeightsLayout, data: Array) -> None:
    """After `require`."""
    for key, value in state.arrays.items():
        place = layout.places[key]
        if key in layout.ties or place.start == place.stop:
            continue
        if key not in state.cast and (memory := _core.bytes_of(value)) is not None:
            data[place] = memory
            continue
        _assign(stored := _over(data[place], layout.specs[key], value), value)
        if key in state.cast and (layout.specs[key][1] == "float16" or value.itemsize > 4):
            _require_in_range(key, stored, value, layout.specs[key][1])


def _require_in_range(key: Key, stored: Any, value: Any, dtype: str) -> None:
    if (became := (abs(stored) == np.inf).sum()) and became > int((abs(value) == np.inf).sum()):
        raise ValueError(f"array {named(key)} has a number that would be infinite as {dtype}")


def load(state: ModelState, layout: WeightsLayout, data: Array) -> Iterator[int]:
    """After `require`. What `state.finish_loading` puts in place, it copies to new memory."""
    announced, loaded = 0, set()
    for key, target in state.arrays.items():
        if (place := layout.places.get(key)) is None or not len(part := data[place]):
            continue
        if (announced := announced - len(part)) < 0:
            announced = _BETWEEN_PINS
            yield len(part) + announced
        if key in state.replaced:
            target = state.fresh(key)
        elif layout.ties and is_tensor(target):
            if (pair := (place.start, memory_of(target))) in loaded:
                continue
            loaded.add(pair)
        if key in state.cast or (memory := _core.bytes_of(target)) is None:
            _assign(target, _over(part, layout.specs[key], target))
        else:
            memory[:] = part
            if not isinstance(target, np.ndarray):
                sys.modules["torch"].autograd.graph.increment_version(target)


def nested_arrays(layout: WeightsLayout, data: Array) -> Any:
    """Over a private copy of a slot."""
    values = {}
    for key, place in layout.places.items():
        array = _over(data[place], layout.specs[key], None)
        values[key] = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    tree: dict[str, Any] = {}
    empty: dict[Key, Any] = {key: {} for key in layout.empty}
    for key, value in (values | empty).items():
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = value
    return _with_sequences(tree, (), layout.sequences) if layout.sequences else tree


def _with_sequences(node: Any, path: Key, sequences: dict[Key, str]) -> Any:
    if not isinstance(node, dict):
        return node
    parts = {name: _with_sequences(part, (*path, name), sequences) for name, part in node.items()}
    if path not in sequences:
        return parts
    items = [parts[str(place)] for place in range(len(parts))]
    return items if sequences[path] == "list" else tuple(items)
