"""`SharedQueue`: rows that are each delivered once."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from .. import _core
from .._reading.loader import Loader
from .._ring.layout import RingLayout
from .._ring.ring import RingHandle
from .._ring.write import RowWriter
from .._shm.creating import Lifetime
from .._shm.interrupts import counted, opens
from .._shm.waiting import FOREVER, Deadline
from .._summary.description import Description
from .._summary.rows import describe_ring
from .._values.batch import Batch
from .._values.field import FieldTree
from .._values.nesting import Key, as_keys
from .._values.schema import Schema
from .._values.types import Device, Ids, Space, Value
from .choosing import Minimum
from .consumer import Consumer, QueueView, Wish
from .loader import QueueLoader

_FIRST_WITH_FIRST_IDS = 4  # of the segment's versions


class QueueLayout(RingLayout):
    """Its rows and stores lie as a ring's do, and its order after them."""

    kind = "SharedQueue"
    core_type = _core.Queue

    def __init__(self, schema: Schema, capacity: int, version: int | None = None) -> None:
        super().__init__(schema, capacity, version=version)
        self._has_first_ids = self.version >= _FIRST_WITH_FIRST_IDS
        self.body_bytes += _core.order_bytes(self.capacity)
        self.body_bytes += 8 * self.capacity * self._has_first_ids

    def core(self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int) -> _core.Ring:
        core = super().core(mapping, lock_fd, probe_fd, body_at)
        if isinstance(core, _core.Queue) and self._has_first_ids:
            core.keep_first_ids()
        return core

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "fields": self.schema.to_json(), "capacity": self.capacity}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> Self:
        options = dict(options)
        return cls(Schema.from_json(options.pop("fields")), version=version, **options)


class SharedQueue(RingHandle, _core.QueueAdder):
    """A queue of rows in named shared memory, for any number of producers and consumers.

    Nothing is overwritten, and each row is delivered once. Ids rise in the order in which the rows
    were added. `len` is the number that are waiting.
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
        self._bind(self._core, self._writer.form)
        self._open_consumer()

    def _open_consumer(self) -> None:
        self._consumer = Consumer(self._ring)

    def _add_unusual(self, /, *values: Value, timeout: float | None = None, **named: Value) -> int:
        """`add` is in the core, which calls this to convert the values or to refuse them."""
        return int(self._writer.write(values, named, False, None, timeout, unusual=True))

    @counted
    def extend(self, /, *values: Value, timeout: float | None = None, **named: Value) -> Ids:
        """Append several rows, given with a leading axis, and return their ids.

        They go in as room is made, so they may be more than the capacity. If it fails, the error's
        `stored` is the number of rows, from the first on, that went in.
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
        The other keywords are `ReplayBuffer.sample`'s. A call that raises has taken no row.
        """
        deadline, keys = FOREVER if timeout is None else Deadline(timeout), as_keys(fields)
        wish = self._consumer.wish(n, at_least, budget, minimum, partial, keys, device, out)
        return self._consumer.take(wish, deadline)

    def loader(
        self,
        n: int,
        *,
        at_least: int | None = None,
        budget: Mapping[str, int] | None = None,
        minimum: Minimum | None = None,
        partial: bool = False,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        prefetch: int = 2,
        timeout: float | None = None,
    ) -> Loader[Batch]:
        """An iterator of `take`'s batches, which a thread makes ready up to `prefetch` ahead.

        It ends once the queue has been shut down and is empty. If it is closed sooner, the rows
        that it has not handed over stay in the queue. It waits for its rows, so `partial` is
        refused.
        """
        if partial:
            raise ValueError("a loader waits for its rows; use at_least=1 in place of partial=True")
        consumer, keys = self._consumer, as_keys(fields)

        def wish_for(device: Any) -> Wish:
            return consumer.wish(n, at_least, budget, minimum, False, keys, device, None)

        return QueueLoader(self, consumer, wish_for, device, prefetch, timeout)

    def stats(self) -> dict[str, int]:
        """As a buffer's, with `dropped`: the rows that were removed for being below a `minimum`."""
        return super().stats() | {"dropped": self._consumer.core.dropped()}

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
        return QueueView(self, self._consumer, n, as_keys(fields), device, timeout)
