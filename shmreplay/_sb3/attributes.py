"""The attributes of Stable-Baselines3's buffers, as descriptors that ask the adapter's `_store`."""

import warnings
from typing import Any, NoReturn

import numpy as np

from .._arguments import brief
from .episodes import EpisodeBacking
from .rows import RowBacking


class _Attribute:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name


class Progress(_Attribute):
    """`pos` or `full`."""

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        return self if buffer is None else getattr(buffer._store, self._name)

    def __set__(self, buffer: Any, value: Any) -> None:
        # `BaseBuffer.__init__` sets both before there is a store.
        if hasattr(buffer, "_store") and value != (stored := getattr(buffer, self._name)):
            warnings.warn(
                f"{self._name} follows the stored steps, so it stays {stored} and does not become "
                f"{brief(value)}; use add(), extend() or reset()",
                stacklevel=2,
            )


class StoredArray(_Attribute):
    """`observations`, or another of the arrays."""

    def __get__(self, buffer: Any, owner: type | None = None) -> Any:
        if buffer is None:
            return self
        if isinstance(buffer._store, RowBacking):
            return buffer._store.array(self._name)
        if self._name == "dones" and buffer.optimize_memory_usage:
            return _WriteOnlyDones(buffer._store)
        raise AttributeError(_no_array(self._name))

    def __set__(self, buffer: Any, value: Any) -> NoReturn:
        raise AttributeError(
            f"{self._name} lies in the shared buffer and cannot be replaced; "
            "use add(), extend() or shared.update()"
        )


class _WriteOnlyDones:
    """Takes the `dones[pos - 1] = True` with which `learn` cuts the last trajectory."""

    def __init__(self, episodes: EpisodeBacking) -> None:
        self._episodes = episodes

    def __setitem__(self, position: Any, value: Any) -> None:
        size = self._episodes.buffer_size
        newest = (self._episodes.pos - 1) % size
        is_newest = isinstance(position, int | np.integer) and position in (newest, newest - size)
        if not (is_newest and np.all(value)):
            raise ValueError(
                f"dones: expected dones[{newest}] = True, which ends the open episodes, got "
                f"dones[{brief(position)}] = {brief(value)}; end an episode with add()'s done"
            )
        self._episodes.cut()

    def __getitem__(self, position: Any) -> NoReturn:
        raise TypeError(_no_array("dones"))

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(_no_array("dones"))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_no_array("dones"))


def _no_array(name: str) -> str:
    return (
        f"{name} needs a buffer of rows, and with n_steps, optimize_memory_usage, frame_stack or "
        "compress this one holds episodes; read them with sample() or shared.episodes()"
    )
