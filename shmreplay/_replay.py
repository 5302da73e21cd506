"""`ReplayBuffer`: a ring of independent rows."""

from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from . import _ages, _core, _priorities
from ._arguments import FilePath
from ._batch import Batch
from ._buffer import RingBuffer
from ._layout import RingLayout
from ._limiter import RateLimiter
from ._packed_inlet import inlet_for
from ._recipe import Recipe, rows_recipe
from ._sampler import Sampler
from ._scan import Candidates, all_rows
from ._schema import Schema
from ._values import as_ids
from ._zero_copy import Draw, ZeroCopy

_ONE, _MANY = _core.LIMITED, _core.LIMITED | _core.BATCHED


class ReplayBuffer(RingBuffer, _core.Adder):
    """A ring of rows in named shared memory, which any number of processes write and sample.

    A handle may be used from several threads, and is pickled as its name.
    """

    _parsers = {"ReplayBuffer": RingLayout.parse}  # noqa: RUF012

    @classmethod
    def create(
        cls,
        fields: Any,
        capacity: int,
        *,
        name: str | None = None,
        alpha: float | None = None,
        eps: float = 1e-6,
        batch_size: int | None = None,
        limiter: RateLimiter | None = None,
        persist: bool = False,
        exist_ok: bool = False,
        path: FilePath | None = None,
        seed: int | None = None,
    ) -> Self:
        """Create a buffer and reserve all its memory.

        `fields` maps names to `Field`s, gymnasium spaces, or dicts of them. With `alpha`, a row is
        drawn in proportion to `(priority + eps) ** alpha`; without, uniformly. `batch_size` is the
        default for `sample`. `persist` keeps the name after the last handle closes. `exist_ok`
        attaches to an existing buffer with the same options instead of raising `FileExistsError`.
        `path` puts the rows in that file, which stays, instead of in shared memory.
        """
        layout = RingLayout(
            Schema(fields), capacity, alpha=alpha, eps=eps, batch_size=batch_size, limiter=limiter
        )
        with cls._creating(layout, name, persist, exist_ok, seed, path) as self:
            return self

    def _open(self) -> None:
        super()._open()
        self._inlet = inlet_for(self._ring, self._layout, self._heap, self._layout.schema)
        self._recipe = rows_recipe(self._layout)
        self._zero_copy = ZeroCopy(self._segment, self._sampler)
        if self._heap is None:
            self._bind(self._ring, self._inlet.form)

    @staticmethod
    def _scan(sampler: Sampler, recipe: Recipe) -> Candidates:
        return all_rows(sampler.ring)

    def _add_slowly(
        self, /, *values: Any, priority: Any = None, timeout: float | None = None, **named: Any
    ) -> int:
        """`add` is in the core, which calls this to convert, to wait, or to raise."""
        leaf = None if priority is None else _priorities.encode(self._ring, priority)
        row_id: int = self._inlet.write(
            values, named, _ONE, leaf, timeout, hint="; use extend() to add several rows"
        )
        return row_id

    def extend(
        self, /, *values: Any, priority: Any = None, timeout: float | None = None, **named: Any
    ) -> NDArray[np.int64]:
        """Store several rows, given with a leading axis, and return their ids.

        `priority` has a number for each row, or is one number for all.
        """
        leaves = None if priority is None else _priorities.encode(self._ring, priority)
        ids: NDArray[np.int64] = self._inlet.write(
            values, named, _MANY, leaves, timeout, None, "; use add() for one row"
        )
        return ids

    def sample(
        self,
        batch_size: int | None = None,
        *,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        device: Any = None,
        out: Batch | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Copy random rows, each of them one whole write.

        `beta` is the exponent of the importance weights. Too few rows raise `EmptyError`, unless
        `partial` accepts a smaller batch. `device=None` gives NumPy arrays; a torch device or
        "auto" gives tensors. `out` is an earlier batch to refill. Only a rate limiter makes it
        wait, for at most `timeout` seconds.
        """
        return self._sampler.sample(
            self._recipe, batch_size, beta, replace, partial, device, out, timeout
        )

    def get(self, ids: Any, *, partial: bool = False, device: Any = None) -> Batch:
        """Copy the rows with these ids. One that is gone raises `KeyError`, unless `partial`."""
        return self._sampler.get(self._recipe, ids, partial, device)

    def __getitem__(self, key: Any) -> Batch:
        """Copy rows by age, oldest first. An int gives one row, without the leading axis."""
        return _ages.read(self._sampler, self._recipe, key)

    def update(self, /, ids: Any, **values: Any) -> int:
        """Rewrite some fields of stored rows, and return how many rows changed.

        Readers see each row change at once. Rows that are gone, held or busy are skipped.
        """
        if not values:
            raise TypeError("update() needs at least one field, as in update(ids, reward=...)")
        ids, part = as_ids(ids), self._layout.schema.part(values)
        leaves = part.convert((), values, True, rows=len(ids), rows_of="one for each id")
        return inlet_for(self._ring, self._layout, self._heap, part, updates=True).update(
            ids, leaves
        )

    def arrays(self) -> dict[str, Any]:
        """Every slot, as read-only arrays over the shared memory. They stay valid after `close`.

        Writers may change a row while it is being read: see `draw` and `view`.
        """
        return self._zero_copy.whole(None)

    def tensors(self) -> dict[str, Any]:
        """`arrays()` as CPU tensors. Writing through them voids every guarantee."""
        return self._zero_copy.whole("cpu")

    def draw(
        self, batch_size: int | None = None, *, beta: float = 0.4, timeout: float | None = None
    ) -> Draw:
        """Choose rows as `sample` does, and copy nothing."""
        return self._zero_copy.draw(self, batch_size, beta, timeout)

    def view(
        self, n: int, *, device: Any = None, timeout: float | None = None
    ) -> AbstractContextManager[Batch]:
        """Hold `n` neighbouring rows from a random place still, for a `with` block, uncopied.

        Writers step over them. At most half the ring is held; beyond that, this waits for other
        views to end. `device="cpu"` gives tensors.
        """
        return self._zero_copy.view(self, n, device, timeout)
