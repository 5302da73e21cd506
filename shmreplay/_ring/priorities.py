"""Between users' priorities and the values that the tree's leaves hold."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._values.convert import as_array, is_large, outline
from .._values.types import Ids
from .ring import Ring

LeafValues = NDArray[np.uint32]
Result = TypeVar("Result")

_ROUNDING = 2.0**-23  # of a float32
_TENS = np.array([float(10**power) for power in range(24)])  # exact, unlike NumPy's powers
_watcher: ContextVar[Callable[[], None] | None] = ContextVar("watcher", default=None)


def as_priorities(priorities: Any, rows: int | None = None) -> NDArray[np.float64]:
    """A vector, or with no axis one priority for every row."""
    plain = type(priorities) is np.ndarray and priorities.dtype.char in "fd"
    if rows is not None and is_large(priorities):
        _require_one_each(math.prod(outline(priorities)), rows)
    array = priorities if plain else as_array(priorities, "priority")
    if array.ndim > 1:
        if array.shape[1:] != (1,):
            raise ValueError(f"priority: expected shape (n,), got {array.shape}")
        array = array[:, 0]
    return array.astype(np.float64, order="C")


def encode_priorities(core: _core.Ring, priorities: Any, rows: int | None = None) -> LeafValues:
    values = core.encode_priorities(array := as_priorities(priorities, rows))
    if isinstance(values, int):
        bad = float(array.flat[values])
        if 0 <= bad < np.inf:
            raise ValueError(f"priority: {bad:g} ** alpha is beyond float32; scale priorities down")
        where = f" (at index {values})" if array.ndim else ""
        raise ValueError(f"priority: expected finite numbers >= 0, got {bad}{where}")
    return values


def one_each(values: NDArray[Any], rows: int) -> NDArray[Any]:
    if not values.ndim:
        return np.full(rows, values)
    _require_one_each(len(values), rows)
    return values


def _require_one_each(count: int, rows: int) -> None:
    if count != rows:
        raise ValueError(f"priority: expected {rows} values, one for each row, got {count}")


def checked_priorities(core: _core.Ring, priorities: Any, rows: int) -> NDArray[np.float64]:
    """A priority for each row, all of which this ring will take."""
    array = one_each(as_priorities(priorities, rows), rows)
    encode_priorities(core, array)
    return array


def masses_of(values: LeafValues) -> NDArray[np.float64]:
    return (values & np.uint32(_core.GIVEN - 1)).view(np.float32).astype(np.float64)


def priorities_from(masses: NDArray[np.float64], alpha: float, eps: float) -> NDArray[np.float64]:
    """What is within the mass's rounding of 0 is 0."""
    priorities = masses ** (1 / alpha) - eps
    return np.where(priorities > eps * _ROUNDING * (1 + 1 / alpha), priorities, 0)


def stored_priorities(ring: Ring, ids: Ids) -> NDArray[np.float64]:
    """NaN for a row that is gone, and for a step that has none yet."""
    if ring.layout.alpha == 0:
        raise ValueError("with alpha=0 every mass is 1, so this buffer keeps no priorities")
    if tell := _watcher.get():
        tell()
    values, alpha, eps = ring.core.leaf_values(ids), ring.layout.alpha or 1, ring.layout.eps
    priorities = _shortened(priorities_from(masses_of(values), alpha, eps), alpha, eps)
    return np.where((values != 0) & (ids >= 0), priorities, np.nan)


def _shortened(priorities: NDArray[np.float64], alpha: float, eps: float) -> NDArray[np.float64]:
    """Five digits, where the mass's rounding explains the rest: so 1 comes back as 1."""
    places = 4 - np.floor(np.log10(priorities.clip(1e-18, 1e22))).astype(np.int64)
    up, down = _TENS[places.clip(0)], _TENS[(-places).clip(0)]
    short = np.round(priorities * up / down) * down / up
    logarithm = abs(np.log(priorities + eps + 1e-300))  # by which the rounding of alpha grows
    error = (priorities + eps) * _ROUNDING * (1 + 1 / alpha + logarithm) / 2
    return np.where(abs(short - priorities) <= error, short, priorities)


def on_reading(tell: Callable[[], None], function: Callable[[Any], Result], given: Any) -> Result:
    """Calls `function`, and `tell` whenever that reads any priorities."""
    token = _watcher.set(tell)
    try:
        return function(given)
    finally:
        _watcher.reset(token)
