"""Rows that only fill an array up: a buffer's unused slots, and the entries for a reset."""

import numpy as np

from ..columns import is_blank
from ..names import ENDINGS, VALUES
from ..part import Part
from ..report import Answer
from ..roles import Roles


def without_reset_rows(roles: Roles, action: str) -> Roles:
    """Where outcomes are as many as the observations, and one more than the actions."""
    columns, lengths = roles.columns, roles.columns.lengths(action)
    if not _having(roles, roles.columns_of("obs"), lengths, surplus=1):
        return roles
    outcomes = _having(roles, roles.columns_of("reward", *ENDINGS, "last"), lengths, surplus=1)
    late = [n for n in outcomes if all(is_blank(p.read(n, 0, 1)).all() for p in columns.parts)]
    late += _having(roles, roles.columns_of("discount"), lengths, surplus=1)

    def shifted(part: Part) -> Part:
        return part.taking(
            {n: range(n in late, e.rows) for n, e in part.entries.items() if e.shape}
        )

    return roles.over(list(map(shifted, columns.parts))) if late else roles


def without_padding(roles: Roles, action: str) -> Roles:
    """A buffer that was saved before it was full ends in zeros, and so do padded episodes."""
    columns, lengths = roles.columns, roles.columns.lengths(action)
    others = roles.columns_of(*VALUES) if "obs" in roles else list(columns.entries)
    smallest_first = dict.fromkeys([*roles.columns_of("reward"), action, *others])
    values = _having(roles, list(smallest_first), lengths)
    flags = _having(roles, roles.columns_of(*ENDINGS, "last"), lengths)
    if len(values) < 2 or roles.settings.get("zeros") == "steps":
        return roles
    columns.require_rows(values)
    # In a small grid world, one real step may well be all zeros.
    least = 2 if all(map(columns.is_one_number_a_row, values)) else 1

    def ends_in_zeros(part: Part, rows: int) -> bool:
        """Unless its episode is flagged to end just there."""
        lasts = (is_blank(part.read(name, max(0, rows - 2), rows)).tolist() for name in flags)
        return not any(last in ([True, False], [False]) for last in lasts) and all(
            is_blank(part.read(name, max(0, rows - least), rows)).all() for name in values
        )

    padded = list(map(ends_in_zeros, columns.parts, lengths))
    if not any(padded) or (blank := columns.blank_rows(values, lengths)).all():
        return roles
    filled = [
        int(np.flatnonzero(~rows).max(initial=-1)) + 1 if is_padded else len(rows)
        for rows, is_padded in zip(np.split(blank, np.cumsum(lengths)[:-1]), padded, strict=True)
    ]
    if "zeros" not in roles.settings:
        raise columns.report.refusal(
            f"it ends in zeros, so {sum(lengths) - sum(filled):,} rows may be unfilled slots",
            Answer("those rows are padding", {"zeros": "padding"}),
            Answer("those rows are real", {"zeros": "steps"}),
        )
    parts = zip(columns.parts, lengths, filled, strict=True)
    return roles.over([part.shortened(rows, to) for part, rows, to in parts if to])


def _having(roles: Roles, names: list[str], lengths: list[int], surplus: int = 0) -> list[str]:
    usable = (name for name in names if not roles.columns.entries[name].problem)
    return [name for name in usable if roles.columns.surplus(name, lengths) == surplus]
