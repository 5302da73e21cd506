"""Runs of rows from the columns of Parquet files."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...._values.types import Array


class Tables:
    """One file is open at a time, and each column keeps the group of rows that it read last."""

    def __init__(self) -> None:
        self._path, self._closing = "", contextlib.ExitStack()
        self._groups: dict[str, tuple[int, Any]] = {}

    def _open(self, path: str) -> None:
        if path != self._path:
            self.close()
            self._file = pq.ParquetFile(self._closing.enter_context(pa.OSFile(path)))
            groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
            self._path, self._bounds = path, np.cumsum([0, *(group.num_rows for group in groups)])

    def names(self, path: str) -> list[str]:
        self._open(path)
        return list(self._file.schema_arrow.names)

    def read(self, path: str, name: str, start: int = 0, stop: int = 2**62) -> Any:
        """As an Arrow array."""
        self._open(path)
        if name not in self._groups and name not in self.names(path):
            raise KeyError(name)
        pieces, stop = [], min(stop, int(self._bounds[-1]))
        for group in range(
            self._bounds.searchsorted(start, "right") - 1, self._bounds.searchsorted(stop)
        ):
            if self._groups.get(name, (None,))[0] != group:
                self._groups.pop(name, None)
                table = self._file.read_row_group(group, [name], use_threads=False)
                self._groups[name] = group, table.column(name)
            first = int(self._bounds[group])
            pieces += self._groups[name][1][max(0, start - first) : stop - first].chunks
        rows = pa.concat_arrays(pieces) if pieces else pa.array([])
        return getattr(rows, "storage", rows)  # if the type has been registered as an extension

    def close(self) -> None:
        self._path = ""
        self._groups.clear()
        self._closing.close()


def kind_of(row: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and dtype of the one row in an Arrow array."""
    shape: list[int] = []
    while hasattr(row, "value_lengths"):
        shape.append(len(row := row[:1].flatten()))
    if pa.types.is_string(row.type) or pa.types.is_large_string(row.type):
        return tuple(shape), np.dtype(str)
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    is_number = any(is_of_kind(row.type) for is_of_kind in kinds)
    return tuple(shape), np.dtype(row.type.to_pandas_dtype() if is_number else object)


def as_numpy(rows: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """`shape` is one row's. Raises `ValueError` for rows that are missing, or of another shape."""
    count, axes = len(rows), list[int]()
    while not rows.null_count and hasattr(rows, "value_lengths"):
        axes += set(rows.value_lengths().to_pylist())
        rows = rows.flatten()
    if rows.null_count or (count and [n for n in axes if n != 1] != [n for n in shape if n != 1]):
        raise ValueError(f"expected a value of shape {shape} in each row")
    if dtype.kind == "U":
        if count and not (pa.types.is_string(rows.type) or pa.types.is_large_string(rows.type)):
            raise ValueError("expected text in each row")
        return np.array(rows.to_pylist(), object).reshape(count, *shape)
    if not count:
        return np.empty((0, *shape), dtype)
    # With no copy, since pyarrow crashes if NumPy cannot give it memory for one.
    is_bool = pa.types.is_boolean(rows.type)
    values: Array = rows.cast(pa.uint8()).to_numpy().view(bool) if is_bool else rows.to_numpy()
    return values.reshape(count, *shape).astype(dtype, casting="same_kind", copy=False)
