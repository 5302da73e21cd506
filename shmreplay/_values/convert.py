"""Turning what users pass into exact arrays, or saying why it cannot be done."""

import functools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._arguments import brief, require_memory
from .types import Array, Ids

_LARGE = 1 << 20  # numbers: the shape of so many is checked before they are converted


def outline(value: Any) -> tuple[int, ...]:
    """The shape that `value` would have as an array, judged by its first items alone."""
    axes: list[int] = []
    while isinstance(value, list | tuple) and value and len(axes) < 32:
        axes.append(len(value))
        value = value[0]
    if isinstance(value, range):  # whose len() may overflow
        return (*axes, (value[-1] - value[0]) // value.step + 1 if value else 0)
    shape = getattr(value, "shape", ())
    is_known = isinstance(shape, tuple) and all(isinstance(n, int | np.integer) for n in shape)
    return (*axes, *shape) if is_known else tuple(axes)


def is_large(value: Any) -> bool:
    size: int = value.size if type(value) is np.ndarray else math.prod(outline(value))
    return size > _LARGE


def as_array(value: Any, label: str, *, exact: bool = False) -> Array:
    """Any array, tensor, list or scalar of real numbers, in a dtype that the core knows.

    `exact` is for values bound for an integer: NumPy rounds a list such as [2**53 + 1, 0.0].
    """
    if isinstance(value, list | tuple | range):
        require_memory(label, math.prod(outline(value)), 8)
    try:
        value = _without_tensors(value)
        array = np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{label}: {error}") from None
    except ValueError:
        raise ValueError(f"{label}: expected a regular array, got {brief(value)}") from None
    if array.dtype.type.__module__ == "ml_dtypes" and np.can_cast(array.dtype, np.float32):
        require_memory(label, array.size, 4)
        array = array.astype(np.float32)  # bfloat16 and smaller, which is how JAX gives them
    if array.dtype.kind == "O" or (array.dtype.kind == "f" and array.dtype.itemsize > 8):
        return _from_objects(array, label, exact)
    if exact and array.dtype.kind == "f" and isinstance(value, list | tuple):
        return _from_objects(np.array(value, object), label, exact)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{label}: expected real numbers, got {brief(value)}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _without_tensors(value: Any, depth: int = 0) -> Any:
    torch = sys.modules.get("torch")  # if it is not loaded, this is no tensor
    if torch is None:
        return value
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.dtype not in (torch.half, torch.float, torch.double):
            value = value.float()
        return value.numpy(force=True)
    if isinstance(value, list | tuple) and depth < 32:
        return [_without_tensors(item, depth + 1) for item in value]
    return value


def _from_objects(array: Array, label: str, exact: bool) -> Array:
    items = [item[()] if isinstance(item, np.ndarray) else item for item in array.flat]
    converted: list[int | float] = []
    for item in items:
        if not isinstance(item, numbers.Real | np.bool_):
            raise TypeError(f"{label}: expected real numbers, got {brief(item)}")
        number: Any = item
        finite = number == number and abs(number) != math.inf
        if exact and not (finite and int(number) == number):
            raise ValueError(f"{label}: expected whole numbers, got {brief(item)}")
        if finite and abs(int(number)) > sys.float_info.max:
            raise ValueError(f"{label}: {brief(item)} is too large for any dtype")
        converted.append(int(number) if exact else float(number))
    dtype = "float64" if not exact else "int64" if min(converted, default=0) < 0 else "uint64"
    try:
        return np.array(converted, dtype).reshape(array.shape)
    except OverflowError:
        raise ValueError(
            f"{label}: {brief(max(converted, key=abs))} fits no integer dtype"
        ) from None


def cast(array: Array, dtype: np.dtype[Any], label: str) -> Array:
    """A contiguous array of `dtype`. Floats round; nothing else may change."""
    if not (array.flags.c_contiguous and array.flags.aligned):
        require_memory(label, array.size, array.itemsize)  # it may be broadcast from very little
        array = array.copy()
    if array.dtype == dtype:
        return array
    result = np.empty(array.shape, dtype)
    fitted = _core.cast(result, array)
    if fitted < array.size:
        index = [int(i) for i in np.unravel_index(fitted, array.shape)]
        raise ValueError(
            f"{label}: {dtype} cannot hold {array.flat[fitted].item()!r}"
            f"{f' (at {index})' if index else ''}; convert the value, or widen the field"
        )
    return result


def require_shape(
    given: tuple[int, ...], shape: tuple[int, ...], label: str, batched: bool, hint: str
) -> None:
    found = given[1:] if batched else given
    if (batched and not given) or (found != shape and {found, shape} != {(), (1,)}):
        expected = str(("n", *shape)).replace("'", "") if batched else shape
        only_the_leading_axis = given == shape if batched else given[1:] == shape
        hint = hint if only_the_leading_axis else ""
        raise ValueError(f"{label}: expected shape {expected}, got {given}{hint}")


def fit(
    value: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    label: str,
    batched: bool,
    hint: str = "",
) -> Array:
    """`value` with exactly this shape and dtype after a leading axis, which is 1 unless batched."""
    plain = type(value) is np.ndarray and value.dtype == dtype
    if plain and value.ndim == len(shape) + batched and value.shape[batched:] == shape:
        return cast(value if batched else value[None], dtype, label)
    if not plain and is_large(value):
        require_shape(outline(value), shape, label, batched, hint)
    given = value if plain else as_array(value, label, exact=dtype.kind in "biu")
    require_shape(given.shape, shape, label, batched, hint)
    return cast(given, dtype, label).reshape((len(given) if batched else 1, *shape))


def as_ids(ids: Any, label: str = "ids") -> Ids:
    """A vector of int64, from one id or many."""
    if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.ndim == 1 and ids.flags.carray:
        return ids
    array = as_array(ids, label)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{label}: expected integers, got {array.dtype}")
    if array.ndim > 1 and array.shape[1:] != (1,):
        raise ValueError(f"{label}: expected shape (n,), got {array.shape}")
    return cast(array, np.dtype(np.int64), label).reshape(-1)


def as_id_array(ids: Any, end: Callable[[], int] = int) -> tuple[Ids, tuple[int, ...]]:
    """Ids of any shape as a vector, and that shape. One id, or a column of them, is a vector.

    `end` gives a number above every id that the buffer has used.
    """
    array = ids if type(ids) is np.ndarray else as_array(ids, "ids")
    if array.dtype.char == "i" and end() > 2**31:
        raise TypeError(
            "ids: expected int64, since this buffer's ids have outgrown int32; JAX narrows them, "
            "so pass those of the batch as it was sampled"
        )
    flat = as_ids(array if array.ndim == 1 else array.reshape(-1))
    return flat, array.shape if array.ndim > 1 and array.shape[1:] != (1,) else flat.shape


def one_row_each(value: Any, leading: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    """`value` with these leading axes as one, if it has them before `shape`. Else unchanged."""
    found = outline(value)
    rest = found[len(leading) :]
    if (
        len(leading) < 2
        or found[: len(leading)] != leading
        or (rest != shape and {rest, shape} != {(), (1,)})
    ):
        return value
    if isinstance(value, list | tuple):  # whose numbers must not pass through a dtype of our choice
        return functools.reduce(
            lambda rows, _: [x for row in rows for x in row], leading[1:], value
        )
    return as_array(value, "value").reshape(math.prod(leading), *rest)
