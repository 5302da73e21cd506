"""The vocabulary: what other libraries call each role, and what `keys=` can say."""

from collections.abc import Mapping
from typing import Any

from .._arguments import brief
from .._values.nesting import flatten_tree
from .._values.schema import MAX_FIELDS, MAX_NESTING

PICTURES = ("pixels", "image")  # the observation, in a file that has no other

# The first name that a file has wins.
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
    # It ended, in either way.
    "done": ("next/done", "dones", "done"),
    # These only divide episodes: a flag on the last row, or on the first, or a number for each.
    "last": ("episode_terminals", "dones_float", "is_last"),
    "first": ("episode_starts", "is_first"),
    "episode": ("collector/traj_ids", "episode_id", "episode_index", "eps_id"),
    # Zero on an episode's first row.
    "step_index": ("step_type",),
    # Zero at a terminal state.
    "discount": ("discount", "discounts", "masks"),
}
# These have a number for each episode, not for each row.
LISTS = {
    "lengths": ("episode_lengths", "traj_lengths", "lengths"),
    "starts": ("episode_starts", "indices"),
    "ends": ("episode_ends",),
}
VALUES = ("obs", "action", "reward", "next_obs")
ENDINGS = ("terminated", "truncated", "done")
DIVIDERS = ("last", "first", "episode", "step_index")

# These describe a row's observation, not its action. So an episode's last row is no step.
OBSERVATION_FLAGS = ("is_terminal", "is_last", "step_type")
# Many writers set these at time limits too.
VAGUE = ("terminals", "terminal")

# What `keys=` can state about a dataset. With any other value, the key names an array.
SETTINGS: dict[str, tuple[str, ...]] = {
    "others": ("read", "skip"),
    "time_axis": ("0", "1", "none"),
    "zeros": ("padding", "steps"),
    "episodes": ("one", "marked"),
    "rows": (
        *("steps", "frames", "arrivals", "departures"),
        *("reward_on_arrival", "autoreset", "late_flags"),
    ),
    "jpegs": ("images", "bytes"),
    "time_limit": ("none", "all"),  # or a number of steps
    **{role: ("none",) for role in NAMES if role not in ("obs", "action")},
}
# What goes without saying in a format that records episodes frame by frame. The last two mean that
# no other array is taken for those roles.
FRAME_BY_FRAME = {
    "rows": "frames",
    "episodes": "one",
    "time_axis": "none",
    "zeros": "steps",
    "reward": "none",
    "terminated": "none",
}


class Keys:
    """`arrays` leads from our names to a file's, nested in dicts and tuples."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.settings: dict[str, str] = {k: v for k, v in given.items() if _is_setting(k, v)}
        self.arrays = {key: name for key, name in given.items() if key not in self.settings}
        self.reads_all = not self.arrays or self.settings.get("others") == "read"

    def has_named(self, array: str) -> bool:
        """By itself, or as a member of a group."""
        return any(f"{array}/".startswith(f"{name}/") for name in flatten_tree(self.arrays))

    def wants(self, array: str) -> bool:
        return self.reads_all or self.has_named(array)

    def adding(self, entries: dict[str, Any]) -> "Keys":
        """What was read before is still read, unless the entries say otherwise."""
        keys = Keys(self.given | entries)
        is_narrower = self.reads_all and not keys.reads_all and "others" not in entries
        return keys.adding({"others": "read"}) if is_narrower else keys


def _is_setting(key: str, value: Any) -> bool:
    is_limit = key == "time_limit" and isinstance(value, str) and value.isdecimal()
    return is_limit or value in SETTINGS.get(key, ())


def checked_keys(keys: Any) -> Keys | None:
    """What a caller passed as `keys=`."""
    if keys is None:
        return None
    if not isinstance(keys, Mapping):
        raise TypeError(f"keys: expected a dict such as {{'obs': 'states'}}, got {brief(keys)}")
    numbers = {k: str(keys[k]) for k in ("time_axis", "time_limit") if type(keys.get(k)) is int}
    checked = _checked({**keys, **numbers}, 0)
    if len(list(flatten_tree(checked))) > MAX_FIELDS:
        raise ValueError(f"keys: expected at most {MAX_FIELDS} names")
    return Keys(checked)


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
