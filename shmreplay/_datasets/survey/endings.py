"""Which episodes reached a terminal state. The others were cut off, and are truncated."""

import numpy as np

from ..._arguments import brief
from ..._values.types import Array
from ..names import VAGUE
from ..report import Answer
from .alignment import ALIGNMENTS, LATE
from .survey import Survey


def flagged_terminal(survey: Survey, alignment: str, steps: Array) -> Array:
    """For each episode, by the indicator that says most. `steps` has their lengths."""
    flags, lasts = survey.flags, np.flatnonzero(survey.ends)
    if survey.has("terminated"):
        terminated = flags["terminated"][lasts] & (not survey.is_ogbench)
    elif survey.marks_terminals:  # a discount lies in the row of its step's reward
        terminated = flags["discount"][lasts - (alignment == "departures")]
    else:
        terminated = (flags["done"] & ~flags["truncated"])[lasts]
    limit = survey.settings.get("time_limit", "none")
    return np.asarray(terminated & (steps < float({"none": "inf", "all": "0"}.get(limit, limit))))


def require_terminal(survey: Survey, alignment: str, steps: Array, terminated: Array) -> None:
    """Refuses if what passes for a terminal state may as well be a time limit."""
    if "time_limit" in survey.settings or not terminated.any():
        return
    name = survey.indicators.get("terminated")
    is_vague = name in VAGUE and not ("terminated" in survey.roles.named or survey.has("done"))
    if is_vague and _seems_done(survey, alignment, terminated):
        raise survey.report.refusal(
            f"{brief(name)} seems to be set at time limits too",
            Answer("it marks terminal states only", {"terminated": name}),
            Answer("it marks endings of both kinds", {"done": name, "terminated": "none"}),
        )
    longest = int(steps[terminated].max())
    if (
        survey.marks_terminals
        or survey.has("truncated")
        or _spares_limits(survey, steps >= longest)
    ):
        return
    if len(steps) > 1 and (steps >= longest).sum() == 1:  # a limit would make several as long
        survey.report.remark(
            f"each {brief(survey.indicators['done'])} is a terminal state, since no two episodes "
            "share the greatest length"
        )
        return
    answers = [
        Answer("each of those endings is terminal", {"time_limit": "none"}),
        Answer(f"the time limit is {longest:,} steps", {"time_limit": str(longest)}),
    ]
    if steps[terminated].min() < longest:
        answers.append(Answer("none of those endings is terminal", {"time_limit": "all"}))
    is_unfinished = not survey.flagged[survey.closes_part].all()
    if is_unfinished and not ("rows" in survey.settings or "next_obs" in survey.values):
        answers.append(Answer(ALIGNMENTS["late_flags"], {"rows": "late_flags"}))
    raise survey.report.refusal(
        f"{brief(survey.indicators['done'])} ends episodes, but nothing tells terminal states from "
        "time limits",
        *answers,
    )


def _seems_done(survey: Survey, alignment: str, terminated: Array) -> bool:
    """Whether the other indicators, or the episodes' lengths, speak against terminal states."""
    if survey.has("discount") and alignment not in LATE:
        masks = survey.numbers(survey.indicators["discount"])
        if np.isin(masks, (0, 1)).all() and masks[survey.ends][terminated].any():
            return True
    if survey.has("truncated"):
        truncated = survey.flags["truncated"][survey.ends]
        return bool(truncated.sum() > 1 and terminated[truncated].all())
    return survey.is_periodic(survey.flags["terminated"])


def _spares_limits(survey: Survey, is_long: Array) -> bool:
    """Whether `done` is not set at time limits.

    That shows if an episode goes on after a `done`, or if a longest episode ends without one.
    """
    if (survey.flagged & ~survey.ends).any():
        return True
    follows_flag = np.roll(survey.flagged, 1) & ~survey.opens_part
    is_whole = follows_flag[survey.opens] & ~survey.closes_part[survey.ends]
    is_whole |= survey.in_episode[survey.ends]
    is_cut_up = survey.settings.get("episodes") == "marked"
    return bool((is_long & is_whole & ~survey.flagged[survey.ends]).any() and not is_cut_up)
