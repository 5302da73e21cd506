"""Batches and `Ragged` as pytrees, for JAX and for torch.

Neither is imported for that. Each is told of them at once if it is loaded, and otherwise when
someone imports it, since a batch may be older than that import.
"""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import wrapt

from .batch import Batch
from .ragged import Ragged


def _kinds() -> list[type]:
    kinds: list[type] = [Ragged, Batch]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return list(dict.fromkeys(kinds))  # one may have two bases


def _children(node: Any) -> tuple[list[Any], tuple[str, ...]]:
    """Entries, and then attributes. The entries are no dict, whose keys JAX would sort."""
    entries = node._values if isinstance(node, Batch) else {}
    return [*entries.values(), *(getattr(node, n) for n in _attributes(type(node)))], tuple(entries)


def _attributes(kind: Any) -> tuple[str, ...]:
    return Ragged.__slots__ if kind is Ragged else kind._attributes


def _with_keys(key: Any, attribute: Any, node: Any) -> tuple[list[Any], tuple[str, ...]]:
    children, names = _children(node)
    keys = [*map(key, names), *map(attribute, _attributes(type(node)))]
    return list(zip(keys, children, strict=True)), names


def _rebuilt(kind: Any, names: Iterable[str], children: Iterable[Any]) -> Any:
    """It checks nothing, since the children may be tracers, or whatever `map` made of them."""
    rest = iter(children)
    node: Any = object.__new__(kind)
    if kind is not Ragged:
        node._values = {name: next(rest) for name in names}
    for name, child in zip(_attributes(kind), rest, strict=True):
        setattr(node, name, child)
    return node


def _tell_jax(_: object) -> None:
    trees = importlib.import_module("jax.tree_util")
    with_keys = functools.partial(_with_keys, trees.DictKey, trees.GetAttrKey)
    for kind in _kinds():
        trees.register_pytree_with_keys(
            kind, with_keys, functools.partial(_rebuilt, kind), _children
        )


def _tell_torch(_: object) -> None:
    trees = importlib.import_module("torch.utils._pytree")
    for kind in _kinds():
        trees.register_pytree_node(
            kind,
            _children,
            lambda children, names, kind=kind: _rebuilt(kind, names, children),
            serialized_type_name=f"shmreplay.{kind.__name__}",
            flatten_with_keys_fn=functools.partial(_with_keys, trees.MappingKey, trees.GetAttrKey),
        )


def register() -> None:
    """Once every kind of batch is defined."""
    wrapt.register_post_import_hook(_tell_jax, "jax")
    wrapt.register_post_import_hook(_tell_torch, "torch")
