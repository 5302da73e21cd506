"""A learner's state in a checkpoint: a tree in JSON, and a dataset for each of its arrays."""

import json
import posixpath
from typing import Any

import numpy as np

from .._arguments import MEMORY_BYTES
from .._errors import FormatError
from .._shm.interrupts import safe_point
from .._values.state import MAX_DEPTH, SIMPLE, Stateful
from .._values.tensors import dtype_name, is_tensor, require_torch
from .._values.types import Array
from . import hdf5
from .formats import checksum

_TREE, _ARRAYS = "state_tree", "state"
_MAX_TREE_BYTES = 256 << 20
_LONGEST_NAME = 200
_HEADER_BYTES = 400  # that HDF5 takes for a dataset, roughly
_WITHOUT_NUMPY = ("bfloat16", "float8", "float4", "complex32")  # these are kept as their bits


class StoredState:
    """A `snapshot`, ready to be written any number of times."""

    def __init__(self, snapshot: Any) -> None:
        self._arrays: dict[str, Array] = {}
        tree = self._node(snapshot, _ARRAYS)
        self._tree = json.dumps(tree, separators=(",", ":")).encode()
        if len(self._tree) > _MAX_TREE_BYTES:
            raise ValueError("state: expected at most 256 MiB of text; give it as bytes")
        self.checksum = checksum(self._tree)
        self.nbytes = len(self._tree) + sum(
            array.nbytes + _HEADER_BYTES for array in self._arrays.values()
        )

    def _node(self, value: Any, name: str) -> Any:
        if type(value) in SIMPLE:
            return value
        if isinstance(value, Stateful):
            return {"object": value.kind, "state": self._node(value.state, name)}
        if isinstance(value, dict):
            names = _distinct_names(list(value))
            nodes = (
                self._node(v, f"{name}/{n}") for v, n in zip(value.values(), names, strict=True)
            )
            return {"dict": list(zip(value, nodes, strict=True))}
        if isinstance(value, list | tuple):
            nodes = (self._node(part, f"{name}/{i}") for i, part in enumerate(value))
            return {type(value).__name__: list(nodes)}
        kind, dtype, array = _as_stored(value)
        self._arrays[name] = array
        return {kind: name, "dtype": dtype, "checksum": _checksum_of(array)}

    def write(self, group: Any, check: Any) -> None:
        """`check` raises if an earlier write has failed."""
        group[_TREE] = np.frombuffer(self._tree, np.uint8)
        for name, array in self._arrays.items():
            group[name] = array
            check()
            safe_point()


def _distinct_names(keys: list[Any]) -> list[str]:
    """1 and "1" are two keys. A name that would repeat, or be too long, is %% and its place."""
    names: dict[str, None] = {}
    for position, key in enumerate(keys):
        name = hdf5.escaped(str(key))
        names[f"%%{position}" if name in names or len(name) > _LONGEST_NAME else name] = None
    return list(names)


def _as_stored(value: Any) -> tuple[str, str, Array]:
    if isinstance(value, bytes):
        return "bytes", "uint8", np.frombuffer(value, np.uint8)
    if is_tensor(value):
        import torch

        if (dtype := dtype_name(value.dtype)).startswith(_WITHOUT_NUMPY):
            value = value.view(getattr(torch, f"uint{8 * value.element_size()}"))
        return "tensor", dtype, value.numpy(force=True)
    array = np.asarray(value)
    kind = "scalar" if isinstance(value, np.generic) else "array"
    return kind, array.dtype.name, array.view(hdf5.stored_dtype(array.dtype))


def _checksum_of(array: Array) -> int:
    return checksum(f"{array.dtype.str}{array.shape}".encode(), array)


def read_state(group: Any, expected: Any, what: str) -> Any:
    """The snapshot that was written, verified. `expected` is its tree's checksum."""
    with hdf5.reading(what):
        text = _dataset(group, _TREE, what, _MAX_TREE_BYTES).tobytes()
        if checksum(text) != expected:
            raise FormatError(f"{what} is damaged: its state fails its checksum")
        return _value(json.loads(text), group, what, 0)


def _dataset(group: Any, name: str, what: str, most_bytes: int) -> Array:
    dataset = hdf5.dataset(hdf5.member(group, name, what), what)
    if dataset.chunks or dataset.nbytes > most_bytes or dataset.dtype.kind not in "biufc":
        raise FormatError(f"{what} is damaged: {dataset.name!r} is not as it was written")
    array: Array = dataset[...]
    return array


def _value(node: Any, group: Any, what: str, depth: int) -> Any:
    def inner(part: Any) -> Any:
        return _value(part, group, what, depth + 1)

    if depth > 2 * MAX_DEPTH + 2:
        raise ValueError("its state nests too deep")
    match node:
        case {"object": str(kind), "state": state}:
            return Stateful(kind, inner(state))
        case {"dict": list(items)}:
            return {key: inner(part) for key, part in items}
        case {"list": list(parts)}:
            return list(map(inner, parts))
        case {"tuple": list(parts)}:
            return tuple(map(inner, parts))
        case {"dtype": str(dtype), "checksum": expected, **rest}:
            (kind,) = map(str, rest)
            name = str(rest[kind])
            safe_point()
            array = _dataset(group, name, what, MEMORY_BYTES)
            if _checksum_of(array) != expected:
                path = posixpath.join(group.name, name)
                raise FormatError(f"{what} is damaged: {path!r} fails its checksum")
            return _as_given(kind, dtype, array)
    if type(node) not in SIMPLE:
        raise ValueError("its state has an unknown kind of value")
    return node


def _as_given(kind: str, dtype: str, array: Array) -> Any:
    if kind == "bytes":
        return array.tobytes()
    if kind == "tensor":
        require_torch("a state that has tensors")
        import torch

        if not isinstance(wanted := getattr(torch, dtype, None), torch.dtype):
            raise ValueError(f"this torch has no {dtype!r}")
        return torch.from_numpy(array).view(wanted)
    if dtype == "bfloat16":
        import ml_dtypes

        array = array.view(ml_dtypes.bfloat16)
    return array[()] if kind == "scalar" else array
