"""Between a model's arrays and a slot's bytes, with no copy in between."""

import collections
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core
from .._values.tensors import address_of, dtype_name, is_tensor, memory_of
from .._values.types import Array
from .layout import ArraySpec, Container, Key, WeightsLayout, named
from .models import ModelState

_BETWEEN_PINS = 16 << 20  # bytes
_FLOAT16_LIMIT = 65520  # from which numbers round to infinity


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
    """After `require_match`."""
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


def load(
    state: ModelState, layout: WeightsLayout, objections: list[str], data: Array
) -> Iterator[int]:
    """After `require_match`. What `state.finish_loading` puts in place, it copies to new memory.

    If the model cannot hold these values, it copies nothing, and leaves the reason in `objections`.
    That counts only if `data` turns out to have been one version.
    """
    objections.clear()
    yield from _look_for_objections(state, layout, objections, data)
    if objections:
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


def _look_for_objections(
    state: ModelState, layout: WeightsLayout, objections: list[str], data: Array
) -> Iterator[int]:
    firsts: dict[int, Key] = {}

    def published(key: Key) -> Any:
        return _over(data[layout.places[key]], layout.specs[key], state.arrays[key])

    for key, target in state.arrays.items():
        if (place := layout.places.get(key)) is None or place.start == place.stop:
            continue
        if key in state.cast and dtype_name(target.dtype) == "float16":
            yield 2 * (place.stop - place.start)
            values = published(key)
            if _FLOAT16_LIMIT <= max(float(values.max()), -float(values.min())) < np.inf:
                objections.append(f"array {named(key)} has a number that is too large for float16")
        if key in state.replaced or (first := firsts.setdefault(address_of(target), key)) == key:
            continue
        if layout.places[first] != place:
            yield 4 * (place.stop - place.start)
            if not _fit_together(state.arrays[first], published(first), target, published(key)):
                objections.append(
                    f"arrays {named(first)} and {named(key)} are one in this model, and differ in "
                    "the published one; tie them in both models, or in neither"
                )


def _fit_together(one: Any, its_values: Any, other: Any, others_values: Any) -> bool:
    """Whether two arrays that begin at one address can both have their values."""
    if memory_of(one) == memory_of(other):
        return bool((its_values == others_values).all())
    if not (is_tensor(one) and is_tensor(other) and one.dtype == other.dtype):
        return False
    reach = (
        1 + sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True)) for t in (one, other)
    )
    scratch = its_values.new_empty(max(reach))  # as for a tie through a transpose
    first = scratch.as_strided(one.shape, one.stride()).copy_(its_values)
    scratch.as_strided(other.shape, other.stride()).copy_(others_values)
    return bool(first.equal(its_values))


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
