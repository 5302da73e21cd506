"""Arrays that have an axis for environments or episodes beside time. Each place on it is a lane."""

import dataclasses
import functools
from collections.abc import Callable

from ..._arguments import brief
from ..._values.types import Array
from .arrays import Entry
from .lists import list_names
from .part import Part
from .report import Answer
from .roles import Roles

TIME_AXES = (
    Answer("time is the first axis, and the second counts environments", {"time_axis": "0"}),
    Answer("time is the second axis", {"time_axis": "1"}),
)


def in_lanes(roles: Roles, action: str) -> Roles:
    """A part for each lane, if `keys=` gives a time axis. With a length, a lane is one episode."""
    columns, setting = roles.columns, roles.keys.settings.get("time_axis", "none")
    if setting == "none":
        return roles
    if len(shape := columns.entries[action].shape) < 2:
        raise columns.report.refusal(
            f"keys: expected two axes for 'time_axis', but {brief(action)} has shape {shape}"
        )
    columns.require_rows([action])
    time_axis, lanes = int(setting), []

    @functools.lru_cache(len(columns.entries))  # one part's, since a lane may cross every row
    def by_lane(number: int, name: str) -> Array:
        part = columns.parts[number]
        array = part.read(name, 0, part.entries[name].rows)
        return array[:, None] if array.ndim == 1 else array.swapaxes(0, 1 - time_axis)

    def reader(number: int, lane: int) -> Callable[[str, int, int], Array]:
        return lambda name, start, stop: by_lane(number, name)[lane, start:stop]

    lengths = None
    for number, part in enumerate(columns.parts):
        count = part.entries[action].shape[1 - time_axis]
        entries = {name: _in_lane(e, time_axis, count) for name, e in part.entries.items()}
        lengths = next((n for n in list_names(roles, "lengths") if not entries[n].shape), None)
        for i in range(count):
            lane = Part(f"{part.label} lane {i}".strip(), entries, reader(number, i))
            if lengths and not (entries[lengths].problem or entries[lengths].is_text):
                rows, steps = entries[action].rows, lane.read(lengths, 0, 1)[0]
                if not 0 <= steps <= rows:
                    raise columns.report.refusal(
                        f"expected lengths of 0 to {rows} in {brief(lengths)}, got {steps}"
                    )
                lane = dataclasses.replace(lane.shortened(rows, int(steps)), is_episode=True)
            lanes.append(lane)
    return roles.over(lanes, used="lengths" if lengths else None)


def _in_lane(entry: Entry, time_axis: int, lanes: int) -> Entry:
    shape = entry.shape
    if len(shape) > 1 and shape[1 - time_axis] == lanes:
        return entry._replace(shape=(shape[time_axis], *shape[2:]))
    return entry._replace(shape=()) if shape == (lanes,) else entry.without_rows()
