"""What a file of named arrays offers, whatever its format."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from .._values.field import DTYPES
from .._values.schema import MAX_NESTING
from .._values.types import Array

DEFLATE_AT_MOST = 1040  # times
MAX_NAME_PARTS = 2 * MAX_NESTING  # room for the groups above an episode
NOT_NUMBERS = "not real numbers"
NO_ROWS = "not a row for each step"
JPEG, PICTURE = "JPEG", "picture"


class Entry(NamedTuple):
    """One array. With a `problem`, it cannot be read.

    With an `encoding`, its rows are images, each read as a JPEG's bytes or as a `Picture`.
    """

    shape: tuple[int, ...] = ()
    dtype: np.dtype[Any] = np.dtype(object)
    problem: str | None = None
    encoding: str | None = None

    @staticmethod
    def of(shape: tuple[int, ...], dtype: np.dtype[Any]) -> "Entry":
        if dtype.kind in "biuf" and dtype.name in DTYPES:
            return Entry(shape, np.dtype(dtype.name))
        if dtype.kind in "SU" and shape:
            return Entry(shape, np.dtype(dtype.kind))
        return Entry(shape, dtype, NOT_NUMBERS)

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "SU"

    def without_rows(self) -> "Entry":
        """For an array whose rows are not the table's."""
        return self._replace(problem=self.problem or NO_ROWS)

    @property
    def is_one_value(self) -> bool:
        """A number or a text, and not something whose shape is unknown."""
        return not self.shape and self.problem in (None, NOT_NUMBERS)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 0


class ArrayFile(Protocol):
    nests: bool  # whether a "/" in a name always means a group

    def entries(self) -> dict[str, Entry]: ...

    def read(self, name: str, start: int, stop: int) -> Array:
        """Those of these rows that the array has. A scalar counts as one row.

        Text is an array of str or bytes objects.
        """

    def close(self) -> None: ...
