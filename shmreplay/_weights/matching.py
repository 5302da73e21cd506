"""The layout that a model asks for, and whether another model suits it."""

from typing import Any

from .._arguments import suggestion
from .._values.field import narrow_dtype
from .._values.modules import without_module
from .._values.tensors import dtype_name, is_tensor, memory_of
from .layout import ITEM_SIZES, ArraySpec, Key, WeightsLayout, named
from .models import ModelState

_FLOATS = ("bfloat16", "float16", "float32", "float64")


def layout_of(state: ModelState, store_as: Any) -> WeightsLayout:
    narrow = None if store_as is None else narrow_dtype(store_as).name
    if narrow not in (None, *_FLOATS):
        raise ValueError(f"store_as: expected a dtype of floats, got {narrow}")
    specs = {key: _narrowed(_spec(value), narrow) for key, value in state.arrays.items()}
    firsts: dict[object, Key] = {}
    ties = {
        key: first
        for key, value in state.arrays.items()
        if is_tensor(value) and value.numel()
        if (first := firsts.setdefault((key[:-1], memory_of(value)), key)) != key
    }
    return WeightsLayout(specs, filter(None, state.empty), state.sequences, ties, narrow)


def require_match(state: ModelState, layout: WeightsLayout, strict: bool = True) -> None:
    """That it has the same arrays. A model that is loaded may have other float dtypes."""
    if state.arrays.keys() != layout.specs.keys():
        _match_wrapped_names(state, layout)
        _require_some_names(state, layout, strict)
    for key, value in state.arrays.items():
        expected = layout.specs.get(key)
        if expected is None or (value.shape, dtype_name(value.dtype)) == expected:
            continue
        found = _spec(value)
        may_cast = state.loaded or _narrowed(found, layout.store_as) == expected
        if not (may_cast and _can_cast(expected, found)):
            raise ValueError(f"array {named(key)}: expected {expected}, got {found}")
        state.cast.add(key)
    for key, first in () if state.loaded else layout.ties.items():
        if not _are_equal(state.arrays[key], state.arrays[first]):
            raise ValueError(
                f"arrays {named(first)} and {named(key)} differ, and were one tensor at "
                "create(), so they are stored once; give create() two"
            )


def _match_wrapped_names(state: ModelState, layout: WeightsLayout) -> None:
    """A dict's names may have DDP's "module." on one side only."""
    spare: dict[Key, list[Key]] = {}
    for key in layout.specs.keys() - state.arrays:
        spare.setdefault(tuple(map(without_module, key)), []).append(key)
    for key in [key for key in state.arrays if key not in layout.specs]:
        matches = spare.get(tuple(without_module(str(name)) for name in key), [])
        if len(matches) == 1:
            state.arrays[theirs := matches.pop()] = state.arrays.pop(key)
            if key in state.replaced:
                state.replaced[theirs] = state.replaced.pop(key)


def _require_some_names(state: ModelState, layout: WeightsLayout, strict: bool) -> None:
    unknown, missing = state.arrays.keys() - layout.specs, layout.specs.keys() - state.arrays
    if not strict and len(unknown) == len(state.arrays):
        first = min(missing)
        nearest = suggestion("/".join(first), ("/".join(map(str, key)) for key in unknown))
        raise ValueError(
            f"the model has none of the published arrays, such as {named(first)}; {nearest}"
        )
    if not strict:
        unknown = set()
        missing = {key for key in missing if any(key[: len(m)] == m for m in state.modules)}
    if unknown and missing:
        nearest = suggestion("/".join(map(str, min(unknown, key=str))), map("/".join, missing))
        raise ValueError(
            f"the model has an unknown array {named(min(unknown, key=str))}; {nearest}"
        )
    if unknown:
        remedy = "; pass strict=False to leave it as it is" * state.loaded
        key = named(min(unknown, key=str))
        raise ValueError(f"the model has an array that the weights lack, {key}{remedy}")
    if missing:
        remedy = "; to take only a part, pull a dict of that part, with strict=False"
        key = named(min(missing, key=str))
        raise ValueError(f"the model lacks the array {key}{remedy * state.loaded}")


def _are_equal(one: Any, other: Any) -> bool:
    is_one = is_tensor(one) and is_tensor(other) and memory_of(one) == memory_of(other)
    return is_one or bool((one == other).all())


def _narrowed(spec: ArraySpec, narrow: str | None) -> ArraySpec:
    """A single number, such as a count, is not worth narrowing."""
    shape, dtype = spec
    is_wider = narrow and dtype in _FLOATS and ITEM_SIZES[dtype] > ITEM_SIZES[narrow]
    return (shape, narrow) if narrow and shape and is_wider else spec


def _spec(value: Any) -> ArraySpec:
    return tuple(value.shape), dtype_name(value.dtype)


def _can_cast(source: ArraySpec, target: ArraySpec) -> bool:
    return source[0] == target[0] and source[1] in _FLOATS and target[1] in _FLOATS
