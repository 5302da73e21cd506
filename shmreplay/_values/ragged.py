"""`Ragged`: values of any length, end to end. And what a batch does to each of its entries, which
are arrays, tensors, these, or arrays of texts."""

import math
from collections.abc import Callable, Iterator
from operator import index
from typing import Any

import numpy as np

from .._arguments import integer
from . import tensors
from .tensors import is_tensor, require_torch
from .types import Array


class Ragged:
    """Values of any length, with no padding: arrays, or on a device tensors.

    `values` has them all, end to end along its first axis. `lengths` has the leading shape, such as
    `[batch]` or `[batch, time]`, and `offsets` is their flat running sum, from 0. `ragged[3]` is
    the fourth row: a view of `values`, or a `Ragged` if there are more leading axes.

    To make one as input, give `values` with either `offsets` or `lengths`.
    """

    __slots__ = ("lengths", "offsets", "values")

    def __init__(self, values: Any, offsets: Any = None, lengths: Any = None) -> None:
        if offsets is None and lengths is None:
            raise TypeError("a Ragged needs offsets or lengths")
        if lengths is None:
            offsets = offsets if is_tensor(offsets) else np.asarray(offsets)
            lengths = offsets[1:] - offsets[:-1]
        elif offsets is None:
            lengths = lengths if is_tensor(lengths) else np.asarray(lengths)
            offsets = _like(running_sum(_on_the_host(lengths)), lengths)
        self.values: Any = values
        self.offsets: Any = offsets
        self.lengths: Any = lengths

    @property
    def shape(self) -> tuple[Any, ...]:
        """With None for the axis of any length."""
        return (*self.lengths.shape, None, *self.values.shape[1:])

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def device(self) -> Any:
        return getattr(self.values, "device", "cpu")

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Any]:
        on_the_host = Ragged(self.values, _on_the_host(self.offsets), self.lengths)
        return map((on_the_host if self.lengths.ndim == 1 else self).__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        """By any index into the leading axes. Rows that are not neighbours are copied."""
        if self.lengths.ndim == 1 and isinstance(key, int | np.integer):
            row = range(len(self))[index(key)]
            return self.values[self.offsets[row] : self.offsets[row + 1]]
        key = tuple(map(_on_the_host, key)) if isinstance(key, tuple) else _on_the_host(key)
        parts = np.arange(len(self.offsets) - 1).reshape(self.lengths.shape)[key]
        chosen = self._choose(np.asarray(parts))
        return chosen if chosen.lengths.ndim else chosen.values

    def _choose(self, parts: Array, *, copy: bool = False) -> "Ragged":
        """By their flat places."""
        old, flat = _on_the_host(self.offsets), parts.reshape(-1)
        starts, lengths = old[flat], old[flat + 1] - old[flat]
        offsets = running_sum(lengths)
        if not copy and len(flat) and (np.diff(flat) == 1).all():
            values = self.values[starts[0] : starts[0] + offsets[-1]]
        elif offsets[-1] > _LONG * len(flat):
            spans = zip(starts.tolist(), lengths.tolist(), strict=True)
            values = tensors.join(*[self.values[start : start + n] for start, n in spans])
        else:
            places = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
            values = tensors.take_rows(self.values, places)
        lengths = lengths.reshape(parts.shape)
        return Ragged(values, _like(offsets, self.offsets), _like(lengths, self.lengths))

    def reshape(self, *shape: Any) -> "Ragged":
        """Under another leading shape, which may be followed by None and the rest."""
        leading = shape[: shape.index(None)] if None in shape else shape
        return Ragged(self.values, self.offsets, self.lengths.reshape(*leading))

    def mask(self, length: int | None = None) -> Any:
        """`[..., length]`: true where `padded` has a value."""
        longest = int(self.lengths.max()) if math.prod(self.lengths.shape) else 0
        if length is not None and integer("length", length, 0) < longest:
            raise ValueError(
                f"length: expected at least the longest value's, {longest}, got {length}"
            )
        places = np.arange(longest if length is None else int(length))
        return _like(places, self.lengths) < self.lengths[..., None]

    def padded(self, fill: Any = 0, length: int | None = None) -> Any:
        """One regular array, as long as `length` or else the longest value."""
        mask = self.mask(length)
        shape = (*mask.shape, *self.values.shape[1:])
        if is_tensor(self.values):
            padded = self.values.new_full(shape, fill)
            tensors.indexable(padded)[mask] = tensors.indexable(self.values)
        else:
            padded = np.full(shape, fill, self.values.dtype)
            padded[mask] = self.values
        return padded

    def nested(self) -> Any:
        """The jagged tensor of torch 2.5 or later, over the same memory, with one leading axis."""
        require_torch("nested()")
        import torch

        values, offsets = torch.as_tensor(self.values), torch.as_tensor(self.offsets)
        lengths = offsets.diff().tolist() or [0]  # or torch would pad to their sum
        return torch.nested.nested_tensor_from_jagged(
            values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
        )

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError("a Ragged is no regular array; use its padded(), or its values")

    def __repr__(self) -> str:
        if not hasattr(self.values, "dtype"):  # a pytree's leaves may be anything
            return f"<Ragged of {self.values!r}>"
        return f"<Ragged {self.shape} of {self.dtype}, {len(self.values):,} long in all>"


_LONG = 64  # on average, from which values are copied one by one rather than number by number


def running_sum(lengths: Array) -> Array:
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(np.asarray(lengths).reshape(-1), out=offsets[1:])
    return offsets


def _on_the_host(value: Any) -> Any:
    return value.numpy(force=True) if is_tensor(value) else value


def _like(array: Array, example: Any) -> Any:
    return tensors.tensor_maker(example.device)(array) if is_tensor(example) else array


def is_text(entry: Any) -> bool:
    return isinstance(entry, str | bytes) or (type(entry) is np.ndarray and entry.dtype == object)


def on_numbers(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """From a change to an array or a tensor, one to any entry. Text stays where it is."""

    def changed(entry: Any) -> Any:
        if type(entry) is Ragged:
            return Ragged(change(entry.values), change(entry.offsets), change(entry.lengths))
        return entry if is_text(entry) else change(entry)

    return changed


def take_rows(entry: Any, rows: Array) -> Any:
    """A copy of these rows."""
    if type(entry) is not Ragged:
        return tensors.take_rows(entry, rows)
    places = np.arange(len(entry.offsets) - 1).reshape(entry.lengths.shape)
    return entry._choose(places[rows], copy=True)


def join(*entries: Any, axis: int = 0) -> Any:
    """Along a leading axis."""
    if type(entries[0]) is np.ndarray:
        return np.concatenate(entries, axis)
    if type(entries[0]) is not Ragged:
        return tensors.join(*entries, axis=axis)
    values = tensors.join(*[entry.values for entry in entries])
    if not axis:
        return Ragged(values, lengths=tensors.join(*[entry.lengths for entry in entries]))
    flat = Ragged(values, lengths=tensors.join(*[entry.lengths.reshape(-1) for entry in entries]))
    starts = running_sum(np.array([len(entry.offsets) - 1 for entry in entries]))
    places = [
        np.arange(start, end).reshape(entry.lengths.shape)
        for entry, start, end in zip(entries, starts, starts[1:], strict=False)
    ]
    return flat._choose(np.concatenate(places, axis))


def texts_in(ragged: Ragged, dtype: np.dtype[Any]) -> Array:
    """An array of str or bytes objects, from the bytes of each."""
    data, offsets = ragged.values.tobytes(), ragged.offsets.tolist()
    parts = list(map(data.__getitem__, map(slice, offsets, offsets[1:])))
    texts = np.empty(len(parts), object)
    texts[:] = list(map(bytes.decode, parts)) if dtype.kind == "U" else parts
    return texts.reshape(ragged.lengths.shape)


def bytes_in(texts: Array) -> Ragged:
    """The reverse of `texts_in`."""
    parts = [text.encode() if isinstance(text, str) else text for text in texts.flat]
    lengths = np.array(list(map(len, parts)), np.int64).reshape(texts.shape)
    return Ragged(np.frombuffer(b"".join(parts), np.uint8), lengths=lengths)
