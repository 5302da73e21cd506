"""A dataset as a `Source`: a plain table, its episodes' steps as rows, or those episodes."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._ring.layout import RingLayout
from ..._ring.steps import RESERVED_IN_EPISODES, StepLayout, episode_schema
from ..._values.field import Field
from ..._values.nesting import flatten_tree, map_tree
from ..._values.schema import Schema
from ..._values.types import Array
from ..blocks import Block
from ..formats import Source
from .columns import Columns
from .episodes import Episodes
from .names import ENDINGS, VALUES
from .report import Report
from .roles import Roles, with_free_names
from .steps import Steps, is_metadata


class _Dataset(Source):
    foreign = True

    def _lay_out(self, report: Report, counts: Any, layout: Callable[[int], RingLayout]) -> None:
        """`counts` has each block's rows."""
        self.what, self.bounds = report.what, np.append(0, np.cumsum(counts, dtype=np.int64))
        try:
            self.layout = layout(int(self.bounds[-1]) or 1)
        except (TypeError, ValueError) as error:
            raise report.refusal(f"it cannot be a buffer: {error}") from None


class Table(_Dataset):
    """Each part's rows as they are."""

    def __init__(self, roles: Roles) -> None:
        self._columns = columns = roles.columns
        if roles.keys is None:
            tree = columns.tree(_equally_long(roles))
        else:
            tree = roles.keys
            columns.require_length(flatten_tree(tree), like=next(flatten_tree(tree)))
        self._names = list(flatten_tree(tree))
        columns.require_rows(self._names)
        step, lengths = columns.block_rows(self._names), columns.lengths(self._names[0])
        self._blocks = [
            (part, start, min(start + step, length))
            for part, length in zip(columns.parts, lengths, strict=True)
            for start in range(0, length, step)
        ]
        fields = map_tree(columns.field, with_free_names(tree, (), columns.report))
        counts = [stop - start for _, start, stop in self._blocks]
        self._lay_out(columns.report, counts, lambda rows: RingLayout(Schema(fields), rows))

    def read(self, block: int) -> Block:
        part, start, stop = self._blocks[block]
        arrays = [self._columns.read(part, name, start, stop) for name in self._names]
        return Block(arrays, {"id": self.ids(block)})


def _equally_long(roles: Roles) -> list[str]:
    """The columns that make the table. One that has a role must be among them."""
    columns = roles.columns
    columns.report.leave_out(filter(is_metadata, columns.entries), "not a row for each step")
    names = columns.readable(name for name in columns.entries if not is_metadata(name))
    if not names:
        raise columns.report.refusal("it holds no arrays of numbers", keys_help=False)
    with_role = [n for n in roles.columns_of("action", *VALUES, *ENDINGS) if n in names]
    like = with_role[0] if with_role else _longest(columns, names)
    columns.require_length(with_role, like)
    lengths = columns.lengths(like)
    kept = [name for name in names if columns.surplus(name, lengths) == 0]
    columns.report.leave_out([n for n in names if n not in kept], "not a row for each step")
    return kept


def _longest(columns: Columns, names: list[str]) -> str:
    """If it is plain that the shorter ones are no rows: they are few, or far shorter."""
    totals = {name: sum(columns.lengths(name)) for name in names}
    longest = max(totals, key=totals.__getitem__)
    if 2 * collections.Counter(totals.values())[totals[longest]] <= len(names):
        near = [name for name in names if 2 * totals[name] > totals[longest]]
        columns.require_length(near, like=near[0])
    return longest


class Transitions(_Dataset):
    """A row for each step, under the file's names, with its next observation and how it ended."""

    def __init__(self, episodes: Episodes) -> None:
        self._steps, roles = Steps(episodes), episodes.roles
        episodes.report(with_flags=roles.keys is None)
        self._names = dict(roles.names)  # for each value that is kept
        if roles.keys is None:
            self._names = {"terminated": "terminated", "truncated": "truncated"} | self._names
            self._names["next_obs"] = f"next_{roles.names['obs']}"
        self._names = {r: self._names[r] for r in self._steps.fields if r in self._names}
        report = roles.columns.report
        fields = {name: self._steps.fields[role] for role, name in self._names.items()}
        fields |= with_free_names(self._steps.extra_fields, fields, report)
        self._lay_out(report, self._steps.counts, lambda rows: RingLayout(Schema(fields), rows))

    def read(self, block: int) -> Block:
        values, extras, _ = self._steps.read(block)
        arrays = flatten_tree((*(values[role] for role in self._names), extras))
        return Block(list(arrays), {"id": self.ids(block)})


class StepRows(_Dataset):
    """The rows of a ring of episodes: one for each step, and one that opens each episode."""

    def __init__(self, episodes: Episodes) -> None:
        self._steps = steps = Steps(episodes)
        episodes.report(with_flags=True)
        report, fields = episodes.roles.columns.report, steps.fields
        if "reward" not in fields:
            report.remark("it has no rewards, so they are 0")
        shape = fields["reward"].shape if "reward" in fields else ()
        reward = Field(() if shape == (1,) else shape)
        extras = with_free_names(steps.extra_fields, {*fields, *RESERVED_IN_EPISODES}, report)

        def layout(rows: int) -> StepLayout:
            schema = episode_schema(fields["obs"], fields["action"], extras, reward)
            return StepLayout(schema, rows, frame_stack=1)

        self._lay_out(report, steps.counts + steps.openings, layout)

    def read(self, block: int) -> Block:
        values, extras, index = self._steps.read(block)
        step = np.arange(len(index)).repeat(1 + (index == 0))  # that each row is made from
        opens = np.append(step[1:] == step[:-1], False)[: len(step)]

        def frames(obs: Array, next_obs: Array) -> Array:
            rows = next_obs[step].astype(np.result_type(obs, next_obs), copy=False)
            rows[opens] = obs[step[opens]]
            return rows

        reward = values.get("reward", np.zeros(len(index), np.float32))
        outcome = values["action"], reward, values["terminated"], values["truncated"], extras
        others = [array[step] for array in flatten_tree(outcome)]
        for array in others:
            array[opens] = 0
        arrays = [*flatten_tree(map_tree(frames, values["obs"], values["next_obs"])), *others]
        ids, index = self.ids(block), np.where(opens, -1, index[step])
        notes = {"id": ids, "writer": 0 * ids, "previous": ids - 1, "index": index, "last": ids < 0}
        return Block(arrays, notes)
