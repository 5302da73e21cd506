"""Turning what users pass for a field of any length into what the core takes, or saying why not."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core
from .._arguments import brief, byte_size, require_memory
from .convert import as_array, cast, outline
from .field import Field, around_the_length, stored_dtype
from .jpeg import Images, Jpeg, holds_bytes
from .ragged import Ragged, running_sum
from .tensors import is_tensor
from .types import Array


def has_own_length(value: Any, field: Field) -> bool:
    """So it is for `fit_variable`."""
    return field.is_variable or (field.compress == "jpeg" and holds_bytes(value))


def fit_variable(
    value: Any, field: Field, label: str, batch_axes: int, hint: str = "", taken: int = 0
) -> Any:
    """A `Ragged` or an array of texts, whose one first axis stands for so many of `value`'s.

    The call's earlier values have `taken` so many bytes.
    """
    if field.compress == "jpeg":
        images = Images.of(field.shape, field.quality, label)
        given = fit_variable(value, Field(images.leading, bytes), label, batch_axes, hint)
        return images.checked(given, label)
    leading = (None,) * batch_axes + around_the_length(field.shape)[0]
    expected = str(("n",) * batch_axes + field.shape).replace("'", "")
    job = _Fitting(field, label, f"{label}: expected shape {expected}", hint, taken)
    if field.dtype.kind in "SU":
        return job.texts(value, leading)
    if type(value) is Ragged:
        return job.ragged(value, leading)
    if getattr(value, "dtype", object) != object and not getattr(value, "is_nested", False):  # noqa: E721
        return job.regular(value, leading)
    return job.numbers(value, leading)


class _Fitting:
    def __init__(self, field: Field, label: str, expectation: str, hint: str, taken: int) -> None:
        self._field, self._label, self._expectation, self._hint = field, label, expectation, hint
        self._leading, self._item = around_the_length(field.shape)
        self._dtype, self._taken = stored_dtype(field), taken

    def _misshapen(self, found: object) -> ValueError:
        return ValueError(f"{self._expectation}, got {found}{self._hint}")

    def _parts(self, value: Any, leading: tuple[int | None, ...]) -> Iterator[Any]:
        """What lies below these axes. None is any number."""
        if not leading:
            yield value
            return
        if is_tensor(value) and value.is_nested:
            value = value.unbind()
        if not isinstance(value, list | tuple | Ragged) and not getattr(value, "ndim", 0):
            raise self._misshapen(f"{brief(value)} in place of an axis")
        if leading[0] not in (None, len(value)):
            raise self._misshapen(f"an axis of {len(value)} in place of {leading[0]}")
        for item in value:
            yield from self._parts(item, leading[1:])

    def _by_row(self, lengths: Any) -> Array:
        """With the field's leading axes, if no row is above the limit."""
        by_row: Array = np.array(lengths, np.int64).reshape(-1, *self._leading)
        items = by_row.reshape(len(by_row), math.prod(self._leading)).sum(1, dtype=np.float64)
        item_bytes = math.prod(self._item) * self._dtype.itemsize
        if (most := int(items.max(initial=0)) * item_bytes) > _core.LONGEST_VALUE:
            raise ValueError(
                f"{self._label}: expected at most 1 GiB in a value, got {byte_size(most)}"
            )
        total = self._taken + int(items.sum()) * item_bytes
        require_memory(f"the bytes of this call's values, up to {self._label}", total, 1)
        return by_row

    def _items(self, value: Any) -> Array:
        array = as_array(value, self._label, exact=self._dtype.kind in "biu")
        return cast(array, self._dtype, self._label).reshape(-1, *self._item)

    def _length_of(self, part: Any) -> int:
        shape = (0,) if isinstance(part, list | tuple) and not part else outline(part)
        if not shape or (shape[1:] != self._item and shape != (0,)):
            raise self._misshapen(f"a value of shape {shape}" if shape else brief(part))
        return shape[0]

    def numbers(self, value: Any, leading: tuple[int | None, ...]) -> Ragged:
        parts = list(self._parts(value, leading))
        lengths = self._by_row(list(map(self._length_of, parts)))
        if len(parts) == 1:
            return Ragged(self._items(parts[0]), lengths=lengths)
        offsets = running_sum(lengths)
        values = np.empty((offsets[-1], *self._item), self._dtype)
        for part, start, end in zip(parts, offsets.tolist(), offsets[1:].tolist(), strict=False):
            values[start:end] = self._items(part)
        return Ragged(values, offsets, lengths)

    def regular(self, value: Any, leading: tuple[int | None, ...]) -> Ragged:
        """An array, whose values are all equally long."""
        shape = outline(value)
        before, rest = shape[: len(leading)], shape[len(leading) :]
        if not (_suits(before, leading) and rest and (rest[1:] == self._item or rest == (0,))):
            raise self._misshapen(shape)
        lengths = self._by_row(np.full(math.prod(before), rest[0]))
        return Ragged(self._items(value), lengths=lengths)

    def ragged(self, value: Ragged, leading: tuple[int | None, ...]) -> Ragged:
        lengths, offsets = (
            cast(as_array(numbers, self._label, exact=True), np.dtype(np.int64), self._label)
            for numbers in (value.lengths, value.offsets)
        )
        shape = outline(value.values) or (0,)
        if not _suits(lengths.shape, leading) or (shape[1:] != self._item and shape != (0,)):
            raise self._misshapen((*lengths.shape, None, *shape[1:]))
        if (
            ((lengths < 0) | (lengths > shape[0])).any()
            or not np.array_equal(offsets, running_sum(lengths))
            or offsets[-1] != shape[0]
        ):
            raise ValueError(
                f"{self._label}: expected offsets that rise by the lengths from 0 to the number of "
                f"values, {shape[0]}; got {brief(offsets.tolist())}"
            )
        lengths = self._by_row(lengths)
        return Ragged(self._items(value.values), offsets, lengths)

    def texts(self, value: Any, leading: tuple[int | None, ...]) -> Array:
        parts = list(map(self._text, self._parts(value, leading)))
        texts = np.empty(len(parts), object)
        texts[:] = [text for text, _ in parts]
        return texts.reshape(self._by_row([length for _, length in parts]).shape)

    def _text(self, value: Any) -> tuple[str | bytes, int]:
        """With its length in bytes."""
        value = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
        if self._field.dtype.kind == "S" and isinstance(value, bytes | bytearray | memoryview):
            return (data := value if type(value) is Jpeg else bytes(value)), len(data)
        if self._field.dtype.kind == "S" or not isinstance(value, str):
            hint = self._hint if isinstance(value, list | tuple) else ""
            raise TypeError(
                f"{self._label}: expected {self._field.dtype.name}, got {brief(value)}{hint}"
            )
        try:
            return value, len(value) if value.isascii() else len(value.encode())
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{self._label}: expected valid Unicode, got the surrogate "
                f"{value[error.start]!a} at {error.start}; replace it, or store bytes"
            ) from None


def _suits(shape: tuple[int, ...], leading: tuple[int | None, ...]) -> bool:
    pairs = zip(shape, leading, strict=False)
    return len(shape) == len(leading) and all(wanted in (None, found) for found, wanted in pairs)
