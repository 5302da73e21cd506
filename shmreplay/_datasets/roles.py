"""Which column plays which role: as `keys=` says, by its format's convention, or by its name."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from .._arguments import brief, suggestion
from .._values.nesting import flatten_tree, map_tree
from .._values.schema import RESERVED
from .arrays import NOT_NUMBERS
from .columns import Columns, Tree, is_metadata
from .names import ENDINGS, FRAME_BY_FRAME, NAMES, OBSERVATION_FLAGS, SETTINGS, VALUES, Keys
from .part import Part
from .report import Answer, Report, some


class Members(NamedTuple):
    """The columns that have one role."""

    names: list[str]
    group: str = ""  # whose name they lose; for a single array, its own


# Of a format that records frame by frame: from the columns that `keys=` leaves, to their roles.
Convention = Callable[[Columns, list[str]], dict[str, Members]]


class Roles:
    """`named` has the columns under each name in `keys=`. `names` has each role's name there, or
    else that of its array or group. `settings` has what `keys=` or the format states.
    """

    def __init__(self, columns: Columns, keys: Keys, convention: Convention | None = None) -> None:
        self.columns, self.keys, self.convention = columns, keys, convention
        self.named: dict[str, Tree] = {key: self._named(key) for key in keys.arrays}
        self._found = self._find() if keys.reads_all else {}
        self.names = {
            role: role if role in self.named else self._found[role].group or role
            for role in NAMES
            if role in self.named or role in self._found
        }
        self.settings = keys.settings
        if convention:  # with no rewards nothing bootstraps, so a time limit need not be known
            limit = {} if "reward" in self else {"time_limit": "none"}
            self.settings = FRAME_BY_FRAME | limit | keys.settings

    def _find(self) -> dict[str, Members]:
        columns, keys, taken = self.columns, self.keys, set(flatten_tree(self.named))
        spare = [name for name in columns.entries if name not in taken]
        if self.convention:
            stated = {*keys.given, *["done"] * ("terminated" in keys.given)}
            found = self.convention(columns, spare).items()
            return {
                role: members for role, members in found if members.names and role not in stated
            }
        roles: dict[str, Members] = {}
        for role, names in NAMES.items():
            obs = keys.arrays.get("obs", roles["obs"].group if "obs" in roles else None)
            if role == "next_obs" and isinstance(obs, str):
                names = (*names, f"next/{obs}", f"next_{obs}")
            usual = [name for name in names if name not in taken and _can_be(columns, role, name)]
            if usual and role not in keys.given:
                roles[role] = Members(columns.under(usual[0]), usual[0])
        return roles

    def _named(self, key: str) -> Tree:
        def tree(name: str) -> Tree:
            if self.columns.under(name):
                return _readable_tree(self.columns, Members(self.columns.under(name), name))
            hint = suggestion(name, self.columns.entries)
            hint += f" ({key!r} may also be {some(SETTINGS[key])})" if key in SETTINGS else ""
            raise self.columns.report.refusal(
                f"keys: it has no array or group {brief(name)}; {hint}"
            )

        return map_tree(tree, self.keys.arrays[key])

    def over(self, parts: list[Part], used: str | None = None) -> "Roles":
        """The same roles, in parts that were cut from these. `used` is a key that is done with."""
        keys = Keys({key: value for key, value in self.keys.given.items() if key != used})
        return Roles(
            Columns(parts or self.columns.parts, self.columns.report), keys, self.convention
        )

    def __contains__(self, role: str) -> bool:
        return role in self.names

    def columns_of(self, *roles: str) -> list[str]:
        """Those that the file has for these roles, readable or not."""
        found: list[str] = []
        for role in filter(self.names.__contains__, roles):
            found += (
                flatten_tree(self.named[role]) if role in self.named else self._found[role].names
            )
        return found

    def readable(self, role: str) -> list[str]:
        entries = self.columns.entries
        return [n for n in self.columns_of(role) if entries[n].shape and not entries[n].problem]

    def spare(self) -> list[str]:
        """The columns that have no role, and that `keys=` does not name."""
        used = {*self.columns_of(*NAMES), *flatten_tree(self.named)}
        return [name for name in self.columns.entries if not (name in used or is_metadata(name))]

    def tree(self, role: str) -> Tree:
        """Of a group, only objects and single values may be left out unasked."""
        columns, name = self.columns, self.keys.arrays.get(role)
        tree = self.named.get(role) or _readable_tree(columns, self._found[role])
        for member in columns.under(name) if isinstance(name, str) else self.columns_of(role):
            if (problem := columns.entries[member].problem) not in (None, NOT_NUMBERS):
                raise columns.report.refusal(
                    f"{brief(member)} is a part of {role!r}, but is {problem}",
                    Answer(f"{role!r} can do without it", {role: tree}),
                )
        return tree

    def flags_observations(self) -> bool:
        """Whether the flags that end episodes describe observations, and not steps."""
        flags = self.columns_of("terminated", "done") or self.columns_of("last", "step_index")
        return bool(flags) and all(name.split("/")[-1] in OBSERVATION_FLAGS for name in flags)


def _can_be(columns: Columns, role: str, name: str) -> bool:
    """Values and endings are taken by name, so that one which cannot be used is refused."""
    if role in VALUES:
        return columns.has(name)
    if role in ENDINGS and columns.is_one_number_a_part(name):
        return columns.parts[0].is_episode or columns.entries[name].dtype.kind == "b"
    if role in ENDINGS:
        return columns.has(name)
    return columns.is_one_number_a_row(name) and not columns.entries[name].problem


def by_usual_names(columns: Columns, spare: list[str], roles: Iterable[str]) -> dict[str, Members]:
    """For a `Convention`."""
    found = {}
    for role in roles:
        for name in reversed(NAMES[role]):
            if members := [member for member in columns.under(name) if member in spare]:
                found[role] = Members(members, name)
    return found


def _readable_tree(columns: Columns, members: Members) -> Tree:
    names, group = members
    if names == [group]:
        columns.require_readable(names)
        return group
    if not (readable := columns.readable(names)):
        columns.require_readable(names)
        raise columns.report.refusal(
            f"{some([group] if group else names)} is needed, but has no array of rows"
        )
    return columns.tree(readable, group)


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
