"""A ring's options, and where each field lies in its rows."""

import dataclasses
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np

from .. import _core
from .._arguments import brief, integer, real
from .._shm.header import MAX_BODY_BYTES, round_up
from .._values.field import Field, around_the_length, stored_dtype
from .._values.frames import Stack
from .._values.jpeg import Images
from .._values.nesting import Path
from .._values.schema import Schema, label
from .._values.types import Array
from .limiter import RateLimiter, as_arguments, require_room
from .older import FIRST_WITH_STORES, OldStore

_REFERENCE_BYTES = 16  # struct reference in csrc/base/layout.h
_MAX_BUDGET = 2**43
_CACHE_LINE = 64
_FIRST_WITH_A_CHANGE_LOG = 4
_LARGE = 1024  # fields from this size on start on a cache line, after the small ones


@dataclass(frozen=True)
class Column:
    """A field's place in a row. Of a stack of frames, a row holds only the newest."""

    offset: int
    shape: tuple[int, ...]
    stored: np.dtype[Any]
    dtype: np.dtype[Any]
    in_store: bool = False  # the row has only a reference to the value
    lengths: "Column | None" = None  # of a value of any length, whose `shape` is one item's
    images: Images | None = None  # of a JPEG field, whose bytes are stored as such a value is
    stack: Stack | None = None  # of which it is a frame

    @staticmethod
    def word(offset: int, dtype: str = "int64") -> "Column":
        return Column(offset, (), np.dtype(dtype), np.dtype(dtype))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.stored.itemsize

    @property
    def reference(self) -> "Column":
        """Of a value in a store: the two words in its row that lead there."""
        return dataclasses.replace(Column.word(self.offset), shape=(2,))

    @property
    def is_variable(self) -> bool:
        return bool(self.lengths and not self.images)

    @property
    def value_shape(self) -> tuple[int, ...]:
        return self.images.shape if self.images else self.shape

    @property
    def footprint(self) -> tuple[int, int]:
        """Its bytes in a row, and what they must be aligned to."""
        if self.in_store:
            return _REFERENCE_BYTES, 8
        return self.nbytes, _CACHE_LINE if self.nbytes >= _LARGE else self.stored.itemsize


def length_in(references: Array) -> Array:
    """The bytes of each value, uncompressed, from what a `Column.reference` reads."""
    return references[..., 1] & 0xFFFFFFFF


STAMP, ID = Column.word(0), Column.word(_core.ID_AT)


