"""A ring's options, and where each field lies in its rows."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _core
from ._arguments import brief, integer, real
from ._field import Field, stored_dtype
from ._header import round_up
from ._limiter import RateLimiter, require_room
from ._schema import Path, Schema, label, with_extras
from ._values import Array

MAX_STACK = 1024
MAX_BODY_BYTES = 2**60
MAX_PACKED_BYTES = 2**30
HEAP_HEAD = 128
_CACHE_LINE = 64
_LARGE = 1024  # fields from this size on start on a cache line, after the small ones

# A trajectory's rows keep these in their heads, where the core's walks read them.
_IN_STEP_HEAD: dict[Path, int] = {
    ("reward",): _core.REWARD_AT,
    ("terminated",): _core.TERMINATED_AT,
    ("truncated",): _core.TRUNCATED_AT,
}


@dataclass(frozen=True)
class Column:
    """A field's place in a row. Of a stack of frames, a row holds only the newest."""

    offset: int
    shape: tuple[int, ...]
    stored: np.dtype[Any]
    dtype: np.dtype[Any]
    packed: "Column | None" = None  # if this is a reference into the heap: what it unpacks to

    @staticmethod
    def word(offset: int, dtype: str = "int64") -> "Column":
        return Column(offset, (), np.dtype(dtype), np.dtype(dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize


STAMP, ID = Column.word(0), Column.word(_core.ID_AT)
REFERENCE = Column(0, (2,), ID.dtype, ID.dtype)  # see _heap.py


def episode_schema(observation: Any, action: Any, extras: Any) -> Schema:
    flag = Field((), "bool")
    fixed = {
        "obs": observation,
        "action": action,
        "reward": Field(),
        "terminated": flag,
        "truncated": flag,
    }
    return with_extras(fixed, extras, ("next_obs", "discount", "mask", "info"))


class RingLayout:
    """The blueprint of a `ReplayBuffer`, or with a `frame_stack` of a `TrajectoryBuffer`."""

    def __init__(
        self,
        schema: Schema,
        capacity: int,
        *,
        alpha: float | None = None,
        eps: float = 1e-6,
        batch_size: int | None = None,
        limiter: RateLimiter | None = None,
        frame_stack: int | None = None,
        version: int = _core.LAYOUT_VERSION,
    ) -> None:
        self.schema, self.version = schema, version
        self.capacity = integer("capacity", capacity, 1, _core.MAX_CAPACITY)
        self.alpha = None if alpha is None else real("alpha", alpha, 0, 10)
        self.eps = real("eps", eps, 0, 1000)
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self.limiter = limiter
        self.episodes = frame_stack is not None
        self.frame_stack = integer("frame_stack", frame_stack, 1, MAX_STACK) if self.episodes else 1
        self._check_limiter()
        # With compressed fields: where in the heap a row's bytes began, which decides its eviction.
        self.birth = Column.word(
            round_up(_core.STEP_BYTES, 8) if self.episodes else _core.ROW_BYTES
        )
        self.columns, self.stride = self._place_columns()
        self.rows_at = _core.index_bytes(self.capacity, self.alpha is not None)
        self.heap_at = round_up(self.rows_at + self.capacity * self.stride, 128)
        self.heap_bytes = self._size_heap()
        self.body_bytes = self.heap_at + (HEAP_HEAD + self.heap_bytes if self.heap_bytes else 0)
        if self.body_bytes > MAX_BODY_BYTES:
            raise ValueError(
                f"capacity: {self.capacity:,} rows of {self.stride:,} bytes are too many"
            )

    def _check_limiter(self) -> None:
        if self.limiter is None:
            return
        if not isinstance(self.limiter, RateLimiter):
            raise TypeError(f"limiter: expected a RateLimiter, got {brief(self.limiter)}")
        if self.limiter.min_size > self.capacity:
            raise ValueError(
                f"limiter: expected a min_size of at most the capacity, {self.capacity:,}, "
                f"got {self.limiter.min_size:,}"
            )
        require_room(self.limiter, inserts=1, samples=self.batch_size or 1)

    def frames(self, path: Path) -> int:
        return self.frame_stack if path[0] == "obs" else 1

    def row_shape(self, path: Path, field: Field) -> tuple[int, ...]:
        """The shape of what one row keeps of a field."""
        if self.frames(path) == 1:
            return field.shape
        if field.shape[:1] != (self.frame_stack,):
            raise ValueError(
                f"{label(path)}: frame_stack={self.frame_stack} needs a first axis of that length, "
                f"got shape {field.shape}"
            )
        return field.shape[1:]

    def _place_columns(self) -> tuple[dict[Path, Column], int]:
        columns = {
            path: Column(0, self.row_shape(path, field), stored_dtype(field), field.dtype)
            for path, field in self.schema.leaves.items()
        }
        fixed = _IN_STEP_HEAD if self.episodes else {}
        end = _core.STEP_BYTES if self.episodes else _core.ROW_BYTES
        for path, field in self.schema.leaves.items():
            if field.compress:
                if not 0 < columns[path].nbytes <= MAX_PACKED_BYTES:
                    raise ValueError(f"{label(path)}: only 1 byte to 1 GiB can be compressed")
                columns[path] = dataclasses.replace(REFERENCE, packed=columns[path])
                end = self.birth.offset + 8
        order = sorted(
            columns, key=lambda p: (columns[p].nbytes >= _LARGE, -columns[p].stored.itemsize)
        )
        for path in order:
            column = columns[path]
            offset = round_up(
                end, _CACHE_LINE if column.nbytes >= _LARGE else column.stored.itemsize
            )
            columns[path] = dataclasses.replace(column, offset=fixed.get(path, offset))
            if path not in fixed:
                end = offset + column.nbytes
        # A row that starts on a cache line touches one line fewer, which is worth a little padding.
        aligned = round_up(end, _CACHE_LINE)
        return columns, aligned if aligned - end <= aligned // 6 else round_up(end, 8)

    def _size_heap(self) -> int:
        """Whatever the ratios, a few observations fit even if they do not compress at all."""
        sizes = [
            (c.packed.nbytes, self.schema.leaves[path].ratio)
            for path, c in self.columns.items()
            if c.packed
        ]
        wanted = sum(math.ceil(self.capacity * raw / ratio) for raw, ratio in sizes)
        return max(wanted, 4 * (self.frame_stack + 1) * sum(raw for raw, _ in sizes))

    def row_schema(self) -> Schema:
        """The fields as one row keeps them: a frame in place of a stack."""
        return Schema(
            self.schema.tree(lambda path, f: dataclasses.replace(f, shape=self.row_shape(path, f)))
        )

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "TrajectoryBuffer" if self.episodes else "ReplayBuffer",
            "fields": self.schema.to_json(),
            "capacity": self.capacity,
            "alpha": self.alpha,
            "eps": self.eps,
            "batch_size": self.batch_size,
            "limiter": self.limiter and dataclasses.asdict(self.limiter),
            **({"frame_stack": self.frame_stack} if self.episodes else {}),
        }

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> "RingLayout":
        options = options | {"version": version}
        schema, limiter = Schema.from_json(options.pop("fields")), options.pop("limiter")
        if "frame_stack" in options:
            tree = schema.tree()
            schema = episode_schema(
                tree["obs"], tree["action"], {name: tree[name] for name in schema.names[5:]}
            )
        return RingLayout(
            schema, limiter=None if limiter is None else RateLimiter(**limiter), **options
        )

    def core(self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int) -> _core.Ring:
        limiter = dataclasses.astuple(self.limiter) if self.limiter else (0.0, 0, 0.0)
        return _core.Ring(
            mapping, lock_fd, probe_fd, body_at, body_at + self.rows_at, self.capacity, self.stride,
            self.episodes, -1.0 if self.alpha is None else self.alpha, self.eps, limiter,
        )  # fmt: skip

    def view(self, body: Array, column: Column) -> Array:
        """A column of every slot, as a strided array over the segment's body."""
        inner = np.empty((0, *column.shape), column.stored).strides[1:]
        offset = self.rows_at + column.offset
        return np.ndarray(
            (self.capacity, *column.shape), column.stored, body, offset, (self.stride, *inner)
        )
