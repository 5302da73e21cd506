"""Trees of dicts and tuples, and the way between one and the flat list of its leaves."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def map_leaves(change: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, dict):
        return {key: map_leaves(change, child) for key, child in node.items()}
    if isinstance(node, tuple):
        return tuple([map_leaves(change, child) for child in node])
    return change(node)


def leaves_of(node: Any) -> Iterator[Any]:
    if isinstance(node, dict | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from leaves_of(child)
    else:
        yield node


class Nesting:
    """The shape of a tree whose root is a dict. In `structure`, each leaf is None."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.structure: dict[str, Any] = map_leaves(lambda _: None, tree)
        self.names = tuple(tree)
        self._flat = all(child is None for child in self.structure.values())

    def nest(self, leaves: Iterable[Any]) -> dict[str, Any]:
        """A tree of this shape, made from as many of `leaves` as it takes."""
        if self._flat:
            return dict(zip(self.names, leaves))  # noqa: B905
        remaining = iter(leaves)
        tree: dict[str, Any] = map_leaves(lambda _: next(remaining), self.structure)
        return tree
