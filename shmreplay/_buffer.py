"""What `ReplayBuffer` and `TrajectoryBuffer` have in common."""

from typing import Any, ClassVar, Self, cast

from . import _core, _priorities
from ._arguments import FilePath, file_path, integer
from ._errors import InvariantError
from ._handle import Handle, totals
from ._heap import Heap
from ._layout import RingLayout
from ._loader import Loader
from ._recipe import Recipe
from ._sampler import Sampler
from ._scan import Candidates
from ._storage import loading
from ._storage.recorder import Recording
from ._values import as_ids
from ._waiting import Deadline, wait


class RingBuffer(Handle):
    _episodes: ClassVar[bool] = False

    @classmethod
    def open(
        cls,
        path: FilePath,
        *,
        name: str | None = None,
        persist: bool = False,
        seed: int | None = None,
    ) -> Self:
        """Reopen a buffer that was created with `path=`, with the options that its file holds."""
        with cls._creating(None, name, persist, True, seed, file_path("path", path)) as self:
            return self

    @classmethod
    def load(
        cls,
        source: FilePath | None = None,
        /,
        *,
        capacity: int | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Self:
        """A new buffer from a checkpoint, a log, or an HDF5 or .npz file of equally long arrays.

        Rows keep their ids, order and priorities, and a smaller `capacity` keeps the newest.
        `options` are `create`'s, and replace those in the file.
        """
        if source is None:  # load(path=...); beside a source, `path` is create's option
            source = options.pop("path", None)
        return loading.load(cls, source, None, capacity, progress, options)

    @classmethod
    def from_config(cls, path: FilePath) -> Self:
        """Create a buffer from a YAML file. Its autosave and log run until this handle closes."""
        from ._storage import config, services

        return services.start(cls, config.read(path))

    def save(
        self, path: FilePath, *, compression: str | None = None, progress: bool = False
    ) -> None:
        """Write an HDF5 checkpoint while collectors keep writing, and replace `path` atomically.

        `compression` is None, "lzf" or "gzip". `progress` shows a bar on stderr.
        """
        from ._storage import checkpoint

        checkpoint.save(self._segment, self._sampler, path, compression, progress)

    def restore(self, path: FilePath, *, progress: bool = False) -> int:
        """Append the rows of any file that `load` takes, under new ids, and return how many.

        The whole file is verified first. A rate limiter counts the rows but does not block them.
        """
        return loading.restore(self._sampler, path, progress)

    def record(self, path: FilePath, *, limit: int | None = None) -> Recording:
        """For a `with` block: copy rows to a new log as any process adds them, up to `limit`.

        Writers never wait for it. If they overtake it, leaving the block raises `OverrunError`.
        """
        return Recording(self, self._sampler, path, limit)

    def _open(self) -> None:
        self._ring = cast(_core.Ring, self._segment.core)
        self._layout = cast(RingLayout, self._segment.blueprint)
        self._heap = (
            Heap(self._segment, self._ring, self._layout) if self._layout.heap_bytes else None
        )
        self._sampler = Sampler(self._segment, self._ring, self._layout, self._heap, self._scan)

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
        applied: int | None = self._ring.update_priorities(ids, priorities)
        if applied is None:
            ids = as_ids(ids)
            applied = self._ring.update_priorities(
                ids, _priorities.checked(self._ring, priorities, len(ids))
            )
        return applied

    def loader(
        self,
        batch_size: int | None = None,
        *,
        device: Any = None,
        prefetch: int = 2,
        **sample_arguments: Any,
    ) -> Loader:
        """An endless iterator of batches, which a thread samples up to `prefetch` ahead.

        For episodes, `length=` makes them sequences, and `min_gap=` with `max_gap=` pairs.
        """
        kinds = {"length": "sample_sequences", "min_gap": "sample_pairs"} if self._episodes else {}
        method = next((kinds[key] for key in kinds if key in sample_arguments), "sample")
        return Loader(
            getattr(self, method),
            self._sampler.batch_size(batch_size),
            device,
            prefetch,
            sample_arguments,
        )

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
