"""`Batch`: what every read returns."""

import collections
import functools
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    MutableMapping,
    Sequence,
    ValuesView,
)
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._arguments import brief, printable
from .convert import as_array
from .nesting import Path, flatten_tree, map_tree, with_paths
from .ragged import Ragged, is_text, join, on_numbers, take_rows
from .schema import label
from .tensors import dtype_name, is_tensor, mover, resolve_device
from .types import Array, Device

if TYPE_CHECKING:
    import pyarrow

SomeBatch = TypeVar("SomeBatch", bound="Batch")


class Batch(MutableMapping[str, Any]):
    """Rows as a mapping from field names to arrays or tensors, in schema order.

    A field of any length is a `Ragged`, and text is a NumPy array of objects on any device.

    `ids` names the rows. `probabilities` is each row's share of all stored mass, and `weights` the
    importance weights, whose largest is 1. No later call changes a batch unless it is `out=`.

    Entries can be set and deleted, which never changes the buffer. If `update` leaves them all
    tensors, as torch's `DataLoader` does, then the ids and weights become tensors too.
    """

    __slots__ = ("_values", "ids", "probabilities", "weights")
    _attributes: ClassVar[tuple[str, ...]] = ("ids", "weights", "probabilities")  # a row each
    _is_bound: ClassVar[bool] = False  # to something, so that what is made from it is a plain batch

    ids: Any
    weights: Any
    probabilities: Any

    def __init__(self, values: dict[str, Any], ids: Any, weights: Any, probabilities: Any) -> None:
        self._values = values
        self.ids = ids
        self.weights = weights
        self.probabilities = probabilities

    @property
    def size(self) -> int:
        """The number of rows. `len(batch)` is the number of fields, as for any mapping."""
        return len(self.ids) if self.ids.ndim else 1

    def rows(self) -> list[Any]:
        """Each row as a named tuple. A name that is no identifier becomes its position, as `_2`."""
        row = _row_type(tuple(self._values))
        if not self.ids.ndim:
            return [row(*self._values.values())]
        return [row(*map_tree(itemgetter(i), self._values).values()) for i in range(self.size)]

    def take(self, index: slice | ArrayLike) -> Self:
        """A copy of the rows that a slice, a mask or some indices choose, with ids and weights."""
        _require_leading_axis(self)
        rows = np.arange(self.size)[index if isinstance(index, slice) else _as_index(index)]
        return map_batches(lambda array: take_rows(array, rows), self)

    def to(self, device: Device | None) -> Self:
        """The batch as tensors on `device`, or with None as NumPy arrays.

        As in torch, what is there already is not copied. The result of a view is always a copy.
        """
        target = None if device is None else resolve_device(device)
        return map_batches(on_numbers(mover(target, copy=isinstance(self, Borrowed))), self)

    def to_arrow(self) -> "pyarrow.Table":
        """A table with a row for each row, for pandas, Polars or Parquet. It needs pyarrow.

        Its columns are the fields under dotted names, with lists for their axes, and then `ids`,
        `weights` and `probabilities`. An episode's obs becomes obs and next_obs.
        """
        from .arrow import table_of

        _require_leading_axis(self)
        batch = self.to(None)
        return table_of(batch._values, {name: getattr(batch, name) for name in batch._attributes})

    @staticmethod
    def concatenate(batches: Iterable[SomeBatch]) -> SomeBatch:
        """One batch of all these batches' rows, with the ids and weights that they had.

        They must have the same fields, on one device.
        """
        parts = list(batches)
        if not all(isinstance(part, Batch) for part in parts):
            raise TypeError(f"batches: expected a list of batches, got {brief(batches)}")
        if not parts:
            raise ValueError("batches: expected at least one")
        first = _describe(parts[0])
        for part in parts[1:]:
            _require_alike(first, _describe(part))
        return map_batches(join, *parts)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def update(self, entries: Any = (), /, **named: Any) -> None:
        """As a dict's."""
        for name, value in dict(entries, **named).items():
            self._values[name] = _with_tuples(value, like=self._values.get(name))
        arrays = list(flatten_tree(self._values))
        if arrays and all(map(is_tensor, arrays)) and not is_tensor(self.ids):
            move = mover(arrays[0].device, copy=False)
            for name in self._attributes:
                setattr(self, name, move(getattr(self, name)))

    def __copy__(self) -> Self:
        """The same arrays, under entries of its own."""
        copy = type(self).__new__(type(self))
        copy._values = dict(self._values)
        for name in self._attributes:
            setattr(copy, name, getattr(self, name))
        return copy

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def values(self) -> ValuesView[Any]:
        return self._values.values()

    def items(self) -> ItemsView[str, Any]:
        return self._values.items()

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        attributes, slots = state
        for name, value in {**(attributes or {}), **slots}.items():
            if name != "_arrays":  # which version 1 pickles hold, beside the same arrays by name
                setattr(self, name, value)

    def __repr__(self) -> str:
        entries = [
            f"{'.'.join(map(str, path))} {_outline(a)}" for path, a in with_paths(self._values)
        ]
        size = f" of {self.size}" if hasattr(self.ids, "ndim") else ""
        return printable(f"<Batch{size}: {', '.join(entries)}>")

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        """Without it, NumPy and pandas would take the batch for a list of its fields' names."""
        raise TypeError(
            "a Batch is no array; use batch[name], or for a table batch.to_arrow().to_pandas()"
        )


