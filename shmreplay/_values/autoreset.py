"""What a vector environment's step means, for every writer. It does not import gymnasium.

After an ending, gymnasium's environments restart in one of three modes. ale-py's, with
`life_loss_info=True`, also end episodes without any reset, and do not say whether that is on.
But a game's frame counter falls behind the emulator's at each reset, and at no other time.
"""

import numbers
from enum import Enum
from typing import Any

import numpy as np

from .._arguments import brief, integer
from .types import Array

NEXT_STEP, SAME_STEP, DISABLED = MODES = ("NextStep", "SameStep", "Disabled")
_FINAL_KEYS = ("final_obs", "terminal_observation", "final_observation")


class Autoreset:
    """From a vector environment or a number of environments, and the mode if one was given."""

    def __init__(self, envs: Any, mode: Any) -> None:
        if mode is None and isinstance(envs, numbers.Integral):
            raise TypeError(
                f"a number of environments needs autoreset_mode=, one of {', '.join(MODES)}"
            )
        self.mode = _mode_of(envs) if mode is None else _parse_mode(mode)
        self.count = integer("num_envs", getattr(envs, "num_envs", envs), 1, 2**20)
        self.may_go_on = hasattr(getattr(envs, "unwrapped", envs), "ale")  # after an ending
        self._games = self._games_now = np.full(self.count, -1)  # the frame at which each began

    def not_reset(self, info: Any) -> Array:
        """The environments whose game has gone on since the last `recorded` step, ended or not."""
        if not self.may_go_on:
            return np.zeros(self.count, bool)
        frames, in_game = (_entry(info, key) for key in ("frame_number", "episode_frame_number"))
        if frames is None or in_game is None:
            raise ValueError(
                "ale-py may end an episode without a reset, which only its info shows; pass the "
                "info that envs.step returned"
            )
        self._games_now = np.subtract(frames, in_game)
        same: Array = self._games_now == self._games
        return same

    def recorded(self) -> None:
        """The step that `not_reset` was last asked about has been stored."""
        self._games = self._games_now


def is_mode(value: Any) -> bool:
    return isinstance(value, str | Enum)


def final_observation(info: Any, env_id: int, structure: Any) -> Any:
    """The last one of an episode that ended in SameStep mode. `structure` is its nesting."""
    for key in _FINAL_KEYS:
        if isinstance(info, list | tuple):  # a dict for each, as Stable-Baselines3 gives
            found = _entry(info[env_id], key) if env_id < len(info) else None
        else:
            found = _row_of(_entry(info, key), env_id, structure)
        if found is not None:
            return found
    raise ValueError(
        "an episode ended in SameStep mode, so its last observation is in info['final_obs']; "
        + (
            "pass info, as in step(action, *envs.step(action))"
            if info is None
            else f"expected that for environment {env_id}, got {brief(info)}"
        )
    )


def _row_of(given: Any, env_id: int, structure: Any) -> Any:
    """Of an observation for each environment, or of one whose arrays have a row for each."""
    if isinstance(structure, dict) and hasattr(given, "keys"):
        return {key: _row_of(given[key], env_id, structure.get(key)) for key in given.keys()}  # noqa: SIM118
    if isinstance(structure, tuple) and isinstance(given, tuple):
        return tuple(
            _row_of(part, env_id, inner) for part, inner in zip(given, structure, strict=False)
        )
    return None if given is None else given[env_id]


def _entry(info: Any, key: str) -> Any:
    """`DictInfoToList` makes `info` a dict for each environment."""
    if isinstance(info, list | tuple):
        values = [_entry(one, key) for one in info]
        return None if any(value is None for value in values) else values
    return info.get(key) if hasattr(info, "get") else None


def _parse_mode(mode: Any) -> str:
    """From an `AutoresetMode`, its value ("NextStep") or its name ("NEXT_STEP")."""
    text = getattr(mode, "value", mode)
    for known in MODES:
        if isinstance(text, str) and text.replace("_", "").lower() == known.lower():
            return known
    raise ValueError(f"autoreset_mode: expected one of {', '.join(MODES)}, got {brief(mode)}")


def _mode_of(envs: Any) -> str:
    # The attribute comes first: vector environments of one class share a metadata dict, in which
    # the newest of them overwrites the others' mode.
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    mode = mode or getattr(envs, "metadata", {}).get("autoreset_mode")
    if mode is None or not hasattr(envs, "num_envs"):
        raise TypeError(
            "envs: expected a gymnasium vector environment, with num_envs and "
            f"metadata['autoreset_mode'], got {brief(envs)}"
        )
    return _parse_mode(mode)
