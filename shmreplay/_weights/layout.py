"""Which arrays a model has, and where each lies in a slot."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _core
from .._arguments import brief, integer
from .._shm.header import round_up
from .._shm.slots import SLOTS, WORDS_BYTES
from .._values.field import DTYPES, Field

MAX_ARRAYS = 65536
# Weights are moved as bytes, so they may have types that no field has.
ITEM_SIZES = {name: np.dtype(name).itemsize for name in (*DTYPES, "complex64", "complex128")}
ITEM_SIZES["bfloat16"] = 2

Key = tuple[str, ...]  # the names that lead to an array, outermost first
# "list", "tuple" or "none"; or for a named tuple its module, its class, and then its fields.
Container = str | list[str]
ArraySpec = tuple[tuple[int, ...], str]  # shape and dtype


def named(key: Key) -> str:
    """For a message."""
    return brief("/".join(map(str, key)))


class WeightsLayout:
    def __init__(
        self,
        specs: dict[Key, ArraySpec],
        empty: Iterable[Key],
        sequences: dict[Key, Container],
        ties: dict[Key, Key],
        store_as: str | None,
    ) -> None:
        """`empty` leads to the parts that have no array, and `sequences` to all but dicts.

        Their items are named by their places. `ties` leads from an array to an earlier one whose
        bytes it shares. `store_as` is what wider floats were narrowed to.
        """
        self.sequences, self.ties, self.store_as = sequences, ties, store_as
        integer("the number of arrays", len(specs), 1, MAX_ARRAYS)
        self.specs, self.empty, end = specs, list(empty), 0
        self.places: dict[Key, slice] = {}
        for key in (*specs, *self.empty):
            if not key or not all(isinstance(name, str) for name in key):
                raise TypeError(f"expected strings as a model's keys, got {brief(key)}")
        for key, (shape, dtype) in specs.items():
            if dtype not in ITEM_SIZES:
                raise TypeError(
                    f"array {named(key)}: expected real or complex numbers, got {dtype}"
                )
            if key in ties:
                if specs[ties[key]] != (shape, dtype):
                    raise ValueError(f"array {named(key)} is tied to one of another shape")
                self.places[key] = self.places[ties[key]]
                continue
            start = round_up(end, 64)
            end = start + math.prod(Field(shape).shape) * ITEM_SIZES[dtype]
            self.places[key] = slice(start, end)
        self.slot_bytes = round_up(end, 64)
        self.body_bytes = WORDS_BYTES + SLOTS * self.slot_bytes

    def describe(self) -> dict[str, Any]:
        arrays = [
            [key[0] if len(key) == 1 else list(key), list(shape), dtype]
            for key, (shape, dtype) in self.specs.items()
        ]
        optional = {
            "empty": list(map(list, self.empty)),
            "sequences": [[list(key), kind] for key, kind in self.sequences.items()],
            "ties": [list(map(list, pair)) for pair in self.ties.items()],
            "store_as": self.store_as,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"kind": "SharedWeights", "arrays": arrays, **given}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> "WeightsLayout":
        specs = {
            (key,) if isinstance(key, str) else tuple(key): (tuple(shape), dtype)
            for key, shape, dtype in options["arrays"]
        }
        sequences = {tuple(key): kind for key, kind in options.get("sequences", ())}
        ties = {tuple(key): tuple(first) for key, first in options.get("ties", ())}
        empty = map(tuple, options.get("empty", ()))
        return cls(specs, empty, sequences, ties, options.get("store_as"))

    def core(
        self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int
    ) -> _core.Seats:
        return _core.Seats(mapping, lock_fd, probe_fd)
