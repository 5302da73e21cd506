"""The table of names: what other libraries call each role. The first that a file has wins."""

from collections.abc import Mapping
from typing import Any

from ..._arguments import brief
from ..._values.nesting import flatten_tree
from ..._values.schema import MAX_FIELDS, MAX_NESTING

PICTURES = ("pixels", "image")  # the observation, in a file that has no other

NAMES: dict[str, tuple[str, ...]] = {
    "obs": ("observations", "observation", "obs", *PICTURES),
    "action": ("actions", "action", "act", "acts"),
    "reward": ("next/reward", "rewards", "reward", "rew", "rews"),
    # And the observation's own name after "next/" or "next_".
    "next_obs": ("next_observations", "next_observation", "next_obs", "obs_next", "new_obs"),
    # The episode reached a terminal state.
    "terminated": (
        "next/terminated",
        *("terminations", "terminals", "terminated", "terminateds", "terminal", "is_terminal"),
    ),
    # It was cut off, as by a time limit.
    "truncated": ("next/truncated", "truncations", "timeouts", "truncated", "truncateds"),
    # It ended, and in a terminal state unless another array says otherwise.
    "done": ("next/done", "dones", "done"),
    # These only divide episodes: a flag on the last row, or on the first, or a number for each.
    "last": ("episode_terminals", "dones_float", "is_last"),
    "first": ("episode_starts", "is_first"),
    "episode": ("collector/traj_ids", "episode_id", "episode_index", "eps_id"),
    # Zero at a terminal state.
    "discount": ("discount", "discounts", "masks"),
}
VALUES = ("obs", "action", "reward", "next_obs")
ENDINGS = ("terminated", "truncated", "done")
DIVIDERS = ("last", "first", "episode")

# These describe a row's observation, not its action. So an episode's last row is no step.
OBSERVATION_FLAGS = ("is_terminal", "is_last")

Keys = dict[str, Any]  # from our names to a file's, nested in dicts and tuples


def checked_keys(keys: Any) -> Keys | None:
    """What a caller passed as `keys=`."""
    if keys is None:
        return None
    if not isinstance(keys, Mapping):
        raise TypeError(f"keys: expected a dict such as {{'obs': 'states'}}, got {brief(keys)}")
    checked: Keys = _checked(keys, 0)
    if len(list(flatten_tree(checked))) > MAX_FIELDS:
        raise ValueError(f"keys: expected at most {MAX_FIELDS} names")
    return checked


def _checked(node: Any, depth: int) -> Any:
    if isinstance(node, str):
        return node.strip("/")
    if not isinstance(node, Mapping | tuple):
        raise TypeError(f"keys: expected an array's name, or a dict of them, got {brief(node)}")
    if not node or depth >= MAX_NESTING:
        raise ValueError(f"keys: expected at least one name, at most {MAX_NESTING} levels deep")
    if isinstance(node, tuple):
        return tuple(_checked(child, depth + 1) for child in node)
    for key in node:
        if not isinstance(key, str):
            raise TypeError(f"keys: expected a field's name to be a string, got {brief(key)}")
    return {key: _checked(child, depth + 1) for key, child in node.items()}
