"""From a path, or from parts that some library has read, to the source that suits a buffer."""

import contextlib
import functools
import itertools
from collections.abc import Iterator

from .._arguments import brief
from .._errors import FormatError
from .._storage.formats import RowFile
from .choice import Choice
from .columns import Columns
from .formats.jpegs import with_jpegs
from .formats.listing import Listing, listed
from .names import ENDINGS, NAMES, Keys
from .part import Part
from .report import Refusal, Report, some
from .roles import Roles
from .sources import StepRows, Table, TransitionRows
from .survey import candidates
from .survey.alignment import find_alignment
from .survey.env_axis import split_env_axis
from .survey.lists import in_listed_episodes
from .survey.padding import without_padding, without_reset_rows
from .survey.survey import Survey

_MOST_ADVISED = 12
_MOST_TRIED = 40


@contextlib.contextmanager
def open_dataset(path: str, what: str, choice: Choice, *, as_episodes: bool) -> Iterator[RowFile]:
    report = Report(what)
    with listed(path, report, choice, as_episodes=as_episodes) as listing:
        yield source_of(listing, choice, report, as_episodes=as_episodes)


def source_of(listing: Listing, choice: Choice, report: Report, *, as_episodes: bool) -> RowFile:
    def attempt(keys: Keys, report: Report) -> RowFile:
        parts, by_place = _chosen(listing.parts(keys, report), choice, report)
        columns = Columns(with_jpegs(parts, keys, report), report)
        report.show(brief(columns.parts[0].label) if columns.has_parts else "It", columns.entries)
        roles = _cut(Roles(columns, keys, listing.convention), as_episodes)
        if by_place and not as_episodes:
            raise ValueError(
                f"episodes: {report.what} does not number its episodes; TrajectoryBuffer.load "
                "finds them, and takes their places as numbers"
            )
        source = StepRows(_survey(roles), by_place) if as_episodes else _rows(roles)
        source.warning = report.warning()
        return source

    tries = itertools.count()

    def advice(keys: Keys, refusal: Refusal, conditions: tuple[str, ...]) -> Iterator[str]:
        """Each answer that loads; or, if it leaves more open, with the answers to that."""
        for condition, entries in refusal.answers:
            if next(tries) >= _MOST_TRIED:
                return
            answered, needs = keys.adding(entries), (*conditions, condition)
            try:
                attempt(answered, Report(report.what))
            except Refusal as further:
                yield from advice(answered, further, needs)
            except FormatError:
                continue
            else:
                yield f"If {'; and '.join(needs)}:\n  keys={answered.given!r}"

    keys = choice.keys or Keys({})
    try:
        return attempt(keys, report)
    except Refusal as refusal:
        lines = list(itertools.islice(advice(keys, refusal, ()), _MOST_ADVISED))
        if refusal.answers:
            lines.append(f"{'Otherwise' if lines else 'To load it'}, see keys= in docs/datasets.md")
        raise FormatError("\n".join([str(refusal), *lines])) from None


def _chosen(parts: list[Part], choice: Choice, report: Report) -> tuple[list[Part], Choice | None]:
    """And the choice, if it has yet to be made among the episodes that the survey will find."""
    if choice.episodes is None:
        return parts, None
    numbered = [(part.number, part) for part in parts if part.number is not None]
    if len(numbered) < len(parts):
        return parts, choice
    return choice.among(numbered, report.what), None


def _cut(roles: Roles, as_episodes: bool) -> Roles:
    in_episodes = functools.partial(in_listed_episodes, only_if_needed=not as_episodes)
    for cut in split_env_axis, in_episodes, without_reset_rows, without_padding:
        if actions := roles.readable("action"):  # their rows count the steps
            roles = cut(roles, actions[0])
    return roles


def _survey(roles: Roles) -> Survey:
    for role in ("obs", "action"):
        if role not in roles:
            raise roles.columns.report.refusal(
                f"episodes need {role!r}: an array or a group that keys= names, or one of "
                f"{some(NAMES[role])}",
                *candidates.for_values(roles, role),
            )
    return Survey(roles)


def _rows(roles: Roles) -> RowFile:
    """As they are, unless a row of the file is not a whole step."""
    columns, obs, action = roles.columns, roles.readable("obs"), roles.readable("action")
    if not (obs and action) or (
        roles.settings.get("rows") == "frames" and roles.columns_of("next_obs") != obs
    ):
        return Table(roles)
    endings = roles.columns_of(*ENDINGS)
    if (
        columns.surplus(obs[0], columns.lengths(action[0])) == 1
        or not all(columns.entries[name].shape for name in endings)
        or roles.settings.get("rows", "steps") != "steps"
        or roles.columns_of("next_obs") == obs
    ):
        return TransitionRows(Survey(roles))
    may_have_dummies = (
        roles.flags_observations() or "discount" in roles or ("reward" in roles and not endings)
    )
    if not (columns.has_parts and may_have_dummies) or "next_obs" in roles:
        return Table(roles)
    survey = Survey(roles)
    return Table(roles) if find_alignment(survey) == "steps" else TransitionRows(survey)
