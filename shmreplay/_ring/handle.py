"""`RingHandle`: what every public class over a ring of slots has."""

from typing import Any

from .._errors import InvariantError
from .._shm.handle import Handle
from .._shm.seats import totals
from .ring import Ring


class RingHandle(Handle):
    def _open(self) -> None:
        self._ring = Ring(self._segment)
        self._core, self._layout = self._ring.core, self._ring.layout

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return self._layout.capacity

    @property
    def fields(self) -> dict[str, Any]:
        """The schema: a `Field` for each name, nested as it was given."""
        return self._layout.schema.tree()

    def __len__(self) -> int:
        return self._core.size()

    def stats(self) -> dict[str, int]:
        """Counts over all processes, past and present.

        `size`, `capacity`, `added`, `sampled`, `updated` and `stale_updates` (priorities applied
        and dropped), `recovered` (slots taken back from the dead), `processes`, `handles` and
        `nbytes`.
        """
        self._core.join()
        return {"size": len(self), "capacity": self.capacity, **totals(self._segment)}

    def check(self) -> None:
        """Verify a buffer that nobody is changing, or raise `InvariantError` naming the fault."""
        if broken := self._core.check():
            invariant, slot = broken
            where = f" at slot {slot}" if slot >= 0 else ""
            raise InvariantError(f"buffer {self.name!r} breaks an invariant{where}: {invariant}")
