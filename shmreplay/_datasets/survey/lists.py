"""Episodes that are given by a list of their lengths, their starts or their ends."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from ..._arguments import brief
from ..._values.nesting import flatten_tree
from ..columns import Columns
from ..names import LISTS
from ..part import Part
from ..roles import Roles


def list_names(roles: Roles, role: str) -> list[str]:
    names = flatten_tree(roles.named.get(role, LISTS[role] if roles.keys.reads_all else ()))
    return [name for name in names if name in roles.columns.entries]


def listed_bounds(columns: Columns, lengths: list[int], role: str, name: str) -> list[list[int]]:
    """For each part, its episodes' first rows and then its length. Empty unless the list fits."""
    if (entry := columns.entries[name]).problem or entry.is_text or len(entry.shape) != 1:
        return []
    found = []
    for part, rows in zip(columns.parts, lengths, strict=True):
        if (count := part.entries[name].rows) >= rows:
            return []
        numbers = columns.read(part, name, 0, count).astype(np.float64)
        if not ((numbers >= 0) & (numbers <= rows) & (numbers == numbers.round())).all():
            return []
        bounds = (numbers.cumsum() if role == "lengths" else numbers).astype(int).tolist()
        if role == "ends" and bounds[-1:] == [rows - 1]:  # the last rows, and not those after
            bounds = [bound + 1 for bound in bounds]
        if role == "starts" and rows not in bounds:
            bounds.append(rows)
        bounds = bounds if bounds[:1] == [0] else [0, *bounds]
        if bounds[-1] != rows or (np.diff(bounds) <= 0).any():
            return []
        found.append(bounds)
    return found


def in_listed_episodes(roles: Roles, action: str, *, only_if_needed: bool) -> Roles:
    """A part for each episode. That is needed if each has one more observation than actions."""
    columns, lengths = roles.columns, roles.columns.lengths(action)
    obs = roles.readable("obs")
    surplus = sum(columns.lengths(obs[0])) - sum(lengths) if obs else 0
    for role, name in [(r, n) for r in LISTS for n in list_names(roles, r)]:
        found = listed_bounds(columns, lengths, role, name)
        if role in roles.named and not found and columns.surplus(name, lengths) != 0:
            raise columns.report.refusal(
                f"keys: expected the {role} of episodes that fill {sum(lengths):,} rows, but "
                f"{brief(name)} does not fit those"
            )
        if not found:
            continue
        # Any rising numbers would pass for starts, unless the first is 0.
        is_sure = role != "starts" or columns.parts[0].read(name, 0, 1).tolist() == [0]
        is_needed = surplus == sum(len(bounds) - 1 for bounds in found)
        if role in roles.named or is_needed or (is_sure and not (surplus or only_if_needed)):
            parts = (_episodes(columns, *each) for each in zip(columns.parts, found, strict=True))
            return roles.over(list(itertools.chain(*parts)), used=role)
    return roles


def _episodes(columns: Columns, part: Part, bounds: list[int]) -> Iterator[Part]:
    """An array may have a row for each step, one more in each episode, or one for each episode."""
    rows, count = bounds[-1], len(bounds) - 1
    lengths = {name: entry.rows for name, entry in part.entries.items()}
    single = [n for n in lengths if lengths[n] == count and columns.is_one_number_a_row(n)]
    for i, (start, stop) in enumerate(itertools.pairwise(bounds)):
        by_length = {rows: range(start, stop), rows + count: range(start + i, stop + i + 1)}
        places = {
            name: by_length[length] for name, length in lengths.items() if length in by_length
        }
        episode = part.taking({**dict.fromkeys(single, i), **places})
        yield dataclasses.replace(
            episode, label=f"{part.label} episode {i}".strip(), is_episode=True
        )
