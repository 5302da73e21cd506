"""A dataset as a `RowFile`: a plain table, its episodes' steps as rows, or those episodes."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arguments import brief
from .._ring.layout import RingLayout
from .._ring.steps import RESERVED_IN_EPISODES, StepLayout, episode_schema
from .._storage.blocks import Block
from .._storage.formats import RowFile
from .._values.field import Field
from .._values.frames import Stack, require_stacks
from .._values.nesting import Path, flatten_tree, map_tree
from .._values.ragged import is_text
from .._values.schema import Schema, label
from .._values.types import Array
from .arrays import NO_ROWS, NOT_NUMBERS
from .choice import Choice
from .columns import is_metadata
from .names import ENDINGS, VALUES
from .report import Answer, Report
from .roles import Roles, with_free_names
from .steps import Steps
from .survey import candidates
from .survey.episodes import Episodes
from .survey.survey import Survey


class _Dataset(RowFile):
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
        named = list(flatten_tree(roles.named))
        if roles.convention and "obs" in roles:
            _require_observations(roles)
        others = [n for n in _equally_long(roles) if n not in named] if roles.keys.reads_all else []
        columns.require_length(named, like=(others or named)[0])
        tree = with_free_names(columns.tree(others), roles.named, columns.report) | roles.named
        self._names = list(flatten_tree(tree))
        columns.require_rows(self._names)
        self._blocks = list(columns.blocks(self._names, columns.lengths(self._names[0])))
        fields = map_tree(columns.field, with_free_names(tree, (), columns.report))
        counts = [stop - start for _, start, stop in self._blocks]
        self._lay_out(columns.report, counts, lambda rows: RingLayout(Schema(fields), rows))

    def read(self, block: int) -> Block:
        part, start, stop = self._blocks[block]
        arrays = [self._columns.read(part, name, start, stop) for name in self._names]
        return Block(arrays, {"id": self.ids(block)})


def _require_observations(roles: Roles) -> None:
    """A camera that cannot be read is not left out unasked."""
    columns = roles.columns
    for name in roles.columns_of("obs"):
        if (problem := columns.entries[name].problem) not in (None, NOT_NUMBERS):
            rest = columns.tree(columns.readable(columns.entries)) | {"others": "skip"}
            raise columns.report.refusal(
                f"{brief(name)} is {problem}", Answer("only the other arrays are wanted", rest)
            )


def _equally_long(roles: Roles) -> list[str]:
    """The columns that make the table. Only one that plainly has other rows is left out."""
    columns = roles.columns
    columns.report.leave_out(filter(is_metadata, columns.entries), NO_ROWS)
    names = columns.readable(name for name in columns.entries if not is_metadata(name))
    if not names:
        raise columns.report.refusal("it holds no arrays of numbers")
    totals = {name: sum(columns.lengths(name)) for name in names}
    needed = [n for n in roles.columns_of("action", *VALUES, *ENDINGS) if n in names]
    like = needed[0] if needed else max(names, key=totals.__getitem__)
    lengths = columns.lengths(like)
    kept = [name for name in names if columns.surplus(name, lengths) == 0]
    only = columns.tree(kept) | {"others": "skip"}
    answers = [Answer(f"only the arrays as long as {like!r} are wanted", only)]
    if "obs" not in roles:  # which may be one of those that are longer
        needed += [name for name in names if totals[name] > totals[like]]
        answers += candidates.for_values(roles, "obs") if "action" in roles else []
    if not needed and 2 * len(kept) <= len(names):
        needed = [name for name in names if 2 * totals[name] > totals[like]]
    columns.require_length(needed, like, answers=answers)
    columns.report.leave_out([n for n in names if n not in kept], NO_ROWS)
    return kept


class TransitionRows(_Dataset):
    """A row for each step, under the file's names, with its next observation and how it ended."""

    def __init__(self, survey: Survey) -> None:
        roles = survey.roles
        self._names = dict(roles.names)  # for each value that is kept
        if roles.keys.reads_all or "done" in roles:
            self._names = {"terminated": "terminated", "truncated": "truncated"} | self._names
        if roles.keys.reads_all:
            self._names["next_obs"] = f"next_{roles.names['obs']}"
        self._steps = Steps(Episodes(survey, {"terminated"} & self._names.keys()))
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
    """The rows of a ring of episodes: one for each step, and those that open each episode."""

    def __init__(self, survey: Survey, by_place: Choice | None) -> None:
        episodes = Episodes(survey, {"reward", "terminated"})
        if by_place:
            episodes.keep_only(by_place)
        self._steps = steps = Steps(episodes)
        report, fields = survey.report, steps.fields
        if "reward" not in fields and "reward" not in survey.settings:
            report.remark("it has no rewards, so they are 0")
        shape = fields["reward"].shape if "reward" in fields else ()
        reward = Field(() if shape == (1,) else shape)
        extras = with_free_names(steps.extra_fields, {*fields, *RESERVED_IN_EPISODES}, report)

        def layout(rows: int) -> StepLayout:
            schema = episode_schema(fields["obs"], fields["action"], extras, reward)
            return StepLayout(schema, rows, frame_stack=1)

        self._report = report
        self._lay_out(report, steps.counts + steps.openings, layout)

    def take_as_stacks(self, frame_stack: Any) -> None:
        stacked = self.layout.changed(frame_stack=frame_stack)
        counts = self._steps.counts + stacked.frame_stack * self._steps.openings
        self._lay_out(self._report, counts, lambda rows: stacked.changed(capacity=rows))

    def read(self, block: int) -> Block:
        values, extras, index = self._steps.read(block)
        depth, columns = self.layout.frame_stack, self.layout.columns
        step = np.arange(len(index)).repeat(1 + depth * (index == 0))  # that each row is made from
        rows_left = np.searchsorted(step, step, "right") - 1 - np.arange(len(step))  # of that step
        opens = rows_left > 0

        def frames(path: Path, obs: Array, next_obs: Array) -> Array:
            before = obs[step[opens]]
            if stack := columns[path].stack:
                self._require_stacks(path, stack, obs, next_obs, values)
                oldest_first = np.maximum(stack.frames - rows_left[opens], 0)
                before = stack.split(before)[np.arange(len(before)), oldest_first]
                next_obs = stack.split(next_obs)[:, -1]
            rows = next_obs[step].astype(np.result_type(obs, next_obs), copy=False)
            rows[opens] = before
            return rows

        reward = values.get("reward", np.zeros(len(index), np.float32))
        outcome = values["action"], reward, values["terminated"], values["truncated"], extras
        others = [array[step] for array in flatten_tree(outcome)]
        for array in itertools.filterfalse(is_text, others):
            array[opens] = 0
        seen = map(frames, columns, flatten_tree(values["obs"]), flatten_tree(values["next_obs"]))
        arrays = [*seen, *others]
        ids, index = self.ids(block), np.where(opens, -1, index[step])
        notes = {"id": ids, "writer": 0 * ids, "previous": ids - 1, "index": index, "last": ids < 0}
        return Block(arrays, notes)

    def _require_stacks(
        self, path: Path, stack: Stack, obs: Array, next_obs: Array, values: dict[str, Any]
    ) -> None:
        """A last step may lead to its own observation."""
        if obs.dtype.hasobject:
            raise ValueError(
                f"{self.what}: {label(path)} has single images, and no stacks of frames; leave it "
                "out of frame_stack, and sample it with offsets="
            )
        stands_still = (obs == next_obs).all(axis=tuple(range(1, obs.ndim)))
        moved = ~((values["terminated"] | values["truncated"]) & stands_still)
        try:
            require_stacks({path: stack}, [obs[moved]], [next_obs[moved]])
        except ValueError as error:
            raise ValueError(f"{self.what}: {error}, and sample those with offsets=") from None
