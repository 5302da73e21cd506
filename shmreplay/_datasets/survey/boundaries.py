"""Refusing a dataset whose indicators do not settle its time axis, or where its episodes end."""

from ..._arguments import brief
from ..names import VAGUE
from ..report import Answer
from . import candidates
from .env_axis import TIME_AXES
from .survey import Survey

_MARKED = {"episodes": "marked"}


def require_time_axis(survey: Survey) -> None:
    """Flags settle it, unless there is none or each row has one."""
    entries = survey.columns.entries
    widths = {entries[name].shape[1:2] for name in survey.of("obs", "action", "reward")}
    has_room = "reward" in survey.values or len(entries[survey.of("obs")[0]].shape) > 2
    if "time_axis" in survey.settings or not has_room:
        return
    is_shared = min(widths) > (1,) and max(widths)[0] - min(widths)[0] <= 1
    is_named = survey.in_episode.all() and survey.columns.has_parts
    is_open = survey.ends.all() or not (is_named or (survey.flagged | survey.divided).any())
    if is_shared and is_open and survey.ends.any():
        raise survey.report.refusal(
            "its arrays share their first two axes, and either may be time",
            *TIME_AXES,
            Answer("each row is one step", {"time_axis": "none"}),
        )


def require_all_ends(survey: Survey) -> None:
    is_flagged, several = survey.flagged.any(), len(survey.lengths) > 1
    marks_both = survey.has("done") + survey.has("truncated") + survey.marks_terminals > 1
    is_divided = survey.has("last", "first", "episode") or survey.flags["step_index"].any()
    if "episodes" in survey.settings or survey.in_episode.all() or is_divided:
        return
    if marks_both and is_flagged:
        return
    answers = candidates.for_boundaries(survey)
    has_inner = (survey.ends & ~survey.closes_part).any()
    if not answers and (
        (survey.has("done", "truncated") and (is_flagged or marks_both))
        or ("next_obs" in survey.values and (survey.indicators or has_inner or several))
        or (not has_inner and _parts_are_episodes(survey))
        or survey.is_ogbench
    ):
        return
    if not has_inner:
        whole = "each group, file or environment" if several else "it"
        raise survey.report.refusal(
            "no array says where episodes end, as 'terminals' and 'timeouts' would",
            *answers,
            Answer(f"{whole} is one episode", {"episodes": "one"}),
        )
    answers.append(Answer("only the marked rows end episodes", _MARKED))
    if (name := survey.indicators.get("terminated")) in VAGUE and not survey.has("truncated"):
        entries = {"done": name, "terminated": "none"}
        answers.append(Answer(f"{name!r} is set at time limits too", entries))
    raise survey.report.refusal("episodes may also end where no known flag is set", *answers)


def _parts_are_episodes(survey: Survey) -> bool:
    """Whether parts with no ending inside show it: they close as episodes do, or open so."""
    several = len(survey.lengths) > 1
    is_flagged, is_stated = survey.flagged.any(), "terminated" in survey.roles.named
    if is_flagged and (several or is_stated or survey.has_surplus):
        return True
    if several and survey.has_surplus:
        return True
    if survey.has_next or survey.settings.get("rows", "arrivals") != "arrivals":
        return False
    is_alone = several or (survey.no_action & survey.no_reward).sum() == 1
    return bool(is_alone and survey.is_idle(survey.opens_part))


def require_order(survey: Survey) -> None:
    """Each of these shows that a part is not what it seemed."""
    stated, cuts = survey.settings.get("episodes"), survey.ends & ~survey.flagged
    is_allowed = stated == "marked" and survey.has_next
    if 2 * (cuts & ~survey.closes_part).sum() > len(cuts) and not is_allowed:
        raise survey.report.refusal(
            "most rows do not continue the one before, as if they were shuffled, or taken from "
            "several environments in turn; ReplayBuffer.load takes them as they are",
            Answer("episodes may be cut at each such row", _MARKED),
        )
    if stated or "next_obs" in survey.values:
        return
    is_stream = survey.has("first") and survey.roles.flags_observations() and not survey.has_surplus
    if is_stream and len(survey.lengths) > 1 and not survey.flags["first"][survey.opens_part].all():
        raise survey.report.refusal(
            f"{brief(survey.indicators['first'])} shows that some parts begin in the middle of an "
            "episode, so they are pieces of streams",
            Answer("episodes may be cut, and lose a step, where a piece ends", _MARKED),
        )
    is_lifted = (survey.flagged & ~survey.ends)[:-1] & ~survey.flagged[1:]
    if is_lifted.any() and (survey.columns.parts[0].is_file or not survey.has_surplus):
        raise survey.report.refusal(
            "what is named or listed as one episode goes on after a flag that ends it",
            Answer("the flags end episodes", _MARKED),
            Answer("only the flags on the last row count", {"episodes": "one"}),
        )
