"""`Pulled`: which models hold the version that a handle pulled last.

A model is known by its parts, since callers often put the same ones in a new dict for each call.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._values.tensors import is_tensor
from .models import children_of

_REMEMBERED = 64
_Mark = tuple[Any, Any]  # a weak reference to a part, if it can have one; and what else tells it


class Pulled:
    def __init__(self) -> None:
        self._version: object = None
        self._last: Callable[[], object] = object  # gives the last model, for a quick look
        self._models: list[list[_Mark]] = []

    def has(self, model: Any, version: object) -> bool:
        if version != self._version:
            return False
        if model is self._last():
            return True
        parts = list(_parts(model))
        return any(_are_same(marks, parts) for marks in self._models)

    def note(self, model: Any, version: object) -> None:
        earlier = self._models[: _REMEMBERED - 1] if version == self._version else []
        marks = [(part if part is None else weakref.ref(part), key) for part, key in _parts(model)]
        self._version, self._models = version, [marks, *earlier]
        self._last = weakref.ref(model) if hasattr(model, "__weakref__") else lambda: model


def _parts(node: Any) -> Iterator[tuple[Any, Any]]:
    if (children := children_of(node)) is not None:
        for _, child in children:
            yield from _parts(child)
    elif is_tensor(node):  # `state_dict` gives new tensors over the same memory
        yield node.untyped_storage(), node.data_ptr()
    elif isinstance(node, np.ndarray) or hasattr(node, "__weakref__"):
        yield node, None
    else:
        yield None, id(node) if hasattr(node, "state_dict") else repr(node)


def _are_same(marks: list[_Mark], parts: list[tuple[Any, Any]]) -> bool:
    return len(marks) == len(parts) and all(
        (reference and reference()) is part and key == other
        for (reference, key), (part, other) in zip(marks, parts, strict=True)
    )
