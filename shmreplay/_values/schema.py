"""A tree of named fields, and the check of a call's arguments against it."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .._arguments import brief, suggestion
from .convert import fit, is_large, outline, require_shape
from .convert_ragged import fit_variable, has_own_length
from .field import Field, stored_dtype
from .nesting import Nesting, Path
from .ragged import Ragged
from .spaces import by_key, fields_of, is_space
from .types import Array

MAX_FIELDS = 1024
MAX_NESTING = 16
MAX_NAME_LENGTH = 255
RESERVED = ("priority", "timeout", "ids")


def label(path: Path) -> str:
    return "field " + brief(".".join(map(str, path)))


class Schema(Nesting):
    """Fields under names, nested in dicts and tuples. `fields` lists them depth first."""

    def __init__(self, fields: Any) -> None:
        self.fields: dict[Path, Field] = {}
        fields = fields_of(fields, "fields") if is_space(fields) else fields
        if not isinstance(fields, Mapping):
            raise TypeError(f"fields: expected a dict of names and fields, got {brief(fields)}")
        super().__init__(self._adopt(fields, ()))
        for name in self.names:
            if name in RESERVED or name.startswith("_"):
                raise ValueError(
                    f"{label((name,))}: {', '.join(RESERVED)} and names that start with '_' are "
                    "kept for keyword arguments; choose another name"
                )

    def _adopt(self, node: Any, path: Path) -> Any:
        if len(path) > MAX_NESTING:
            raise ValueError(f"{label(path)}: expected at most {MAX_NESTING} levels of nesting")
        node = fields_of(node, label(path)) if is_space(node) else node
        if isinstance(node, Field):
            if len(self.fields) == MAX_FIELDS:
                raise ValueError(f"expected at most {MAX_FIELDS} fields; join some into one array")
            self.fields[path] = node
            return None
        if isinstance(node, Mapping) and node:
            return {_name(key): self._adopt(child, (*path, key)) for key, child in node.items()}
        if isinstance(node, tuple) and node and not isinstance(node[0], int):
            return tuple(self._adopt(child, (*path, i)) for i, child in enumerate(node))
        if isinstance(node, Mapping):
            raise ValueError(f"{label(path) if path else 'fields'}: expected at least one field")
        raise TypeError(
            f"{label(path)}: expected a Field, a gymnasium space or a dict of them, got "
            f"{brief(node)}; write Field(shape, dtype), or Field.like(example)"
        )

    def tree(self, change: Callable[[Path, Field], Any] = lambda _, field: field) -> dict[str, Any]:
        return self.nest(change(path, field) for path, field in self.fields.items())

    def part(self, values: Mapping[str, Any]) -> "Schema":
        """The fields that `values` names."""
        return Schema(_part(self.tree(), values, ()))

    def convert(
        self,
        positional: Sequence[Any],
        named: Mapping[str, Any],
        *,
        batched: bool,
        hint: str = "",
        rows: int | None = None,
        rows_of: str = "as in the first field",
    ) -> list[Array]:
        """A call's arguments as one exact array for each field, with equal leading axes.

        `hint` ends the error for one row given where several were due, or the reverse.
        """
        if len(positional) > len(self.names):
            raise TypeError(f"expected {len(self.names)} values, got {len(positional)}")
        if hint and positional and self._is_whole_row(positional[0]):
            call = "extend" if batched else "add"
            raise TypeError(f"expected a value for each field, got a dict; write {call}(**values)")
        values = dict(zip(self.names, positional, strict=False))
        if twice := named and values.keys() & named.keys():
            raise TypeError(f"{label((twice.pop(),))} was given both by position and by name")
        if values and named:  # those that came by position are not what an unknown keyword meant
            _require_known({k: v for k, v in self.structure.items() if k not in values}, named, ())
        given = self.in_order({**values, **named})
        if any(map(is_large, given)):
            self._require_shapes(given, batched, hint, rows, rows_of)
        arrays, taken = [], 0
        for (shape, dtype, name, field), value in zip(self._targets, given, strict=True):
            if field and has_own_length(value, field):
                array = fit_variable(value, field, name, int(batched), hint, taken)
                taken += array.values.nbytes if type(array) is Ragged else 0
            else:
                array = fit(value, shape, dtype, name, batched, hint)
            arrays.append(array)
            rows = _require_rows(name, len(array), rows, rows_of)
        return arrays

    def in_order(self, values: Mapping[str, Any]) -> list[Any]:
        """The value for each field."""
        return list(_in_order_of(self.structure, values, (), self._records))

    @functools.cached_property
    def _records(self) -> set[Path]:
        """The dicts whose fields are all of any length, as those of a graph or a sequence are."""
        parents = {
            variable: {
                p[:n]
                for p, f in self.fields.items()
                if f.is_variable == variable
                for n in range(1, len(p))
            }
            for variable in (True, False)
        }
        return parents[True] - parents[False]

    def _is_whole_row(self, first_value: Any) -> bool:
        """Whether it names our fields, and not the parts of the first one."""
        if not isinstance(first_value, Mapping):
            return False
        parts = self.structure[self.names[0]]
        keys = set(first_value.keys()) - set(parts if isinstance(parts, dict) else ())
        return not keys.isdisjoint(self.names)

    def _require_shapes(
        self,
        given: list[Any],
        batched: bool,
        hint: str,
        rows: int | None,
        rows_of: str,
    ) -> None:
        for (shape, _, name, field), value in zip(self._targets, given, strict=True):
            if not (field and has_own_length(value, field)):
                found = outline(value)
                require_shape(found, shape, name, batched, hint)
                rows = _require_rows(name, found[0] if batched else 1, rows, rows_of)

    @functools.cached_property
    def _targets(self) -> list[tuple[tuple[int, ...], Any, str, Field | None]]:
        """The last is the field, if its values may have a length of their own."""
        return [
            (f.shape, stored_dtype(f), label(path), f if f.is_variable or f.quality else None)
            for path, f in self.fields.items()
        ]

    def to_json(self) -> Any:
        return _to_json(self.tree())

    @staticmethod
    def from_json(document: Any) -> "Schema":
        return Schema(_from_json(document))


def _require_rows(name: str, found: int, rows: int | None, rows_of: str) -> int:
    if rows not in (None, found):
        raise ValueError(f"{name}: expected {rows} rows, {rows_of}, got {found}")
    return found


def with_extras(fixed: dict[str, Any], extras: Any, taken: Sequence[str]) -> Schema:
    """The schema of a buffer that has fields of its own, and batches or keywords named `taken`."""
    if not isinstance(extras, Mapping | None):
        raise TypeError(f"extras: expected a dict of names and fields, got {brief(extras)}")
    for name in extras or ():
        if name in fixed or name in taken:
            raise ValueError(f"extras: this buffer already uses {name!r}; choose another name")
    return Schema({**fixed, **(extras or {})})


def _name(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError(f"expected a field's name to be a string, got {brief(key)}")
    if len(key) > MAX_NAME_LENGTH:
        raise ValueError(f"{label((key,))}: expected at most {MAX_NAME_LENGTH} characters")
    return sys.intern(str(key))  # so that the core can match keywords by identity


def _require_known(known: Mapping[str, Any], values: Any, path: Path) -> None:
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(f"{label(path)}: expected a dict of {list(known)}, got {brief(values)}")
    for key in values.keys():  # noqa: SIM118 (a TensorDict iterates over its rows)
        if key not in known:
            raise TypeError(f"unknown {label((*path, key))}; {suggestion(key, known)}")


def _in_order_of(structure: Any, value: Any, path: Path, records: set[Path]) -> Iterator[Any]:
    """The parts of `value` that stand where `structure` has its fields."""
    if structure is None:
        yield value
    elif isinstance(structure, dict):
        if path in records and isinstance(value, list | tuple):
            value = by_key(value, list(structure), label(path))
        _require_known(structure, value, path)
        for key, child in structure.items():
            if key not in value:
                raise TypeError(f"{label((*path, key))} is missing")
            yield from (
                _in_order_of(child, value[key], (*path, key), records) if child else (value[key],)
            )
    elif isinstance(value, tuple | list) and len(value) == len(structure):
        for i, child in enumerate(structure):
            yield from _in_order_of(child, value[i], (*path, i), records)
    else:
        raise TypeError(f"{label(path)}: expected a tuple of {len(structure)}, got {brief(value)}")


def _part(node: Any, values: Any, path: Path) -> Any:
    if not isinstance(node, dict) or (path and isinstance(values, list | tuple)):
        return node
    _require_known(node, values, path)
    return {key: _part(node[key], values[key], (*path, key)) for key in node if key in values}


def _to_json(node: Any) -> Any:
    if isinstance(node, dict):
        return {"dict": [[key, _to_json(child)] for key, child in node.items()]}
    if isinstance(node, tuple):
        return {"tuple": [_to_json(child) for child in node]}
    return field_to_json(node)


def field_to_json(field: Field) -> dict[str, Any]:
    document: dict[str, Any] = {"shape": list(field.shape), "dtype": field.dtype.name}
    if field.store_as is not None:
        document["store_as"] = field.store_as.name
    if field.compress:
        document["compress"] = field.compress
    if field.ratio:
        document["ratio"] = field.ratio
    if field.quality:
        document["quality"] = field.quality
    return document


def _from_json(node: Any) -> Any:
    if "dict" in node:
        return {key: _from_json(child) for key, child in node["dict"]}
    if "tuple" in node:
        return tuple(_from_json(child) for child in node["tuple"])
    return Field(**node)
