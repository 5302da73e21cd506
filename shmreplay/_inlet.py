"""Writing rows: the core's fast path, and behind it the conversions, errors and waits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._layout import RingLayout
from ._limiter import require_room
from ._priorities import LeafValues, one_each
from ._schema import Schema
from ._values import Array
from ._waiting import Deadline, wait

Ids = NDArray[np.int64]


class Inlet:
    """Writes the fields in `schema`: all of a row's, or some.

    With `stacks`, a value is a whole stack of frames, of which the row takes the newest.
    """

    def __init__(
        self, ring: _core.Ring, layout: RingLayout, schema: Schema, *, stacks: bool = True
    ) -> None:
        self.ring, self.layout, self.schema = ring, layout, schema
        columns = tuple(
            (
                layout.columns[path].offset,
                layout.columns[path].stored,
                field.shape,
                layout.frames(path) if stacks else 1,
            )
            for path, field in schema.leaves.items()
        )
        self.form = _core.Form(schema.names, tuple(schema.structure.values()), columns)

    def write(
        self,
        values: tuple[Any, ...],
        named: Mapping[str, Any],
        mode: int,
        priorities: LeafValues | None = None,
        timeout: float | None = None,
        chains: Ids | None = None,
        lanes: Ids | None = None,
        hint: str = "",
    ) -> Any:
        """One row's id, or in mode BATCHED an array of ids."""
        deadline = None if timeout is None else Deadline(timeout)
        result = self.ring.write(self.form, values, named, mode, priorities, chains, lanes)
        if result is not None and type(result) is not tuple:
            return result
        batched = bool(mode & _core.BATCHED)
        leaves = self.schema.convert(values, named, batched, hint)
        ids = self.write_leaves(
            leaves, mode, priorities, deadline or Deadline(None), chains, lanes, result
        )
        return ids if batched else int(ids[0])

    def write_leaves(
        self,
        leaves: list[Array],
        mode: int,
        priorities: LeafValues | None,
        deadline: Deadline,
        chains: Ids | None = None,
        lanes: Ids | None = None,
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
                mode & _core.OPENING | _core.BATCHED,
                None if priorities is None else priorities[done:],
                chains,
                None if lanes is None else lanes[done:],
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
