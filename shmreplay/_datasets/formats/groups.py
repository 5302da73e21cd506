"""Splitting HDF5 and .npz files into parts. They have one of three shapes: flat arrays, a group or
numbered set of arrays for each episode, or a folder of files.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection

from ..._errors import FormatError
from ..._storage import checkpoint
from ..._values.nesting import flatten_tree
from ..._values.types import Array
from ..arrays import Entry
from ..choice import Choice
from ..names import NAMES, Keys
from ..part import Part
from ..report import Report, some
from . import tianshou
from .files import Files, files_in, in_numeric_order
from .h5 import Hdf5File

_EPISODE = re.compile(
    r"(?<![a-z])(episode|ep|demo|traj|trajectory|rollout|trial)[-_ ]?([0-9]+)", re.IGNORECASE
)
_NUMBERED = re.compile(r"([^/]+?)_([0-9]+)(?:_([0-9]+))?")  # name, episode, and place in a tuple
_AT_THE_TOP = {name for role in ("action", "reward", "terminated", "done") for name in NAMES[role]}

Groups = dict[str, dict[str, str]]  # for each part's label: from its arrays' names to the file's


class Splitter:
    """With `prefers_fields`, equally long groups that are not named as episodes stay fields."""

    def __init__(self, files: Files, keys: Keys, report: Report, *, prefers_fields: bool) -> None:
        self._files, self._report = files, report
        self._prefers_fields = prefers_fields and not keys.arrays
        self._has_keys = not keys.reads_all
        # A part is known by having one of these.
        named = keys.arrays if self._has_keys else keys.arrays.get("action", ())
        self._anchors = tuple(flatten_tree(named))[:1] or NAMES["action"]

    def parts(self, path: str, choice: Choice) -> list[Part]:
        if not os.path.isdir(path):
            return self._of_file(path)
        names = files_in(path, self._report)
        numbered = [(number, name) for name in names if (number := _number_in(name)) is not None]
        if len(numbered) == len(names):
            names = choice.among(numbered, self._report.what)
        return [
            dataclasses.replace(
                part,
                label=f"{name}/{part.label}" if part.label else name,
                is_episode=part.is_episode or bool(_EPISODE.search(name)),
                is_file=not part.label,
                number=_number_in(name) if _EPISODE.search(name) else part.number,
            )
            for name in names
            for part in self._of_file(os.path.join(path, name))
        ]

    def _of_file(self, path: str) -> list[Part]:
        file = self._files.open(path)
        entries, read = self._files.entries(path), functools.partial(self._files.read, path)
        self._report.show("It", entries)
        self._refuse_known(path, entries)
        if isinstance(file, Hdf5File) and tianshou.is_its(file, entries):
            return tianshou.parts(file, entries, read, self._report)
        groups, are_episodes = self._groups(entries)
        if not groups:
            return [Part("", entries, read, nests=file.nests)]
        inside = {name for names in groups.values() for name in names.values()}
        if not self._has_keys:
            outside = [name for name in entries if name not in inside]
            self._report.leave_out(outside, "outside the episodes")
        if len(groups) > 1 and not are_episodes:
            self._report.remark(f"the groups {some(groups)} were read one after another")
        return [
            Part(
                label if are_episodes or len(groups) > 1 else "",
                {ours: entries[name] for ours, name in groups[label].items()},
                functools.partial(_read_renamed, read, groups[label]),
                are_episodes,
                number=_number_in(label),
            )
            for label in sorted(groups, key=in_numeric_order)
        ]

    def _refuse_known(self, path: str, entries: dict[str, Entry]) -> None:
        if f"{checkpoint.GROUP}/description" in entries:
            raise FormatError(f"file {path!r} is a checkpoint; load it by its own path")
        if {"safe", "version", "data"} <= entries.keys():
            raise self._report.refusal(
                "cpprb's save_transitions wrote it, as a pickle, which is never opened; load it in "
                "cpprb, and write numpy.savez(path, **rb.get_all_transitions()), whose names need "
                "no keys="
            )
        if any(name.endswith("/data.pkl") for name in entries):
            raise self._report.refusal(
                "torch.save wrote it, as a pickle, which is never opened; load it yourself, and "
                "save its arrays with numpy.savez"
            )

    def _groups(self, entries: dict[str, Entry]) -> tuple[Groups, bool]:
        """The parts, if the file is not flat, and whether each is known to be one episode."""
        holders = _holders(entries, self._anchors)
        if "" in holders or not (self._has_keys or _AT_THE_TOP.isdisjoint(entries)):
            return {}, False
        if holders:
            groups = _members(entries, holders)
            is_sure = are_episodes = all(map(_EPISODE.search, groups))
        elif groups := _numbered_sets(entries, self._anchors):
            is_sure, are_episodes = "num_episodes" in entries, True
        else:
            return _members(entries, _named_as_episodes(entries)), True
        lengths = {max(entries[name].rows for name in names.values()) for names in groups.values()}
        if is_sure or not self._prefers_fields or len(lengths) > 1:
            return groups, are_episodes
        if len(groups) > 1:
            self._report.remark(
                "several sets of equally long arrays were read side by side, as fields; to read "
                "them one after another, as episodes, name one set's arrays in keys="
            )
        return {}, False


def _number_in(name: str) -> int | None:
    """Of the episode that it names."""
    return int(found[-1][1][-18:]) if (found := _EPISODE.findall(name)) else None


def _read_renamed(
    read: Callable[[str, int, int], Array], names: dict[str, str], name: str, start: int, stop: int
) -> Array:
    return read(names[name], start, stop)


def _shallowest(groups: set[str]) -> set[str]:
    least = min((group.count("/") for group in groups), default=0)
    return {group for group in groups if group.count("/") == least}


def _holders(names: Collection[str], anchors: Collection[str]) -> set[str]:
    """The groups, each with its closing "/", that directly hold one of the anchors."""
    places = ((name, f"/{name}/".find(f"/{anchor}/")) for name in names for anchor in anchors)
    return _shallowest({name[:at] for name, at in places if at >= 0})


def _named_as_episodes(names: Collection[str]) -> set[str]:
    ends = ((name, name.find("/", m.end())) for name in names if (m := _EPISODE.search(name)))
    return _shallowest({name[: end + 1] for name, end in ends if end >= 0})


def _members(names: Collection[str], holders: set[str]) -> Groups:
    groups: Groups = {}
    depth = next(iter(holders), "").count("/")
    for name in names:
        *above, inner = name.split("/", depth)
        if (label := "/".join(above)) + "/" in holders:
            groups.setdefault(label, {})[inner] = name
    return groups


def _numbered_sets(names: Collection[str], anchors: Collection[str]) -> Groups:
    """As d3rlpy writes them: `actions_3`, and `observations_3_1` for a tuple's second part."""
    groups: Groups = {}
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            stem, episode, place = match.groups()
            inner = stem if place is None else f"{stem}/_index_{place}"
            groups.setdefault(f"episode {episode}", {})[inner] = name
    return groups if any("" in _holders(inner, anchors) for inner in groups.values()) else {}
