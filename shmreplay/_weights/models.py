"""Between a user's model and a slot's bytes."""

import copy
import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from .._arguments import brief, suggestion
from .._values.convert import as_array
from .._values.tensors import as_bytes, from_bytes, is_tensor, overwrite
from .._values.types import Array
from .layout import ArraySpec, Key, WeightsLayout, named
from .modules import plain_state

MAX_DEPTH = 32
_FLOATS = ("bfloat16", "float16", "float32", "float64")


class ModelState:
    """A model's arrays by key. To be `loaded`, it also notes where each must go."""

    def __init__(self, model: Any, *, loaded: bool = False) -> None:
        if not hasattr(model, "state_dict") and not isinstance(model, Mapping):
            raise TypeError(
                f"model: expected a torch module or a dict of arrays, got {brief(model)}"
            )
        self.arrays: dict[Key, Any] = {}
        self.empty: list[Key] = []
        self._loaded = loaded
        self._cast: set[Key] = set()  # those that `require` found in another float dtype
        self._replaced: dict[Key, MutableMapping[str, Any]] = {}  # each with the dict that has it
        self._loaders: list[tuple[Any, Mapping[str, Any]]] = []  # modules, and their new states
        self._visit(model, (), replacing=False)

    def _visit(self, node: Any, path: Key, replacing: bool) -> Any:
        """Returns the node, or when `replacing` its values, a copy whose values may be replaced."""
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"model: expected dicts at most {MAX_DEPTH} deep, at {named(path[:3])}"
            )
        if hasattr(node, "state_dict"):
            return self._visit_module(node, path)
        if not len(node):
            self.empty.append(path)
        entries = copy.copy(node) if replacing else node  # with torch's `_metadata`
        for name, value in node.items():
            key, in_place = (*path, name), is_tensor(value) or isinstance(value, np.ndarray)
            if not in_place and (isinstance(value, Mapping) or hasattr(value, "state_dict")):
                inner = self._visit(value, key, replacing)
                if replacing:
                    entries[name] = inner
                continue
            self.arrays[key] = value if in_place else as_array(value, f"array {named(key)}")[()]
            if not self._loaded:
                continue
            if replacing or (_is_number(value) and isinstance(entries, MutableMapping)):
                self._replaced[key] = entries
            elif not in_place or not (is_tensor(value) or value.flags.writeable):
                raise TypeError(
                    f"array {named(key)}: expected a tensor, a writable array or a number to load "
                    "into; read() gives new arrays instead"
                )
        return entries

    def _visit_module(self, module: Any, path: Key) -> Any:
        """Its state may be copies, or not tensors at all, which only its own loader can take."""
        if tensors := plain_state(module):
            self.arrays |= {(*path, name): tensor for name, tensor in tensors.items()}
            return module
        state = module.state_dict()
        if not isinstance(state, Mapping):
            raise TypeError(f"model: expected a dict from state_dict(), got {brief(state)}")
        loads_itself = self._loaded and hasattr(module, "load_state_dict")
        state = self._visit(state, path, replacing=loads_itself)
        if loads_itself:
            self._loaders.append((module, state))
        return module

    def layout(self) -> WeightsLayout:
        return WeightsLayout({key: _spec(value) for key, value in self.arrays.items()}, self.empty)

    def require(self, layout: WeightsLayout) -> None:
        """That it has the same arrays. A model that is loaded may have other float dtypes."""
        for key, value in self.arrays.items():
            expected = layout.specs.get(key)
            if (value.shape, _dtype_name(value.dtype)) == expected:
                continue
            if expected is None:
                nearest = suggestion("/".join(map(str, key)), map("/".join, layout.specs))
                raise ValueError(f"the model has an unknown array {named(key)}; {nearest}")
            found = _spec(value)
            if not (self._loaded and _can_cast(expected, found)):
                raise ValueError(f"array {named(key)}: expected {expected}, got {found}")
            self._cast.add(key)
        if len(self.arrays) < len(layout.specs):
            missing = min(layout.specs.keys() - self.arrays.keys())
            raise ValueError(f"the model lacks the array {named(missing)}")

    def load(self, layout: WeightsLayout, data: Array) -> None:
        """From a private copy of a slot, after `require`."""
        tensors = []
        for key, place in layout.places.items():
            target, part = self.arrays[key], data[place]
            if key in self._cast:
                part = as_bytes(_cast(_array_of(part, layout.specs[key]), like=target))
            if key in self._replaced:
                entries = self._replaced[key]
                entries[key[-1]] = from_bytes(part, like=entries[key[-1]])
            elif isinstance(target, np.ndarray):
                target[...] = from_bytes(part, like=target)
            else:
                tensors.append((target, part))
        if tensors:
            overwrite(tensors)
        for module, state in self._loaders:
            module.load_state_dict(state)


def nested_arrays(layout: WeightsLayout, data: Array) -> dict[str, Any]:
    """Over a private copy of a slot."""
    values = {
        key: _array_of(data[place], layout.specs[key]) for key, place in layout.places.items()
    }
    tree: dict[str, Any] = {}
    empty: dict[Key, Any] = {key: {} for key in layout.empty}
    for key, value in (values | empty).items():
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = value
    return tree


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.generic)


def _spec(value: Any) -> ArraySpec:
    return tuple(value.shape), _dtype_name(value.dtype)


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _can_cast(source: ArraySpec, target: ArraySpec) -> bool:
    return source[0] == target[0] and source[1] in _FLOATS and target[1] in _FLOATS


def _array_of(data: Array, spec: ArraySpec) -> Array:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    shape, dtype = spec
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
    return data.view(dtype).reshape(shape)


def _cast(array: Array, *, like: Any) -> Any:
    return like.new_tensor(array, device="cpu") if is_tensor(like) else array.astype(like.dtype)
