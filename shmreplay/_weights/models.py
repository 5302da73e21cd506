"""The arrays in a user's model, whether they suit a layout, and where new values go."""

import contextlib
import copy
import functools
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from .._arguments import brief, suggestion
from .._values.convert import as_array
from .._values.field import narrow_dtype
from .._values.tensors import is_tensor
from .layout import ITEM_SIZES, ArraySpec, Container, Key, WeightsLayout, named
from .modules import (
    own_memory,
    plain_state,
    require_unmerged,
    unwrapped,
    why_not_plain,
    without_module,
    without_wrappers,
)

MAX_DEPTH = 32
_FLOATS = ("bfloat16", "float16", "float32", "float64")


class ModelState:
    """A model's arrays by key. To be `loaded`, it also notes where each must go."""

    def __init__(self, model: Any, *, loaded: bool = False) -> None:
        if not hasattr(model, "state_dict") and (model is None or children_of(model) is None):
            raise TypeError(
                f"model: expected a torch module or a dict of arrays, got {brief(model)}"
            )
        self.arrays: dict[Key, Any] = {}
        self.empty: list[Key] = []
        self.sequences: dict[Key, Container] = {}
        self.clash: tuple[Key, Key] | None = None  # one array here, whose published values differ
        self._modules: list[Key] = []
        self._loaded = loaded
        self.cast: set[Key] = set()  # those that `require` found in another float dtype
        self.replaced: dict[Key, tuple[Any, Any]] = {}  # each with its dict or list, and place
        self._tuples: list[tuple[Any, Any, Any]] = []  # where lists stand in for them, inner first
        self._loaders: list[tuple[Any, Mapping[str, Any]]] = []  # modules, and their new states
        self._fresh: dict[Key, Any] = {}  # the new values of those that are replaced
        self._in_place: set[int] = set()  # the addresses of those modules' parameters and buffers
        self._visit(model, (), replacing=False)

    def _visit(self, node: Any, path: Key, replacing: bool, module: Any = None) -> Any:
        """Returns the node, or when `replacing` its values, a copy whose values may be replaced.

        It may be the state of a `module`.
        """
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"model: expected dicts at most {MAX_DEPTH} deep, at {named(path[:3])}"
            )
        if hasattr(node, "state_dict"):
            return self._visit_module(node, path)
        if not (children := children_of(node)):
            self.empty.append(path)
        if is_sequence := not isinstance(node, Mapping):
            self.sequences[path] = _container(node)
        entries = node
        if replacing and node is not None:
            entries = list(node) if is_sequence else copy.copy(node)  # with torch's `_metadata`
        rename = without_wrappers(module)
        for name, value in children or ():
            key = (*path, str(name) if is_sequence else rename(name))
            in_place = is_tensor(value) or isinstance(value, np.ndarray)
            if not in_place and (children_of(value) is not None or hasattr(value, "state_dict")):
                inner = self._visit(value, key, replacing)
                if replacing:
                    entries[name] = inner
                    self._tuples += [(entries, name, type(value))] * isinstance(value, tuple)
                continue
            self._note(key, value if in_place else _as_array(value, key))
            if not self._loaded or (is_tensor(value) and value.data_ptr() in self._in_place):
                continue
            if replacing or (_is_number(value) and isinstance(entries, MutableMapping | list)):
                self.replaced[key] = entries, name
            elif not in_place or not (is_tensor(value) or value.flags.writeable):
                raise TypeError(
                    f"array {named(key)}: expected a tensor, a writable array or a number to load "
                    "into; read() gives new arrays instead"
                )
        return entries

    def _visit_module(self, module: Any, path: Key) -> Any:
        """Its state may be copies, or not tensors at all, which only its own loader can take."""
        self._modules.append(path)
        if tensors := plain_state(module := unwrapped(module)):
            for name, tensor in tensors.items():
                self._note((*path, name), tensor)
            return module
        require_unmerged(module)
        for name, tensor in module.named_parameters() if hasattr(module, "named_modules") else ():
            _require_plain((*path, name), tensor)  # before `state_dict` or `own_memory` trips on it
        state = module.state_dict()
        if not isinstance(state, Mapping):
            raise TypeError(f"model: expected a dict from state_dict(), got {brief(state)}")
        loads_itself = self._loaded and hasattr(module, "load_state_dict")
        self._in_place |= own_memory(module) if loads_itself else set()
        state = self._visit(state, path, loads_itself, module)
        if loads_itself:
            self._loaders.append((module, state))
        return module

    def _note(self, key: Key, array: Any) -> None:
        if key in self.arrays:
            raise ValueError(f"two arrays are called {named(key)}, apart from wrappers' prefixes")
        if is_tensor(array):
            _require_plain(key, array)
        self.arrays[key] = array

    def layout(self, store_as: Any) -> WeightsLayout:
        narrow = None if store_as is None else narrow_dtype(store_as).name
        if narrow not in (None, *_FLOATS):
            raise ValueError(f"store_as: expected a dtype of floats, got {narrow}")
        specs = {key: _narrowed(_spec(value), narrow) for key, value in self.arrays.items()}
        firsts: dict[object, Key] = {}
        ties = {
            key: first
            for key, value in self.arrays.items()
            if is_tensor(value) and value.numel()
            if (first := firsts.setdefault((key[:-1], memory_of(value)), key)) != key
        }
        return WeightsLayout(specs, filter(None, self.empty), self.sequences, ties, narrow)

    def require(self, layout: WeightsLayout, strict: bool = True) -> None:
        """That it has the same arrays. A model that is loaded may have other float dtypes."""
        if self.arrays.keys() != layout.specs.keys():
            self._match_wrapped_names(layout)
            self._require_some_names(layout, strict)
        for key, value in self.arrays.items():
            expected = layout.specs.get(key)
            if expected is None or (value.shape, _dtype_name(value.dtype)) == expected:
                continue
            found = _spec(value)
            may_cast = self._loaded or _narrowed(found, layout.store_as) == expected
            if not (may_cast and _can_cast(expected, found)):
                raise ValueError(f"array {named(key)}: expected {expected}, got {found}")
            self.cast.add(key)
        for key, first in () if self._loaded else layout.ties.items():
            if not _are_equal(self.arrays[key], self.arrays[first]):
                raise ValueError(
                    f"arrays {named(first)} and {named(key)} differ, and were one tensor at "
                    "create(), so they are stored once; give create() two"
                )

    def _match_wrapped_names(self, layout: WeightsLayout) -> None:
        """A dict's names may have DDP's "module." on one side only."""
        spare: dict[Key, list[Key]] = {}
        for key in layout.specs.keys() - self.arrays:
            spare.setdefault(tuple(map(without_module, key)), []).append(key)
        for key in [key for key in self.arrays if key not in layout.specs]:
            matches = spare.get(tuple(without_module(str(name)) for name in key), [])
            if len(matches) == 1:
                self.arrays[theirs := matches.pop()] = self.arrays.pop(key)
                if key in self.replaced:
                    self.replaced[theirs] = self.replaced.pop(key)

    def _require_some_names(self, layout: WeightsLayout, strict: bool) -> None:
        unknown, missing = self.arrays.keys() - layout.specs, layout.specs.keys() - self.arrays
        if not strict and len(unknown) < len(self.arrays):
            unknown = set()
            missing = {key for key in missing if any(key[: len(m)] == m for m in self._modules)}
        if unknown and missing:
            nearest = suggestion("/".join(map(str, min(unknown, key=str))), map("/".join, missing))
            raise ValueError(
                f"the model has an unknown array {named(min(unknown, key=str))}; {nearest}"
            )
        if unknown:
            remedy = "; pass strict=False to leave it as it is" * self._loaded
            key = named(min(unknown, key=str))
            raise ValueError(f"the model has an array that the weights lack, {key}{remedy}")
        if missing:
            remedy = "; to take only a part, pull a dict of that part, with strict=False"
            key = named(min(missing, key=str))
            raise ValueError(f"the model lacks the array {key}{remedy * self._loaded}")

    def ties_beyond(self, layout: WeightsLayout) -> list[tuple[Key, Key]]:
        """The pairs that are one array in this model, and two in the layout."""
        firsts: dict[int, Key] = {}
        return [
            (first, key)
            for key, value in self.arrays.items()
            if key in layout.places and key not in self.replaced
            if (first := firsts.setdefault(_address(value), key)) != key
            if layout.places[first] != layout.places[key]
            if memory_of(value) == memory_of(self.arrays[first])
        ]

    def fresh(self, key: Key) -> Any:
        """New memory for a value that will be replaced."""
        old = self.arrays[key]
        self._fresh[key] = old.new_empty(old.shape) if is_tensor(old) else np.empty_like(old)
        return self._fresh[key]

    def finish_loading(self) -> None:
        """Once all the values are of one version."""
        if self.clash:
            raise ValueError(
                f"arrays {named(self.clash[0])} and {named(self.clash[1])} are one in this model, "
                "and differ in the published one; tie them in both models, or in neither"
            )
        for key, value in self._fresh.items():
            entries, name = self.replaced[key]
            if isinstance(entries[name], np.generic):
                value = value[()]
            elif not hasattr(entries[name], "shape"):
                value = value.tolist()
            entries[name] = value
        for entries, name, kind in self._tuples:
            entries[name] = tuple.__new__(kind, entries[name])
        torch: Any = sys.modules.get("torch")
        for module, state in self._loaders:
            for_inference = any(is_tensor(v) and v.is_inference() for v in state.values())
            with torch.inference_mode() if for_inference else contextlib.nullcontext():
                module.load_state_dict(state)
        if torch:
            torch.clear_autocast_cache()  # which holds the old weights, cast


