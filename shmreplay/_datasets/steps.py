"""`Steps`: reading a dataset's steps, a block at a time, with every value lined up."""

from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from .._values.field import Field
from .._values.nesting import flatten_tree, map_tree
from .._values.types import Array
from .arrays import NO_ROWS
from .columns import Tree, is_metadata
from .names import DIVIDERS, ENDINGS, NAMES, VALUES
from .report import some
from .roles import with_free_names
from .survey.episodes import Episodes

_FLAG = Field((), "bool")


class StepBlock(NamedTuple):
    values: dict[str, Any]  # obs, action, next_obs, terminated, truncated, and perhaps reward
    extras: dict[str, Any]
    indexes: Array  # of each step in its episode


class Steps:
    """`fields` and `extra_fields` are nested as a block's `values` and `extras`. For each block,
    `counts` has its number of steps, and `openings` how many of them are an episode's first.
    """

    def __init__(self, episodes: Episodes) -> None:
        self._episodes, self._survey = episodes, episodes.survey
        self._columns = episodes.roles.columns
        self._extras = self._find_extras()
        self._late = self._late_extras()
        values = self._survey.values
        self.fields = map_tree(self._columns.field, values | {"next_obs": values["obs"]})
        self.fields |= {"terminated": _FLAG, "truncated": _FLAG}
        self.extra_fields = map_tree(self._columns.field, self._extras)
        names = list(flatten_tree((values, self._extras)))
        self._blocks = list(self._columns.blocks(names, self._survey.lengths))
        self._bounds = np.cumsum([0, *(stop - start for _, start, stop in self._blocks)])
        indexes = (self._locate(block)[1] for block in range(len(self._blocks)))
        sizes = np.array([(len(index), (index == 0).sum()) for index in indexes], np.int64)
        self.counts, self.openings = sizes.reshape(-1, 2).T

    def _find_extras(self) -> dict[str, Tree]:
        episodes, columns, roles = self._episodes, self._columns, self._episodes.roles
        consumed = NAMES.keys() - {"discount", "step_index"}
        named = {key: tree for key, tree in roles.named.items() if key not in consumed}
        for name in flatten_tree(named):
            if not self._fits(name):
                columns.require_length([name], self._survey.of("action")[0])
        if not roles.keys.reads_all:
            return named
        used = set(roles.columns_of(*VALUES, *ENDINGS, *DIVIDERS * episodes.has_dummies))
        used.update(flatten_tree(named))
        # As in TorchRL, where the same flag without "next/" is the last step's.
        for role in ENDINGS:
            if roles.names.get(role) == f"next/{role}" and role in columns.entries:
                columns.report.leave_out([role], "the flags under 'next/' are the step's own")
                used.add(role)
        others = columns.readable(name for name in columns.entries if name not in used)
        fitting = [name for name in others if self._fits(name) and not is_metadata(name)]
        columns.report.leave_out(sorted(set(others) - set(fitting)), NO_ROWS)
        tree: dict[str, Tree] = columns.tree(fitting)
        return with_free_names(tree, named, columns.report) | named if named else tree

    def _fits(self, name: str) -> bool:
        surplus = self._columns.surplus(name, self._survey.lengths)
        return surplus == 0 or (surplus == 1 and self._survey.has_surplus)

    def _late_extras(self) -> set[str]:
        """Those whose value for a step lies in the row after it."""
        names, episodes = list(flatten_tree(self._extras)), self._episodes
        if "action" in episodes.late:
            return set(names)
        longer = [name for name in names if self._columns.surplus(name, self._survey.lengths)]
        # Gymnasium gives an info with each observation, and a step's is the one that it returned.
        infos = [name for name in longer if name.split("/")[0] in ("info", "infos")]
        report = self._columns.report
        if infos:
            report.remark(f"left out each reset's row of {some(infos)}")
        if others := [name for name in longer if name not in infos]:
            report.remark(f"left out the last observation's row of {some(others)}")
        return set(infos)

    def _locate(self, block: int) -> tuple[Array, Array, Array]:
        """For each step in a block: its place among the rows, its index, and its episode's span."""
        spans, numbers = self._episodes.spans, np.arange(*self._bounds[block : block + 2])
        episodes = np.searchsorted(self._episodes.firsts, numbers, "right") - 1
        spans, index = spans[episodes], numbers - self._episodes.firsts[episodes]
        places = np.flatnonzero(index < spans["steps"])
        return places, index[places], spans[places]

    def read(self, block: int) -> StepBlock:
        (part, start, stop), episodes = self._blocks[block], self._episodes
        places, index, spans = self._locate(block)
        is_last = index == spans["steps"] - 1

        def column(name: str) -> Array:
            return self._columns.read(part, name, start, stop + 1)

        arrays = map_tree(column, self._survey.values)
        values = {role: _take(arrays[role], places + (role in episodes.late)) for role in arrays}
        if "next_obs" in values:  # in the order of the observation's parts
            values["next_obs"] = map_tree(lambda _, then: then, values["obs"], values["next_obs"])
        else:
            values["next_obs"] = _take(arrays["obs"], places + (spans["closed"] | ~is_last))
        values |= {flag: spans[flag] & is_last for flag in ("terminated", "truncated")}
        extras = map_tree(lambda name: column(name)[places + (name in self._late)], self._extras)
        return StepBlock(values, extras, index)


def _take(arrays: Any, rows: Array) -> Any:
    """Without a copy if they are neighbours, which matters for images."""
    is_run = len(rows) and (np.diff(rows) == 1).all()
    return map_tree(itemgetter(slice(rows[0], rows[-1] + 1) if is_run else rows), arrays)
