"""The spare arrays that could play a role which a dataset seems to lack, each as an `Answer`."""

import re
from collections.abc import Iterator

import numpy as np

from ..._values.types import Array
from ..names import DIVIDERS, LISTS
from ..report import Answer
from ..roles import Roles
from .lists import listed_bounds
from .survey import Survey

_MOST_OFFERED = 3
_MEANINGS = {
    "obs": "holds the observations",
    "action": "holds the actions",
    "reward": "holds the rewards",
    "next_obs": "holds the next observations",
    "terminated": "marks terminal states",
    "truncated": "marks time limits",
    "done": "marks endings of both kinds",
    "discount": "is 0 at terminal states",
    "first": "marks first rows",
    "episode": "numbers the episodes",
    "step_index": "counts each episode's steps",
    "lengths": "lists the episodes' lengths",
    "starts": "lists where episodes start",
    "ends": "lists where episodes end",
}
# These choose among the candidates for advice. They give no array a role.
_HINTS = {
    "obs": r"(?!.*(next|new|2|tp1)).*(obs|state).*|[osx]",
    "action": r".*(act|control|ctrl).*|acs?|[au]",
    "reward": r".*rew.*|r",
}


def _answer(role: str, name: str) -> Answer:
    return Answer(f"{name!r} {_MEANINGS[role]}", {role: name})


def _is_hinted(role: str, name: str) -> bool:
    return bool(re.fullmatch(_HINTS[role], name, re.IGNORECASE))


def _likeliest(role: str, names: list[str]) -> list[Answer]:
    hinted = [name for name in names if _is_hinted(role, name)]
    return [_answer(role, name) for name in (hinted or names)[:_MOST_OFFERED]]


def for_values(roles: Roles, role: str) -> list[Answer]:
    """For the observations or the actions."""
    columns = roles.columns
    names = [name for name in roles.spare() if columns.entries[name].rows]
    tops = dict.fromkeys(name.partition("/")[0] if columns.nests else name for name in names)
    return _likeliest(role, sorted(tops, key=columns.is_one_number_a_row))


def for_rewards(survey: Survey) -> list[Answer]:
    names = [
        name
        for name in (() if "reward" in survey.values else survey.roles.spare())
        if _is_per_row(survey, name)
        or (_is_hinted("reward", name) and survey.columns.entries[name].shape)
    ]
    return _likeliest("reward", names)


def for_terminals(survey: Survey) -> list[Answer]:
    """Where every episode's end is known, a flag on another row means something else."""
    if survey.marks_terminals or (survey.has("done") and survey.has("truncated")):
        return []
    answers, only_at_ends = [], survey.has("done", *DIVIDERS) or survey.in_episode.all()
    for name, numbers in _spare_numbers(survey):
        flags = _as_flags(numbers)
        if flags is None:
            continue
        is_inverse = flags[survey.opens].mean() > 0.5 and bool(survey.columns.entries[name].shape)
        flags = flags != is_inverse
        elsewhere = (flags & ~survey.ends & ~survey.in_episode).any()
        if only_at_ends and (elsewhere or not flags[survey.ends].any()):
            continue
        if not is_inverse:
            other = "truncated" if survey.has("done") else "done"
            roles = ("terminated",) if survey.has(other) else ("terminated", other)
            answers += [_answer(role, name) for role in roles]
        elif flags.mean() <= 0.5:
            answers.append(_answer("discount", name))
    return answers[: 2 * _MOST_OFFERED]


def for_boundaries(survey: Survey) -> list[Answer]:
    """Those that would end an episode where nothing else does."""
    answers, has_next_obs = [], "next_obs" in survey.values
    for name, numbers in _spare_numbers(survey):
        before, flags = np.roll(numbers, 1), _as_flags(numbers)
        if flags is not None and flags.mean() <= 0.5:
            role, opens = ("first", flags) if flags[0] else ("truncated", np.roll(flags, 1))
        elif has_next_obs or not (numbers == np.round(numbers)).all():
            continue
        elif ((numbers == 0) | (numbers == before + 1) | survey.opens_part).all():
            role, opens = "step_index", numbers == 0
        else:
            role, opens = "episode", numbers != before
            if (numbers < before)[~survey.opens_part].any():
                continue
        if (opens & ~survey.opens).any() and opens.mean() <= 0.5 and not survey.has(role):
            answers.append(_answer(role, name))
    for name in () if has_next_obs else survey.roles.spare():
        roles = [
            role for role in LISTS if listed_bounds(survey.columns, survey.lengths, role, name)
        ]
        answers += [_answer(role, name) for role in roles + ["next_obs"] * _follows(survey, name)]
    return answers[: 2 * _MOST_OFFERED]


def _is_per_row(survey: Survey, name: str) -> bool:
    columns = survey.columns
    fits = columns.is_one_number_a_row(name) and not columns.entries[name].problem
    return fits and columns.surplus(name, survey.lengths) in (0, survey.has_surplus)


def _spare_numbers(survey: Survey) -> Iterator[tuple[str, Array]]:
    """The spare columns that have one number a row, or one for each of several parts."""
    columns = survey.columns
    for name in survey.roles.spare() if survey.ends.any() else ():
        is_single = columns.is_one_number_a_part(name) and not columns.entries[name].problem
        if is_single or _is_per_row(survey, name):
            yield name, survey.numbers(name)


def _as_flags(numbers: Array) -> Array | None:
    flags: Array = numbers == 1
    return flags if (flags | (numbers == 0)).all() and flags.any() and not flags.all() else None


def _follows(survey: Survey, name: str) -> bool:
    """Whether it is like the observations, and begins with the second of them."""
    columns, obs = survey.columns, survey.of("obs")[0]
    if columns.entries[name] != columns.entries[obs]:
        return False
    part = columns.parts[0]
    return np.array_equal(columns.read(part, name, 0, 1), columns.read(part, obs, 1, 2))