class Borrowed(Batch):
    """A batch whose arrays are the segment itself."""

    __slots__ = ()
    _is_bound = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._values, self.ids, self.weights, self.probabilities)


class SequenceBatch(Batch):
    """A batch whose `step_ids`, `[batch, time]`, name each step, and are -1 where it is masked."""

    __slots__ = ("step_ids",)
    _attributes = (*Batch._attributes, "step_ids")
    step_ids: Any


Pair = tuple[Batch, Batch]


def arrays_of(batch: Batch) -> Iterator[Any]:
    """Every array of numbers: the fields' depth first, then `ids` and the other attributes."""
    for entry in flatten_tree(batch._values):
        if type(entry) is Ragged:
            yield from (entry.values, entry.offsets, entry.lengths)
        elif not is_text(entry):
            yield entry
    for name in batch._attributes:
        yield getattr(batch, name)


def map_batches(change: Callable[..., Any], first: SomeBatch, *others: Batch) -> SomeBatch:
    """A batch whose every array is `change` of the matching array of each of these."""
    result: SomeBatch = _core.in_batch_memory(_mapped, change, first, *others)
    return result


def _mapped(change: Callable[..., Any], first: SomeBatch, *others: Batch) -> SomeBatch:
    kind: Any = type(first)
    batches = first, *others
    if kind._is_bound or len(set(map(type, batches))) > 1:
        kind = Batch
    result: SomeBatch = kind.__new__(kind)
    result._values = map_tree(change, *map(attrgetter("_values"), batches))
    for name in result._attributes:
        setattr(result, name, change(*map(attrgetter(name), batches)))
    return result


def halves(result: Any) -> tuple[Batch, ...]:
    """The one batch, or the two of a pair."""
    return result if isinstance(result, tuple) else (result,)


def from_halves(batches: Sequence[Batch]) -> Any:
    """The reverse of `halves`."""
    return tuple(batches) if len(batches) > 1 else batches[0]


def first_of_pair(rows: Any) -> Any:
    """A pair is drawn by its first step's priority."""
    return rows[0] if type(rows) is tuple and rows and isinstance(rows[0], Batch) else rows


def ids_in(rows: Any) -> Any:
    """From a batch or a pair of one buffer's rows, or from its ids."""
    rows = first_of_pair(rows)
    if isinstance(rows, Batch) and "source" in rows._attributes:
        raise TypeError("this batch has several buffers' rows; give it to its mixture")
    return rows.ids if isinstance(rows, Batch) else rows


def first_rows(batch: SomeBatch, count: int) -> SomeBatch:
    """Over the same memory."""
    return map_batches(itemgetter(slice(count)), batch)


def _outline(entry: Any) -> str:
    if not (hasattr(entry, "shape") and hasattr(entry, "dtype")):
        return brief(entry)
    return f"{dtype_name(entry.dtype)}{list(entry.shape)}"


def _with_tuples(value: Any, *, like: Any) -> Any:
    """`DataLoader` turns a field's tuples into lists, which would pass for arrays."""
    if isinstance(like, tuple) and isinstance(value, list) and len(value) == len(like):
        return tuple(_with_tuples(new, like=old) for new, old in zip(value, like, strict=True))
    if isinstance(like, dict) and isinstance(value, dict):
        return {key: _with_tuples(new, like=like.get(key)) for key, new in value.items()}
    return value


def _require_leading_axis(batch: Batch) -> None:
    if not batch.ids.ndim:
        raise ValueError("this batch is one row, without a leading axis; read it as buffer[[i]]")


def _as_index(index: ArrayLike) -> Array:
    array = as_array(index, "index")
    if array.ndim != 1 or (array.size and array.dtype.kind == "f"):
        raise TypeError(f"index: expected a slice, a mask or a vector of ints, got {brief(index)}")
    return array if array.size else array.astype(np.int64)


def _describe(batch: Batch) -> dict[Path, tuple[Any, ...]]:
    """For each field: a row's shape, its dtype, and its device."""
    _require_leading_axis(batch)
    fields, size = {}, batch.size
    for path, array in with_paths(batch._values):
        if len(array) != size:  # as an episode's observations are
            raise ValueError(f"{label(path)}: expected {size} rows, one an id, got {len(array)}")
        fields[path] = tuple(array.shape[1:]), array.dtype, getattr(array, "device", "cpu")
    return fields


def _require_alike(ours: dict[Path, Any], theirs: dict[Path, Any]) -> None:
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            raise ValueError(
                f"{label(path)}: one batch has {ours.get(path)}, another has {theirs.get(path)}"
            )


@functools.lru_cache(maxsize=64)
def _row_type(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Row", names, rename=True)
