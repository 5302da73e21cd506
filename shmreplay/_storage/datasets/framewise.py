"""Datasets in which every row is a step, and an episode's last leads to its own observation."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ..._arguments import brief
from ..._values.nesting import flatten_tree, map_tree
from ..._values.types import Array
from .columns import Columns, Tree
from .names import LISTS, NAMES, SETTINGS, Keys
from .part import Part
from .report import Answer
from .roles import Roles, with_free_names

# From the columns that `keys=` does not name to the roles that their writer means them for.
Conventions = Callable[[Columns, list[str]], dict[str, Tree]]
_SETTLED = {"rows": "steps", "episodes": "one", "time_axis": "none"}
_OPTIONAL = ("reward", "terminated")


def as_steps(conventions: Conventions, roles: Roles, episodes: bool) -> Roles:
    """Names every column's role, and gives each episode one more observation."""
    columns, keys, named = roles.columns, roles.keys, dict(roles.named)
    if not episodes:
        return roles
    if keys.reads_all:
        meant = conventions(columns, _unnamed(columns, named))
        named |= {r: tree for r, tree in meant.items() if tree and r not in keys.given}
        extras = {name: name for name in columns.readable(_unnamed(columns, named))}
        named |= with_free_names(extras, {*named, *NAMES, *SETTINGS, *LISTS}, columns.report)
    for name in flatten_tree(named.get("obs", ())):
        if problem := columns.entries[name].problem:
            rest = columns.tree(columns.readable(flatten_tree(named["obs"])))
            raise columns.report.refusal(
                f"{brief(name)} is a part of 'obs', but is {problem}",
                *[Answer("'obs' can do without it", {"obs": rest})] * bool(rest),
            )
    if not {"obs", "action"} <= named.keys():
        return Roles(columns, Keys({**keys.settings, **named, "others": "skip"}))
    others = set(flatten_tree({role: tree for role, tree in named.items() if role != "obs"}))
    aliases = {n: f"{n}, as observed" if n in others else n for n in flatten_tree(named["obs"])}
    named["obs"] = map_tree(aliases.__getitem__, named["obs"])
    absent = {role: "none" for role in _OPTIONAL if role not in named and "done" not in named}
    parts = [_with_last_again(part, aliases) for part in columns.parts]
    stated = {**_SETTLED, **absent, **keys.settings, **named, "others": "skip"}
    return Roles(Columns(parts, columns.report), Keys(stated))


def _unnamed(columns: Columns, named: dict[str, Tree]) -> list[str]:
    used = set(flatten_tree(named))
    return [name for name in columns.entries if name not in used]


def _with_last_again(part: Part, aliases: dict[str, str]) -> Part:
    """`aliases` has the name under which each of the observation's columns is so lengthened."""
    sources = {alias: name for name, alias in aliases.items()}

    def read(name: str, start: int, stop: int) -> Array:
        if name not in sources:
            return part.read(name, start, stop)
        rows = part.entries[name := sources[name]].rows
        found = part.read(name, min(start, rows - 1), stop)
        return np.concatenate([found, found[-1:]]) if start < rows < stop else found

    entries = dict(part.entries)
    for alias, name in sources.items():
        rows, *shape = part.entries[name].shape
        entries[alias] = part.entries[name]._replace(shape=(rows + 1, *shape))
    return dataclasses.replace(part, entries=entries, read=read)
