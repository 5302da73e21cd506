"""`save`: a buffer's finished episodes as a new Minari dataset."""

import itertools
import shutil
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.storage import get_dataset_path

from .. import _core
from .._arguments import brief, warn_the_caller
from .._errors import EmptyError
from .._shm.exiting import file_work
from .._shm.room import free_space, no_space
from .._trajectory.buffer import TrajectoryBuffer
from .._values.batch import Batch
from .._values.field import Field
from .._values.nesting import flatten_tree, map_tree
from .._values.ragged import is_text
from .._values.schema import Schema, label
from .._values.types import Array

_NOT_EXTRAS = ("obs", "action", "reward", "terminated", "truncated")
_SLACK = 4 << 20  # bytes, for what HDF5 has yet to write and for its own tables


def save(buffer: TrajectoryBuffer, dataset_id: str, **metadata: Any) -> minari.MinariDataset:
    """Write each finished episode that is stored whole to a new local dataset, extras as infos.

    `metadata` goes to `minari.create_dataset_from_buffers`. Without `env` or the spaces among it,
    those are boxes without bounds. Images stay exact unless `jpeg_encoding=True`.
    """
    if not isinstance(buffer, TrajectoryBuffer):
        raise TypeError(f"buffer: expected a TrajectoryBuffer, got {brief(buffer)}")
    for path, field in Schema(buffer.fields).fields.items():
        if field.is_variable and field != Field((), str, compress=field.compress):
            raise TypeError(f"{label(path)}: Minari takes fixed shapes or a str, not {field}")
        for key in path:
            if isinstance(key, str) and (key in ("", ".") or "/" in key or "\0" in key):
                raise ValueError(
                    f"{label(path)}: Minari would take the key {key!r} for a path in its file; "
                    "store the field under a name with no slash"
                )
    parse_dataset_id(dataset_id)  # which refuses what would lead out of Minari's folder
    if (folder := get_dataset_path(dataset_id)).exists():
        raise FileExistsError(f"Minari dataset {dataset_id!r} exists; choose another version")
    if metadata.get("env") is None:
        boxes = {"observation_space": buffer.fields["obs"], "action_space": buffer.fields["action"]}
        metadata = {key: _space(fields) for key, fields in boxes.items()} | metadata
    stored, episodes = len(buffer), buffer.episodes()
    if (first := next(episodes, None)) is None:
        raise EmptyError("the buffer has no finished episode that is stored whole")
    converted: Any = (
        _for_minari(_with_room(episode, folder)) for episode in itertools.chain([first], episodes)
    )
    _with_room(first, folder)
    try:
        with file_work():
            dataset: minari.MinariDataset = minari.create_dataset_from_buffers(
                dataset_id, converted, **{"jpeg_encoding": False} | metadata
            )
        _require_shapes(dataset, buffer)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # half a dataset would block its id
        raise
    if (left := stored - dataset.total_steps) > 0:
        warn_the_caller(f"left out {left:,} steps of episodes that are open or partly evicted")
    return dataset


def _with_room(episode: Batch, folder: Path) -> Batch:
    """Asked before each is written, since Minari's HDF5 writer crashes on a full disk."""
    entries = flatten_tree(dict(episode))
    size = _SLACK + sum(4 * sum(map(len, e.flat)) if is_text(e) else e.nbytes for e in entries)
    there = str(next(parent for parent in folder.parents if parent.exists()))
    if size > free_space(there):
        raise no_space(f"the next episode of {str(folder)!r}", size, there, "free some space there")
    return episode


def _space(fields: Any) -> spaces.Space[Any]:
    if isinstance(fields, dict):
        return spaces.Dict({key: _space(child) for key, child in fields.items()})
    if isinstance(fields, tuple):
        return spaces.Tuple(map(_space, fields))
    if fields.is_variable:
        return spaces.Text(_core.LONGEST_VALUE, min_length=0)
    return spaces.Box(*_bounds(fields), fields.shape, fields.dtype)


def _bounds(field: Field) -> tuple[float, float]:
    if field.dtype.kind == "f":
        return -np.inf, np.inf
    return (0, 1) if field.dtype == bool else (np.iinfo(field.dtype).min, np.iinfo(field.dtype).max)


def _require_shapes(dataset: minari.MinariDataset, buffer: TrajectoryBuffer) -> None:
    """Minari does not check the episodes against the spaces that it was given."""
    theirs = Schema({"obs": dataset.observation_space, "action": dataset.action_space})
    ours = Schema({key: buffer.fields[key] for key in theirs.names})
    for path in ours.fields | theirs.fields:
        shapes = [s.fields[path].shape if path in s.fields else "none" for s in (ours, theirs)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{'.'.join(map(str, path))}: the buffer has {shapes[0]}, and the space has "
                f"{shapes[1]}; pass the spaces of what was stored"
            )


def _for_minari(episode: Batch) -> EpisodeBuffer:
    extras = {key: value for key, value in episode.items() if key not in _NOT_EXTRAS}
    if list(extras) == ["infos"] and isinstance(extras["infos"], dict):  # as `load` leaves them
        extras = extras["infos"]
    return EpisodeBuffer(
        observations=map_tree(_listed, episode["obs"]),
        actions=map_tree(_listed, episode["action"]),
        rewards=episode["reward"],
        terminations=episode["terminated"],
        truncations=episode["truncated"],
        infos=map_tree(_with_reset_row, extras),
    )


def _listed(array: Array) -> Any:
    return array.tolist() if is_text(array) else array


def _with_reset_row(array: Array) -> Any:
    """Minari has an info for the reset too."""
    return ["", *array] if is_text(array) else np.concatenate([np.zeros_like(array[:1]), array])
