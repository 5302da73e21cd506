"""What `ReplayBuffer` and `TrajectoryBuffer` have in common."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ._arguments import FilePath, file_path, flag, integer
from ._config.config import Config
from ._datasets.choice import Choice
from ._loading import loading
from ._loading.fitting import naming_remedies
from ._loading.loading import Load
from ._loading.opening import open_source
from ._loading.options import Sizes
from ._reading.source import RingSource
from ._ring.layout import RingLayout
from ._ring.limiter import RateLimiter, current, replace_limiter
from ._ring.priorities import checked_priorities, stored_priorities
from ._ring.removal import remove_rows, require_removable, used_ids
from ._ring.ring import Ring, RingHandle
from ._selection.rule import Rule, Weight, Where
from ._selection.selection import Selection
from ._shm.creating import Lifetime
from ._shm.exiting import file_work
from ._shm.header import HISTORY
from ._shm.interrupts import counted, interrupted_safely, opens
from ._shm.waiting import Deadline, wait
from ._storage.formats import Past, RowFile
from ._storage.recorder import Recording
from ._storage.upgrade import upgrade
from ._summary.calls import Listed
from ._summary.metrics import Meter
from ._values.batch import Batch, ids_in
from ._values.convert import as_id_array, one_row_each, outline
from ._values.nesting import Key
from ._values.types import Array, FileKeys, Numbers


class CreateOptions(TypedDict, total=False):
    name: str | None
    alpha: float | None
    eps: float
    batch_size: int | None
    limiter: RateLimiter | None
    persist: bool
    exist_ok: bool
    overwrite: bool
    path: FilePath | None
    seed: int | None


class LoadOptions(CreateOptions, total=False):
    compress: str | Mapping[Any, str | None] | None
    quality: int | None
    resize: Sizes | None
    frame_stack: int | Mapping[str, int] | None


class Access:
    """What the adapters may use of a buffer, beyond its public methods and its source."""

    def __init__(self, ring: Ring) -> None:
        self.meter = Meter(ring)
        self.ring, self.prioritized = ring, ring.layout.alpha is not None
        self.identity = ring.segment.header.identity  # unlike the name, it is never reused
        self.token, self.is_alive = ring.core.token, ring.core.is_alive
        self.history, self.is_full = ring.segment.history, ring.core.is_full
        self.is_shut_down = ring.core.is_shut_down

    def has_removed_rows(self) -> bool:
        """Whose slots have not been used again."""
        core, span = self.ring.core, self.ring.span()
        if not core.removals() or core.size() >= span.end - span.first:
            return False
        return bool(self.ring.were_removed(np.arange(span.first, span.end)).any())

    def continue_history(self, history: bytes, past: Past | None) -> None:
        """Records that the buffer goes on from that history, which has come as far as `past`."""
        core, segment = self.ring.core, self.ring.segment
        HISTORY.write(segment.attachment.fd, history)
        if past:
            added = segment.totals()["added"]
            missing = max(0, past.added - past.imported - core.collected())
            core.count(missing, 0)
            core.imported(max(0, past.added - added) - missing)
            self.meter.start()
        core.start_limiter(0)

    @interrupted_safely
    def replace_rows(self, source: FilePath) -> None:
        """`clear` and `restore` in one, so that a file that cannot be loaded costs no rows."""
        with file_work():
            loading.restore(self.ring, source, Choice.of(), None, False, clear=True)

    def checked_priorities(self, priorities: Numbers, rows: int) -> Array:
        """A priority for each row, all of which `update_priorities` will take."""
        return checked_priorities(self.ring.core, priorities, rows)


class RingBuffer(RingHandle, Listed):
    _layout_type: ClassVar[type[RingLayout]]
    _upgrade = staticmethod(upgrade)

    @classmethod
    @opens
    def open(
        cls,
        path: FilePath,
        *,
        name: str | None = None,
        persist: bool = False,
        seed: int | None = None,
        force: bool = False,
    ) -> Self:
        """Reopen a buffer that was created with `path=`, with the options that its file holds.

        A file that was open when its machine went down may have torn rows, so it raises
        `FormatError`. `force` opens it anyway.
        """
        lifetime = Lifetime(name, persist, exist_ok=True, path=file_path("path", path), force=force)
        with cls._creating(None, lifetime, seed) as self:
            return self

    @classmethod
    @opens
    def _take_over(cls, name: str, seed: int | None) -> Self:
        """As `create(exist_ok=True)` with the options that it has, for adapters."""
        self = cls.attach(name, seed=seed)
        self._segment.become_keeper()
        return self

    @classmethod
    @opens
    def load(
        cls,
        source: FilePath,
        *,
        keys: FileKeys | None = None,
        episodes: Iterable[int] | None = None,
        capacity: int | None = None,
        workers: int | None = None,
        progress: bool = False,
        **options: Unpack[LoadOptions],
    ) -> Self:
        """A new buffer from a checkpoint, a log, or a dataset: HDF5, .npz, LeRobot or Zarr.

        Rows keep their ids, order and priorities, and a smaller `capacity` keeps the newest.
        Without `capacity`, a dataset's buffer is just large enough, and refuses new rows.
        `options` are `create`'s, and replace those in the file. `compress` is "jpeg" for every
        colour image, "lz4" for every image, or a dict from paths to those, and `quality` is the
        JPEGs'. `resize` is a height and a width for every image, or a dict from paths to those.
        `frame_stack` says that a dataset's observations are such stacks.

        `keys` maps our names to a dataset's, as in `{"obs": "states"}`, and then only those are
        read. It also states what a dataset leaves open, and a `FormatError` shows what to pass. A
        warning names whatever is left out. `episodes` has the dataset's numbers of the only ones
        to read. `workers` threads decode its images: by default, one for each core.
        """
        choice = Choice.of(keys, episodes, workers)
        opened = open_source(source, cls._layout_type, choice)
        return cls._load(opened, choice, options, capacity=capacity, progress=progress)

    @classmethod
    def _load(
        cls,
        opened: AbstractContextManager[RowFile],
        choice: Choice,
        options: Mapping[str, Any],
        *,
        capacity: int | None,
        fields: RingLayout | None = None,
        progress: bool = False,
    ) -> Self:
        progress = flag("progress", progress)
        with file_work(), opened as source:
            load = Load(source, fields, capacity, options, choice.workers)
            with (
                naming_remedies(source.what),
                cls._creating(load.layout, load.lifetime, load.seed) as self,
            ):
                if not self._segment.ready:  # or else exist_ok found it running
                    load.fill(self._ring, progress)
                    self._access.meter.start()
                return self

    @classmethod
    @opens
    def from_config(cls, path: FilePath) -> Self:
        """Create a buffer from a YAML file. Its autosave and log run until this handle closes."""
        from ._config.parse import read_config

        return cls._from_settings(read_config(path))

    @classmethod
    def _from_settings(cls, config: Config) -> Self:
        from ._config.resuming import options_for
        from ._config.services import require_log_place, start_services

        kind = cls._layout_type
        with config.blamed():
            config.require_suitable(kind)
            require_log_place(config)
            options = options_for(config)
            if (file := config.file_to_load()) is None:
                self: Self = cls.create(**options)  # type: ignore[attr-defined]
            else:
                given = {key: options.pop(key) for key in kind.field_arguments if key in options}
                fields = kind.of(1, **given) if given else None
                capacity = options.pop("capacity", None)
                opened = open_source(file, kind, choice := Choice.of(config.keys))
                self = cls._load(opened, choice, options, capacity=capacity, fields=fields)
        try:
            start_services(self, config, self._segment)
        except BaseException:
            self._give_up()
            raise
        return self

    @interrupted_safely
    def save(
        self,
        path: FilePath,
        *,
        state: Any = None,
        compression: str | None = None,
        progress: bool = False,
    ) -> None:
        """Write an HDF5 checkpoint while collectors keep writing, and replace `path` atomically.

        `state` goes into the same file, for `load_state`: nested dicts, lists and tuples of
        tensors, arrays, numbers, text, None, and objects that have a `state_dict`.

        `compression` is None, "lzf" or "gzip". `progress` shows a bar on stderr. If writers are too
        fast for about all rows, or whole episodes, to be saved, it raises `OverrunError` and leaves
        the old file.
        """
        with file_work():
            from ._storage.saving import save

            save(self._ring, path, compression, flag("progress", progress), state)

    @counted
    @interrupted_safely
    def restore(
        self,
        source: FilePath,
        *,
        keys: FileKeys | None = None,
        episodes: Iterable[int] | None = None,
        resize: Sizes | bool | None = None,
        workers: int | None = None,
        progress: bool = False,
    ) -> int:
        """Append the rows of any file that `load` takes, under new ids, and return how many.

        The whole file is verified first, so a call that fails adds nothing. Once rows go in, only a
        second Ctrl-C stops it. A rate limiter does not block the rows, and counts anew.
        `resize=True` gives images the sizes of this buffer's fields. The rest is as for `load`.
        """
        choice, progress = Choice.of(keys, episodes, workers), flag("progress", progress)
        with file_work():
            return loading.restore(self._ring, source, choice, resize, progress)

    def record(self, path: FilePath, *, limit: int | None = None) -> Recording:
        """For a `with` block: copy rows to a new log as any process adds them, up to `limit`.

        Writers never wait for it. If they overtake it, leaving the block raises `OverrunError`.
        Meanwhile `update` and `remove` are refused in every process.
        """
        return Recording(self, self._ring, path, limit)

    def _open(self) -> None:
        super()._open()
        self._source, self._access = RingSource(self._ring), Access(self._ring)

    @property
    def collected(self) -> int:
        """The rows or steps that writers have added over the whole run: its global step.

        It goes on after `load` of a checkpoint, and never falls. Rows from a dataset, a log or
        `restore` do not count.
        """
        return self._core.collected()

    def metrics(self) -> dict[str, float]:
        """Figures of all processes, since this handle's last call or its opening, for a logger.

        `added_per_second`, `sampled_per_second`, `replay_ratio` (rows sampled for each one added),
        `sampled_age` (how many ids the mean sampled row lay behind the newest),
        `collectors_waiting` and `learners_waiting` (shares of their time), and `fill`. For steps
        also `episodes` (that ended), and their mean `episode_return` and `episode_length`. A
        figure with nothing behind it is left out.
        """
        return self._access.meter.read(len(self))

    @property
    def limiter(self) -> RateLimiter | None:
        """The rate limiter of all processes, or None. Assign another, and it counts from now."""
        return current(self._core)

    @limiter.setter
    def limiter(self, limiter: RateLimiter | None) -> None:
        replace_limiter(self._core, self._layout.checked_limiter(limiter))

    def update_priorities(self, ids: ArrayLike | Batch, priorities: Numbers) -> int:
        """Set these rows' priorities, and return how many were applied. Never waits.

        An update for a row that has been overwritten is dropped and counted in `stats()`. For a
        repeated id the last value wins, and id -1 is ignored. `ids` may have any shape, or be the
        batch itself.
        """
        ids = ids if type(ids) is np.ndarray else ids_in(ids)
        applied: int | None = self._core.update_priorities(ids, priorities)
        if applied is None:
            flat, axes = as_id_array(ids, self._ring.end)
            priorities = checked_priorities(
                self._core, one_row_each(priorities, axes, ()), len(flat)
            )
            applied = self._core.update_priorities(flat, priorities)
        return applied

    def priorities(self, ids: ArrayLike | Batch) -> Array:
        """These rows' priorities as they were given, to about six digits, in the shape of `ids`.

        NaN stands for a row that is gone, for id -1, and for a deferred step that has none yet.
        """
        flat = used_ids(self._ring, given := ids_in(ids))
        return stored_priorities(self._ring, flat).reshape(outline(given))

    def select(
        self,
        where: Where | None = None,
        *,
        ids: ArrayLike | Batch | None = None,
        weight: Weight | None = None,
        balance: Key | None = None,
        half_life: float | None = None,
    ) -> Selection:
        """A live view of some rows, which draws by a law of its own.

        `where` is a dict from paths to a value or a list of values, or a function from `Rows` to a
        bool for each. `ids` keeps only those rows. A row's mass is `weight`, which is a number, a
        path or such a function, or else its mass in the buffer. `half_life` halves it for every so
        many newer rows. With `balance`, each "episode", or each value of that field, is equally
        likely among those that have a window to draw, and the mass decides within it.
        """
        self._core.require_open()
        return Selection(self, Rule(self._source, where, ids, weight, balance, half_life))

    def wait_for(self, size: int, timeout: float | None = None) -> None:
        """Sleep until `len(self) >= size`, or raise `TimeoutError` after `timeout` seconds.

        A buffer that is as full as it can get has reached any size: resets take slots too, and
        compressed fields may run out of room.
        """
        size, core = integer("size", size, 0, self.capacity), self._core

        def is_ready() -> bool:
            return core.size() >= size or core.is_full()

        wait(core, is_ready, Deadline(timeout), f"{size} rows", rows_of=[core])

    @counted
    def remove(self, ids: ArrayLike | Batch, *, timeout: float | None = None) -> int:
        """Take these rows out, or these steps' whole episodes, and return how many went.

        Rows that are gone are passed over, as is id -1. If an episode is still being written, its
        rest is dropped as it comes. It waits, and is refused beside a log, as `update` is.
        """
        used = used_ids(self._ring, ids)
        require_removable(self._ring)
        return remove_rows(self._ring, used, timeout)

    def clear(self) -> None:
        """Drop every row, including those being written. Ids are not reused."""
        self._ring.clear()
