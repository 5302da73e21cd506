"""`Episodes`: which rows are steps, and how each episode ended; or a refusal, if that is open."""

from collections.abc import Collection

import numpy as np

from ..._arguments import brief
from ..._values.types import Array
from ..choice import Choice
from ..names import PICTURES
from ..report import Answer
from . import boundaries, candidates, endings
from .alignment import ALIGNMENTS, LATE, after_endings, find_alignment
from .survey import Survey

# An episode: its number of steps, how it ended, and whether the file has its last observation.
SPAN = np.dtype([("steps", "i8"), ("terminated", "?"), ("truncated", "?"), ("closed", "?")])


class Episodes:
    """`firsts` has each episode's first row, and `spans` its SPAN. A step's value lies in the
    step's own row, or in the next if its role is in `late`.

    `stored` has those of "reward" and "terminated" that the buffer gets even if the file has none.
    """

    def __init__(self, survey: Survey, stored: Collection[str]) -> None:
        self.survey, self.roles = survey, survey.roles
        boundaries.require_time_axis(survey)
        for role, find in (
            ("reward", candidates.for_rewards),
            ("terminated", candidates.for_terminals),
        ):
            if role in stored and role not in survey.settings and (answers := find(survey)):
                raise survey.report.refusal(
                    f"no array has the role {role!r}, but one could",
                    *answers,
                    Answer(f"no array is {role!r}", {role: "none"}),
                )
        boundaries.require_all_ends(survey)
        boundaries.require_order(survey)
        self._alignment = alignment = find_alignment(survey)
        self.late, self.has_dummies = LATE.get(alignment, ()), alignment in LATE
        resets = after_endings(survey) & (alignment == "autoreset")
        self.firsts = np.flatnonzero(survey.opens) + resets[survey.opens]
        self._steps = np.flatnonzero(survey.ends) - self.firsts + (not self.has_dummies)
        terminated = endings.flagged_terminal(survey, alignment, self._steps)
        if "terminated" in stored:
            endings.require_terminal(survey, alignment, self._steps, terminated)
        self.spans = self._spans(terminated, np.roll(resets, -1))
        if len(self.spans) and not (self.spans["steps"] > 0).any():
            raise survey.report.refusal(
                "expected a step, but each episode has only one observation; ReplayBuffer.load "
                "takes a flat file's rows as they are"
            )
        self._remark(stored)

    def keep_only(self, choice: Choice) -> None:
        """For episodes that have no numbers but their places."""
        places = range(len(self.spans))
        kept = choice.among(zip(places, places, strict=True), self.survey.report.what)
        self.spans["steps"][np.setdiff1d(places, kept)] = 0

    def _spans(self, terminated: Array, before_reset: Array) -> Array:
        survey, spans = self.survey, np.zeros(len(terminated), SPAN)
        spans["terminated"] = terminated
        spans["truncated"] = survey.flags["truncated"][survey.ends] | ~terminated
        has_next = (before_reset | survey.closes_part & survey.has_surplus)[survey.ends]
        has_next |= "next_obs" in survey.values
        # A terminal step needs no next observation, so it can do with its own.
        is_lost = ~(has_next | terminated | self.has_dummies) & (self._alignment != "frames")
        spans["steps"] = self._steps - is_lost
        spans["closed"] = has_next | is_lost | self.has_dummies
        return spans

    def _remark(self, stored: Collection[str]) -> None:
        survey, remark = self.survey, self.survey.report.remark
        if "terminated" in stored and "terminated" not in survey.settings:
            if survey.is_ogbench:
                remark("as in OGBench, 'terminals' ends equally long episodes, which are truncated")
            elif not survey.has("terminated", "done", "discount"):
                remark("nothing marks terminal states, so all episodes are truncated")
        if self.has_dummies and "rows" not in survey.settings:
            remark(f"some values are dummies: {ALIGNMENTS[self._alignment]}")
        if self.roles.names["obs"] in PICTURES:
            remark(f"{brief(self.roles.names['obs'])} alone was taken for the observation")
        if count := (self.spans["steps"] < self._steps).sum():
            remark(
                f"left out the last row of {count:,} truncated episodes as a step, since it has no "
                "next observation"
            )
        if count := (survey.jumps & ~survey.flagged & ~survey.divided).sum():
            remark(
                f"ended an episode as truncated at {count:,} rows without a flag, whose next "
                "observation is not the following row's observation"
            )
        if count := (survey.flagged & ~survey.ends).sum():
            remark(f"passed over {count:,} flags that are set before their episode's last step")
