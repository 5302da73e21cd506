"""The reading calls, each written once. A public class gets them by having a `_source`."""

from typing import Any, Generic, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import flag
from .._ring.limiter import wait_to_sample
from .._shm.interrupts import opens
from .._shm.supervision import check_collectors, failed
from .._shm.waiting import FOREVER, Deadline
from .._values.batch import Batch, Pair, SequenceBatch, ids_in
from .._values.convert import as_id_array
from .._values.types import Device
from .at_random import Draws
from .epoch import Epoch
from .loader import Loader
from .planned import Folded
from .reader import TakeOptions
from .source import RingSource, Source
from .windows import WindowKeywords

One = TypeVar("One", bound=Batch)
Sequences = TypeVar("Sequences", bound=Batch)


class _DrawKeywords(WindowKeywords, total=False):
    beta: float
    replace: bool
    partial: bool
    newest: int | None
    batches: int | None
    device: Device | None
    timeout: float | None


class SampleOptions(_DrawKeywords, total=False):
    out: Any


class _LoaderOptions(_DrawKeywords, total=False):
    prefetch: int
    workers: int


class _GetOptions(TakeOptions, total=False):
    count: bool


class _EpochOptions(WindowKeywords, total=False):
    seed: int | None
    rank: int
    world_size: int
    drop_last: bool
    device: Device | None
    prefetch: int
    workers: int
    timeout: float | None


class Sampled(Generic[One, Sequences]):
    """Whatever can be drawn from at random. The two types are those of its batches."""

    _source: Source[Any]

    # fmt: off
    @overload
    def sample(self, batch_size: int | None = None, *,
               min_gap: int, max_gap: int | None, length: int | None = None,
               **keywords: Unpack[SampleOptions]) -> tuple[One, One]: ...
    @overload
    def sample(self, batch_size: int | None = None, *,
               length: int, min_gap: None = None, max_gap: int | None = None,
               **keywords: Unpack[SampleOptions]) -> Sequences: ...
    @overload
    def sample(self, batch_size: int | None = None, *,
               length: None = None, min_gap: None = None, max_gap: int | None = None,
               **keywords: Unpack[SampleOptions]) -> One: ...
    # fmt: on
    def sample(
        self,
        batch_size: int | None = None,
        *,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
        device: Device | None = None,
        out: Batch | Pair | None = None,
        timeout: float | None = None,
        **window: Any,
    ) -> Any:
        """Copy random rows, or for episodes random windows, as the `window` keywords say.

        `beta` is the exponent of the importance weights. Too few rows raise `EmptyError`, unless
        `partial` accepts a smaller batch. `device=None` gives NumPy arrays; a torch device or
        "auto" gives tensors. `out` is an earlier batch to refill. With a `timeout`, it waits that
        many seconds for enough rows, and for a rate limiter; without, only for the limiter.

        `newest=N` draws only from the N newest rows, and probabilities are then relative to those.
        `batches=K` gives K independent batches, as `[K, batch_size, ...]`.
        """
        if failed:
            check_collectors()
        source = self._source
        size = source.default_size() if batch_size is None else batch_size
        draws = Draws(size, beta, replace, partial, newest, batches)
        if timeout is None:
            return source.draw(source.window(window), draws, device, out, FOREVER)
        return source.draw_patiently(source.window(window), draws, device, out, Deadline(timeout))

    # fmt: off
    @overload
    def loader(self, batch_size: int | None = None, *,
               min_gap: int, max_gap: int | None, length: int | None = None,
               **keywords: Unpack[_LoaderOptions]) -> Loader[tuple[One, One]]: ...
    @overload
    def loader(self, batch_size: int | None = None, *,
               length: int, min_gap: None = None, max_gap: int | None = None,
               **keywords: Unpack[_LoaderOptions]) -> Loader[Sequences]: ...
    @overload
    def loader(self, batch_size: int | None = None, *,
               length: None = None, min_gap: None = None, max_gap: int | None = None,
               **keywords: Unpack[_LoaderOptions]) -> Loader[One]: ...
    # fmt: on
    def loader(
        self,
        batch_size: int | None = None,
        *,
        prefetch: int = 2,
        workers: int = 1,
        beta: float = 0.4,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
        device: Device | None = None,
        timeout: float | None = None,
        **window: Any,
    ) -> Loader[Any]:
        """An endless iterator of `sample`'s batches, which threads draw up to `prefetch` ahead.

        Each of the `workers` threads is at least one batch ahead, and they give their batches in
        turn. It waits for its first rows. If there are rows and none fits the window, it waits for
        `timeout`; without one, until writers have been quiet for 5 s or have replaced every row.
        """
        size = self._source.default_size() if batch_size is None else batch_size
        draws = Draws(size, beta, replace, partial, newest, batches)
        checked = self._source.window(window)

        def draw(device: Any, timeout: float) -> Any:
            """It refers to `self`, so that the handle stays open while a thread draws."""
            check_collectors()
            return self._source.draw_patiently(checked, draws, device, None, Deadline(timeout))

        return Loader(draw, device, prefetch, workers, timeout, self._source)


