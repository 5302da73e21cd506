"""Writing rows: the core's fast path, and behind it the conversions, errors and waits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._shm.waiting import Deadline, wait
from .._values.schema import Schema
from .._values.types import Array, Ids
from .layout import Column
from .limiter import wait_to_add
from .priorities import LeafValues, one_each
from .ring import Ring

PER_LANE = "one for each environment"


class Links(NamedTuple):
    """Where rows go in a ring of episodes. See `struct job` in csrc/python/write_rows.h."""

    chains: Ids
    lanes: Ids | None = None
    indexes: Ids | None = None

    def part(self, rows: slice) -> "Links":
        return Links(self.chains, *(None if array is None else array[rows] for array in self[1:]))


class BaseRowWriter(ABC):
    """Writes the fields in `schema`: all of a row's, or some.

    `values` and `named` are a call's arguments, and `hint` ends the error for a wrong leading
    axis. Without `leaf_values`, rows get the default priority.
    """

    def __init__(self, ring: Ring, schema: Schema) -> None:
        self.ring, self.core, self.schema = ring, ring.core, schema

    def write_one(
        self,
        values: tuple[Any, ...],
        named: Mapping[str, Any],
        leaf_values: LeafValues | None,
        timeout: float | None,
        links: Links | None = None,
        hint: str = "",
    ) -> int:
        deadline = Deadline(timeout)
        arrays = self.schema.convert(values, named, batched=False, hint=hint)
        return int(self.write_arrays(arrays, leaf_values, deadline, links, limited=True)[0])

    def write_many(
        self,
        values: tuple[Any, ...],
        named: Mapping[str, Any],
        leaf_values: LeafValues | None,
        timeout: float | None,
        links: Links | None = None,
        hint: str = "",
    ) -> Ids:
        deadline = Deadline(timeout)
        lanes = None if links is None or links.lanes is None else len(links.lanes)
        arrays = self.schema.convert(
            values, named, batched=True, hint=hint, rows=lanes, rows_of=PER_LANE
        )
        return self.write_arrays(arrays, leaf_values, deadline, links, limited=True)

    def write_arrays(
        self,
        arrays: list[Array],
        leaf_values: LeafValues | None,
        deadline: Deadline,
        links: Links | None = None,
        *,
        limited: bool = False,
    ) -> Ids:
        """Writes what `Schema.convert` returned. If `limited`, the rate limiter may hold it up."""
        rows = len(arrays[0])
        leaf_values = None if leaf_values is None else one_each(leaf_values, rows)
        if limited and self.ring.layout.limiter is not None:
            wait_to_add(self.core, self.ring.layout.limiter, rows, deadline)
        return self._write(arrays, leaf_values, deadline, links)

    @abstractmethod
    def _write(
        self,
        arrays: list[Array],
        leaf_values: LeafValues | None,
        deadline: Deadline,
        links: Links | None,
    ) -> Ids: ...

    @abstractmethod
    def update(self, ids: Ids, arrays: list[Array]) -> int:
        """Rewrites these stored rows, and returns how many."""


class RowWriter(BaseRowWriter):
    """Writes each field to its column, in one call to the core if the arguments allow.

    A value that is larger than its column is a stack of frames, of which the row takes the newest.
    """

    def __init__(self, ring: Ring, schema: Schema, columns: Sequence[Column]) -> None:
        super().__init__(ring, schema)
        specs = tuple(
            (
                column.offset,
                column.stored,
                field.shape,
                1 if field.shape == column.shape else field.shape[0],
            )
            for field, column in zip(schema.fields.values(), columns, strict=True)
        )
        self.form = _core.Form(schema.names, tuple(schema.structure.values()), specs)

    def write_one(
        self,
        values: tuple[Any, ...],
        named: Mapping[str, Any],
        leaf_values: LeafValues | None,
        timeout: float | None,
        links: Links | None = None,
        hint: str = "",
    ) -> int:
        if timeout is not None:
            Deadline(timeout)  # a bad one is refused before anything is written
        row_id = self.core.write_one(self.form, values, named, True, leaf_values, links)
        if row_id >= 0:
            return row_id
        return super().write_one(values, named, leaf_values, timeout, links, hint)

    def write_many(
        self,
        values: tuple[Any, ...],
        named: Mapping[str, Any],
        leaf_values: LeafValues | None,
        timeout: float | None,
        links: Links | None = None,
        hint: str = "",
    ) -> Ids:
        if timeout is not None:
            Deadline(timeout)
        ids = self.core.write_many(self.form, values, named, True, leaf_values, links)
        if ids is None:
            return super().write_many(values, named, leaf_values, timeout, links, hint)
        if ids.item(-1) < 0:  # the free slots ran out
            arrays = self.schema.convert(values, named, batched=True)
            leaf_values = None if leaf_values is None else one_each(leaf_values, len(ids))
            self._write_rest(ids, _written(ids), arrays, leaf_values, Deadline(timeout), links)
        return ids

    def _write(
        self,
        arrays: list[Array],
        leaf_values: LeafValues | None,
        deadline: Deadline,
        links: Links | None,
    ) -> Ids:
        named = self.schema.nest(arrays)
        ids = self.core.write_many(self.form, (), named, False, leaf_values, links)
        ids = np.full(len(arrays[0]), -1) if ids is None else ids
        if len(ids) and ids.item(-1) < 0:
            self._write_rest(ids, _written(ids), arrays, leaf_values, deadline, links)
        return ids

    def _write_rest(
        self,
        ids: Ids,
        done: int,
        arrays: list[Array],
        leaf_values: LeafValues | None,
        deadline: Deadline,
        links: Links | None,
    ) -> None:
        def write(rest: slice) -> Ids | None:
            named = self.schema.nest(array[rest] for array in arrays)
            part = None if leaf_values is None else leaf_values[rest]
            return self.core.write_many(
                self.form, (), named, False, part, links and links.part(rest)
            )

        write_until_done(self.core, write, ids, done, deadline)

    def update(self, ids: Ids, arrays: list[Array]) -> int:
        return self.core.update(self.form, (), self.schema.nest(arrays), ids)


def write_until_done(
    core: _core.Ring, write: Callable[[slice], Ids | None], ids: Ids, done: int, deadline: Deadline
) -> None:
    """Writes all but the first `done` rows, through the core's `write_many`, and sets their ids."""

    def try_to_finish() -> bool:
        nonlocal done
        while done < len(ids) and (written := write(slice(done, None))) is not None:
            ids[done : done + len(written)] = written
            done += _written(written)
        return done == len(ids)

    try:
        wait(
            core,
            try_to_finish,
            deadline,
            "a free slot: each is being written, held, or in a full queue",
        )
    except TimeoutError as error:
        error.add_note(f"{done} of this call's {len(ids)} rows were stored")
        raise


def _written(ids: Ids) -> int:
    """How many rows a `write_many` of the core's stored."""
    return len(ids) if ids.item(-1) >= 0 else int(np.count_nonzero(ids >= 0))
