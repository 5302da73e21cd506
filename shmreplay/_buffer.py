"""What `ReplayBuffer` and `TrajectoryBuffer` have in common."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self, TypedDict, Unpack, overload

from numpy.typing import ArrayLike

from ._arguments import FilePath, file_path, flag, integer
from ._config.config import Config
from ._ring.handle import RingHandle
from ._ring.layout import RingLayout
from ._ring.limiter import RateLimiter, wait_to_sample
from ._ring.priorities import checked_priorities
from ._ring.read import RowReader
from ._ring.ring import Ring
from ._ring.writers import row_writer
from ._sampling.loader import Loader
from ._sampling.options import BatchOptions, PairOptions
from ._sampling.sampler import Sampler
from ._sampling.selection import Selection
from ._shm.exiting import file_work
from ._shm.interrupts import interrupted_safely, opens
from ._shm.segment import closed_on_error
from ._shm.waiting import Deadline, wait
from ._storage import loading
from ._storage.formats import Source
from ._storage.loading import Load
from ._storage.recorder import Recording
from ._storage.sources import open_source
from ._values.batch import Batch, Pair
from ._values.convert import as_id_array, one_row_each, outline
from ._values.schema import in_order_of
from ._values.types import Array, Device, FileKeys, Numbers


class CreateOptions(TypedDict, total=False):
    name: str | None
    alpha: float | None
    eps: float
    batch_size: int | None
    limiter: RateLimiter | None
    persist: bool
    exist_ok: bool
    path: FilePath | None
    seed: int | None


class Access:
    """What `Mixture`, Ray and the adapters may use of a buffer, beyond its public methods."""

    def __init__(self, ring: Ring, selection: Selection) -> None:
        self._ring = ring
        self.kind, self.schema = ring.layout.kind, ring.layout.schema
        self.prioritized = ring.layout.alpha is not None
        self.identity = ring.segment.header.identity  # unlike the name, it is never reused
        self.mass = selection.mass
        self.is_full = ring.core.is_full
        self.is_shut_down = ring.core.is_shut_down

    def wait_to_sample(self, rows: int, deadline: Deadline) -> None:
        wait_to_sample(self._ring.core, self._ring.layout.limiter, rows, deadline)

    def checked_priorities(self, priorities: Numbers, rows: int) -> Array:
        """A priority for each row, all of which `update_priorities` will take."""
        return checked_priorities(self._ring.core, priorities, rows)


class RingBuffer(RingHandle):
    _layout_type: ClassVar[type[RingLayout]]

    @classmethod
    @opens
    def open(
        cls,
        path: FilePath,
        *,
        name: str | None = None,
        persist: bool = False,
        seed: int | None = None,
    ) -> Self:
        """Reopen a buffer that was created with `path=`, with the options that its file holds."""
        path = file_path("path", path)
        with cls._creating(
            None, name=name, persist=persist, exist_ok=True, seed=seed, path=path
        ) as self:
            return self

    @classmethod
    @opens
    def load(
        cls,
        source: FilePath | None = None,
        *,
        keys: FileKeys | None = None,
        capacity: int | None = None,
        progress: bool = False,
        **options: Unpack[CreateOptions],
    ) -> Self:
        """A new buffer from a checkpoint, a log, or a dataset: HDF5, .npz, or a folder of those.

        Rows keep their ids, order and priorities, and a smaller `capacity` keeps the newest.
        `options` are `create`'s, and replace those in the file.

        `keys` maps our names to a dataset's, as in `{"obs": "states"}`, and then only those are
        read. A warning names whatever is left out or assumed.
        """
        if source is None:  # load(path=...); beside a source, `path` is create's option
            source = options.pop("path", None)
        opened = open_source(source, cls._layout_type, keys)
        return cls._load(opened, options, capacity=capacity, progress=progress)

    @classmethod
    def _load(
        cls,
        opened: AbstractContextManager[Source],
        options: Mapping[str, Any],
        *,
        capacity: int | None,
        fields: RingLayout | None = None,
        progress: bool = False,
    ) -> Self:
        progress = flag("progress", progress)
        with file_work(), opened as source:
            load = Load(source, fields, capacity, options)
            with cls._creating(load.layout, **load.lifetime) as self:
                if not self._segment.ready:  # or else exist_ok found it running
                    load.fill(self._ring, progress)
                return self

    @classmethod
    @opens
    def from_config(cls, path: FilePath) -> Self:
        """Create a buffer from a YAML file. Its autosave and log run until this handle closes."""
        from ._config.parse import read_config

        return cls._from_settings(read_config(path))

    @classmethod
    def _from_settings(cls, config: Config) -> Self:
        from ._config.services import start_services

        kind, options = cls._layout_type, dict(config.create)
        with config.blamed():
            config.require_suitable(kind)
            if (file := config.file_to_load()) is None:
                self: Self = cls.create(**options)  # type: ignore[attr-defined]
            else:
                given = {key: options.pop(key) for key in kind.field_arguments if key in options}
                fields = kind.of(1, **given) if given else None
                capacity = options.pop("capacity", None)
                opened = open_source(file, kind, config.keys)
                self = cls._load(opened, options, capacity=capacity, fields=fields)
        with closed_on_error(self._segment.attachment):
            start_services(self, config, self._segment.attachment)
        return self

    @interrupted_safely
    def save(
        self, path: FilePath, *, compression: str | None = None, progress: bool = False
    ) -> None:
        """Write an HDF5 checkpoint while collectors keep writing, and replace `path` atomically.

        `compression` is None, "lzf" or "gzip". `progress` shows a bar on stderr.
        """
        with file_work():
            from ._storage.saving import save

            save(self._reader, path, compression, flag("progress", progress))

    @interrupted_safely
    def restore(
        self,
        source: FilePath | None = None,
        *,
        keys: FileKeys | None = None,
        progress: bool = False,
        path: FilePath | None = None,
    ) -> int:
        """Append the rows of any file that `load` takes, under new ids, and return how many.

        The whole file is verified first. A rate limiter counts the rows but does not block them.
        `path` is another name for `source`.
        """
        files = [file for file in (source, path) if file is not None]
        if len(files) != 1:
            raise TypeError("restore() takes one file, as source or as path")
        with file_work():
            return loading.restore(self._ring, files[0], keys, flag("progress", progress))

    def record(self, path: FilePath, *, limit: int | None = None) -> Recording:
        """For a `with` block: copy rows to a new log as any process adds them, up to `limit`.

        Writers never wait for it. If they overtake it, leaving the block raises `OverrunError`.
        """
        return Recording(self, self._reader, path, limit)

    def _open(self) -> None:
        super()._open()
        self._reader = RowReader(self._ring)
        self._sampler = Sampler(self._reader)
        self._access = Access(self._ring, self._sampler.selection)

    @staticmethod
    def _sampling_method(keywords: Mapping[str, object]) -> str:
        """The name of the method that these keywords ask for."""
        return "sample"

    def update_priorities(self, ids: ArrayLike, priorities: Numbers) -> int:
        """Set these rows' priorities, and return how many were applied. Never waits.

        An update for a row that has been overwritten is dropped and counted in `stats()`. For a
        repeated id the last value wins, and id -1 is ignored. `ids` may have any shape.
        """
        applied: int | None = self._core.update_priorities(ids, priorities)
        if applied is None:
            flat, axes = as_id_array(ids)
            priorities = checked_priorities(
                self._core, one_row_each(priorities, axes, ()), len(flat)
            )
            applied = self._core.update_priorities(flat, priorities)
        return applied

    def _update(self, ids: ArrayLike, values: dict[str, Any]) -> int:
        if not values:
            raise TypeError("update() needs at least one field, as in update(ids, reward=...)")
        part, (flat, _) = self._layout.schema.part(values), as_id_array(ids)
        given, axes = in_order_of(part.structure, values), outline(ids)
        rows = [
            one_row_each(value, axes, f.shape)
            for value, f in zip(given, part.fields.values(), strict=True)
        ]
        arrays = part.convert(
            (), part.nest(rows), batched=True, rows=len(flat), rows_of="one for each id"
        )
        return row_writer(self._ring, part, updates=True).update(flat, arrays)

    @overload
    def loader(
        self,
        batch_size: int | None = None,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        workers: int = 1,
        min_gap: int,
        max_gap: int,
        **sample_arguments: Unpack[PairOptions],
    ) -> Loader[Pair]: ...
    @overload
    def loader(
        self,
        batch_size: int | None = None,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        workers: int = 1,
        **sample_arguments: Unpack[BatchOptions],
    ) -> Loader[Batch]: ...
    def loader(
        self,
        batch_size: int | None = None,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        workers: int = 1,
        **sample_arguments: Any,
    ) -> Loader[Batch | Pair]:
        """An endless iterator of batches, which `workers` threads sample up to `prefetch` ahead.

        Each thread is at least one batch ahead, and they give their batches in turn.
        For episodes, `length=` makes them sequences, and `min_gap=` with `max_gap=` pairs.
        """
        sample = getattr(self, self._sampling_method(sample_arguments))
        size = self._sampler.batch_size(batch_size)
        return Loader(sample, size, device, prefetch, workers, sample_arguments)

    def wait_for(self, size: int, timeout: float | None = None) -> None:
        """Sleep until `len(self) >= size`, or raise `TimeoutError` after `timeout` seconds.

        A buffer that is as full as it can get has reached any size: resets take slots too, and
        compressed fields may run out of room.
        """
        size, core = integer("size", size, 0, self.capacity), self._core
        wait(core, lambda: core.size() >= size or core.is_full(), Deadline(timeout), f"{size} rows")

    def clear(self) -> None:
        """Drop every row, including those being written. Ids are not reused."""
        self._core.clear()
