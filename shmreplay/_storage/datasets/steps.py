"""`Steps`: reading a dataset's steps, a block at a time, with every value lined up."""

from typing import Any, NamedTuple

import numpy as np

from ..._values.field import Field
from ..._values.nesting import flatten_tree, map_tree
from ..._values.types import Array
from .columns import Tree
from .episodes import Episodes
from .names import DIVIDERS, ENDINGS, NAMES, VALUES
from .report import some

_FLAG = Field((), "bool")


class StepBlock(NamedTuple):
    values: dict[str, Any]  # obs, action, next_obs, terminated, truncated, and perhaps reward
    extras: dict[str, Any]
    indexes: Array  # of each step in its episode


class _Rows(NamedTuple):
    part: int
    start: int
    stop: int


class Steps:
    """`fields` and `extra_fields` are nested as a block's `values` and `extras`. For each block,
    `counts` has its number of steps, and `openings` how many of them are an episode's first.
    """

    def __init__(self, episodes: Episodes) -> None:
        self._episodes, self._columns = episodes, episodes.roles.columns
        self._extras = self._find_extras()
        self._late = self._late_extras()
        values = episodes.values
        self.fields = map_tree(self._columns.field, values | {"next_obs": values["obs"]})
        self.fields |= {"terminated": _FLAG, "truncated": _FLAG}
        self.extra_fields = map_tree(self._columns.field, self._extras)
        step = self._columns.block_rows(flatten_tree((values, self._extras)))
        self._blocks = [
            _Rows(part, start, min(start + step, length))
            for part, length in enumerate(episodes.lengths)
            for start in range(0, length, step)
        ]
        indexes = (self._locate(rows)[1] for rows in self._blocks)
        sizes = np.array([(len(index), (index == 0).sum()) for index in indexes], np.int64)
        self.counts, self.openings = sizes.reshape(-1, 2).T

    def _find_extras(self) -> dict[str, Tree]:
        episodes, columns, roles = self._episodes, self._columns, self._episodes.roles
        if roles.keys is not None:
            extras = {k: t for k, t in roles.keys.items() if k not in NAMES or k == "discount"}
            for name in flatten_tree(extras):
                if not self._fits(name):
                    columns.require_length([name], next(flatten_tree(episodes.values["action"])))
            return extras
        used = set(roles.columns_of(*VALUES, *ENDINGS, *DIVIDERS * episodes.has_dummies))
        # As in TorchRL, where the same flag without "next/" is the last step's.
        for role in ENDINGS:
            if roles.names.get(role) == f"next/{role}" and role in columns.entries:
                columns.report.leave_out([role], "the flags under 'next/' are the step's own")
                used.add(role)
        others = columns.readable(name for name in columns.entries if name not in used)
        fitting = [name for name in others if self._fits(name) and not is_metadata(name)]
        columns.report.leave_out(sorted(set(others) - set(fitting)), "not a row for each step")
        tree: dict[str, Tree] = columns.tree(fitting)
        return tree

    def _fits(self, name: str) -> bool:
        surplus = self._columns.surplus(name, self._episodes.lengths)
        return surplus == 0 or (surplus == 1 and self._episodes.has_surplus)

    def _late_extras(self) -> set[str]:
        """Those whose value for a step lies in the row after it."""
        names, episodes = list(flatten_tree(self._extras)), self._episodes
        if "action" in episodes.late:
            return set(names)
        longer = [name for name in names if self._columns.surplus(name, episodes.lengths)]
        # Gymnasium gives an info with each observation, and a step's is the one that it returned.
        infos = [name for name in longer if name.split("/")[0] in ("info", "infos")]
        report = self._columns.report
        if infos:
            report.remark(f"left out each reset's row of {some(infos)}")
        if others := [name for name in longer if name not in infos]:
            report.remark(f"left out the last observation's row of {some(others)}")
        return set(infos)

    def _locate(self, rows: _Rows) -> tuple[Array, Array, Array]:
        """For each step in these rows: its place among them, its index, and its episode's span."""
        spans, numbers = self._episodes.spans[rows.part], np.arange(rows.start, rows.stop)
        spans = spans[np.searchsorted(spans["row"], numbers, "right") - 1]
        index = numbers - spans["row"]
        places = np.flatnonzero(index < spans["steps"])
        return places, index[places], spans[places]

    def read(self, block: int) -> StepBlock:
        rows, episodes = self._blocks[block], self._episodes
        places, index, spans = self._locate(rows)
        is_last = index == spans["steps"] - 1

        def column(name: str) -> Array:
            part = self._columns.parts[rows.part]
            return self._columns.read(part, name, rows.start, rows.stop + 1)

        arrays = map_tree(column, episodes.values)
        values = {role: _take(arrays[role], places + (role in episodes.late)) for role in arrays}
        if "next_obs" in values:  # in the order of the observation's parts
            values["next_obs"] = map_tree(lambda _, then: then, values["obs"], values["next_obs"])
        else:
            values["next_obs"] = _take(arrays["obs"], places + (spans["closed"] | ~is_last))
        values |= {flag: spans[flag] & is_last for flag in ("terminated", "truncated")}
        extras = map_tree(lambda name: column(name)[places + (name in self._late)], self._extras)
        return StepBlock(values, extras, index)


def is_metadata(name: str) -> bool:
    """D4RL keeps its policy's weights there, whose length may be anything."""
    return name.startswith("metadata/")


def _take(arrays: Any, rows: Array) -> Any:
    return map_tree(lambda array: array[rows], arrays)
