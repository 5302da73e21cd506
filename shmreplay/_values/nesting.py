"""Trees of dicts and tuples, and the way between one and the flat list of what it holds."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .. import _core
from .._arguments import brief, suggestion

Path = tuple[str | int, ...]
Key = str | Path  # a name, a dotted path, or a path
Keys = tuple[Key, ...] | None  # those chosen with `fields=`
_BRANCHES = (dict, tuple)


def map_tree(change: Callable[..., Any], node: Any, *others: Any) -> Any:
    """A tree like `node`, of `change` of each item and of those in its place in `others`."""
    if isinstance(node, dict):
        if not others:
            return {
                key: map_tree(change, child) if isinstance(child, _BRANCHES) else change(child)
                for key, child in node.items()
            }
        columns = [[other[key] for key in node] for other in (node, *others)]
        return {
            key: map_tree(change, *row) if isinstance(row[0], _BRANCHES) else change(*row)
            for key, row in zip(node, zip(*columns, strict=True), strict=True)
        }
    if isinstance(node, tuple):
        return tuple([map_tree(change, *children) for children in zip(node, *others, strict=True)])
    return change(node, *others)


def with_paths(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(node, _BRANCHES):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from with_paths(child, (*path, key))
    else:
        yield path, node


def flatten_tree(node: Any) -> Iterator[Any]:
    if isinstance(node, _BRANCHES):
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
            return _core.by_name(self.structure, items)
        tree: dict[str, Any] = _fill(self.structure, iter(items))
        return tree


def _fill(structure: Any, items: Iterator[Any]) -> Any:
    if isinstance(structure, dict):
        return {
            key: next(items) if child is None else _fill(child, items)
            for key, child in structure.items()
        }
    return next(items) if structure is None else tuple([_fill(child, items) for child in structure])


def path_in(tree: dict[str, Any], key: Any, keyword: str) -> Path:
    """Where a key leads. A name that itself has dots is matched first."""
    if path := _path_from(tree, key):
        return path
    paths = [path[:n] for path, _ in with_paths(tree) for n in range(1, len(path) + 1)]
    known = {".".join(map(str, path)): path for path in paths}
    endings = [dotted for dotted, path in known.items() if path[-1] == key]
    hint = f"did you mean {endings[0]!r}?" if endings else suggestion(key, known)
    raise ValueError(f"{keyword}: there is no {brief(key)}; {hint}")


def _path_from(node: Any, key: Any) -> Path | None:
    if not isinstance(node, _BRANCHES) or not isinstance(key, str | tuple):
        return None
    children: dict[Any, Any] = node if isinstance(node, dict) else dict(enumerate(node))
    for name in sorted(children, key=lambda name: -len(str(name))):
        if key in (str(name), (name,)):
            return (name,)
        start: Any = f"{name}." if isinstance(key, str) else (name,)
        if key[: len(start)] == start and (rest := _path_from(children[name], key[len(start) :])):
            return (name, *rest)
    return None


def changed_at(node: Any, path: Path, change: Callable[[Any], Any]) -> Any:
    """A tree in which each item under this path has been changed."""
    if not path:
        return map_tree(change, node)
    children: dict[Any, Any] = dict(node if isinstance(node, dict) else enumerate(node))
    children[path[0]] = changed_at(children[path[0]], path[1:], change)
    return children if isinstance(node, dict) else tuple(children.values())


def chosen(tree: dict[str, Any], fields: Keys) -> dict[str, Any]:
    """These parts, in this order; with None, all. A tuple that is not whole becomes a dict."""
    return (
        tree if fields is None else _parts(tree, [path_in(tree, key, "fields") for key in fields])
    )


def _parts(node: Any, paths: list[Path]) -> dict[Any, Any]:
    inner: dict[Any, list[Path]] = {}
    for path in paths:
        inner.setdefault(path[0], []).append(path[1:])
    return {
        key: node[key] if () in rest else _parts(node[key], rest) for key, rest in inner.items()
    }


def is_key(key: Any) -> bool:
    is_path = isinstance(key, tuple) and all(isinstance(part, str | int) for part in key)
    return is_path or isinstance(key, str)


def as_keys(fields: Any, keyword: str = "fields") -> Keys:
    """What a caller passed as `fields=`."""
    if fields is None:
        return None
    keys = (
        (fields,) if isinstance(fields, str) or not isinstance(fields, Iterable) else tuple(fields)
    )
    if not all(map(is_key, keys)):
        raise TypeError(f"{keyword}: expected a list of names or paths, got {brief(fields)}")
    if not keys or len(set(keys)) < len(keys):
        raise ValueError(f"{keyword}: expected at least one name, and each once; got {brief(keys)}")
    return keys
