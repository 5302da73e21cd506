"""From a path, or from parts that some library has read, to the source that suits a buffer."""

import contextlib
from collections.abc import Iterator

from ..formats import Source
from .columns import Columns
from .episodes import Episodes
from .files import Files
from .names import ENDINGS, Keys
from .part import Part
from .report import Report
from .roles import Roles
from .shapes import Splitter
from .sources import StepRows, Table, Transitions


@contextlib.contextmanager
def open_dataset(path: str, what: str, keys: Keys | None, *, episodes: bool) -> Iterator[Source]:
    report = Report(what)
    with contextlib.closing(Files(report)) as files:
        parts = Splitter(files, keys, report, prefers_fields=not episodes).parts(path)
        yield source_of(parts, keys, report, episodes=episodes)


def source_of(parts: list[Part], keys: Keys | None, report: Report, *, episodes: bool) -> Source:
    roles = Roles.find(Columns(parts, report), keys)
    source = StepRows(Episodes(roles)) if episodes else _rows(roles)
    source.warning = report.warning()
    return source


def _rows(roles: Roles) -> Source:
    """As they are, unless a row of the file is not a whole step."""
    columns = roles.columns
    obs, action = (
        [name for name in roles.columns_of(role) if not columns.entries[name].problem]
        for role in ("obs", "action")
    )
    if not (obs and action):
        return Table(roles)
    one_more = columns.surplus(obs[0], columns.lengths(action[0])) == 1
    endings = roles.columns_of(*ENDINGS)
    if one_more or not all(columns.entries[name].shape for name in endings):
        return Transitions(Episodes(roles))
    may_have_dummies = roles.flags_observations() or ("reward" in roles and not endings)
    if columns.has_parts and may_have_dummies and "next_obs" not in roles:
        remarks = list(columns.report.remarks)
        if (found := Episodes(roles)).has_dummies:
            return Transitions(found)
        columns.report.remarks = remarks  # what it assumed of episodes is not used
    return Table(roles)
