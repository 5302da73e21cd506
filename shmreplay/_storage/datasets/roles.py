"""Which column plays which role: by the table of names, or as `keys=` says."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..._arguments import brief, suggestion
from ..._values.nesting import flatten_tree, map_tree
from ..._values.schema import RESERVED
from .columns import Columns, Tree
from .names import ENDINGS, NAMES, OBSERVATION_FLAGS, VALUES, Keys
from .report import Report


@dataclass
class Roles:
    """`names` has each role's array or group. `keys` has the columns that the user named."""

    columns: Columns
    keys: dict[str, Tree] | None
    names: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def find(columns: Columns, keys: Keys | None) -> "Roles":
        if keys is not None:
            trees = map_tree(lambda name: _named(columns, name), keys)
            return Roles(columns, trees, {role: role for role in NAMES if role in keys})
        roles = Roles(columns, None)
        for role, names in NAMES.items():
            if role == "next_obs" and (obs := roles.names.get("obs")):
                names = (*names, f"next/{obs}", f"next_{obs}")
            if found := [name for name in names if _can_be(columns, role, name)]:
                roles.names[role] = found[0]
        return roles

    def __contains__(self, role: str) -> bool:
        return role in self.names

    def columns_of(self, *roles: str) -> list[str]:
        """Those that the file has for these roles, readable or not."""
        names = [self.names[role] for role in roles if role in self]
        if self.keys is not None:
            return [column for name in names for column in flatten_tree(self.keys[name])]
        return [column for name in names for column in self.columns.under(name)]

    def tree(self, role: str) -> Tree:
        """Of the role's readable columns, of which there must be some."""
        if self.keys is not None:
            return self.keys[role]
        return _readable_tree(self.columns, self.names[role])

    def mark(self, role: str) -> str:
        """The column of a role that has one number a row, or one for the episode."""
        name, *others = self.columns_of(role)
        self.columns.require_readable([name])
        shape = self.columns.entries[name].shape
        if others or (shape and not self.columns.is_one_number_a_row(name)):
            raise self.columns.report.refusal(
                f"expected one flag a row for how episodes end, but {brief(name)} has shape "
                f"{shape}; if an axis counts environments, save each one's rows after the last's"
            )
        return name

    def flags_observations(self) -> bool:
        """Whether the flags that end episodes describe observations, and not steps."""
        flags = self.columns_of("terminated", "done") or self.columns_of("last")
        return bool(flags) and all(name.split("/")[-1] in OBSERVATION_FLAGS for name in flags)


def _can_be(columns: Columns, role: str, name: str) -> bool:
    """Values and endings are taken by name, so that one which cannot be used is refused."""
    if role in VALUES:
        return columns.has(name)
    if role in ENDINGS:
        return columns.has(name) or (name in columns.entries and columns.parts[0].is_episode)
    return columns.is_one_number_a_row(name) and not columns.entries[name].problem


def _named(columns: Columns, name: str) -> Tree:
    if not columns.under(name):
        hint = suggestion(name, columns.entries)
        raise columns.report.refusal(f"keys: it has no array or group {brief(name)}; {hint}")
    return _readable_tree(columns, name)


def _readable_tree(columns: Columns, name: str) -> Tree:
    if name in columns.entries:
        columns.require_readable([name])
        return name
    readable = columns.readable(columns.under(name))
    if not readable:
        columns.require_readable(columns.under(name))
        raise columns.report.refusal(f"{brief(name)} is needed, but has no array of rows")
    return columns.tree(readable, name)


def with_free_names(tree: dict[str, Any], taken: Collection[str], report: Report) -> dict[str, Any]:
    """A name that a buffer keeps for itself gets an underscore behind, and none in front."""
    renamed = {}
    for name, child in tree.items():
        free = name
        if name in taken or name in RESERVED or name.startswith("_"):
            free = (name.lstrip("_") or "array") + "_"
            while free in tree or free in renamed:
                free += "_"
            report.remark(f"{brief(name)} is stored as {brief(free)}, since the name is reserved")
        renamed[free] = child
    return renamed
