"""Between a model's arrays and a slot's bytes, with no copy in between."""

import collections
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core
from .._values.tensors import is_tensor
from .._values.types import Array
from .layout import ArraySpec, Container, Key, WeightsLayout, named
from .models import ModelState, memory_of

_BETWEEN_PINS = 16 << 20  # bytes
_COMPARED = 1 << 17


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
        with sys.modules["torch"].inference_mode(target.is_inference()):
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
    """After `require`. What `state.finish_loading` puts in place, it copies to new memory.

    If the model cannot hold these values, it sets `state.clash` and copies nothing.
    """
    state.clash = None
    for first, key in state.ties_beyond(layout):
        yield 2 * len(one := data[layout.places[first]])
        if not _are_equal(one, data[layout.places[key]]):
            state.clash = first, key
            return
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
            if not (isinstance(target, np.ndarray) or target.is_inference()):
                sys.modules["torch"].autograd.graph.increment_version(target)


def _are_equal(one: Array, other: Array) -> bool:
    """In pieces, so that it takes no memory to speak of."""
    pieces = (slice(at, at + _COMPARED) for at in range(0, len(one), _COMPARED))
    return len(one) == len(other) and all(np.array_equal(one[p], other[p]) for p in pieces)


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


def _with_sequences(node: Any, path: Key, sequences: dict[Key, Container]) -> Any:
    if not isinstance(node, dict):
        return node
    parts = {name: _with_sequences(part, (*path, name), sequences) for name, part in node.items()}
    if path not in sequences:
        return parts
    items, kind = [parts[str(place)] for place in range(len(parts))], sequences[path]
    if isinstance(kind, list):
        return tuple.__new__(_named_tuple(*kind), items)
    return {"list": items, "tuple": tuple(items), "none": None}[kind]


def _named_tuple(module: str, name: str, *fields: str) -> Any:
    """The publisher's class if this process has it, and otherwise one with its name and fields.

    Nothing is imported or called on a segment's word.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == fields:
        return found
    return _lookalike(name.rpartition(".")[2], fields)


_lookalike = functools.cache(functools.partial(collections.namedtuple, rename=True))
