"""Arrays that have an axis for environments or episodes beside time."""

import dataclasses
import functools
from collections.abc import Callable

from ..._arguments import brief
from ..._values.types import Array
from ..arrays import Entry
from ..part import Part
from ..report import Answer
from ..roles import Roles
from .lists import list_names

TIME_AXES = (
    Answer("time is the first axis, and the second counts environments", {"time_axis": "0"}),
    Answer("time is the second axis", {"time_axis": "1"}),
)


def split_env_axis(roles: Roles, action: str) -> Roles:
    """A part for each environment, if `keys=` gives a time axis. With lengths, each an episode."""
    columns, setting = roles.columns, roles.settings.get("time_axis", "none")
    if setting == "none":
        return roles
    if len(shape := columns.entries[action].shape) < 2:
        raise columns.report.refusal(
            f"keys: expected two axes for 'time_axis', but {brief(action)} has shape {shape}"
        )
    columns.require_rows([action])
    time_axis, envs = int(setting), []

    @functools.lru_cache(len(columns.entries))  # one part's arrays, which each env reads again
    def by_env(number: int, name: str) -> Array:
        part = columns.parts[number]
        array = part.read(name, 0, part.entries[name].rows)
        return array[:, None] if array.ndim == 1 else array.swapaxes(0, 1 - time_axis)

    def reader(number: int, env: int) -> Callable[[str, int, int], Array]:
        return lambda name, start, stop: by_env(number, name)[env, start:stop]

    lengths = None
    for number, part in enumerate(columns.parts):
        count = part.entries[action].shape[1 - time_axis]
        entries = {name: _for_one_env(e, time_axis, count) for name, e in part.entries.items()}
        lengths = next((n for n in list_names(roles, "lengths") if not entries[n].shape), None)
        for i in range(count):
            env = Part(f"{part.label} env {i}".strip(), entries, reader(number, i))
            if lengths and not (entries[lengths].problem or entries[lengths].is_text):
                rows, steps = entries[action].rows, env.read(lengths, 0, 1)[0]
                if not 0 <= steps <= rows:
                    raise columns.report.refusal(
                        f"expected lengths of 0 to {rows} in {brief(lengths)}, got {steps}"
                    )
                env = dataclasses.replace(env.shortened(rows, int(steps)), is_episode=True)
            envs.append(env)
    return roles.over(envs, used="lengths" if lengths else None)


def _for_one_env(entry: Entry, time_axis: int, envs: int) -> Entry:
    shape = entry.shape
    if len(shape) > 1 and shape[1 - time_axis] == envs:
        return entry._replace(shape=(shape[time_axis], *shape[2:]))
    return entry._replace(shape=()) if shape == (envs,) else entry.without_rows()