def _address(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def memory_of(array: Any) -> object:
    if isinstance(array, np.ndarray):
        return _address(array), array.shape, array.strides, array.dtype
    return array.data_ptr(), array.shape, array.stride(), array.dtype, array.device


def _container(node: Any) -> Container:
    if _is_named_tuple(node):
        return [type(node).__module__, type(node).__qualname__, *node._fields]
    return "none" if node is None else "list" if isinstance(node, list) else "tuple"


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _are_equal(one: Any, other: Any) -> bool:
    is_one = is_tensor(one) and is_tensor(other) and memory_of(one) == memory_of(other)
    return is_one or bool((one == other).all())


def _require_plain(key: Key, tensor: Any) -> None:
    if problem := why_not_plain(tensor):
        raise TypeError(f"array {named(key)} {problem}")


def _as_array(value: Any, key: Key) -> Any:
    if _dtype_name(getattr(value, "dtype", None)) == "bfloat16":  # JAX's, which stays so
        return np.asarray(value)
    return as_array(value, f"array {named(key)}")[()]


def _narrowed(spec: ArraySpec, narrow: str | None) -> ArraySpec:
    """A single number, such as a count, is not worth narrowing."""
    shape, dtype = spec
    is_wider = narrow and dtype in _FLOATS and ITEM_SIZES[dtype] > ITEM_SIZES[narrow]
    return (shape, narrow) if narrow and shape and is_wider else spec


def children_of(node: Any) -> list[tuple[Any, Any]] | None:
    """None for what is not nested further: a module, an array, or a list of only numbers."""
    if isinstance(node, Mapping) and not hasattr(node, "state_dict"):
        return list(node.items())
    if isinstance(node, list | tuple) and not (node and _is_numbers(node)):
        return list(enumerate(node))
    return [] if node is None else None


def _is_numbers(node: Any, depth: int = 0) -> bool:
    if isinstance(node, list | tuple) and not _is_named_tuple(node):
        return bool(node) and depth < MAX_DEPTH and all(_is_numbers(x, depth + 1) for x in node)
    return _is_number(node)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.generic)


def _spec(value: Any) -> ArraySpec:
    return tuple(value.shape), _dtype_name(value.dtype)


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _can_cast(source: ArraySpec, target: ArraySpec) -> bool:
    return source[0] == target[0] and source[1] in _FLOATS and target[1] in _FLOATS
