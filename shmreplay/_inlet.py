"""Writing rows: the core's fast path, and behind it the conversions, errors and waits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._layout import Column, RingLayout
from ._limiter import require_room
from ._priorities import LeafValues, one_each
from ._schema import Path, Schema
from ._values import Array
from ._waiting import Deadline, wait

Ids = NDArray[np.int64]
PER_LANE = "one for each environment"


class Links(NamedTuple):
    """Where rows go in a ring of episodes. See `struct job` in csrc/py_write.c."""

    chains: Ids
    lanes: Ids | None = None
    indexes: Ids | None = None

    def part(self, rows: slice) -> "Links":
        return Links(self.chains, *(None if array is None else array[rows] for array in self[1:]))


class Inlet:
    """Writes the fields in `schema`, each to its column: all of a row's, or some.

    A value that is larger than its column is a stack of frames, of which the row takes the newest.
    """

    def __init__(
        self, ring: _core.Ring, layout: RingLayout, schema: Schema, columns: Mapping[Path, Column]
    ) -> None:
        self.ring, self.layout, self.schema = ring, layout, schema
        specs = tuple(
            (
                columns[path].offset,
                columns[path].stored,
                f.shape,
                1 if f.shape == columns[path].shape else f.shape[0],
            )
            for path, f in schema.leaves.items()
        )
        self.form: Any = _core.Form(schema.names, tuple(schema.structure.values()), specs)

    def write(
        self,
        values: tuple[Any, ...],
        named: Mapping[str, Any],
        mode: int,
        priorities: LeafValues | None = None,
        timeout: float | None = None,
        links: Links | None = None,
        hint: str = "",
    ) -> Any:
        """One row's id, or in mode BATCHED an array of ids."""
        deadline = None if timeout is None else Deadline(timeout)
        begun = self.form and self.ring.write(self.form, values, named, mode, priorities, links)
        if begun is not None and type(begun) is not tuple:
            return begun  # and finished
        batched = bool(mode & _core.BATCHED)
        lanes = None if links is None or links.lanes is None else len(links.lanes)
        leaves = self.schema.convert(values, named, batched, hint, rows=lanes, rows_of=PER_LANE)
        ids = self.write_leaves(leaves, mode, priorities, deadline or Deadline(None), links, begun)
        return ids if batched else int(ids[0])

    def write_leaves(
        self,
        leaves: list[Array],
        mode: int,
        priorities: LeafValues | None,
        deadline: Deadline,
        links: Links | None = None,
        begun: tuple[Ids, int] | None = None,
    ) -> Ids:
        """Writes what `Schema.convert` returned, waiting where it must."""
        rows = len(leaves[0])
        priorities = None if priorities is None else one_each(priorities, rows)
        ids, done = begun or (np.empty(rows, np.int64), 0)
        if mode & _core.LIMITED and not done:
            self.admit(rows, deadline)

        def write_rest() -> bool:
            nonlocal done
            result = self.ring.write(
                self.form,
                (),
                self.schema.nest(leaf[done:] for leaf in leaves),
                _core.BATCHED,
                None if priorities is None else priorities[done:],
                links and links.part(slice(done, None)),
            )
            if result is not None:
                written = result[0][: result[1]] if isinstance(result, tuple) else result
                ids[done : done + len(written)] = written
                done += len(written)
            return done == rows

        try:
            wait(self.ring, write_rest, deadline, "a free slot: each is being written or held")
        except TimeoutError as error:
            error.add_note(f"{done} of this call's {rows} rows were stored")
            raise
        return ids

    def admit(self, rows: int, deadline: Deadline) -> None:
        """Waits until the rate limiter lets this many rows in."""
        limiter = self.layout.limiter
        if limiter is None or not rows:
            return
        require_room(limiter, inserts=rows - max(0, limiter.min_size - self.ring.size()), samples=1)
        wait(
            self.ring,
            lambda: self.ring.may_add(rows),
            deadline,
            "learners to catch up with the rate limiter",
        )

    def update(self, ids: Ids, leaves: list[Array]) -> int:
        return self.ring.update(self.form, (), self.schema.nest(leaves), ids)
