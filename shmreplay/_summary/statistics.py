"""`statistics`: the figures of each number in a field, a few megabytes at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._arguments import brief
from .._errors import EmptyError
from .._reading.keys import KeyPlan
from .._reading.source import RingSource
from .._ring.plan import Output
from .._values.convert import as_array
from .._values.nesting import Key, map_tree, with_paths
from .._values.schema import label
from .._values.types import Array, Ids
from .tally import pooled

_BYTES_AT_ONCE = 1 << 20
_KEPT_BYTES, _KEPT_VALUES = 32 << 20, 20_000  # for quantiles: whichever is more
_LEAST_SIDE, _MOST_CHANNELS = 16, 4


def statistics_of(source: RingSource, key: Key, quantiles: Any) -> Any:
    levels, whole = _as_levels(quantiles), source.key_plans.of(key, "statistics")
    tree = whole.plan.structure["value"]
    parts = [source.key_plans.of(path, "statistics") for path, _ in with_paths(tree, whole.path)]
    if all(map(_is_text, parts)):
        raise TypeError(f"statistics: {label(whole.path)} is text; expected a field of numbers")
    ids = source.all_ids()
    results = (None if _is_text(part) else _figures(source, part, ids, levels) for part in parts)
    return map_tree(lambda _: next(results), tree)


def _is_text(key: KeyPlan) -> bool:
    return key.plan.outputs[0].column.dtype.kind in "SU"


def _as_levels(quantiles: Any) -> Array:
    levels = as_array(quantiles, "quantiles").astype(np.float64)
    if levels.ndim > 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantiles: expected numbers from 0 to 1, got {brief(quantiles)}")
    return levels


def _figures(source: RingSource, key: KeyPlan, ids: Ids, levels: Array) -> dict[str, Any]:
    output = key.plan.outputs[0]
    sides, count = _sides_of(output), 0
    kept = [axis for axis in range(len(output.shape)) if axis not in sides]
    shape, order = [output.shape[axis] for axis in kept], [*kept, -1, *sides]
    figures = Figures(levels)
    for values in _blocks(source, key, ids):
        count += len(values)
        numbers = values.transpose([axis + 1 for axis in order])
        figures.add(numbers.reshape(math.prod(shape), math.prod(numbers.shape[len(kept) :])))
    if not count:
        raise EmptyError(f"statistics: no value of {label(key.path)} is stored")
    return {"count": count, **figures.result(shape)}


class Figures:
    """Of each row of the arrays that it is given. `levels` are those of the quantiles."""

    def __init__(self, levels: Array) -> None:
        self._levels, self._spread, self._sample = levels, _Spread(), _Sample()

    def add(self, numbers: Array) -> None:
        self._spread.add(numbers := np.ascontiguousarray(numbers))
        if self._levels.size:
            self._sample.add(numbers)

    def result(self, shape: Sequence[int]) -> dict[str, Any]:
        """Its last call. Each figure has this shape, and the quantiles a leading axis."""
        levels, spread = self._levels, self._spread
        real = np.result_type(spread.least.dtype, np.float32)  # so that normalizing widens no batch
        figures = {name: array.reshape(shape)[()] for name, array in spread.figures(real).items()}
        quantiles = np.empty(0)
        if levels.size:
            quantiles = np.where(np.isnan(spread.least), np.nan, self._sample.quantiles(levels))
        return {**figures, "quantiles": quantiles.astype(real).reshape((*levels.shape, *shape))[()]}


def _sides_of(output: Output) -> tuple[int, ...]:
    """The axes of an image's height and width; none for any other value."""
    shape, is_bytes = output.shape, output.column.dtype == np.uint8
    channels = range(1, _MOST_CHANNELS + 1) if is_bytes else (1, 3)
    is_last = len(shape) > 2 and shape[-1] in channels
    has_channels = is_last or (len(shape) > 2 and shape[-3] in channels)
    if len(shape) < 2 or not (has_channels or is_bytes):
        return ()
    sides = len(shape) - 2 - is_last, len(shape) - 1 - is_last
    least = _MOST_CHANNELS + 1 if has_channels and is_bytes else _LEAST_SIDE
    return sides if output.column.images or min(shape[side] for side in sides) >= least else ()


def _blocks(source: RingSource, key: KeyPlan, ids: Ids) -> Iterator[Array]:
    """Of a field of any length, the items. Those of one block tell how many rows to read next."""
    is_variable, start, rows = key.plan.has_any_length, 0, 1
    while start < len(ids):
        (values,) = source.ring.read(key.plan, ids[start : start + rows]).found().outputs
        values = values.values if is_variable else values
        each = key.plan.position_bytes + is_variable * values.nbytes // rows
        start, rows = start + rows, max(1, min(_BYTES_AT_ONCE // each, 16 * rows))
        if len(values):
            yield values


class _Spread:
    """Of each row of the arrays that it is given. A NaN spoils its row's figures, as in NumPy."""

    def __init__(self) -> None:
        self._count = 0
        self.least = self._most = self._mean = self._squares = np.zeros(1)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, numbers: Array) -> None:
        least, most, n = numbers.min(1), numbers.max(1), numbers.shape[1]
        self.least = np.minimum(self.least, least) if self._count else least
        self._most = np.maximum(self._most, most) if self._count else most
        wide = numbers.astype(np.float64)
        wide -= (mean := wide.mean(1))[:, None]
        self._mean, self._squares = pooled(
            self._count, self._mean, self._squares, n, mean, np.einsum("ij,ij->i", wide, wide)
        )
        self._count += n

    def figures(self, real: np.dtype[Any]) -> dict[str, Array]:
        mean, deviation = self._mean.astype(real), np.sqrt(self._squares / self._count).astype(real)
        return {"mean": mean, "std": deviation, "min": self.least, "max": self._most}


class _Sample:
    """All the columns that it is given, or if those are too many, each with the same chance."""

    def __init__(self) -> None:
        self._parts, self._columns, self._chance = list[Array](), 0, 1.0
        self._random = np.random.default_rng(0)

    def add(self, numbers: Array) -> None:
        self._parts.append(numbers := self._thinned(numbers, self._chance))
        self._columns += numbers.shape[1]
        while self._columns > max(_KEPT_VALUES, _KEPT_BYTES // max(1, numbers[:, :1].nbytes)):
            for i, part in enumerate(self._parts):
                self._parts[i] = self._thinned(part, 0.5)
            self._columns, self._chance = sum(p.shape[1] for p in self._parts), self._chance / 2

    def _thinned(self, numbers: Array, chance: float) -> Array:
        return (
            numbers if chance == 1 else numbers[:, self._random.random(numbers.shape[1]) < chance]
        )

    @np.errstate(invalid="ignore")
    def quantiles(self, levels: Array) -> Array:
        numbers = np.concatenate(self._parts, 1)
        self._parts.clear()
        quantiles = np.empty((*levels.shape, len(numbers)))
        step = max(1, _BYTES_AT_ONCE // numbers.shape[1])
        for start in range(0, len(numbers), step):
            wide = numbers[start : start + step].astype(np.float64)
            quantiles[..., start : start + step] = np.quantile(
                wide, levels, 1, overwrite_input=True
            )
        return quantiles
