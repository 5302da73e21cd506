"""`Field`: the shape and type of one value in a row."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

import numpy as np

from .._arguments import brief, integer, real
from .convert import as_array
from .types import DType, Numbers, Space, Value

MAX_DIMENSIONS = 16
MAX_FIELD_BYTES = 2**40
_MOST_BESIDE_A_LENGTH = 2**24
_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES = tuple(_DTYPES.split())
_TEXTS: dict[Any, np.dtype[Any]] = {
    spelling: np.dtype(kind)
    for kind in (str, bytes)
    for spelling in (kind, kind.__name__, np.dtype(kind), np.dtype(kind).type)
}


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """The shape and dtype of one value in a row.

    `dtype` is bool, any int, or float16, 32 or 64, spelled as NumPy or torch would; or `str` or
    `bytes`. One axis of a shape of numbers may be None, for any length, and reads give a `Ragged`.
    `store_as` keeps values in a narrower dtype, which may be bfloat16; reads return `dtype`.
    With `compress="lz4"`, the buffer takes memory as the data needs it. A `ratio` fixes that at
    `1 / ratio` of the raw size instead, and data that compresses worse evicts old rows sooner.

    `compress="jpeg"` is for grey or RGB uint8 images, with their channels first or last. It loses
    some detail, less at a higher `quality`, from 1 to 100 and by default 90. Such a field also
    takes the bytes of a JPEG of its size, and keeps them as they are.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    store_as: np.dtype[Any] | None
    compress: str | None
    ratio: float | None
    quality: int | None

    def __init__(
        self,
        shape: int | Iterable[int | None] = (),
        dtype: DType = "float32",
        *,
        store_as: DType | None = None,
        compress: str | None = None,
        ratio: float | None = None,
        quality: int | None = None,
    ) -> None:
        wide = _TEXTS.get(dtype if isinstance(dtype, str | type | np.dtype) else None)
        wide = _dtype("dtype", dtype) if wide is None else wide
        if wide.kind in "SU" and store_as is not None:
            raise ValueError(f"store_as: {wide.name} has no narrower dtype; try compress='lz4'")
        narrow = wide if store_as is None else narrow_dtype(store_as)
        if not np.can_cast(narrow, wide) or (narrow != wide and narrow.itemsize >= wide.itemsize):
            raise ValueError(f"store_as: expected a narrower dtype that {wide} holds, got {narrow}")
        if compress not in (None, "lz4", "jpeg"):
            raise ValueError(f"compress: expected 'lz4', 'jpeg' or None, got {brief(compress)}")
        if ratio is not None and not compress:
            raise ValueError("ratio: it is for a compressed field; give compress too, or drop it")
        vars(self).update(
            shape=_shape(shape, wide.itemsize),
            dtype=wide,
            store_as=None if narrow == wide else narrow,
            compress=compress,
            ratio=None if ratio is None else real("ratio", ratio, 1, 1e6),
            quality=_quality(quality, compress),
        )
        if None in self.shape and wide.kind in "SU":
            raise ValueError(
                f"shape: each {wide.name} has its own length already, so no axis may be None; join "
                "several into one, as JSON does"
            )
        if compress == "jpeg" and (narrow != np.uint8 or wide != narrow or None in self.shape):
            raise ValueError(f"compress: JPEG takes uint8 images of a fixed shape, got {self}")
        if self.is_variable and 0 in self.shape:
            raise ValueError(f"shape: expected no empty axis beside any length, got {self.shape}")
        if self.is_variable and self.ratio:
            raise ValueError("ratio: a value of any length has no size to take a part of; drop it")

    @property
    def is_variable(self) -> bool:
        return None in self.shape or self.dtype.kind in "SU"

    @overload
    @staticmethod
    def like(example: Mapping[str, Value]) -> dict[str, Any]: ...
    @overload
    @staticmethod
    def like(example: Numbers | str | bytes) -> "Field": ...
    @staticmethod
    def like(example: Value) -> "Field | dict[str, Any]":
        """The field that holds `example`; for a dict of examples, a dict of fields.

        Arrays and tensors keep their dtype. Python floats have none, and get float32.
        """
        if isinstance(example, Mapping):
            examples: Mapping[str, Any] = example
            return {key: Field.like(value) for key, value in examples.items()}
        if isinstance(example, str | bytes):
            return Field((), str if isinstance(example, str) else bytes)
        array = as_array(example, "example")
        untyped = not hasattr(example, "dtype") and array.dtype == np.float64
        return Field(array.shape, "float32" if untyped else array.dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Early pickles give a ratio to fields that are not compressed."""
        ratio = state["ratio"] if state["compress"] else None
        vars(self).update(state, ratio=ratio, quality=state.get("quality"))

    def __repr__(self) -> str:
        options = f", store_as={self.store_as.name!r}" if self.store_as is not None else ""
        options += f", compress={self.compress!r}" if self.compress else ""
        options += f", ratio={self.ratio:g}" if self.ratio else ""
        options += f", quality={self.quality}" if self.quality else ""
        return f"Field({self.shape}, {self.dtype.name!r}{options})"


FieldTree: TypeAlias = Field | Space | Mapping[str, "FieldTree"] | tuple["FieldTree", ...]


def stored_dtype(field: Field) -> np.dtype[Any]:
    if field.dtype.kind in "SU":
        return np.dtype(np.uint8)
    return field.dtype if field.store_as is None else field.store_as


def around_the_length(shape: tuple[Any, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes before the one of any length, and after it. For text, all are before it."""
    at = shape.index(None) if None in shape else len(shape)
    return shape[:at], shape[at + 1 :]


def _quality(given: Any, compress: str | None) -> int | None:
    if compress == "jpeg":
        return integer("quality", 90 if given is None else given, 1, 100)
    if given is not None:
        raise ValueError("quality: only compress='jpeg' has one")
    return None


def _is_bfloat16(spelling: Any) -> bool:
    """As a name, or as torch's, JAX's or ml_dtypes' own."""
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling)
    return name.removeprefix("torch.") == "bfloat16"


