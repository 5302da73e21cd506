"""`Episodes`: what a dataset's writer meant. Which rows are steps, and how each episode ended.

Writers line their arrays up in one of four ways:

- Transitions, as in D4RL. A row has an observation, the action taken there, and its outcome. An
  episode's last observation is among the next observations, or is missing.
- The same with one more observation than actions, as in Minari.
- Observations, as in RLDS. Flags describe the row's observation, so the last row is no step.
- Arrivals, as in DrQ. A row has an observation, and the action and reward that led to it. The first
  row's are dummies.
"""

import re

import numpy as np

from ..._arguments import brief
from ..._values.nesting import flatten_tree, with_paths
from ..._values.types import Array
from .columns import Tree
from .names import DIVIDERS, ENDINGS, NAMES, PICTURES, VALUES
from .report import some
from .roles import Roles
from .survey import Survey

# An episode: its first row and its number of steps, how it ended, and whether the file has its
# last observation.
SPAN = np.dtype(
    [("row", "i8"), ("steps", "i8"), ("terminated", "?"), ("truncated", "?"), ("closed", "?")]
)
_BOUNDARIES = re.compile(r"(episode|traj|ep)[a-z]*_?(len|end|start|ind|idx|bound|offset)")


class Episodes:
    """`values` has a tree of columns for obs, action, and if the file has them reward and next_obs.
    `marks` has a column for each other role, and `spans` an array of SPAN for each part.

    A step's value lies in the step's own row, or in the next if its role is in `late`.
    """

    def __init__(self, roles: Roles) -> None:
        self.roles, self._columns, self._report = roles, roles.columns, roles.columns.report
        for role in ("obs", "action"):
            if role not in roles:
                raise self._report.refusal(
                    f"episodes need {role!r}: an array or a group named one of {some(NAMES[role])}"
                )
        self.values: dict[str, Tree] = {role: roles.tree(role) for role in VALUES if role in roles}
        self.marks = {r: roles.mark(r) for r in NAMES if r in roles and r not in VALUES}
        self.lengths = self._columns.lengths(self._of("action")[0])
        self.has_surplus = self._columns.surplus(self._of("obs")[0], self.lengths) == 1
        if self.has_surplus and self.values.get("next_obs") == self.values["obs"]:
            del self.values["next_obs"]
        self._require_lengths()
        self._mark_ogbench()
        self._survey = Survey(self._columns, self.marks, self._following(), self._watched())
        self._survey.run(self.lengths)
        self.late: set[str] = set()
        self.has_dummies = self._align()
        self._require_boundaries()
        self._terminal = self._terminal_role()
        self.spans = [self._spans(ends) for ends in self._survey.ends]

    def _of(self, *roles: str) -> list[str]:
        return [name for r in roles if r in self.values for name in flatten_tree(self.values[r])]

    def _has(self, *roles: str) -> bool:
        return any(role in self.marks for role in roles)

    def _name(self, role: str) -> str:
        return brief(self.marks[role])

    @property
    def _has_next(self) -> bool:
        return self.has_surplus or "next_obs" in self.values

    def _require_lengths(self) -> None:
        like, columns = self._of("action")[0], self._columns
        if not isinstance(self.values.get("reward", ""), str):
            raise self._report.refusal("expected the rewards in one array, not in a group")
        columns.require_rows(self._of(*VALUES))
        columns.require_length(self._of("obs"), like, self.has_surplus)
        columns.require_length(self._of("action", "reward", "next_obs"), like)
        for role, name in list(self.marks.items()):
            if role in ENDINGS and not columns.entries[name].shape:
                continue
            if role in ENDINGS or self.roles.keys is not None:
                columns.require_length([name], like)
            elif columns.surplus(name, self.lengths) != 0:
                del self.marks[role]

    def _mark_ogbench(self) -> None:
        """Its files have no rewards, and their `terminals` lie on an episode's last observation."""
        alone = self.marks == {"terminated": "terminals"} and "reward" not in self.values
        if alone and not (self._has_next or self._columns.has_parts or self.roles.keys):
            self.marks = {"last": "terminals"}
            self._report.remark(
                "as in OGBench, 'terminals' was taken to mark each episode's last observation, "
                "and no terminal state; if it does mark those, name it as 'terminated' in keys="
            )

    def _following(self) -> dict[str, str]:
        if "next_obs" not in self.values:
            return {}
        now, then = (dict(with_paths(self.values[role])) for role in ("obs", "next_obs"))
        entries = self._columns.entries
        if now.keys() != then.keys() or any(
            entries[now[path]].shape[1:] != entries[then[path]].shape[1:] for path in now
        ):
            raise self._report.refusal("expected next observations shaped like observations")
        return {now[path]: then[path] for path in now}

    def _watched(self) -> list[str]:
        """The columns that may have dummy rows."""
        possible = (
            self._columns.has_parts or self.roles.flags_observations() or self._has("discount")
        )
        return self._of("action", "reward") if possible and not self._has_next else []

    def _align(self) -> bool:
        """Sets `late`, and returns whether an episode's last row is no step of its own."""
        survey, action, reward = self._survey, self._of("action"), self._of("reward")
        if not survey.watched:
            return False
        opens_idly = survey.starts_with_dummies(action + reward)
        if not self.roles.flags_observations() and (self._has(*ENDINGS) or not reward):
            if opens_idly and reward and len(self._columns.parts) > 1:
                self._report.remark(
                    "each episode's first action and reward are 0, and were taken for a real step; "
                    "if they are dummies, leave the flags out of keys="
                )
            return False
        if opens_idly:
            self.late = {"action", "reward"}
            self._report.remark(
                "each episode's first action and reward are dummies, so a row was taken to hold an "
                "observation and the action, reward and extras that led to it"
            )
        elif not self.roles.flags_observations():
            return False
        else:
            if survey.starts_with_dummies(reward) and not survey.ends_with_dummies(reward):
                self.late = {"reward"}
            self._report.remark(
                "each episode's last row was taken for its last observation, and a row's reward "
                f"for the one that {'led to' if self.late else 'followed'} its observation"
            )
        if survey.counts["midway"] and len(self._columns.parts) > 1:
            raise self._report.refusal(
                f"{self._name('first')} shows that some parts begin in the middle of an episode, "
                "so they are pieces of streams; join each stream's pieces into one file",
                keys_help=False,
            )
        return True

    def _require_boundaries(self) -> None:
        """Of a flat file, where only the arrays can show them."""
        if self._columns.has_parts or self.late:
            return
        if self.roles.keys is None and not (self.marks or self.has_surplus):
            raise self._report.refusal(
                "no array says where episodes end, as 'terminals', 'timeouts' or 'dones' would"
            )
        marks_limits = self._has("truncated", *DIVIDERS) or (
            self._has("done") and self._has("terminated", "discount")
        )
        if marks_limits or "next_obs" in self.values:
            return
        for name in self._columns.entries if self.roles.keys is None else ():
            if _BOUNDARIES.match(name) and self._columns.surplus(name, self.lengths) != 0:
                raise self._report.refusal(
                    f"{brief(name)} may divide its episodes, in a way that is not known; add an "
                    "array with a flag on each episode's last row, and name it 'last' in keys="
                )
        self._report.remark(
            "nothing marks time limits, and there are no next observations, so an episode that "
            "ended without a flag is joined to the next; name such a flag 'truncated' in keys="
        )

    def _terminal_role(self) -> str | None:
        """The mark that says whether an episode ended in a terminal state."""
        if self._has("terminated"):
            if self._has("done"):
                self._report.remark(
                    f"{self._name('done')} only ends episodes, and is not stored; "
                    f"{self._name('terminated')} says which terminated"
                )
            return "terminated"
        has_zero = any(ends["discount"].any() for ends in self._survey.ends)
        if self._has("discount") and (has_zero or not self._has("done")):
            self._report.remark(f"episodes terminated where {self._name('discount')} is 0")
            return "discount"
        if not self._has("done"):
            return None
        if not self._has("truncated"):
            self._report.remark(
                f"each {self._name('done')} was taken for a terminal state, since nothing marks "
                "time limits"
            )
        return "done"

    def _spans(self, ends: Array) -> Array:
        spans = np.zeros(len(ends), SPAN)
        spans["row"][1:] = ends["row"][:-1] + 1
        if self._terminal is not None:
            spans["terminated"] = ends[self._terminal]
        if self._terminal == "done":
            spans["terminated"] &= ~ends["truncated"]
        spans["truncated"] = ends["truncated"] | ~spans["terminated"]
        has_next = np.full(len(ends), "next_obs" in self.values)
        has_next[-1:] |= self.has_surplus
        # A terminal step needs no next observation, so it can do with its own.
        last_is_step = has_next | (spans["terminated"] & (not self.has_dummies))
        spans["steps"] = ends["row"] - spans["row"] + last_is_step
        spans["closed"] = has_next | ~last_is_step
        self._survey.counts["unfinished"] += 0 if self.has_dummies else int((~last_is_step).sum())
        return spans

    def _ends_in_blank_rows(self) -> bool:
        """As the arrays of a replay buffer do, if it was saved before it was full."""
        part, rows = self._columns.parts[-1], self.lengths[-1]

        def blank(start: int, stop: int) -> bool:
            names = self._of("reward", "action", "obs")
            return not any(self._columns.read(part, name, start, stop).any() for name in names)

        return rows > 2 and blank(rows - 2, rows) and not blank(0, 2)

    def report(self, *, with_flags: bool) -> None:
        """What was assumed in making steps of the rows."""
        counts, remark = self._survey.counts, self._report.remark
        if with_flags and self._terminal is None:
            remark("nothing marks terminal states, so all episodes are truncated")
        if self._ends_in_blank_rows():
            remark(
                "its last rows are all zeros, and were taken for steps; if they are a buffer's "
                "unfilled slots, save only the filled ones"
            )
        if self.roles.names["obs"] in PICTURES:
            remark(f"{brief(self.roles.names['obs'])} alone was taken for the observation")
        if counts["unfinished"]:
            remark(
                f"left out the last row of {counts['unfinished']:,} truncated episodes as a step, "
                "since it has no next observation"
            )
        if counts["jumps"]:
            remark(
                f"ended an episode as truncated at {counts['jumps']:,} rows without a flag, whose "
                "next observation is not the following row's observation"
            )
        if counts["flags within"]:
            remark(
                f"passed over {counts['flags within']:,} flags that are set before their "
                "episode's last step"
            )
