"""`ReplayBuffer`: a ring of independent rows."""

import functools
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from numpy.typing import ArrayLike

from .. import _core
from .._arguments import FilePath
from .._buffer import RingBuffer
from .._reading.reader import Reader
from .._ring.layout import RingLayout
from .._ring.limiter import RateLimiter, same_limiter
from .._ring.priorities import encode_priorities
from .._ring.update import update_rows
from .._ring.views import View
from .._ring.write import RowWriter
from .._shm.creating import Lifetime
from .._shm.interrupts import counted, opens
from .._summary.description import Description
from .._summary.rows import describe_ring
from .._values.batch import Batch
from .._values.field import FieldTree
from .._values.nesting import Key, as_keys
from .._values.schema import Schema
from .._values.tensors import require_torch
from .._values.types import Device, Ids, Numbers, Space, Value
from .indexing import read_by_age
from .zero_copy import Draw, ZeroCopy


class ReplayBuffer(RingBuffer, _core.Adder):
    """A ring of rows in named shared memory, which any number of processes write and sample.

    A handle may be used from several threads, and is pickled as a reference to the buffer.
    """

    _layout_type = RingLayout
    _parsers = {RingLayout.kind: RingLayout.parse}  # noqa: RUF012

    @classmethod
    @opens
    def create(
        cls,
        fields: Mapping[str, FieldTree] | Space,
        capacity: int,
        *,
        name: str | None = None,
        alpha: float | None = None,
        eps: float = 1e-6,
        batch_size: int | None = None,
        limiter: RateLimiter | None = None,
        persist: bool = False,
        exist_ok: bool = False,
        overwrite: bool = False,
        path: FilePath | None = None,
        seed: int | None = None,
    ) -> Self:
        """Create a buffer and reserve its memory.

        `fields` maps names to `Field`s, gymnasium spaces, or dicts of them. With `alpha`, a row is
        drawn in proportion to `(priority + eps) ** alpha`; without, uniformly. `batch_size` is the
        default for `sample`. `persist` keeps the name after the last handle closes. `exist_ok`
        attaches to an existing buffer with the same options instead of raising `FileExistsError`,
        and `overwrite` replaces one that nobody is using. With both, it joins if it can.
        `path` puts the rows in that file, which stays, instead of in shared memory.
        """
        layout = RingLayout(
            Schema(fields), capacity, alpha=alpha, eps=eps, batch_size=batch_size, limiter=limiter
        )
        lifetime = Lifetime(name, persist, exist_ok, overwrite, path, require=same_limiter(limiter))
        with cls._creating(layout, lifetime, seed) as self:
            return self

    def _open(self) -> None:
        super()._open()
        self._writer = RowWriter(self._ring, self._layout.schema)
        self._zero_copy = ZeroCopy(self._source)
        self._bind(self._core, self._writer.form)

    def _add_unusual(
        self,
        /,
        *values: Value,
        priority: Numbers | None = None,
        timeout: float | None = None,
        **named: Value,
    ) -> int:
        """`add` is in the core, which calls this to convert the values or to refuse them."""
        leaf_value = None if priority is None else encode_priorities(self._core, priority, 1)
        return int(self._writer.write(values, named, False, leaf_value, timeout, unusual=True))

    @counted
    def extend(
        self,
        /,
        *values: Value,
        priority: Numbers | None = None,
        timeout: float | None = None,
        **named: Value,
    ) -> Ids:
        """Store several rows, given with a leading axis, and return their ids.

        `priority` has a number for each row, or is one number for all. If it fails, the error's
        `stored` is the number of rows, from the first on, that went in.
        """
        leaf_values = None if priority is None else encode_priorities(self._core, priority)
        ids: Ids = self._writer.write(values, named, True, leaf_values, timeout)
        return ids

    def __getitem__(self, key: int | slice | ArrayLike) -> Batch:
        """Copy rows by age, oldest first. An int gives one row, without the leading axis."""
        return read_by_age(self._source, key)

    @counted
    def update(self, /, ids: ArrayLike, *, timeout: float | None = None, **values: Value) -> int:
        """Rewrite some fields of stored rows, and return how many rows changed.

        Readers see each row change at once. Rows that are gone are passed over, as is id -1. It
        waits for rows that a view holds or another process updates, for at most `timeout` seconds.
        `ids` may have any shape, which the values then start with. A running log refuses it.
        """
        return update_rows(self._ring, ids, values, timeout)

    def describe(self, *, fields: Iterable[Key] | None = None) -> Description:
        """Figures for each field, or for those named, and for the priorities. It prints as a table.

        It reads every row, a few megabytes at a time, and holds no writer up.
        """
        return describe_ring(self._ring, fields)

    def arrays(self) -> dict[str, Any]:
        """Every slot, as read-only arrays over the shared memory. They stay valid after `close`.

        Writers may change a row while it is being read: see `draw` and `view`.
        """
        return self._zero_copy.whole(None)

    def tensors(self) -> dict[str, Any]:
        """`arrays()` as CPU tensors. Writing through them voids every guarantee."""
        require_torch("tensors()", "call arrays()")
        return self._zero_copy.whole("cpu")

    def draw(
        self, batch_size: int | None = None, *, beta: float = 0.4, timeout: float | None = None
    ) -> Draw:
        """Choose rows as `sample` does, and copy nothing."""
        return self._zero_copy.draw(self, batch_size, beta, timeout)

    def view(
        self,
        n: int,
        *,
        spread: bool = False,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> AbstractContextManager[Batch]:
        """Hold `n` rows still, for a `with` block, uncopied.

        They are neighbours from a random place. Writers step over them. At most half the ring is
        held; beyond that, this waits for other views to end. `device="cpu"` gives tensors.

        With `spread` they are evenly spaced over the whole buffer, and so fit to train on. Where
        that could not be both fair and in place, as beside another view, they are a copy.
        """
        hold = self._zero_copy.hold
        return View(self, functools.partial(hold, n, spread, as_keys(fields), device, timeout))

    def reader(self, start: str = "next") -> Reader:
        """Follow the rows in order, from the "next" to be added or the "oldest" that is stored."""
        return Reader(self, self._source, start)
