"""A ring's options, and where each field lies in its rows."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np

from .. import _core
from .._arguments import brief, integer, real
from .._shm.header import MAX_BODY_BYTES, round_up
from .._values.field import Field, stored_dtype
from .._values.nesting import Path
from .._values.schema import Schema, label
from .._values.types import Array
from .limiter import RateLimiter, require_room

MAX_PACKED_BYTES = 2**30
MAX_BLOCKS = 2**32 - 1
HEAP_HEAD = 128
_CACHE_LINE = 64
_LARGE = 1024  # fields from this size on start on a cache line, after the small ones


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
REFERENCE = Column(0, (2,), ID.dtype, ID.dtype)  # see compression.py


class RingLayout:
    """The blueprint of a ring of independent rows. `StepLayout` extends it for episodes."""

    kind: ClassVar[str] = "ReplayBuffer"
    # The arguments of `create` that make up the schema, and those of them that it requires.
    field_arguments: ClassVar[tuple[str, ...]] = ("fields",)
    required_arguments: ClassVar[tuple[str, ...]] = ("fields",)
    core_type: ClassVar[type[_core.Ring]] = _core.Ring
    head_bytes: ClassVar[int] = _core.ROW_BYTES  # what the core keeps at the start of a slot
    in_head: Mapping[Path, int] = MappingProxyType({})  # the fields among that, with their offsets
    frame_stack = 1  # the rows that an observation takes

    def __init__(
        self,
        schema: Schema,
        capacity: int,
        *,
        alpha: float | None = None,
        eps: float = 1e-6,
        batch_size: int | None = None,
        limiter: RateLimiter | None = None,
        version: int | None = None,
    ) -> None:
        self.schema, self.version = schema, version or _core.LAYOUT_VERSION
        self.capacity = integer("capacity", capacity, 1, _core.MAX_CAPACITY)
        self.alpha = None if alpha is None else real("alpha", alpha, 0, 10)
        self.eps = real("eps", eps, 0, 1000)
        self.batch_size = None if batch_size is None else integer("batch_size", batch_size, 1)
        self.limiter = limiter
        self._check_limiter()
        # Compressed bytes lie after the rows: in a pool if they can be updated, else in a heap.
        self.compressed = [path for path, field in schema.fields.items() if field.compress]
        self.pooled = self.version >= 2 and any(map(self._may_be_updated, self.compressed))
        # With a heap: where a row's bytes began in it, which decides its eviction.
        self.birth = Column.word(round_up(self.head_bytes, 8))
        self.columns, self.stride = self._place_columns()
        self.rows_at = _core.index_bytes(self.capacity, self.alpha is not None)
        self.heap_at = round_up(self.rows_at + self.capacity * self.stride, 128)
        self.heap_bytes = self._size_heap()
        self.blocks, self.block_bytes = self._size_pool() if self.pooled else (0, 0)
        self.body_bytes = self.heap_at
        if self.pooled:
            self.body_bytes += _core.pool_bytes(self.blocks, self.block_bytes)
        elif self.compressed:
            self.body_bytes += HEAP_HEAD + self.heap_bytes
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

    @classmethod
    def of(cls, capacity: int, **arguments: Any) -> Self:
        """From the arguments of `create`."""
        return cls(Schema(arguments.pop("fields")), capacity, **arguments)

    def changed(self, **options: Any) -> Self:
        """The same fields under other options."""
        return type(self)(self.schema, **self.options() | options)

    def frames(self, path: Path) -> int:
        """How many rows one value of this field is spread over."""
        return 1

    def row_shape(self, path: Path, field: Field) -> tuple[int, ...]:
        """The shape of what one row keeps of a field."""
        return field.shape

    def _may_be_updated(self, path: Path) -> bool:
        return True

    def _place_columns(self) -> tuple[dict[Path, Column], int]:
        columns = {
            path: Column(0, self.row_shape(path, field), stored_dtype(field), field.dtype)
            for path, field in self.schema.fields.items()
        }
        fixed, end = dict(self.in_head), self.head_bytes
        if self.compressed:
            end = self.birth.offset if self.pooled else self.birth.offset + 8
        for path in self.compressed:
            if not 0 < columns[path].nbytes <= MAX_PACKED_BYTES:
                raise ValueError(f"{label(path)}: only 1 byte to 1 GiB can be compressed")
            columns[path] = dataclasses.replace(REFERENCE, packed=columns[path])
            if self.pooled:  # side by side, for the core
                fixed[path], end = end, end + REFERENCE.nbytes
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
            (c.packed.nbytes, self.schema.fields[path].ratio)
            for path, c in self.columns.items()
            if c.packed
        ]
        wanted = sum(math.ceil(self.capacity * raw / ratio) for raw, ratio in sizes)
        return max(wanted, 4 * (self.frame_stack + 1) * sum(raw for raw, _ in sizes))

    def _size_pool(self) -> tuple[int, int]:
        """Blocks that hold `heap_bytes` however the values end, and their size.

        The size balances a block's link of 8 bytes against a value's unused last block.
        """
        values = self.capacity * len(self.compressed)
        size = round_up(math.isqrt(8 * self.heap_bytes // values) + 1, 16)
        largest_row = sum(c.packed.nbytes for c in self.columns.values() if c.packed)
        blocks = values + -(-(self.heap_bytes + largest_row) // size)
        if blocks > MAX_BLOCKS:
            size = round_up(-(-(self.heap_bytes + largest_row) // max(1, MAX_BLOCKS - values)), 16)
            blocks = values + -(-(self.heap_bytes + largest_row) // size)
        if blocks > MAX_BLOCKS or size > MAX_PACKED_BYTES:
            raise ValueError(f"capacity: {values:,} compressed values are too many")
        return blocks, size

    def row_schema(self) -> Schema:
        """The fields as one row keeps them: a frame in place of a stack."""
        return Schema(
            self.schema.tree(lambda path, f: dataclasses.replace(f, shape=self.row_shape(path, f)))
        )

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, but for the schema."""
        return {
            "capacity": self.capacity,
            "alpha": self.alpha,
            "eps": self.eps,
            "batch_size": self.batch_size,
            "limiter": self.limiter,
        }

    def describe(self) -> dict[str, Any]:
        description = {"kind": self.kind, "fields": self.schema.to_json(), **self.options()}
        return description | {"limiter": self.limiter and dataclasses.asdict(self.limiter)}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> Self:
        options = dict(options)
        schema, limiter = cls._parse_schema(options.pop("fields")), options.pop("limiter")
        limiter = None if limiter is None else RateLimiter(**limiter)
        return cls(schema, limiter=limiter, version=version, **options)

    @staticmethod
    def _parse_schema(document: Any) -> Schema:
        return Schema.from_json(document)

    def core(self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int) -> _core.Ring:
        pool = (
            body_at + self.heap_at,
            self.blocks,
            self.block_bytes,
            self.birth.offset,
            len(self.compressed),
        )
        return self.core_type(
            mapping,
            lock_fd,
            probe_fd,
            head_at=body_at,
            rows_at=body_at + self.rows_at,
            capacity=self.capacity,
            stride=self.stride,
            episodes=self.head_bytes == _core.STEP_BYTES,
            alpha=-1.0 if self.alpha is None else self.alpha,
            eps=self.eps,
            limiter=dataclasses.astuple(self.limiter) if self.limiter else (0.0, 0, 0.0),
            pool=pool if self.pooled else (0, 0, 0, 0, 0),
        )

    def view(self, body: Array, column: Column) -> Array:
        """A column of every slot, as a strided array over the segment's body."""
        shape, size = column.shape, column.stored.itemsize
        inner = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        offset = self.rows_at + column.offset
        return np.ndarray(
            (self.capacity, *column.shape), column.stored, body, offset, (self.stride, *inner)
        )
