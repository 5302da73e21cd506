"""`Columns`: the arrays that all of a dataset's parts have, as one table."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._arguments import brief
from .._shm.interrupts import safe_point
from .._storage import blocks
from .._values.field import Field
from .._values.types import Array
from .arrays import JPEG, NOT_NUMBERS, Entry
from .part import Part
from .report import Answer, Report, some

Tree = Any  # a column's name, or a dict or tuple of trees
_USUAL_TEXT = 1024  # bytes, for the size of blocks
_ENCODED_SHARE = 16  # and of its pixels' bytes, an encoded image counts as this part


class Columns:
    """`entries` has each column's entry in the first part, with any problem that another adds."""

    def __init__(self, parts: list[Part], report: Report) -> None:
        filled = [part for part in parts if any(entry.rows for entry in part.entries.values())]
        self.parts, self.report = filled or parts[:1], report
        if filled:
            kept = set(map(id, filled))
            report.leave_out([part.label for part in parts if id(part) not in kept], "empty")
        first = self.parts[0]
        self.has_parts = bool(first.label)
        self.nests = first.nests or self.has_parts
        names = dict.fromkeys(name for part in self.parts for name in part.entries)
        self.entries = {name: self._common_entry(name) for name in names}
        self._groups = {name[: m.start()] for name in names for m in re.finditer("/", name)}

    def _common_entry(self, name: str) -> Entry:
        first = next(part.entries[name] for part in self.parts if name in part.entries)
        dtypes = set()
        for part in self.parts:
            entry = part.entries.get(name)
            if entry is None:
                return first._replace(problem=f"missing from {brief(part.label)}")
            if entry.problem is not None:
                return first._replace(problem=entry.problem)
            if (len(entry.shape), entry.shape[1:]) != (len(first.shape), first.shape[1:]):
                return first._replace(problem=f"of shape {entry.shape} in {brief(part.label)}")
            if (entry.is_text or first.is_text) and entry.dtype != first.dtype:
                return first._replace(problem=f"{entry.dtype.name} in {brief(part.label)}")
            dtypes.add(entry.dtype)
        return first if first.is_text else first._replace(dtype=np.result_type(*dtypes))

    def has(self, name: str) -> bool:
        """As an array with rows, or as a group."""
        entry = self.entries.get(name)
        return name in self._groups if entry is None else not entry.is_one_value

    def under(self, name: str) -> list[str]:
        """The column of this name, or else those in the group."""
        if name in self.entries:
            return [name]
        return [other for other in self.entries if other.startswith(name + "/")]

    def readable(self, names: Iterable[str]) -> list[str]:
        """Those that have rows of numbers or of text. The rest are reported."""
        kept = []
        for name in names:
            entry = self.entries[name]
            if entry.problem or not entry.shape:
                self.report.leave_out([name], entry.problem or "one value, not rows")
            else:
                kept.append(name)
        return kept

    def tree(self, names: Iterable[str], group: str = "") -> Tree:
        """These columns of a group, nested as the file has them."""
        names = list(names)
        if names == [group]:
            return group
        if not (self.nests or group):
            return {name: name for name in names}
        prefix = group + "/" if group else ""
        children: dict[str, list[str]] = {}
        for name in names:
            inner = name.removeprefix(prefix)
            key = inner.partition("/")[0]
            children.setdefault(inner if not key or prefix + key in names else key, []).append(name)
        tree = {key: self.tree(inner, prefix + key) for key, inner in children.items()}
        places = [f"_index_{i}" for i in range(len(tree))]
        is_tuple = group and self.has_parts and set(tree) == set(places)
        return tuple(tree[place] for place in places) if is_tuple else tree

    def lengths(self, name: str) -> list[int]:
        return [part.entries[name].rows for part in self.parts]

    def surplus(self, name: str, lengths: list[int]) -> int | None:
        """How many rows it has beyond these, if that is the same in every part."""
        found = {ours - theirs for ours, theirs in zip(self.lengths(name), lengths, strict=True)}
        return found.pop() if len(found) == 1 else None

    def require_length(
        self, names: Iterable[str], like: str, surplus: int = 0, answers: Iterable[Answer] = ()
    ) -> None:
        for name in names:
            for part in self.parts:
                rows, expected = part.entries[name].rows, part.entries[like].rows
                if rows != expected + surplus:
                    where = f" in {brief(part.label)}" if part.label else ""
                    raise self.report.refusal(
                        f"expected equally long arrays, but{where} {brief(like)} has "
                        f"{expected} rows and {brief(name)} has {rows}",
                        *answers,
                    )

    def require_readable(self, names: Iterable[str]) -> None:
        for name in names:
            if problem := self.entries[name].problem:
                raise self.report.refusal(f"{brief(name)} is needed, but is {problem}")

    def require_numbers(self, names: list[str]) -> None:
        self.require_readable(names)
        for name in names:
            if self.entries[name].is_text:
                raise self.report.refusal(f"{brief(name)} is needed, but is {NOT_NUMBERS}")

    def require_rows(self, names: list[str]) -> None:
        """Rows of no bytes take no room in a file, so it could claim any number."""
        for name in names:
            if not self.entries[name].shape:
                raise self.report.refusal(f"expected rows in {brief(name)}, got one value")
        if sum(self.lengths(names[0])) and not self._row_bytes(names):
            raise self.report.refusal(f"the rows of {some(names)} hold no numbers")

    def is_one_number_a_row(self, name: str) -> bool:
        entry = self.entries.get(name)
        if entry is None or entry.is_text:
            return False
        return bool(entry.shape) and math.prod(entry.shape[1:]) == 1

    def is_one_number_a_part(self, name: str) -> bool:
        entry = self.entries.get(name)
        is_number = entry is not None and not entry.shape and entry.dtype.kind in "biuf"
        return is_number and self.has_parts

    def field(self, name: str) -> Field:
        shape, dtype, _, encoding = self.entries[name]
        try:
            return Field(shape[1:], dtype, compress="jpeg" if encoding == JPEG else None)
        except ValueError as error:
            raise self.report.refusal(f"{brief(name)} cannot be a field: {error}") from None

    def _row_bytes(self, names: Iterable[str]) -> int:
        def size(name: str) -> int:
            field, share = self.field(name), _ENCODED_SHARE if self.entries[name].encoding else 1
            return -(-math.prod(field.shape) * (field.dtype.itemsize or _USUAL_TEXT) // share)

        return sum(map(size, names))

    def blocks(self, names: list[str], lengths: list[int]) -> Iterator[tuple[Part, int, int]]:
        """A part, a start and a stop for each run of rows that is small enough to read at once."""
        step = max(1, blocks.BLOCK_BYTES // (8 + self._row_bytes(names)))
        for part, length in zip(self.parts, lengths, strict=True):
            for start in range(0, length, step):
                safe_point()
                yield part, start, min(start + step, length)

    def blank_rows(self, names: list[str], lengths: list[int]) -> Array:
        """For each row of all the parts, whether these columns hold only zeros, NaN and ""."""
        found = [np.empty(0, bool)]
        for part, start, stop in self.blocks(names, lengths):
            found.append(blank := np.ones(stop - start, bool))
            for name in names:
                if blank.any():
                    blank &= is_blank(self.read(part, name, start, stop))
        return np.concatenate(found)

    def read(self, part: Part, name: str, start: int, stop: int) -> Array:
        """Those of these rows that the part has, in the column's dtype."""
        rows, *shape = part.entries[name].shape or (1,)
        array, entry = part.read(name, start, stop), self.entries[name]
        if array.shape != (max(0, min(stop, rows) - start), *(() if entry.encoding else shape)):
            raise self.report.refusal(f"{brief(name)} changed while it was read")
        return array if entry.is_text or entry.encoding else array.astype(entry.dtype, copy=False)


def is_blank(rows: Array) -> Array:
    blank = ~rows.astype(bool) | (rows != rows)
    return np.asarray(blank.all(axis=tuple(range(1, rows.ndim))))


def is_metadata(name: str) -> bool:
    """D4RL keeps its policy's weights there, whose length may be anything."""
    return name.startswith("metadata/")
