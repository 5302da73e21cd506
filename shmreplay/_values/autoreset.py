"""Gymnasium's three ways to restart a vector environment, without importing gymnasium."""

import numbers
from typing import Any

from .._arguments import brief, integer

NEXT_STEP, SAME_STEP, DISABLED = MODES = ("NextStep", "SameStep", "Disabled")


def parse_mode(mode: Any) -> str:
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
    return parse_mode(mode)


def per_environment(info: Any, key: str) -> Any:
    """A vector step's `info[key]`, or None. `DictInfoToList` makes `info` a dict for each."""
    if isinstance(info, list | tuple):
        return [one.get(key) if hasattr(one, "get") else None for one in info]
    return info.get(key) if hasattr(info, "get") else None


def count_and_mode(envs: Any, mode: Any) -> tuple[int, str]:
    """From a vector environment or a number of environments, and the mode if one was given."""
    if mode is None and isinstance(envs, numbers.Integral):
        raise TypeError(
            f"a number of environments needs autoreset_mode=, one of {', '.join(MODES)}"
        )
    known = _mode_of(envs) if mode is None else parse_mode(mode)
    return integer("num_envs", getattr(envs, "num_envs", envs), 1, 2**20), known
