"""`SharedQueue`: rows that are each delivered once."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Self

from .. import _core
from .._ring.handle import RingHandle
from .._ring.views import View
from .._ring.write import RowWriter
from .._shm.interrupts import opens
from .._values.batch import Batch
from .._values.field import FieldTree
from .._values.nesting import as_keys
from .._values.schema import Schema
from .._values.types import Device, Ids, Space, Value
from .consumer import Consumer
from .layout import QueueLayout


class SharedQueue(RingHandle, _core.QueueAdder):
    """A queue of rows in named shared memory, for any number of producers and consumers.

    Nothing is overwritten, and each row is delivered once. Ids count the rows in the order of
    their delivery. `len` is the number that are waiting.
    """

    _parsers = {QueueLayout.kind: QueueLayout.parse}  # noqa: RUF012

    @classmethod
    @opens
    def create(
        cls,
        fields: Mapping[str, FieldTree] | Space,
        capacity: int,
        *,
        name: str | None = None,
        persist: bool = False,
        exist_ok: bool = False,
    ) -> Self:
        """Create a queue and reserve all its memory. The arguments are `ReplayBuffer.create`'s."""
        layout = QueueLayout(Schema(fields), capacity)
        with cls._creating(layout, name=name, persist=persist, exist_ok=exist_ok) as self:
            return self

    def _open(self) -> None:
        super()._open()
        columns = list(self._layout.columns.values())
        self._writer = RowWriter(self._ring, self._layout.schema, columns)
        self._consumer = Consumer(self._ring)
        self._bind(self._core, self._writer.form)

    def _add_slowly(self, /, *values: Value, timeout: float | None = None, **named: Value) -> int:
        """`add` is in the core, which calls this to convert, to wait, or to raise."""
        hint = "; use extend() to add several rows"
        return self._writer.write_one(values, named, None, timeout, hint=hint)

    def extend(self, /, *values: Value, timeout: float | None = None, **named: Value) -> Ids:
        """Append several rows, given with a leading axis, and return their ids.

        They go in as room is made, so they may be more than the capacity.
        """
        return self._writer.write_many(values, named, None, timeout, hint="; use add() for one row")

    def take(
        self,
        n: int,
        *,
        partial: bool = False,
        fields: Iterable[str] | None = None,
        device: Device | None = None,
        out: Batch | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Remove the `n` oldest rows, once that many are there. With `partial`, what there is now.

        After `shutdown` it gives what is left, the last batch short, and then raises `ClosedError`.
        The other keywords are `ReplayBuffer.sample`'s.
        """
        return self._consumer.take(n, partial, as_keys(fields), device, out, timeout)

    def view(
        self,
        n: int,
        *,
        fields: Iterable[str] | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> AbstractContextManager[Batch]:
        """`take` for a `with` block, which keeps the rows' slots until it ends.

        The batch is the shared memory itself if those are neighbours, and otherwise a copy.
        """
        hold = functools.partial(self._consumer.hold, n, as_keys(fields), device, timeout)
        return View(self, hold)
