"""`batches=`, and ids with several axes: a window whose positions are folded into those axes."""

import math
from typing import Any

from .._ring.plan import Arrays
from .._ring.read import RowReader
from .._values.tensors import is_tensor
from .window import Candidates, Result, Window


class Folded(Window[Result]):
    """With a `beta`, the weights are made anew within each row of the last axis."""

    def __init__(
        self, window: Window[Result], axes: tuple[int, ...], beta: float | None = None
    ) -> None:
        super().__init__(window.plan)
        self._window, self._axes, self._beta = window, axes, beta
        self.gap_range = window.gap_range

    def candidates(self, reader: RowReader) -> Candidates:
        return self._window.candidates(reader)

    def batch(self, arrays: Arrays) -> Result:
        self._weigh(arrays)
        return self._window.batch(arrays.map(lambda a: a.reshape(*self._axes, *a.shape[1:])))

    def arrays_in(self, out: object) -> Arrays:
        return self._window.arrays_in(out).map(self._unfold)

    def refilled(self, out: Result, size: int) -> Result:
        self._weigh(self.arrays_in(out))
        return self._window.refilled(out, self._axes[0])

    def _unfold(self, array: Any) -> Any:
        """Over the same memory."""
        shape, count = tuple(getattr(array, "shape", ())), len(self._axes)
        contiguous = shape and (
            array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous
        )
        if shape[:count] != self._axes or not contiguous:
            raise ValueError(
                f"out: expected contiguous arrays that start with {self._axes}, got {shape}"
            )
        return array.reshape(math.prod(self._axes), *shape[count:])

    def _weigh(self, arrays: Arrays) -> None:
        if self._beta is not None:
            shares = arrays.probabilities.reshape(self._axes)
            arrays.weights[:] = weights_of(shares, self._beta).reshape(-1)


def weights_of(probabilities: Any, beta: float) -> Any:
    """Importance weights along the last axis of an array or a tensor. Their largest is 1."""
    least = probabilities.amin(-1) if is_tensor(probabilities) else probabilities.min(-1)
    return (least[..., None] / probabilities) ** beta
