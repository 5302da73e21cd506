"""`SharedWeights`: the newest version of a model, for any process to pull.

The body has a `current` word (version and slot), then for each of three slots an `owner` token and
a `stamp`, then the slots' bytes. A publisher takes a slot that is not current, voids its stamp,
fills it, stamps it, and swaps `current`. Dying before that swap leaves the version before, and a
slot that the next publisher takes over. A reader's copy is good if the stamp outlasted it.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any, Self, cast

import numpy as np

from . import _core
from ._arguments import brief, integer, suggestion
from ._errors import FormatError
from ._shm.handle import Handle
from ._shm.header import round_up
from ._shm.interrupts import interrupted_safely, opens, safe_point
from ._shm.waiting import Deadline, wait
from ._values.convert import as_array
from ._values.field import DTYPES, Field
from ._values.tensors import as_bytes, assign_bytes, from_bytes, is_plain_module, is_tensor
from ._values.types import Array, Model

MAX_ARRAYS = 65536
_SLOTS = 3
_OWNERS, _STAMPS, _WORDS_BYTES = 8, 8 + 8 * _SLOTS, 128
# Weights are moved as bytes, so they may have types that no field has.
_ITEM_SIZES = {name: np.dtype(name).itemsize for name in (*DTYPES, "complex64", "complex128")}
_ITEM_SIZES["bfloat16"] = 2

ArraySpec = tuple[tuple[int, ...], str]  # shape and dtype


class WeightsLayout:
    def __init__(self, specs: dict[str, ArraySpec]) -> None:
        integer("the number of arrays", len(specs), 1, MAX_ARRAYS)
        self.specs, self.places, end = specs, {}, 0
        for key, (shape, dtype) in specs.items():
            if not isinstance(key, str) or dtype not in _ITEM_SIZES:
                raise TypeError(
                    f"expected real or complex arrays under strings, got {dtype} under {brief(key)}"
                )
            start = round_up(end, 64)
            end = start + math.prod(Field(shape).shape) * _ITEM_SIZES[dtype]
            self.places[key] = slice(start, end)
        self.slot_bytes = round_up(end, 64)
        self.body_bytes = _WORDS_BYTES + _SLOTS * self.slot_bytes

    def describe(self) -> dict[str, Any]:
        arrays = [[key, list(shape), dtype] for key, (shape, dtype) in self.specs.items()]
        return {"kind": "SharedWeights", "arrays": arrays}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> "WeightsLayout":
        return cls({key: (tuple(shape), dtype) for key, shape, dtype in options["arrays"]})

    def core(
        self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int
    ) -> _core.Seats:
        return _core.Seats(mapping, lock_fd, probe_fd)


class SharedWeights(Handle):
    """A model's weights in named shared memory. A model is a torch module or a dict of arrays."""

    _parsers = {"SharedWeights": WeightsLayout.parse}  # noqa: RUF012

    @classmethod
    @opens
    def create(
        cls, model: Model, *, name: str | None = None, persist: bool = False, exist_ok: bool = False
    ) -> Self:
        """Share `model`'s weights as version 1.

        With `exist_ok`, weights that already exist are attached to, and left as they are.
        """
        layout = WeightsLayout(
            {key: _spec(value) for key, value in _as_arrays(_state_of(model)).items()}
        )
        with cls._creating(layout, name=name, persist=persist, exist_ok=exist_ok) as self:
            if not self._segment.ready:
                self.publish(model)
            return self

    def _open(self) -> None:
        self._core = self._segment.core
        self._layout = cast(WeightsLayout, self._segment.blueprint)
        self._current = self._segment.header.body_at
        self._pulled = (0, 0)  # forks so far, and the version

    @property
    def version(self) -> int:
        """How many times weights have been published, counting `create`."""
        return self._core.load(self._current) // _SLOTS

    @interrupted_safely
    def publish(self, model: Model, *, timeout: float | None = None) -> int:
        """Make `model`'s weights the current ones, and return their version.

        It waits only while two other publishers are both in the middle of this call.
        """
        deadline, core, slot = Deadline(timeout), self._core, -1
        sources = {key: as_bytes(value) for key, value in self._checked(_state_of(model)).items()}
        token = core.token(0)

        def take_a_slot() -> bool:
            nonlocal slot
            slot = self._take_slot(token)
            return slot >= 0

        try:
            wait(core, take_a_slot, deadline, "other publishers to finish")
            self._stamp(slot, 0)
            data = self._data(slot)
            for key, place in self._layout.places.items():
                data[place] = sources[key]
            while True:
                current = core.load(self._current)
                version = current // _SLOTS + 1
                self._stamp(slot, version)
                if core.compare_swap(self._current, current, version * _SLOTS + slot):
                    core.count(1, 0)
                    return version
        finally:
            if slot >= 0:
                core.compare_swap(self._current + _OWNERS + 8 * slot, token, 0)

    def pull(self, model: Model) -> bool:
        """Load the current weights into `model`, in place, if this handle has not pulled them yet.

        Returns whether it did. The model never gets a mix of two versions.
        """
        forks = self._segment.attachment.forks
        if self._pulled == (forks, self.version):
            return False
        self._load_current(model, forks)
        return True

    @interrupted_safely
    def _load_current(self, model: Model, forks: int) -> None:
        loads_itself = hasattr(model, "load_state_dict") and not is_plain_module(model)
        state = _state_of(model)
        targets = self._checked(state, writable=not loads_itself)
        while True:
            version, slot = divmod(self._core.load(self._current), _SLOTS)
            data = self._data(slot).copy()
            if self._core.load(self._current + _STAMPS + 8 * slot) == version:
                break
            if self._core.load(self._current) == version * _SLOTS + slot:
                raise FormatError(
                    f"weights {self.name!r} are damaged: the current slot has no stamp"
                )
            safe_point()
        if loads_itself:
            self._load_module(model, state, data)
        else:
            for key, place in self._layout.places.items():
                assign_bytes(targets[key], data[place])
        self._pulled = (forks, version)
        self._core.count(0, 1)

    def _load_module(self, module: Any, state: Mapping[str, Any], data: Array) -> None:
        """Through its own loader: a module's state may be copies, or not tensors at all."""
        loaded: Any = copy.copy(state)  # with torch's `_metadata`, the versions of its parts
        for key, place in self._layout.places.items():
            loaded[key] = from_bytes(data[place], like=state[key])
        module.load_state_dict(loaded)

    def _take_slot(self, token: int) -> int:
        """The slot that was current longest ago comes first, to give readers the most time."""
        core = self._core
        current = core.load(self._current) % _SLOTS
        for slot in ((current + 1) % _SLOTS, (current + 2) % _SLOTS):
            word = self._current + _OWNERS + 8 * slot
            owner = core.load(word)
            if (owner and core.is_alive(owner)) or not core.compare_swap(word, owner, token):
                continue
            if core.load(self._current) % _SLOTS != slot:  # only its owner can make it current
                return slot
            core.compare_swap(word, token, 0)
        return -1

    def _stamp(self, slot: int, version: int) -> None:
        word = self._current + _STAMPS + 8 * slot
        self._core.compare_swap(word, self._core.load(word), version)

    def _data(self, slot: int) -> Array:
        start = _WORDS_BYTES + slot * self._layout.slot_bytes
        return self._segment.body()[start : start + self._layout.slot_bytes]

    def _checked(self, given: Mapping[str, Any], *, writable: bool = False) -> dict[str, Any]:
        state, specs = _as_arrays(given), self._layout.specs
        for key, value in state.items():
            if key not in specs:
                raise ValueError(
                    f"the model has an unknown array {brief(key)}; {suggestion(key, specs)}"
                )
            if _spec(value) != specs[key]:
                raise ValueError(f"array {key!r}: expected {specs[key]}, got {_spec(value)}")
            if writable and not (
                is_tensor(value) or (isinstance(value, np.ndarray) and value.flags.writeable)
            ):
                raise TypeError(
                    f"array {key!r}: expected a tensor or a writable array to load into"
                )
        if missing := specs.keys() - state.keys():
            raise ValueError(f"the model lacks the array {min(missing)!r}")
        return state


def _state_of(model: Any) -> Mapping[str, Any]:
    state = model.state_dict() if hasattr(model, "state_dict") else model
    if not isinstance(state, Mapping):
        raise TypeError(f"model: expected a torch module or a dict of arrays, got {brief(model)}")
    return state


def _as_arrays(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        if is_tensor(value) or isinstance(value, np.ndarray)
        else as_array(value, f"array {brief(key)}")[()]
        for key, value in state.items()
    }


def _spec(value: Any) -> ArraySpec:
    return tuple(value.shape), str(value.dtype).removeprefix("torch.")
