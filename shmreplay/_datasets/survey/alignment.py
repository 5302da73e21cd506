"""Which row holds a step's action and reward. Writers line their arrays up in several ways."""

import numpy as np

from ..._values.types import Array
from ..names import DIVIDERS, ENDINGS
from ..report import Answer, Refusal
from .survey import Survey

ALIGNMENTS = {
    "steps": "a row has an observation, the action taken there, and its outcome",
    "frames": "every row is a step, and an episode's last leads to its own observation",
    "arrivals": "a row has an observation, and the action and reward that led to it",
    "departures": "a row has an observation and the action and reward that followed it, and an "
    "episode's last row is only an observation",
    "reward_on_arrival": "a row has an observation, the reward that led to it, and the action that "
    "followed",
    "autoreset": "the row after an ending is no step, but holds the episode's last observation",
    "late_flags": "an ending's flag lies on the first row of the next episode",
}
# Those that give an episode one row more than steps, and the roles that lie a row after their step.
LATE = {"arrivals": ("action", "reward"), "departures": (), "reward_on_arrival": ("reward",)}


def find_alignment(survey: Survey) -> str:
    """The evidence is where the dummies lie: actions and rewards that are always zero or NaN."""
    if stated := survey.settings.get("rows"):
        if stated in LATE and survey.has_next:
            raise survey.report.refusal(
                f"keys: with 'rows': {stated!r}, expected no next observations, and as many "
                "observations as actions"
            )
        return stated
    if _has_reset_rows(survey):
        raise _open(survey, "the reward after each ending is 0", "autoreset", "steps")
    if survey.has_next or not survey.ends.any():
        return "steps"
    firsts = survey.opens
    if (marked := survey.flags["first"] | survey.flags["step_index"]).any():
        firsts = marked  # a part may begin in the middle of an episode, or end there
    lasts = survey.ends & (survey.flagged | survey.divided)
    lasts = lasts if lasts.any() else survey.ends
    no_reward, on_observations = survey.no_reward, survey.roles.flags_observations()
    ends_idly = survey.no_action[lasts].all() and not survey.no_action.all()
    if survey.is_idle(firsts):
        if _shows_arrivals(survey, firsts) and not (on_observations and ends_idly):
            return "arrivals"
        others = ("departures", "reward_on_arrival") if on_observations else ("steps",)
        raise _open(survey, "each episode's first action and reward are 0", "arrivals", *others)
    early, late = (not no_reward[rows].all() for rows in (firsts, lasts))  # rewards lie there
    if on_observations:
        is_rlds = survey.has(*DIVIDERS) and (no_reward.all() or (early and not late))
        if is_rlds or (ends_idly and (early or no_reward.all())):
            return "departures"
        if ends_idly and late:
            return "reward_on_arrival"
        doubt = "its flags describe observations, and its rewards may lie on either side of those"
        raise _open(survey, doubt, "departures", "reward_on_arrival", "steps")
    if survey.has(*ENDINGS) and (survey.flagged & ~survey.ends).any():
        return "steps"  # the last row is flagged like steps before it
    if ends_idly and not (early and late) and not no_reward.all():
        fitting = ["departures"] * (not late) + ["reward_on_arrival"] * (not early)
        raise _open(survey, "each episode's last action is 0", *fitting, "steps")
    if firsts.sum() > 1 and (no_reward == firsts).all():
        doubt = "each episode's first reward is 0, and no other"
        raise _open(survey, doubt, "arrivals", "reward_on_arrival", "steps")
    return "steps"


def _open(survey: Survey, doubt: str, *alignments: str) -> Refusal:
    return survey.report.refusal(
        f"{doubt}, so it is not known which rows are steps",
        *(Answer(ALIGNMENTS[name], {"rows": name}) for name in alignments),
    )


def _shows_arrivals(survey: Survey, firsts: Array) -> bool:
    """Whether idle first rows cannot be real steps, such as an operator's pause."""
    columns, action = survey.columns, survey.of("action")[0]
    if survey.roles.flags_observations() or survey.flags["discount"][firsts].all():
        return True
    if np.isnan(columns.read(columns.parts[0], action, 0, 1)).any():
        return True
    is_dense = not survey.no_reward[np.roll(firsts, 1)].all()
    return not survey.has(*ENDINGS) and (survey.has("discount") or is_dense)


def after_endings(survey: Survey) -> Array:
    """The rows that follow a flagged ending in the same part."""
    return np.asarray(np.roll(survey.flagged & survey.ends & ~survey.closes_part, 1))


def _has_reset_rows(survey: Survey) -> bool:
    """As Gymnasium's vector environments give them: they ignore the action, and pay nothing."""
    rows = after_endings(survey)
    if not rows.any() or survey.roles.flags_observations() or survey.jumps[np.roll(rows, -1)].any():
        return False
    no_reward = survey.no_reward
    if not no_reward[rows].all() or no_reward.all():
        return False
    by_chance = no_reward[~rows].mean() ** rows.sum() > 0.01 or no_reward[survey.opens_part].all()
    return "next_obs" in survey.values or not by_chance
