"""The arrays in a user's model, and where new values go."""

import contextlib
import copy
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from .._arguments import brief
from .._values.convert import as_array
from .._values.modules import (
    QUANTIZED,
    own_memory,
    plain_state,
    require_unmerged,
    unwrapped,
    why_not_plain,
    without_wrappers,
)
from .._values.tensors import dtype_name, is_tensor
from .layout import Container, Key, named

MAX_DEPTH = 32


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
        self.modules: list[Key] = []
        self.loaded = loaded
        self.cast: set[Key] = set()  # those that `require_match` found in another float dtype
        self.replaced: dict[Key, tuple[Any, Any]] = {}  # each with its dict or list, and place
        self._tuples: list[tuple[Any, Any, Any]] = []  # where lists stand in for them, inner first
        self._loaders: list[tuple[Any, Mapping[str, Any]]] = []  # modules, and their new states
        self._fresh: dict[Key, Any] = {}  # the new values of those that are replaced
        self._in_place: set[int] = set()  # the addresses of those modules' parameters and buffers
        self._visit(model, (), replacing=False)
        if not self.arrays:
            raise ValueError("model: it has no arrays; if it is frozen, share it as it was before")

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
            if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
                raise TypeError(f"array {named(key)} {QUANTIZED}")
            self._note(key, value if in_place else _as_array(value, key))
            if not self.loaded or (is_tensor(value) and value.data_ptr() in self._in_place):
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
        self.modules.append(path)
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
        loads_itself = self.loaded and hasattr(module, "load_state_dict")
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
            if self.loaded and 0 in array.stride() and not array.is_contiguous():
                raise TypeError(f"array {named(key)} is expanded, so cannot be loaded; clone it")
        self.arrays[key] = array

    def fresh(self, key: Key) -> Any:
        """New memory for a value that will be replaced."""
        old = self.arrays[key]
        self._fresh[key] = old.new_empty(old.shape) if is_tensor(old) else np.empty_like(old)
        return self._fresh[key]

    def finish_loading(self) -> None:
        """Once all the values are of one version."""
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


def _container(node: Any) -> Container:
    if _is_named_tuple(node):
        return [type(node).__module__, type(node).__qualname__, *node._fields]
    return "none" if node is None else "list" if isinstance(node, list) else "tuple"


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _require_plain(key: Key, tensor: Any) -> None:
    if problem := why_not_plain(tensor):
        raise TypeError(f"array {named(key)} {problem}")


def _as_array(value: Any, key: Key) -> Any:
    if dtype_name(getattr(value, "dtype", None)) == "bfloat16":  # JAX's, which stays so
        return np.asarray(value)
    return as_array(value, f"array {named(key)}")[()]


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
