"""`Batch`: what every read returns."""

import collections
import functools
from collections.abc import Iterator, Mapping
from operator import itemgetter
from typing import Any

from ._nesting import map_leaves


class Batch(Mapping[str, Any]):
    """Rows as a mapping from field names to arrays or tensors, in schema order.

    `ids` names the rows. `probabilities` is each row's share of all stored mass, and `weights` the
    importance weights, whose largest is 1. No later call changes a batch unless it is `out=`.
    """

    __slots__ = ("_arrays", "_values", "ids", "probabilities", "weights")

    ids: Any
    weights: Any
    probabilities: Any

    def __init__(self, values: dict[str, Any], arrays: list[Any]) -> None:
        self._values = values
        self._arrays = arrays  # every leaf of `values`, then ids, weights and probabilities
        self.ids, self.weights, self.probabilities = arrays[-3:]

    @property
    def size(self) -> int:
        """The number of rows. `len(batch)` is the number of fields, as for any mapping."""
        return len(self.ids) if self.ids.ndim else 1

    def rows(self) -> list[Any]:
        """Each row as a named tuple. A name that is no identifier becomes its position, as `_2`."""
        row = _row_type(tuple(self._values))
        if not self.ids.ndim:
            return [row(*self._values.values())]
        return [row(*map_leaves(itemgetter(i), self._values).values()) for i in range(self.size)]

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def values(self) -> Any:
        return self._values.values()

    def __repr__(self) -> str:
        return f"<Batch of {self.size}: {', '.join(self._values)}>"


class Borrowed(Batch):
    """A batch whose arrays are the segment itself."""

    __slots__ = ()


@functools.lru_cache(maxsize=64)
def _row_type(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Row", names, rename=True)