class SampledSteps(Sampled[One, Sequences]):
    """Whatever may hold episodes."""

    def sample_sequences(
        self,
        batch_size: int | None,
        length: int,
        **keywords: Unpack[SampleOptions],
    ) -> Sequences:
        """Another name for `sample(batch_size, length=length)`."""
        if length is None:
            raise TypeError("length: expected a whole number, got None")
        return self.sample(batch_size, length=length, **keywords)

    def sample_pairs(
        self,
        batch_size: int | None,
        min_gap: int,
        max_gap: int,
        **keywords: Unpack[SampleOptions],
    ) -> tuple[One, One]:
        """Another name for `sample(batch_size, min_gap=min_gap, max_gap=max_gap)`."""
        if min_gap is None:
            raise TypeError("min_gap: expected a whole number, got None")
        return self.sample(batch_size, min_gap=min_gap, max_gap=max_gap, **keywords)


class Stored(Sampled[Batch, SequenceBatch]):
    """Rows of one ring. They have ids of their own, so they can also be listed and read by id."""

    _source: RingSource

    def __len__(self) -> int:
        raise NotImplementedError

    # fmt: off
    @overload
    def get(self, ids: ArrayLike | Batch, *,
            min_gap: int, max_gap: int | None, length: int | None = None,
            **keywords: Unpack[_GetOptions]) -> Pair: ...
    @overload
    def get(self, ids: ArrayLike | Batch, *,
            length: int, min_gap: None = None, max_gap: int | None = None,
            **keywords: Unpack[_GetOptions]) -> SequenceBatch: ...
    @overload
    def get(self, ids: ArrayLike | Batch, *,
            length: None = None, min_gap: None = None, max_gap: int | None = None,
            **keywords: Unpack[_GetOptions]) -> Batch: ...
    # fmt: on
    def get(
        self,
        ids: ArrayLike | Batch,
        *,
        partial: bool = False,
        count: bool = False,
        device: Device | None = None,
        out: Batch | Pair | None = None,
        timeout: float | None = None,
        **window: Any,
    ) -> Any:
        """Copy the rows with these ids, or the windows that start at them, deferred ones too.

        One that is gone or still lacks steps raises `KeyError`, or with `partial` is left out.
        `ids` may have any shape, or be a batch. With `count` the rows count as sampled, for a
        learner that picks its own ids. The call then waits for a rate limiter as `sample` does, for
        at most `timeout` seconds.
        """
        source = self._source
        given = ids if type(ids) is np.ndarray else ids_in(ids)
        planned, (wanted, axes) = source.window(window), as_id_array(given, source.ring.end)
        partial, count = flag("partial", partial), flag("count", count)
        deadline = FOREVER if timeout is None else Deadline(timeout)
        if len(axes) > 1:
            if partial:
                raise ValueError(f"partial=True needs a vector of ids, and got shape {axes}")
            planned = Folded(planned, axes)
        destination = source.destinations.choose(planned, device, out, in_place=False)
        if count := count and len(wanted) > 0:
            check_collectors()
            wait_to_sample(source.core, len(wanted), deadline)
        batch, rows = source.read(planned, wanted, destination, partial, may_starve=count)
        if count and rows.size:
            source.core.count_sampled(rows.size, rows.filled)
        return batch

    # fmt: off
    @overload
    def epoch(self, batch_size: int | None = None, *,
              min_gap: int, max_gap: int | None, length: int | None = None,
              **keywords: Unpack[_EpochOptions]) -> Epoch[Pair]: ...
    @overload
    def epoch(self, batch_size: int | None = None, *,
              length: int, min_gap: None = None, max_gap: int | None = None,
              **keywords: Unpack[_EpochOptions]) -> Epoch[SequenceBatch]: ...
    @overload
    def epoch(self, batch_size: int | None = None, *,
              length: None = None, min_gap: None = None, max_gap: int | None = None,
              **keywords: Unpack[_EpochOptions]) -> Epoch[Batch]: ...
    # fmt: on
    @opens
    def epoch(
        self,
        batch_size: int | None = None,
        *,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        device: Device | None = None,
        prefetch: int = 2,
        workers: int = 1,
        timeout: float | None = None,
        **window: Any,
    ) -> Epoch[Any]:
        """A loader with a `len`, of each row or window that can be drawn now, once, shuffled.

        Priorities play no part, and what is evicted meanwhile is left out. Ranks with one `seed`
        get disjoint parts and equally many batches, whenever each comes. `drop_last` leaves out
        what does not fill a batch for each. The other keywords are `loader`'s.
        """
        source = self._source
        return Epoch(
            self,
            source,
            source.window(window),
            source.default_size() if batch_size is None else batch_size,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            device=device,
            prefetch=prefetch,
            workers=workers,
            timeout=timeout,
        )
