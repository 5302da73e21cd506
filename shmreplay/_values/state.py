"""A learner's state as plain values: a copy of it that can be stored, and needs no pickle."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arguments import brief
from .modules import unwrapped, why_not_plain, without_wrappers
from .tensors import is_tensor

MAX_DEPTH, MAX_VALUES, MAX_ARRAYS = 32, 1_000_000, 100_000
SIMPLE = (type(None), bool, int, float, str)
_LARGEST_INTEGER, _MOST_AXES = 2**4096, 32
_REMEDIES = {
    "numpy.random": "save its bit_generator.state, or for a RandomState its get_state()",
    "torch._C.Generator": "save its get_state()",
    "random": "save its getstate()",
    "argparse": "save vars() of it",
    "pathlib": "save str() of it",
    "collections": "save list() of it",
    "shmreplay": "leave it out",
}

Place = tuple[Any, ...]  # the keys that lead to a part


@dataclasses.dataclass
class Stateful:
    """What stands for an object with a `state_dict`."""

    kind: str
    state: Any


def spelled(root: str, place: Place) -> str:
    return root + "".join(f"[{brief(key)}]" for key in place)


def kind_of(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")


def has_state(value: object) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type | Mapping)


def is_foreign_array(value: object) -> bool:
    """Such as JAX's, which cannot be written to."""
    is_ours = is_tensor(value) or isinstance(value, np.ndarray | np.generic | type)
    return not is_ours and all(hasattr(value, name) for name in ("__array__", "shape", "dtype"))


def named_state(value: Any) -> Any:
    """Its `state_dict`, with no trace of wrappers such as DDP and `torch.compile`."""
    state = (inner := unwrapped(value)).state_dict()
    if not (isinstance(state, Mapping) and hasattr(inner, "named_modules")):
        return state
    rename = without_wrappers(inner)
    return {rename(name): part for name, part in state.items()}


def snapshot(state: Any) -> Any:
    """A copy in host memory: of dicts, lists, tuples, `Stateful`s, tensors, arrays and the like."""
    return _Snapshot().of(state, ())


class _Snapshot:
    def __init__(self) -> None:
        self._values = self._arrays = 0

    def of(self, value: Any, place: Place) -> Any:
        self._values += 1
        if len(place) > MAX_DEPTH:
            raise ValueError(
                f"{spelled('state', place[:3])} nests more than {MAX_DEPTH} deep, or holds itself"
            )
        if self._values > MAX_VALUES:
            raise _too_many(place)
        if type(value) is int and abs(value) >= _LARGEST_INTEGER:
            raise ValueError(f"{spelled('state', place)}: expected fewer than 4,096 bits")
        if type(value) in SIMPLE:
            return value
        if has_state(value):
            return self._of_object(value, place)
        if isinstance(value, Mapping):
            return {self._key(key, place): self.of(v, (*place, key)) for key, v in value.items()}
        if isinstance(value, list | tuple):
            parts = [self.of(part, (*place, i)) for i, part in enumerate(value)]
            return parts if isinstance(value, list) else tuple(parts)
        if isinstance(value, np.str_):
            return str(value)
        self._arrays += 1
        if self._arrays > MAX_ARRAYS:
            raise _too_many(place)
        try:
            copied = value if type(value) is bytes else _copied_array(value, place)
        except (MemoryError, RuntimeError) as error:  # the second is torch's
            error.add_note(f"while copying {spelled('state', place)}")
            raise
        if getattr(copied, "ndim", 0) > _MOST_AXES:
            raise ValueError(f"{spelled('state', place)}: expected at most {_MOST_AXES} axes")
        return copied

    def _of_object(self, value: Any, place: Place) -> Stateful:
        try:
            state = named_state(value)
        except Exception as error:
            error.add_note(f"in the state_dict() of {spelled('state', place)}")
            raise
        if has_state(state):
            raise TypeError(f"{spelled('state', place)}: its state_dict() gives {brief(state)}")
        return Stateful(kind_of(unwrapped(value)), self.of(state, place))

    def _key(self, key: Any, place: Place) -> Any:
        key = key.item() if isinstance(key, np.generic) else key
        if type(key) not in SIMPLE or (type(key) is int and abs(key) >= _LARGEST_INTEGER):
            raise TypeError(
                f"{spelled('state', place)}: expected keys that are text or numbers, got "
                f"{brief(key)}"
            )
        return key


def _too_many(place: Place) -> ValueError:
    return ValueError(
        f"{spelled('state', place[:-1])}: a state may have {MAX_VALUES:,} values, of which "
        f"{MAX_ARRAYS:,} arrays; make long lists into arrays"
    )


def _has_attributes(value: object) -> bool:
    return hasattr(value, "__dict__") and not callable(value)


def _copied_array(value: Any, place: Place) -> Any:
    if is_tensor(value):
        if problem := why_not_plain(value):
            raise TypeError(f"{spelled('state', place)} {problem}")
        layout = sys.modules["torch"].contiguous_format
        return value.detach().to("cpu", copy=True, memory_format=layout).resolve_conj()
    is_array = isinstance(value, np.generic | np.ndarray) or is_foreign_array(value)
    if is_array and not isinstance(value, np.ma.MaskedArray):
        try:
            array = np.array(value, order="C")
        except TypeError as error:  # such as JAX's, for a random key
            raise TypeError(f"{spelled('state', place)}: {error}") from None
        if array.dtype.kind in "biufc" or array.dtype.name == "bfloat16":
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
            return array[()] if isinstance(value, np.generic) else array
        raise TypeError(
            f"{spelled('state', place)}: expected an array of numbers, got one of {array.dtype}; "
            "save its tolist()"
        )
    kind = kind_of(value)
    remedy = next((text for start, text in _REMEDIES.items() if kind.startswith(start)), None)
    raise TypeError(
        f"{spelled('state', place)}: a {kind} cannot be stored, since nothing is pickled; "
        + (remedy or "give tensors, arrays, numbers, text, None, or objects with a state_dict")
        + ", such as vars() of this one" * (not remedy and _has_attributes(value))
    )