def narrow_dtype(spelling: Any) -> np.dtype[Any]:
    if not _is_bfloat16(spelling):
        return _dtype("store_as", spelling, (*DTYPES, "bfloat16"))
    import ml_dtypes

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def _dtype(name: str, spelling: Any, known: tuple[str, ...] = DTYPES) -> np.dtype[Any]:
    given = spelling
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    try:
        # NumPy would take None for float64, and lists and commas for structured types.
        simple = isinstance(spelling, type | np.dtype) or re.fullmatch(
            r"[<>=|]?(\?|[A-Za-z]+\d{0,3}_?)", spelling
        )
        found = np.dtype(spelling).name if simple else None
    except (TypeError, ValueError, AttributeError, DeprecationWarning):
        found = None
    if found not in DTYPES:
        hint = "; pass it as store_as='bfloat16'" if _is_bfloat16(given) else ""
        raise TypeError(f"{name}: expected one of {', '.join(known)}; got {brief(given)}{hint}")
    return np.dtype(str(found))


def _shape(shape: Any, itemsize: int) -> tuple[int | None, ...]:
    if isinstance(shape, str | bytes | Mapping):
        raise TypeError(f"shape: expected whole numbers, got {brief(shape)}; dtype comes second")
    axes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if len(axes) > MAX_DIMENSIONS:
        raise ValueError(f"shape: expected at most {MAX_DIMENSIONS} axes, got {len(axes)}")
    if (unbounded := sum(axis is None for axis in axes)) > 1 or shape is None:
        raise ValueError(f"shape: expected a tuple with at most one None, got {brief(shape)}")
    axes = tuple(None if a is None else integer("shape", a, 0, MAX_FIELD_BYTES) for a in axes)
    if (unbounded or not itemsize) and math.prod(
        axis or 1 for axis in axes
    ) > _MOST_BESIDE_A_LENGTH:
        raise ValueError(f"shape: expected at most 2**24 places beside any length, got {axes}")
    if math.prod(axis or 1 for axis in axes) * itemsize > MAX_FIELD_BYTES:
        raise ValueError(f"shape: expected at most 1 TiB in a value, got {axes}")
    return axes
