"""`SharedQueue`: rows that are each delivered once."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from .. import _core
from .._errors import ShutDownError
from .._ring.layout import RingLayout
from .._ring.ring import RingHandle
from .._ring.views import View
from .._ring.write import RowWriter
from .._sampling.loader import Loader
from .._shm.creating import Lifetime
from .._shm.interrupts import opens
from .._summary.description import Description
from .._summary.rows import describe_ring
from .._values.batch import Batch
from .._values.field import FieldTree
from .._values.nesting import Key, as_keys
from .._values.schema import Schema
from .._values.types import Device, Ids, Space, Value
from .choosing import Minimum
from .consumer import Consumer


class QueueLayout(RingLayout):
    """Its rows and stores lie as a ring's do, and its order after them."""

    kind = "SharedQueue"
    core_type = _core.Queue

    def __init__(self, schema: Schema, capacity: int, version: int | None = None) -> None:
        super().__init__(schema, capacity, version=version)
        self.body_bytes += _core.order_bytes(self.capacity)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "fields": self.schema.to_json(), "capacity": self.capacity}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> Self:
        options = dict(options)
        return cls(Schema.from_json(options.pop("fields")), version=version, **options)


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
        overwrite: bool = False,
    ) -> Self:
        """Create a queue and reserve its memory. The arguments are `ReplayBuffer.create`'s."""
        layout = QueueLayout(Schema(fields), capacity)
        with cls._creating(layout, Lifetime(name, persist, exist_ok, overwrite)) as self:
            return self

    def _open(self) -> None:
        super()._open()
        self._writer = RowWriter(self._ring, self._layout.schema)
        self._consumer = Consumer(self._ring)
        self._bind(self._core, self._writer.form)

    def _add_unusual(self, /, *values: Value, timeout: float | None = None, **named: Value) -> int:
        """`add` is in the core, which calls this to convert the values or to refuse them."""
        return int(self._writer.write(values, named, False, None, timeout, unusual=True))

    def extend(self, /, *values: Value, timeout: float | None = None, **named: Value) -> Ids:
        """Append several rows, given with a leading axis, and return their ids.

        They go in as room is made, so they may be more than the capacity.
        """
        ids: Ids = self._writer.write(values, named, True, None, timeout)
        return ids

    def take(
        self,
        n: int,
        *,
        at_least: int | None = None,
        budget: Mapping[str, int] | None = None,
        minimum: Minimum | None = None,
        partial: bool = False,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        out: Batch | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Remove the `n` oldest rows, once that many are there. With `partial`, what there is now.

        With `at_least`, it returns up to `n` once that many are there. `budget` gives fields of any
        length the most that their lengths may add up to: it returns once the next row would not
        fit, and a row that is above it comes alone. `minimum` gives fields of one number their
        least, or is a function that returns such a dict. Rows below it are removed uncopied.

        After `shutdown` it gives what is left, the last batch short, and then raises `ClosedError`.
        The other keywords are `ReplayBuffer.sample`'s.
        """
        return self._consumer.take(
            n, at_least, budget, minimum, partial, as_keys(fields), device, out, timeout
        )

    def loader(
        self, n: int, *, device: Device | None = None, prefetch: int = 2, **take_arguments: Any
    ) -> Loader[Batch]:
        """An iterator of `take`'s batches, which a thread takes up to `prefetch` ahead.

        It ends once the queue has been shut down and is empty. The batches that it has taken ahead
        have left the queue, and go with the loader if that is closed sooner.
        """

        def take(n: int, **arguments: Any) -> Batch:
            try:
                return self.take(n, **arguments)
            except ShutDownError:
                raise StopIteration from None

        if take_arguments.get("partial"):
            raise ValueError("a loader waits for its rows; use at_least=1 in place of partial=True")
        return Loader(take, n, device, prefetch, 1, take_arguments)

    def stats(self) -> dict[str, int]:
        """As a buffer's, with `dropped`: the rows that were removed for being below a `minimum`."""
        return super().stats() | {"dropped": self._consumer.dropped()}

    def describe(self, *, fields: Iterable[Key] | None = None) -> Description:
        """As `ReplayBuffer.describe`, of the rows that are waiting. It takes none of them."""
        return describe_ring(self._ring, fields)

    def view(
        self,
        n: int,
        *,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> AbstractContextManager[Batch]:
        """`take` for a `with` block, which keeps the rows' slots until it ends.

        The batch is the shared memory itself if those are neighbours and no field is compressed,
        and otherwise a copy.
        """
        hold = functools.partial(self._consumer.hold, n, as_keys(fields), device, timeout)
        return View(self, hold)
