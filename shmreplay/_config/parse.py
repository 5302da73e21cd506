"""Reading the YAML config.

It is read as text, and each value by what its key expects. YAML's own guesses would take `1e6` for
a string, and a field named `on` or `no` for a bool.
"""

import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.reader import ReaderError
from yaml.resolver import BaseResolver

from .._arguments import FilePath, brief, file_path, integer, real, suggestion
from .._ring.limiter import RateLimiter
from .._values.field import Field
from .._values.schema import MAX_FIELDS, MAX_NESTING
from .config import Autosave, Config

MAX_BYTES = 256 << 10
_NULLS = ("", "~", "null", "none")
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_NO_BREAK_SPACE = "\u00a0"  # as pasted from a web page
_RETYPE = "it has a no-break space, which YAML takes for a letter; retype it, or quote the value"

Node = yaml.Node
Reader = Callable[[Node], Any]


class _Mistake(Exception):
    def __init__(self, node: Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def read_config(path: FilePath) -> Config:
    path = file_path("path", path)
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"expected at most {MAX_BYTES >> 10} KiB")
        root = _Composer(data).get_single_node()
        if root is None:
            raise ValueError("it is empty")
        settings = _Parser(os.path.dirname(path)).root(root)
    except yaml.MarkedYAMLError as error:
        numbers = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
        hint = _hint(b"".join(data.splitlines()[numbers[0] - 1 : numbers[-1]]))
        raise ValueError(f"{path}: line {numbers[-1]}: {error.problem}{hint}") from None
    except ReaderError as error:
        number = data.count(b"\n", 0, error.position) + 1
        raise ValueError(f"{path}: line {number}: {error.reason}; save the file as UTF-8") from None
    except RecursionError:
        raise ValueError(f"{path}: it is nested too deeply") from None
    except (_Mistake, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    extra = [settings.pop(key, None) for key in ("load", "keys", "autosave", "record")]
    return Config(path, settings, *extra)


class _Composer(Composer, CParser, BaseResolver):
    """libyaml's parser, which takes tabs. Its own composer would crash on deep nesting."""

    def __init__(self, data: bytes) -> None:
        CParser.__init__(self, data)
        Composer.__init__(self)
        BaseResolver.__init__(self)

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if _NO_BREAK_SPACE in node.value and not node.style:
            raise _Mistake(node, _RETYPE)
        return node


def _hint(lines: bytes) -> str:
    """On the cause in the lines that YAML refuses, which its own message does not name."""
    if b"```" in lines:
        return "; remove Markdown's ``` lines"
    if _NO_BREAK_SPACE.encode() in lines:
        return f"; {_RETYPE}"
    return "; indent with spaces, not tabs" if b"\t" in lines else ""


def _text(node: Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("expected one value, got a list or a mapping")
    return str(node.value)


def _is_null(node: Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() in _NULLS


def _decimal(text: str) -> Decimal:
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise ValueError(
            f"expected a number such as 0.5, 1e6 or 1_000_000, got {brief(text)}"
        ) from None
    if not number.is_finite() or abs(number.adjusted()) > 300:
        raise ValueError(f"expected a finite number, got {brief(text)}")
    return number


def _whole(text: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError(f"{text} could be read in two ways; write it without the point")
    number = _decimal(text)
    if number != int(number):
        raise ValueError(f"expected a whole number, got {brief(text)}")
    return int(number)


def _integer(node: Node) -> int:
    return _whole(_text(node))


def _count(node: Node) -> int:
    return integer("value", _integer(node), 1, 2**62)


def _real(node: Node) -> float:
    return float(_decimal(_text(node)))


def _flag(node: Node) -> bool:
    if _text(node).lower() not in _FLAGS:
        raise ValueError(f"expected true or false, got {brief(node.value)}")
    return _FLAGS[node.value.lower()]


def _shape(node: Node) -> list[int | None]:
    """An axis of any length is null, or None as in Python."""
    if isinstance(node, yaml.SequenceNode):
        return [None if _is_null(n) or n.value == "None" else _integer(n) for n in node.value]
    axes = filter(None, map(str.strip, _text(node).strip("()").split(",")))
    return [None if axis in ("None", "null", "~") else _whole(axis) for axis in axes]


def _compression(node: Node) -> str:
    if _text(node).lower() not in ("lzf", "gzip"):
        raise ValueError(f"expected lzf or gzip, got {brief(node.value)}")
    return _text(node).lower()


def _entries(node: Node, depth: int = 0) -> dict[str, tuple[Node, Node]]:
    """A mapping's key and value nodes, with a `<<: *anchor` merged in."""
    if not isinstance(node, yaml.MappingNode) or depth > MAX_NESTING:
        raise _Mistake(node, "expected lines of the form 'key: value'")
    entries: dict[str, tuple[Node, Node]] = {}
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.value in entries:
            raise _Mistake(key, f"expected each key once, got {brief(getattr(key, 'value', ''))}")
        entries[_text(key)] = key, value
    return {**_entries(entries.pop("<<")[1], depth + 1), **entries} if "<<" in entries else entries


def _frame_stack(node: Node) -> int | dict[str, int]:
    if isinstance(node, yaml.MappingNode):
        return {name: _integer(value) for name, (_, value) in _entries(node).items()}
    return _integer(node)


def _mapping(
    node: Node, readers: Mapping[str, Reader], required: tuple[str, ...] = ()
) -> dict[str, Any]:
    values = {}
    for name, (key, value) in _entries(node).items():
        if name not in readers:
            raise _Mistake(key, f"unknown key {brief(name)}; {suggestion(name, readers)}")
        try:
            if not _is_null(value):
                values[name] = readers[name](value)
        except (TypeError, ValueError) as error:
            raise _Mistake(key, f"{name}: {error}") from None
    for name in required:
        if name not in values:
            raise _Mistake(node, f"the key {name!r} is missing")
    return values


class _Parser:
    def __init__(self, directory: str) -> None:
        self._directory, self._fields = directory, 0

    def root(self, node: Node) -> dict[str, Any]:
        readers: dict[str, Reader] = {
            **dict.fromkeys(("fields", "extras"), self._named_fields),
            **dict.fromkeys(("observation", "action", "reward"), self._field),
            **dict.fromkeys(("capacity", "batch_size", "seed"), _integer),
            **dict.fromkeys(("alpha", "eps"), _real),
            **dict.fromkeys(("persist", "exist_ok", "overwrite"), _flag),
            **dict.fromkeys(("path", "load"), self._path),
            "frame_stack": _frame_stack,
            "keys": self._keys,
            "name": _text,
            "limiter": self._limiter,
            "autosave": self._autosave,
            "record": self._record,
        }
        return _mapping(node, readers)

    def _path(self, node: Node) -> str:
        return os.path.realpath(os.path.join(self._directory, os.path.expanduser(_text(node))))

    def _keys(self, node: Node, depth: int = 0) -> Any:
        self._count_field(node, depth)
        if depth and isinstance(node, yaml.ScalarNode):
            return _text(node)
        return {name: self._keys(value, depth + 1) for name, (_, value) in _entries(node).items()}

    def _count_field(self, node: Node, depth: int) -> None:
        self._fields += 1
        if self._fields > 2 * MAX_FIELDS or depth >= MAX_NESTING:
            raise _Mistake(node, f"expected at most {MAX_FIELDS} fields, {MAX_NESTING} deep")

    def _limiter(self, node: Node) -> RateLimiter:
        readers = {"samples_per_insert": _real, "min_size": _integer, "tolerance": _real}
        return RateLimiter(**_mapping(node, readers, tuple(readers)))

    def _autosave(self, node: Node) -> Autosave:
        if isinstance(node, yaml.ScalarNode):
            return Autosave(self._path(node))
        readers: dict[str, Reader] = {"path": self._path, "at_rows": _count, "every_rows": _count}
        readers["every_seconds"] = lambda node: real("value", _real(node), 0.01)
        readers |= {"at_exit": _flag, "compression": _compression}
        return Autosave(**_mapping(node, readers, ("path",)))

    def _record(self, node: Node) -> dict[str, Any]:
        if isinstance(node, yaml.ScalarNode):
            return {"path": self._path(node)}
        return _mapping(node, {"path": self._path, "limit": _count}, ("path",))

    def _named_fields(self, node: Node, depth: int = 0) -> dict[str, Any]:
        return {name: self._field(value, depth) for name, (_, value) in _entries(node).items()}

    def _field(self, node: Node, depth: int = 0) -> Any:
        """A mapping of mappings is a group. Nothing, a dtype or a shape is short for a field."""
        self._count_field(node, depth)
        try:
            if not isinstance(node, yaml.MappingNode):
                if _is_null(node):
                    return Field()
                is_dtype = isinstance(node, yaml.ScalarNode) and re.match(
                    r"[^\W\d]|[?<=]", node.value
                )
                return Field((), _text(node)) if is_dtype else Field(_shape(node))
            children = [value for _, value in _entries(node).values()]
            if any(isinstance(child, yaml.MappingNode) for child in children):
                return self._named_fields(node, depth + 1)
            readers: dict[str, Reader] = dict.fromkeys(("dtype", "store_as", "compress"), _text)
            readers |= {"shape": _shape, "ratio": _real, "quality": _integer}
            return Field(**_mapping(node, readers))
        except (TypeError, ValueError) as error:
            raise _Mistake(node, str(error)) from None
