"""`RowWriter`: the core writes; if it finds the values unusual, Python converts them once."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._shm.waiting import Deadline
from .._values.field import Field
from .._values.frames import CHANNELS_LAST
from .._values.schema import Schema, label
from .._values.types import Array, Ids
from .layout import Column
from .priorities import LeafValues, one_each
from .ring import Ring

_NO_ROWS = slice(0)


class Links(NamedTuple):
    """Where rows go in a ring of episodes. See `struct rows` in csrc/ring/write.h."""

    chains: Ids
    chain_of: Ids | None = None
    indexes: Ids | None = None


def _for_the_core(field: Field, column: Column) -> list[tuple[Any, ...]]:
    place, lz4, stack = (column.offset, column.stored), field.compress == "lz4", column.stack
    frames = (stack.frames,) if stack else ()
    if lengths := column.lengths:
        kinds = {"U": _core.TEXT, "S": _core.BYTES}
        kind = _core.JPEG if column.images else kinds.get(field.dtype.kind, _core.NUMBERS)
        of_lengths = lengths.offset, lengths.stored, (*frames, *lengths.shape), math.prod(frames)
        return [(*of_lengths, _core.LENGTHS), (*place, column.shape, 1, kind, lz4)]
    shape = (*frames, *column.shape) if _has_channels_last(column) else field.shape
    keeping = _core.FIXED if column.in_store else _core.IN_ROW
    return [(*place, shape, math.prod(frames), keeping, lz4)]


def _has_channels_last(column: Column) -> bool:
    return bool(column.stack and column.stack.joined == CHANNELS_LAST)


def _encoded(array: Array, column: Column, name: str, whole: Array | slice) -> Array:
    stack, images = column.stack, column.images
    array = stack.split(array) if stack else array
    if not images:
        return np.ascontiguousarray(array)
    if array.dtype.hasobject:
        if stack and (
            stack.joined is not None or array.shape[1:] != (stack.frames, *images.leading)
        ):
            raise TypeError(f"{name}: expected this stack of frames as an array, and not as bytes")
        return array
    if not stack:
        return images.encode(array)
    wanted = np.zeros(array.shape[:2], bool)
    wanted[:, -1] = wanted[whole] = True
    return images.encode(array, wanted)


class RowWriter:
    """Writes the fields in `schema`: all of a row's, or some.

    A value that is larger than its column is a stack of frames, of which the row takes the newest.
    Without `leaf_values`, rows get the default priority.
    """

    def __init__(
        self,
        ring: Ring,
        schema: Schema,
        columns: Sequence[Column] | None = None,
        *,
        whole_stacks: bool = False,
    ) -> None:
        self.core, self.schema = ring.core, schema
        fields = schema.fields.values()
        columns = [
            column
            if column.stack and column.stack.shape == field.shape
            else replace(column, stack=None)
            for column, field in zip(
                columns or map(ring.layout.columns.__getitem__, schema.fields), fields, strict=True
            )
        ]
        self._to_encode = [
            (i, column, label(path))
            for i, (column, path) in enumerate(zip(columns, schema.fields, strict=True))
            if column.images or _has_channels_last(column)
        ]
        specs = tuple(itertools.chain(*map(_for_the_core, fields, columns)))
        self.form = _core.Form(schema.names, tuple(schema.structure.values()), specs, whole_stacks)

    def encoded(self, arrays: list[Array], whole: Array | slice = _NO_ROWS) -> list[Array]:
        """What `Schema.convert` returned, as the core takes it.

        Of stacks, only the newest frames become JPEGs, but for those in the rows that are `whole`.
        """
        arrays = list(arrays)
        for i, column, name in self._to_encode:
            arrays[i] = _encoded(arrays[i], column, name, whole)
        return arrays

    def write(
        self,
        values: tuple[Any, ...],
        named: Mapping[str, Any],
        batched: bool,
        leaf_values: LeafValues | None,
        timeout: float | None,
        links: Links | None = None,
        unusual: bool = False,
    ) -> Any:
        """A call's arguments, which the core may have found `unusual` already.

        Returns the ids if they are `batched`, and else the one id.
        """
        deadline = None if timeout is None else Deadline(timeout)
        if not unusual:
            ids = self.core.write(
                self.form, values, named, batched, False, leaf_values, links, deadline
            )
            if ids is not None:
                return ids
        hint = "; use add() for one row" if batched else "; use extend() to add several rows"
        arrays = self.schema.convert(values, named, batched=batched, hint="" if links else hint)
        ids = self.write_arrays(arrays, leaf_values, deadline, links)
        return ids if batched else int(ids[0])

    def write_arrays(
        self,
        arrays: list[Array],
        leaf_values: LeafValues | None,
        deadline: Deadline | None,
        links: Links | None = None,
        *,
        imported: bool = False,
    ) -> Ids:
        """What `Schema.convert` returned. No rate limiter holds up rows that are `imported`."""
        leaf_values = None if leaf_values is None else one_each(leaf_values, len(arrays[0]))
        ids: Ids = self.core.write(
            self.form, (), self.named(arrays), True, imported, leaf_values, links, deadline
        )
        assert ids is not None
        return ids

    def named(self, arrays: list[Array]) -> dict[str, Any]:
        """What `Schema.convert` returned, as keywords for the core."""
        return self.schema.nest(self.encoded(arrays))