class RingLayout:
    """The blueprint of a ring of independent rows. `StepLayout` extends it for episodes."""

    kind: ClassVar[str] = "ReplayBuffer"
    # The arguments of `create` that make up the schema, and those of them that it requires.
    field_arguments: ClassVar[tuple[str, ...]] = ("fields",)
    required_arguments: ClassVar[tuple[str, ...]] = ("fields",)
    core_type: ClassVar[type[_core.Ring]] = _core.Ring
    head_bytes: ClassVar[int] = _core.ROW_BYTES  # what the core keeps at the start of a slot
    in_head: Mapping[Path, int] = MappingProxyType({})  # the fields among that, with their offsets
    has_episodes: ClassVar[bool] = False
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
        self.limiter = self.checked_limiter(limiter)  # the first: the core has the current one
        compressed = [path for path, field in schema.fields.items() if field.compress]
        outside = [path for path, f in schema.fields.items() if f.compress or f.is_variable]
        self.in_store = sorted(outside, key=lambda path: not schema.fields[path].ratio)
        self.is_outdated = bool(compressed) and self.version < FIRST_WITH_STORES
        only_frames = self.head_bytes == _core.STEP_BYTES and {p[0] for p in compressed} == {"obs"}
        in_a_pool = self.version == 2 and not only_frames
        self.columns, self.stride = self._place_columns(self.is_outdated and not in_a_pool)
        self.rows_at = _core.index_bytes(self.capacity, self.alpha is not None)
        self.rows_at += self._change_log_bytes()
        self.body_bytes = self.stores_at = round_up(self.rows_at + self.capacity * self.stride, 128)
        self.pages, self.page_bytes = self._size_budget()
        if self.is_outdated:
            self.old_store = OldStore(in_a_pool, *self._budget())
            self.body_bytes += self.old_store.nbytes
        elif outside:
            self.body_bytes += _core.store_heads_bytes(self.pages) + self.pages * self.page_bytes
        if self.body_bytes > MAX_BODY_BYTES:
            raise ValueError(
                f"capacity: {self.capacity:,} rows of {self.stride:,} bytes are too many"
            )

    def checked_limiter(self, limiter: RateLimiter | None) -> RateLimiter | None:
        if limiter is None:
            return None
        if not isinstance(limiter, RateLimiter):
            raise TypeError(f"limiter: expected a RateLimiter, got {brief(limiter)}")
        if limiter.min_size > self.capacity:
            raise ValueError(
                f"limiter: expected a min_size of at most the capacity, {self.capacity:,}, "
                f"got {limiter.min_size:,}"
            )
        require_room(limiter, inserts=1, samples=self.batch_size or 1)
        return limiter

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

    def _column(self, path: Path, field: Field) -> Column:
        """With no place yet."""
        shape, stack, images, lengths = field.shape, None, None, None
        if self.frames(path) > 1 and field.is_variable:
            raise ValueError(
                f"{label(path)}: only frames of a fixed shape can be stacked; name the others' "
                "entries, as in frame_stack={'image': 4}"
            )
        if self.frames(path) > 1:
            shape = (stack := Stack.of(self.frames(path), shape, path)).frame_shape
        if field.compress and not field.is_variable:
            nbytes = math.prod(shape) * stored_dtype(field).itemsize
            if not 0 < nbytes <= _core.LONGEST_VALUE:
                raise ValueError(f"{label(path)}: only 1 byte to 1 GiB can be compressed")
        if field.compress == "jpeg":
            images = Images.of(shape, field.quality, label(path))
        if images or field.is_variable:
            leading, shape = (images.leading, ()) if images else around_the_length(shape)
            lengths = Column(0, leading, np.dtype(np.int32), np.dtype(np.int64))
        in_store = bool(field.compress or lengths)
        return Column(0, shape, stored_dtype(field), field.dtype, in_store, lengths, images, stack)

    def _place_columns(self, for_a_heap: bool) -> tuple[dict[Path, Column], int]:
        columns = {path: self._column(path, field) for path, field in self.schema.fields.items()}
        fixed, end = dict(self.in_head), self.head_bytes
        if self.in_store:
            end = round_up(end, 8) + 8 * for_a_heap
        for path in () if for_a_heap else self.in_store:  # side by side, for the core
            fixed[path], end = end, end + _REFERENCE_BYTES
        for path in self.in_store:
            if lengths := columns[path].lengths:
                placed = dataclasses.replace(lengths, offset=end)
                columns[path] = dataclasses.replace(columns[path], lengths=placed)
                end += lengths.nbytes

        def rank(path: Path) -> tuple[bool, int]:
            column = columns[path]
            return column.footprint[0] >= _LARGE, -8 if column.in_store else -column.stored.itemsize

        for path in sorted(columns, key=rank):
            nbytes, alignment = columns[path].footprint
            offset = fixed.get(path, round_up(end, alignment))
            columns[path] = dataclasses.replace(columns[path], offset=offset)
            end = end if path in fixed else offset + nbytes
        # A row that starts on a cache line touches one line fewer, which is worth a little padding.
        aligned = round_up(end, _CACHE_LINE)
        return columns, aligned if aligned - end <= aligned // 6 else round_up(end, 8)

    def _change_log_bytes(self) -> int:
        """An entry for every 8 to 16 slots, so a pass over the ring costs little for each."""
        if self.version < _FIRST_WITH_A_CHANGE_LOG or self.core_type is not _core.Ring:
            return 0
        return 8 * max(16, 1 << (self.capacity // 16).bit_length())

    def _budget(self) -> tuple[int, int, int]:
        """Of the fields with a ratio: the bytes that they ask for, their values, and a raw row.

        Whatever the ratios, a few observations fit even if they do not compress at all.
        """
        sizes = [
            (math.prod(column.value_shape) * column.stored.itemsize, field.ratio)
            for column, field in zip(
                self.columns.values(), self.schema.fields.values(), strict=True
            )
            if field.ratio
        ]
        wanted = sum(math.ceil(self.capacity * raw / ratio) for raw, ratio in sizes)
        raw_row = sum(raw for raw, _ in sizes)
        return (
            max(wanted, 4 * (self.frame_stack + 1) * raw_row),
            self.capacity * len(sizes),
            raw_row,
        )

    def _size_budget(self) -> tuple[int, int]:
        """Pages, and their size. They also hold the extents' heads, holes, and rows on their way.

        There are many, so that one which a stopped writer has locked is little loss.
        """
        wanted, values, raw_row = self._budget()
        total = wanted + wanted // 8 + 48 * values + 2 * raw_row
        if total > _MAX_BUDGET:
            raise ValueError(f"capacity: {values:,} compressed values are too many")
        page_bytes = min(max(512, 1 << (total // 128).bit_length()), _core.LARGEST_PAGE)
        return -(-total // (page_bytes - 48)), page_bytes

    def row_schema(self) -> Schema:
        """The fields as one row keeps them: a frame in place of a stack."""

        def in_a_row(path: Path, field: Field) -> Field:
            stack = self.columns[path].stack
            return dataclasses.replace(field, shape=stack.frame_shape) if stack else field

        return Schema(self.schema.tree(in_a_row))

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
        stores = None
        if self.in_store and not self.is_outdated:
            if any(field.compress == "lz4" for field in self.schema.fields.values()):
                from lz4.block import _block

                _core.load_lz4(os.fsencode(_block.__file__))
            budgeted = sum(bool(field.ratio) for field in self.schema.fields.values())
            references = self.columns[self.in_store[0]].offset, len(self.in_store), budgeted
            stores = *references, body_at + self.stores_at, self.pages, self.page_bytes
        return self.core_type(
            mapping,
            lock_fd,
            probe_fd,
            head_at=body_at,
            rows_at=body_at + self.rows_at,
            capacity=self.capacity,
            stride=self.stride,
            episodes=self.has_episodes,
            alpha=-1.0 if self.alpha is None else self.alpha,
            eps=self.eps,
            limiter=as_arguments(self.limiter),
            stores=stores,
        )

    def view(self, body: Array, column: Column) -> Array:
        """A column of every slot, as a strided array over the segment's body."""
        shape, size = column.shape, column.stored.itemsize
        inner = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        offset = self.rows_at + column.offset
        return np.ndarray(
            (self.capacity, *column.shape), column.stored, body, offset, (self.stride, *inner)
        )
