"""`Pulled`: which models hold the version that a handle pulled last.

A model is known by its parts, since callers put the same ones in a new dict for each call, and new
ones in the same dict or module.
"""

import collections
import weakref
from typing import Any

import numpy as np

from .._values.modules import why_not_plain
from .._values.tensors import is_tensor
from .models import children_of

_REMEMBERED = 64
_DICTS = dict, collections.OrderedDict  # and not TorchScript's stand-ins


class Pulled:
    def __init__(self) -> None:
        self._version: object = None
        # With weak references to its parts. It is forgotten when one dies, and its id is free.
        self._models: dict[tuple[object, ...], list[object]] = {}

    def has(self, model: Any, version: object) -> bool:
        return version == self._version and _Parts(model).key() in self._models

    def note(self, model: Any, version: object) -> None:
        if version != self._version or len(self._models) >= _REMEMBERED:
            self._version = version
            self._models.clear()
        parts, models = _Parts(model), self._models
        key = parts.key()

        def forget(_: object) -> None:
            models.pop(key, None)

        models[key] = [weakref.ref(part, forget) for part in parts.objects if part is not None]


class _Parts:
    """Of a module they are its modules and parameters: a forward pass may replace its buffers."""

    __slots__ = ("objects", "values")

    def __init__(self, model: Any) -> None:
        self.objects: list[Any] = []  # that are told apart by identity
        self.values: list[object] = []
        self._add(model)

    def key(self) -> tuple[object, ...]:
        return *map(id, self.objects), *self.values

    def _add(self, node: Any) -> None:
        if type(getattr(node, "__dict__", {}).get("_modules")) in _DICTS:
            for module in (modules := [node]):  # several times as fast as `modules()`
                if module is not None and type((own := module.__dict__).get("_modules")) in _DICTS:
                    modules += own["_modules"].values()
                    self.objects += own["_parameters"].values()
            self.objects += modules
        elif (children := children_of(node)) is not None:
            for _, child in children:
                self._add(child)
        elif is_tensor(node) and not why_not_plain(node):
            self.objects.append(node.untyped_storage())  # `state_dict` gives new tensors over it
            self.values.append(node.data_ptr())
        elif isinstance(node, np.ndarray) or hasattr(node, "__weakref__"):
            self.objects.append(node)
        else:
            self.values.append(id(node) if hasattr(node, "state_dict") else repr(node))
