"""Sampling onto a device: it reads a large batch out of the ring, and is sent a small one."""

import dataclasses
import weakref
from typing import Any

import numpy as np
import torch

from . import _core
from ._bus import Bus, Parcel, Spec, torch_dtype
from ._filling import Filling
from ._layout import ID, Column
from ._recipe import IDS, Output, Recipe
from ._values import Array

DIRECT_BYTES = 256 << 10
_HEAD = Column(0, (2,), ID.dtype, ID.dtype)  # a row's stamp and id
_COMPUTED = (_core.RETURN, _core.DISCOUNT, _core.TRUNCATED, _core.MASK)
_TRAILERS: list[Spec] = [((), np.dtype(dtype)) for dtype in ("int64", "float32", "float32")]


class _Located:
    """A recipe that yields, in place of stored values, the heads of the rows that hold them."""

    def __init__(self, recipe: Recipe) -> None:
        wanted = [
            o if o.role in _COMPUTED else dataclasses.replace(o, column=_HEAD)
            for o in recipe.outputs
        ]
        outputs = sorted(dict.fromkeys(wanted), key=lambda output: output.role in _COMPUTED)
        self.recipe = Recipe({"outputs": tuple(outputs)}, recipe.window)
        self.heads = sum(output.role not in _COMPUTED for output in outputs)
        self.sources = [outputs.index(output) for output in wanted]


class Feed:
    def __init__(self, bus: Bus, ring: _core.Ring, capacity: int) -> None:
        self._bus, self._ring, self._capacity = bus, ring, capacity
        self._located: weakref.WeakKeyDictionary[Recipe, _Located] = weakref.WeakKeyDictionary()

    def sample(self, recipe: Recipe, n: int, fill: Filling) -> list[torch.Tensor]:
        large = n * recipe.nbytes >= DIRECT_BYTES and all(o.column.nbytes for o in recipe.outputs)
        slots = self._bus.slots() if large and not recipe.packed else None
        if slots is not None:
            results: list[torch.Tensor] = []
            with self._bus.side_stream(results):
                results += self._read_directly(recipe, n, fill, slots)
            return results
        specs = [(output.shape, output.column.dtype) for output in recipe.outputs] + _TRAILERS
        parcel = Parcel(self._bus, [((n, *shape), dtype) for shape, dtype in specs])
        arrays = fill(recipe, recipe.plan.batch(n, parcel.arrays))
        return parcel.send() if arrays is parcel.arrays else self._bus.send(arrays)

    def _read_directly(
        self, recipe: Recipe, n: int, fill: Filling, slots: torch.Tensor
    ) -> list[torch.Tensor]:
        """The CPU draws, the device copies, and the CPU then checks the stamps, as for any read."""
        if recipe not in self._located:
            self._located[recipe] = _Located(recipe)
        located = self._located[recipe]
        drawn = fill(located.recipe, located.recipe.empty(n))
        heads = drawn[: located.heads]
        stamps, ids = np.concatenate([head.reshape(-1, 2) for head in heads]).T.copy()
        wanted, places = self._distinct(ids % self._capacity, stamps != 0, heads, recipe)

        index, *sent = self._bus.send([wanted, *places, *drawn[located.heads :]])
        rows = torch.empty(
            (len(wanted) + 1, slots.shape[1]), dtype=slots.dtype, device=slots.device
        )
        torch.index_select(slots, 0, index, out=rows[:-1])
        rows[-1] = 0  # what padding points to
        results = [
            sent[source] if output.role in _COMPUTED else _cut(rows, output, sent[source])
            for output, source in zip(recipe.outputs, located.sources, strict=True)
        ] + sent[IDS:]
        self._bus.wait()

        changed = (self._ring.stamps(ids) ^ stamps) >> _core.COUNT_SHIFT != 0
        changed &= stamps != 0
        if not changed.any():
            return results
        spoiled = np.zeros(len(drawn[IDS]), bool)
        for part in _split(changed, heads):
            spoiled |= part.reshape(len(spoiled), -1).any(axis=1)
        return self._replace(recipe, fill, results, drawn[IDS:], spoiled)

    def _distinct(
        self, slots: Array, real: Array, heads: list[Array], recipe: Recipe
    ) -> tuple[Array, list[Array]]:
        """The slots to fetch, and for each head its place among them. Windows share many rows."""
        if not recipe.window.stack:
            return slots, [np.arange(len(slots))]
        wanted, places = np.unique(slots, return_inverse=True)
        return wanted, _split(np.where(real, places, len(wanted)), heads)

    def _replace(
        self,
        recipe: Recipe,
        fill: Filling,
        results: list[torch.Tensor],
        trailers: list[Array],
        spoiled: Array,
    ) -> list[torch.Tensor]:
        """The CPU copies the replacements, since it is quick enough to finish under any writer."""
        arrays = recipe.empty(len(spoiled))  # the pages that stay untouched cost nothing
        for array, trailer in zip(arrays[IDS:], trailers, strict=True):
            array[~spoiled] = trailer[~spoiled]
        filled = fill(recipe, arrays, counts=False)
        if filled is not arrays:  # a partial batch, closed up: start again on the CPU
            return self._bus.send(fill(recipe, recipe.empty(len(spoiled)), counts=False))
        positions = np.flatnonzero(spoiled)
        index, *sent = self._bus.send(
            [positions, *(a[positions] for a in arrays[:IDS]), *arrays[IDS:]]
        )
        for result, replacement in zip(results[:IDS], sent, strict=False):
            _as_bytes(result).index_copy_(0, index, _as_bytes(replacement))
        return results[:IDS] + sent[IDS:]


def _split(flat: Array, heads: list[Array]) -> list[Array]:
    """One number for each head, shaped as the heads are."""
    parts = np.split(flat, np.cumsum([head.size // 2 for head in heads])[:-1])
    return [part.reshape(head.shape[:-1]) for part, head in zip(parts, heads, strict=True)]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Torch's indexing lacks some dtypes."""
    return tensor.view(len(tensor), -1).view(torch.uint8)


def _cut(rows: torch.Tensor, output: Output, places: torch.Tensor) -> torch.Tensor:
    """One column of these rows, on their device."""
    column: Any = output.column
    raw = rows.view(torch.uint8)[:, column.offset : column.offset + column.nbytes]
    values = raw.index_select(0, places.reshape(-1)).view(torch_dtype(column.stored))
    return values.view(len(places), *output.shape).to(torch_dtype(column.dtype))
