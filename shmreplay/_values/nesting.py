"""Trees of dicts and tuples, and the way between one and the flat list of what it holds."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._arguments import brief, suggestion

Path = tuple[str | int, ...]
Keys = tuple[str, ...] | None  # those chosen with `fields=`
_BRANCHES = (dict, tuple)


def map_tree(change: Callable[..., Any], node: Any, *others: Any) -> Any:
    """A tree like `node`, of `change` of each item and of those in its place in `others`."""
    if isinstance(node, dict):
        if not others:
            return {
                key: map_tree(change, child) if isinstance(child, _BRANCHES) else change(child)
                for key, child in node.items()
            }
        return {key: map_tree(change, node[key], *[o[key] for o in others]) for key in node}
    if isinstance(node, tuple):
        return tuple([map_tree(change, *children) for children in zip(node, *others, strict=True)])
    return change(node, *others)


def with_paths(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, dict | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from with_paths(child, (*path, key))
    else:
        yield path, node


def flatten_tree(node: Any) -> Iterator[Any]:
    if isinstance(node, dict | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from flatten_tree(child)
    else:
        yield node


class Nesting:
    """The shape of a tree whose root is a dict. In `structure`, each item is None."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.structure: dict[str, Any] = map_tree(lambda _: None, tree)
        self.names = tuple(tree)
        self._flat = all(child is None for child in self.structure.values())

    def unnest(self, values: Iterable[Any]) -> list[Any]:
        """The reverse of `nest`, from the values under the tree's names."""
        return list(values if self._flat else flatten_tree(tuple(values)))

    def nest(self, items: Iterable[Any]) -> dict[str, Any]:
        """A tree of this shape, made from as many of `items` as it takes."""
        if self._flat:
            return dict(zip(self.names, items))  # noqa: B905
        tree: dict[str, Any] = _fill(self.structure, iter(items))
        return tree


def _fill(structure: Any, items: Iterator[Any]) -> Any:
    if isinstance(structure, dict):
        return {
            key: next(items) if child is None else _fill(child, items)
            for key, child in structure.items()
        }
    return next(items) if structure is None else tuple([_fill(child, items) for child in structure])


def chosen(tree: dict[str, Any], fields: Keys) -> dict[str, Any]:
    """These top-level keys, in this order; with None, all."""
    for key in fields or ():
        if key not in tree:
            raise ValueError(f"fields: the batch has no {brief(key)}; {suggestion(key, tree)}")
    return tree if fields is None else {key: tree[key] for key in fields}


def as_keys(fields: Any) -> Keys:
    """What a caller passed as `fields=`."""
    if fields is None:
        return None
    keys = (
        (fields,) if isinstance(fields, str) or not isinstance(fields, Iterable) else tuple(fields)
    )
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"fields: expected a list of names, got {brief(fields)}")
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(f"fields: expected at least one name, and each once; got {brief(keys)}")
    return keys
