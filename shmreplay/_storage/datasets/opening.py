"""From a path, or from parts that some library has read, to the source that suits a buffer."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator

from ..._arguments import brief
from ..._errors import FormatError
from ..formats import RowFile
from . import candidates
from .alignment import find_alignment
from .columns import Columns
from .env_axis import split_env_axis
from .files import Files, is_zarr
from .framewise import Conventions, as_steps
from .lists import in_listed_episodes
from .names import ENDINGS, NAMES, Keys
from .padding import without_padding, without_reset_rows
from .part import Part
from .report import Refusal, Report, some
from .roles import Roles
from .shapes import Splitter
from .sources import StepRows, Table, TransitionRows
from .survey import Survey

_MOST_ADVISED = 12
_MOST_TRIED = 40


@contextlib.contextmanager
def open_dataset(path: str, what: str, keys: Keys | None, *, episodes: bool) -> Iterator[RowFile]:
    report = Report(what)
    with contextlib.ExitStack() as stack:
        if recorded := _frame_by_frame(path, report, stack):
            parts, conventions = recorded
            cut = functools.partial(as_steps, conventions)
            yield source_of(lambda *_: parts, keys, report, episodes=episodes, cut=cut)
            return
        files = stack.enter_context(contextlib.closing(Files(report)))

        def split(keys: Keys, report: Report) -> list[Part]:
            return Splitter(files, keys, report, prefers_fields=not episodes).parts(path)

        yield source_of(split, keys, report, episodes=episodes)


def _frame_by_frame(
    path: str, report: Report, stack: contextlib.ExitStack
) -> tuple[list[Part], Conventions] | None:
    """A LeRobot or Zarr dataset's episodes. They can be read until `stack` closes."""
    if os.path.isfile(os.path.join(path, "meta", "info.json")):
        with _needing("lerobot", report):
            from . import lerobot

        return stack.enter_context(lerobot.LeRobot(path, report)).parts(), lerobot.conventions
    if is_zarr(path):
        with _needing("zarr", report):
            from . import zarr_store

        return zarr_store.parts_in(path, report, stack), zarr_store.conventions
    return None


@contextlib.contextmanager
def _needing(extra: str, report: Report) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{report.what} needs {error.name}: pip install 'shmreplay[{extra}]'", name=error.name
        ) from None


def source_of(
    split: Callable[[Keys, Report], list[Part]],
    keys: Keys | None,
    report: Report,
    *,
    episodes: bool,
    cut: Callable[[Roles, bool], Roles] | None = None,
) -> RowFile:
    def attempt(keys: Keys, report: Report) -> RowFile:
        columns = Columns(split(keys, report), report)
        report.show(brief(columns.parts[0].label) if columns.has_parts else "It", columns.entries)
        roles = (cut or _cut)(Roles(columns, keys), episodes)
        source = StepRows(_survey(roles)) if episodes else _rows(roles)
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

    keys = keys or Keys({})
    try:
        return attempt(keys, report)
    except Refusal as refusal:
        lines = list(itertools.islice(advice(keys, refusal, ()), _MOST_ADVISED))
        if refusal.answers:
            lines.append(f"{'Otherwise' if lines else 'To load it'}, see keys= in docs/datasets.md")
        raise FormatError("\n".join([str(refusal), *lines])) from None


def _cut(roles: Roles, episodes: bool) -> Roles:
    in_episodes = functools.partial(in_listed_episodes, only_if_needed=not episodes)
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
    if not (obs and action):
        return Table(roles)
    endings = roles.columns_of(*ENDINGS)
    if (
        columns.surplus(obs[0], columns.lengths(action[0])) == 1
        or not all(columns.entries[name].shape for name in endings)
        or roles.keys.settings.get("rows", "steps") != "steps"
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
