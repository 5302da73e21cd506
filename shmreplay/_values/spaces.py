"""Gymnasium's spaces as fields, and their samples as values. It does not import gymnasium."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._arguments import brief
from .field import Field


def is_space(node: Any) -> bool:
    gymnasium = sys.modules.get("gymnasium")
    return gymnasium is not None and isinstance(node, gymnasium.Space)


def fields_of(space: Any, label: str) -> Any:
    """A field, or a dict or tuple of fields and spaces."""
    spaces = sys.modules["gymnasium"].spaces
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return space.spaces
    if isinstance(space, spaces.Sequence):
        return _any_number_of(space.feature_space, label)
    if isinstance(space, spaces.Graph):
        graph = {"nodes": _any_number_of(space.node_space, label)}
        if space.edge_space is not None:
            graph["edges"] = _any_number_of(space.edge_space, label)
            graph["edge_links"] = Field((None, 2), "int32")
        return graph
    if _is_fixed(space):
        return Field(space.shape, space.dtype)
    if isinstance(space, spaces.Text) or _has_text(space):  # a Text's samples may be huge
        return Field((), str)
    raise TypeError(f"{label}: expected a space of numbers or of text, got {brief(space)}")


def _is_fixed(space: Any) -> bool:
    return space.shape is not None and space.dtype is not None and space.dtype.kind not in "SU"


def _has_text(space: Any) -> bool:
    try:
        return isinstance(copy.deepcopy(space).sample(), str)  # a copy, for its random stream
    except NotImplementedError:
        return bool(space.dtype == np.dtype(str))


def _any_number_of(space: Any, label: str) -> Any:
    if isinstance(space, sys.modules["gymnasium"].spaces.Dict):
        return {key: _any_number_of(inner, label) for key, inner in space.spaces.items()}
    if not _is_fixed(space):
        raise TypeError(
            f"{label}: a value may have only one axis of any length, so expected any number of "
            f"fixed arrays or of dicts of them, got any number of {brief(space)}"
        )
    return Field((None, *space.shape), space.dtype)


def by_key(records: Any, keys: list[str], label: str) -> dict[str, Any]:
    """A dict of sequences from sequences of dicts, or of a graph's named tuples, however deep."""
    if hasattr(records, "_asdict"):  # in which None stands for no edges
        given = {key: value for key, value in records._asdict().items() if value is not None}
        records = {key: [] for key in keys if key in records._fields} | given
    if isinstance(records, Mapping) and set(records) == set(keys):
        return dict(records)
    if not isinstance(records, list | tuple):
        raise TypeError(
            f"{label}: expected a dict of {keys}, or a sequence of such; got {brief(records)}"
        )
    inner = [by_key(record, keys, label) for record in records]
    return {key: [record[key] for record in inner] for key in keys}
