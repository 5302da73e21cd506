"""`Tally`: the figures of any amount of numbers, which it sees in parts."""

import math
from typing import Any

import numpy as np

from .._values.types import Array

_AT_ONCE = 1 << 15  # numbers, so that their float64 copy stays in the cache


def pooled(count: int, mean: Any, squares: Any, more: int, its_mean: Any, its_squares: Any) -> Any:
    """The mean of two sets of numbers, and their squared distances from it.

    This is Chan's formula, since a plain sum of squares would lose a small spread of large values.
    """
    shift, share = its_mean - mean, more / (count + more)
    return mean + shift * share, squares + its_squares + count * share * shift * shift


class Tally:
    """NaN and infinite numbers are counted, and left out of the other figures."""

    def __init__(self) -> None:
        self._finite = self._nan = self._infinite = 0
        self._least: Any = math.inf
        self._most: Any = -math.inf
        self._mean = self._squares = 0.0  # of the distances from the mean

    def add(self, numbers: Array) -> None:
        flat = numbers.reshape(-1)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(flat), _AT_ONCE):
                self._add_part(flat[start : start + _AT_ONCE])

    def _add_part(self, part: Array) -> None:
        if part.dtype.kind == "f" and not (finite := np.isfinite(part)).all():
            nan = int(np.count_nonzero(np.isnan(part)))
            self._nan += nan
            self._infinite += len(part) - nan - int(np.count_nonzero(finite))
            part = part[finite]
        if not len(part):
            return
        self._least = min(self._least, part.min().item() + 0)  # a flag becomes a number
        self._most = max(self._most, part.max().item() + 0)
        wide = part.astype(np.float64)
        wide -= (mean := float(wide.mean()))
        squares = float(np.square(wide, out=wide).sum())
        self._mean, self._squares = pooled(
            self._finite, self._mean, self._squares, len(part), mean, squares
        )
        self._finite += len(part)

    def figures(self) -> dict[str, Any]:
        """With no finite number, the range, the mean and the deviation are None."""
        variance = self._squares / max(self._finite, 1)
        spread = {"min": self._least, "max": self._most, "mean": self._mean, "std": variance**0.5}
        return {
            "count": self._finite + self._nan + self._infinite,
            **(spread if self._finite else dict.fromkeys(spread)),
            "nan": self._nan,
            "inf": self._infinite,
        }
