"""What `ReplayBuffer` and `TrajectoryBuffer` have in common."""

from typing import Any, cast

from . import _core, _priorities
from ._arguments import integer
from ._errors import InvariantError
from ._handle import Handle, totals
from ._layout import RingLayout
from ._recipe import Recipe
from ._sampler import Sampler
from ._scan import Candidates
from ._values import as_ids
from ._waiting import Deadline, wait


class RingBuffer(Handle):
    def _open(self) -> None:
        self._ring = cast(_core.Ring, self._segment.core)
        self._layout = cast(RingLayout, self._segment.blueprint)
        self._sampler = Sampler(self._ring, self._layout, self._scan)

    @staticmethod
    def _scan(sampler: Sampler, recipe: Recipe) -> Candidates:
        raise NotImplementedError

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._layout.capacity

    @property
    def fields(self) -> dict[str, Any]:
        """The schema: a `Field` for each name, nested as it was given."""
        return self._layout.schema.tree()

    def __len__(self) -> int:
        return self._ring.size()

    def update_priorities(self, ids: Any, priorities: Any) -> int:
        """Set these rows' priorities, and return how many were applied. Never waits.

        An update for a row that has been overwritten is dropped and counted in `stats()`. For a
        repeated id the last value wins, and id -1 is ignored.
        """
        ids = as_ids(ids)
        values = _priorities.one_each(_priorities.encode(self._ring, priorities), len(ids))
        return self._ring.update_priorities(ids, values)

    def wait_for(self, size: int, timeout: float | None = None) -> None:
        """Sleep until `len(self) >= size`, or raise `TimeoutError` after `timeout` seconds."""
        size = integer("size", size, 0, self.capacity)
        wait(self._ring, lambda: self._ring.size() >= size, Deadline(timeout), f"{size} rows")

    def clear(self) -> None:
        """Drop every row, including those being written. Ids are not reused."""
        self._ring.clear()

    def stats(self) -> dict[str, int]:
        """Counts over all processes, past and present.

        `size`, `capacity`, `added`, `sampled`, `updated` and `stale_updates` (priorities applied
        and dropped), `recovered` (slots taken back from the dead), `processes`, `handles` and
        `nbytes`.
        """
        self._ring.join()
        return {"size": len(self), "capacity": self.capacity, **totals(self._segment)}

    def check(self) -> None:
        """Verify a buffer that nobody is changing, or raise `InvariantError` naming the fault."""
        if broken := self._ring.check():
            invariant, slot = broken
            where = f" at slot {slot}" if slot >= 0 else ""
            raise InvariantError(f"buffer {self.name!r} breaks an invariant{where}: {invariant}")
