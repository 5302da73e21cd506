"""`Survey`: what a dataset's indicators say at each row. Rows count through all the parts."""

import functools

import numpy as np

from ..._arguments import brief
from ..._values.nesting import flatten_tree, with_paths
from ..._values.types import Array
from ..columns import Tree
from ..names import DIVIDERS, ENDINGS, NAMES, VALUES
from ..report import Answer
from ..roles import Roles
from .env_axis import TIME_AXES


class Survey:
    """`values` has a tree of columns for obs, action, and if the file has them reward and next_obs.
    `indicators` has a column for each other role. Of the arrays with a flag a row, `flagged` has
    the endings that the file flags, `divided` those that a divider shows, and `jumps` those that
    the next observations show. `ends` and `opens` have each episode's last and first row.
    """

    def __init__(self, roles: Roles) -> None:
        self.roles, self.columns, self.report = roles, roles.columns, roles.columns.report
        self.settings = roles.settings
        self.values: dict[str, Tree] = {role: roles.tree(role) for role in VALUES if role in roles}
        self.lengths = self.columns.lengths(self.of("action")[0])
        self.has_surplus = self.columns.surplus(self.of("obs")[0], self.lengths) == 1
        if self.values.get("next_obs") == self.values["obs"]:
            del self.values["next_obs"]
        self.has_next = self.has_surplus or "next_obs" in self.values
        self.indicators = {
            r: m for r in NAMES if r in roles and r not in VALUES and (m := self._indicator(r))
        }
        self._require_lengths()
        self.closes_part = self._at_ends(np.ones(len(self.lengths), bool))
        self.opens_part = np.roll(self.closes_part, 1)
        self.flags = {role: self._flags(role) for role in (*ENDINGS, *DIVIDERS, "discount")}
        self.marks_terminals = self.has("terminated") or bool(self.flags["discount"].any())
        self.jumps = self._jumps()
        self.flagged = self._flagged()
        flags, stated = self.flags, self.settings.get("episodes")
        self.divided = np.roll(flags["first"] | flags["step_index"] | flags["episode"], -1)
        self.divided &= ~self.closes_part
        whole = [stated == "one" if stated else part.is_episode for part in self.columns.parts]
        self.in_episode = np.repeat(whole, self.lengths)  # whether the row's part is one episode
        self.ends = self.closes_part | self.divided | self.jumps | self.flagged & ~self.in_episode
        self.opens = np.roll(self.ends, 1)

    def of(self, *roles: str) -> list[str]:
        return [name for r in roles if r in self.values for name in flatten_tree(self.values[r])]

    def has(self, *roles: str) -> bool:
        return any(role in self.indicators for role in roles)

    def numbers(self, name: str) -> Array:
        """Of a column with one number a row. One for a whole part lies on its last row, and of
        one more than the rows, the first is the reset's.
        """
        read, parts = self.columns.read, self.columns.parts
        if not self.columns.entries[name].shape:
            return self._at_ends(np.concatenate([read(part, name, 0, 1) for part in parts]))
        skip = self.columns.surplus(name, self.lengths) or 0
        blocks = self.columns.blocks([name], self.lengths)
        found = (
            read(part, name, start + skip, stop + skip).ravel() for part, start, stop in blocks
        )
        return np.concatenate([np.empty(0, bool), *found])

    def is_periodic(self, flags: Array) -> bool:
        """Whether these end each of several episodes, and those are equally long."""
        lengths = np.diff(np.flatnonzero(self.ends), prepend=-1)
        return bool(len(lengths) > 1 and flags[self.ends].all() and not np.ptp(lengths))

    @functools.cached_property
    def is_ogbench(self) -> bool:
        """Its `terminals` lie on the last observations of episodes that a time limit ends."""
        is_bare = self.indicators == {"terminated": "terminals"} and "reward" not in self.values
        is_stated = "terminated" in self.roles.named or "time_limit" in self.settings
        is_flat = not (self.has_next or self.columns.has_parts)
        return is_bare and is_flat and not is_stated and self.is_periodic(self.flagged)

    @functools.cached_property
    def no_action(self) -> Array:
        return self.columns.blank_rows(self.of("action"), self.lengths)

    @functools.cached_property
    def no_reward(self) -> Array:
        return self.columns.blank_rows(self.of("reward"), self.lengths)

    def is_idle(self, rows: Array) -> bool:
        """Whether all of these rows have no action and no reward, while others have an action."""
        return bool((self.no_action & self.no_reward)[rows].all() and not self.no_action.all())

    def _at_ends(self, values: Array) -> Array:
        """Zeros, with each part's value on its last row."""
        lengths, found = np.array(self.lengths), np.zeros(sum(self.lengths), values.dtype)
        found[lengths.cumsum()[lengths > 0] - 1] = values[lengths > 0]
        return found

    def _indicator(self, role: str) -> str | None:
        """The column of a role that has one number a row, or one for the episode."""
        columns, (name, *others) = self.columns, self.roles.columns_of(role)
        columns.require_numbers([name])
        shape = columns.entries[name].shape
        if others or (shape and not columns.is_one_number_a_row(name)):
            raise self.report.refusal(
                f"expected one flag a row for {role!r}, but {brief(name)} has shape {shape}",
                *TIME_AXES * ("time_axis" not in self.settings),
            )
        if role in ENDINGS and not shape:
            return name
        if role in ENDINGS or role in self.roles.named:
            columns.require_length([name], self.of("action")[0])
        return name if columns.surplus(name, self.lengths) == 0 else None

    def _require_lengths(self) -> None:
        like, columns = self.of("action")[0], self.columns
        if not isinstance(self.values.get("reward", ""), str):
            raise self.report.refusal("expected the rewards in one array, not in a group")
        columns.require_numbers(self.of("reward"))
        columns.require_rows(self.of(*VALUES))
        columns.require_length(self.of("obs"), like, self.has_surplus)
        columns.require_length(self.of("action", "reward", "next_obs"), like)

    def _flags(self, role: str) -> Array:
        if role not in self.indicators:
            return np.zeros_like(self.closes_part)
        numbers = self.numbers(self.indicators[role])
        if role == "episode":
            return _differ(numbers, np.roll(numbers, 1))
        flags: Array = np.nan_to_num(numbers) != 0
        if role in ("discount", "step_index"):
            flags = numbers == 0
        if role in (*ENDINGS, "discount") and self.settings.get("rows") == "late_flags":
            flags = np.roll(flags, -1) & ~self.closes_part
        return flags

    def _flagged(self) -> Array:
        """The rows that are flagged as an ending."""
        flagged: Array = np.logical_or.reduce([self.flags[role] for role in (*ENDINGS, "last")])
        if self.has("discount") and not self.has("terminated", "done", "last", "step_index"):
            zeros = self.flags["discount"]
            are_dummies = zeros[self.opens_part].all() and self.is_idle(self.opens_part)
            flagged |= zeros & ~self.opens_part if are_dummies else zeros
        return flagged

    def _jumps(self) -> Array:
        """The rows whose next observation is not the following row's observation."""
        if "next_obs" not in self.values:
            return np.zeros_like(self.closes_part)
        now, then = (dict(with_paths(self.values[role])) for role in ("obs", "next_obs"))
        entries, found = self.columns.entries, [np.empty(0, bool)]
        if now.keys() != then.keys() or any(
            entries[now[path]].shape[1:] != entries[then[path]].shape[1:] for path in now
        ):
            raise self.report.refusal(
                "expected next observations shaped like observations",
                Answer("they may be left out", {"next_obs": "none"}),
            )
        for part, start, stop in self.columns.blocks(self.of("obs", "next_obs"), self.lengths):
            found.append(jumps := np.zeros(stop - start, bool))
            for path in now:
                obs = self.columns.read(part, now[path], start + 1, stop + 1)
                next_obs = self.columns.read(part, then[path], start, start + len(obs))
                if obs.dtype.kind == next_obs.dtype.kind == "f":  # as they will be stored
                    with np.errstate(over="ignore"):
                        next_obs = next_obs.astype(obs.dtype, copy=False)
                jumps[: len(obs)] |= _differ(obs, next_obs)
        return np.asarray(np.concatenate(found) & ~self.closes_part)


def _differ(ours: Array, theirs: Array) -> Array:
    """For each row. NaN equals NaN."""
    differ: Array = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    return np.asarray(differ.any(axis=tuple(range(1, differ.ndim))))
