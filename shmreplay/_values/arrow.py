"""From a batch to an Arrow table."""

import math
from typing import Any

import numpy as np

from .nesting import with_paths
from .ragged import Ragged
from .schema import label

try:
    import pyarrow as pa
except ImportError as error:
    raise ImportError("to_arrow() needs pyarrow; install it, or the extra 'arrow'") from error


def table_of(values: dict[str, Any], attributes: dict[str, Any]) -> Any:
    rows, columns = len(attributes["ids"]), []
    for path, entry in with_paths(values):
        name = ".".join(map(str, path))
        if path[0] == "obs" and len(entry) == rows + 1:
            columns += [(name, entry[:-1]), (f"next_{name}", entry[1:])]
        elif len(entry) == rows:
            columns.append((name, entry))
        else:
            raise ValueError(f"{label(path)}: expected {rows} rows, one an id, got {len(entry)}")
    taken = {name for name, _ in columns}
    columns += [(f"batch.{n}" if n in taken else n, entry) for n, entry in attributes.items()]
    return pa.table([column_of(entry) for _, entry in columns], [name for name, _ in columns])


def column_of(entry: Any) -> Any:
    if type(entry) is Ragged:
        lists = pa.LargeListArray.from_arrays(entry.offsets, column_of(entry.values))
        return _folded(lists, entry.lengths.shape)
    flat = entry.reshape(-1)
    if flat.dtype.type.__module__ == "ml_dtypes":
        flat = flat.astype(np.float32)
    if flat.dtype.hasobject and len(flat):  # with the usual type, over 2 GB would come in pieces
        kind = pa.large_string() if isinstance(flat[0], str) else pa.large_binary()
        return _folded(pa.array(flat, kind), entry.shape)
    return _folded(pa.array(flat), entry.shape)


def _folded(items: Any, shape: tuple[int, ...]) -> Any:
    """A list for each axis but the first."""
    for axis in range(len(shape) - 1, 0, -1):
        kind = pa.list_(items.type, shape[axis])
        items = pa.Array.from_buffers(kind, math.prod(shape[:axis]), [None], children=[items])
    return items
