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
_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES = tuple(_DTYPES.split())


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """The shape and dtype of one value in a row.

    `dtype` is bool, any int, or float16, 32 or 64, spelled as NumPy or torch would.
    `store_as` keeps values in a narrower dtype, which may be bfloat16; reads return `dtype`.
    `compress="lz4"` reserves `1 / ratio` of the raw size; data that compresses worse than that
    evicts old rows sooner.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    store_as: np.dtype[Any] | None
    compress: str | None
    ratio: float

    def __init__(
        self,
        shape: int | Iterable[int] = (),
        dtype: DType = "float32",
        *,
        store_as: DType | None = None,
        compress: str | None = None,
        ratio: float = 4,
    ) -> None:
        wide = _dtype("dtype", dtype)
        narrow = wide if store_as is None else _narrow_dtype(store_as)
        if not np.can_cast(narrow, wide) or (narrow != wide and narrow.itemsize >= wide.itemsize):
            raise ValueError(f"store_as: expected a narrower dtype that {wide} holds, got {narrow}")
        if compress not in (None, "lz4"):
            raise ValueError(f"compress: expected 'lz4' or None, got {brief(compress)}")
        vars(self).update(
            shape=_shape(shape, wide.itemsize),
            dtype=wide,
            store_as=None if narrow == wide else narrow,
            compress=compress,
            ratio=real("ratio", ratio, 1, 1e6),
        )

    @overload
    @staticmethod
    def like(example: Mapping[str, Value]) -> dict[str, Any]: ...
    @overload
    @staticmethod
    def like(example: Numbers) -> "Field": ...
    @staticmethod
    def like(example: Value) -> "Field | dict[str, Any]":
        """The field that holds `example`; for a dict of examples, a dict of fields.

        Arrays and tensors keep their dtype. Python floats have none, and get float32.
        """
        if isinstance(example, Mapping):
            examples: Mapping[str, Any] = example
            return {key: Field.like(value) for key, value in examples.items()}
        array = as_array(example, "example")
        untyped = not hasattr(example, "dtype") and array.dtype == np.float64
        return Field(array.shape, "float32" if untyped else array.dtype)

    def __repr__(self) -> str:
        options = f", store_as={self.store_as.name!r}" if self.store_as is not None else ""
        if self.compress:
            options += f", compress={self.compress!r}, ratio={self.ratio:g}"
        return f"Field({self.shape}, {self.dtype.name!r}{options})"


FieldTree: TypeAlias = Field | Space | Mapping[str, "FieldTree"] | tuple["FieldTree", ...]


def stored_dtype(field: Field) -> np.dtype[Any]:
    return field.dtype if field.store_as is None else field.store_as


def _is_bfloat16(spelling: Any) -> bool:
    """As a name, or as torch's, JAX's or ml_dtypes' own."""
    name = spelling.__name__ if isinstance(spelling, type) else str(spelling)
    return name.removeprefix("torch.") == "bfloat16"


def _narrow_dtype(spelling: Any) -> np.dtype[Any]:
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


def _shape(shape: Any, itemsize: int) -> tuple[int, ...]:
    if isinstance(shape, str | bytes | Mapping):
        raise TypeError(f"shape: expected whole numbers, got {brief(shape)}; dtype comes second")
    axes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if len(axes) > MAX_DIMENSIONS:
        raise ValueError(f"shape: expected at most {MAX_DIMENSIONS} axes, got {len(axes)}")
    axes = tuple(integer("shape", axis, 0, MAX_FIELD_BYTES) for axis in axes)
    if math.prod(axis or 1 for axis in axes) * itemsize > MAX_FIELD_BYTES:
        raise ValueError(f"shape: expected at most 1 TiB in a value, got {axes}")
    return axes
