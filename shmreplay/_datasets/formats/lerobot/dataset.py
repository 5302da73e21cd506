"""`LeRobot`: a part for each episode, with an array for each feature."""

import contextlib
import functools
import math
from typing import Any, Protocol

import numpy as np

from ...._errors import FormatError
from ...._values.field import DTYPES
from ...._values.types import Array
from ...arrays import NOT_NUMBERS, Entry
from ...choice import Choice
from ...columns import Columns
from ...names import ENDINGS, Keys
from ...part import Part
from ...report import Report, some
from ...roles import Members, by_usual_names
from .cameras import Camera
from .folder import PANDAS_INDEX, Folder
from .parquet import kind_of
from .rows import EpisodeTables, Recorded
from .stills import Stills

OUTCOMES = {"reward": "next.reward", "done": "next.done", "truncated": "next.truncated"}
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_TEXT = np.dtype(str)


class _Feature(Protocol):
    def entry(self, episode: Recorded) -> Entry: ...
    def read(self, episode: Recorded, start: int, stop: int) -> Array: ...


class LeRobot:
    def __init__(self, path: str, what: str, choice: Choice) -> None:
        self._folder, self._choice = Folder(path, what), choice
        self._closing = contextlib.ExitStack()
        self._tables = self._closing.enter_context(contextlib.closing(EpisodeTables(self._folder)))
        self._features: dict[str, _Feature] = {}
        self.close = self._closing.close

    @functools.cached_property
    def _episodes(self) -> list[Recorded]:
        folder, listed = self._folder, self._folder.episodes
        if not listed:
            raise FormatError(f"{folder.what} lists no episodes in 'meta/episodes'")
        is_short = self._choice.episodes is None and len(listed) < folder.total_episodes
        if is_short and self._tables.all_numbers() - listed.keys():
            raise FormatError(
                f"{folder.what} lists {len(listed):,} of {folder.total_episodes:,} episodes; to "
                "load those, pass their numbers as episodes="
            )
        numbers = self._choice.among(zip(listed, listed, strict=True), folder.what)
        episodes = list(map(self._tables.find, numbers))
        if not any(episode.runs for episode in episodes):
            raise FormatError(f"{folder.what} has no rows in those episodes")
        return episodes

    def parts(self, keys: Keys, report: Report) -> list[Part]:
        lines, episodes = self._folder.episodes, self._episodes
        if odd := [e for e in episodes if lines[e.number].get("length") not in (None, e.length)]:
            report.remark(f"the metadata has another length for {_listed(odd)}")
        entries = {name: self._entries(name, keys) for name in self._names(keys, report)}

        def part(episode: Recorded) -> Part:
            def read(name: str, start: int, stop: int) -> Array:
                return self._features[name].read(episode, start, min(stop, episode.length))

            number = episode.number
            own = {name: each[number] for name, each in entries.items() if number in each}
            return Part(f"episode {number}", own, read, is_episode=True, number=number)

        return list(map(part, episodes))

    def _names(self, keys: Keys, report: Report) -> list[str]:
        features = self._folder.features
        in_tables = dict.fromkeys(name for episode in self._episodes for name in episode.columns)
        absent = [n for n in features if n not in in_tables and self._kind(n) != "video"]
        if keys.reads_all:
            report.leave_out(absent, "listed in 'meta/info.json', but in no table")
        names = [name for name in features | in_tables if name not in (*absent, PANDAS_INDEX)]
        lines = (self._folder.episodes[episode.number] for episode in self._episodes)
        has_tasks = "task_index" in in_tables or all(map(_only_task, lines))
        return ["task"] * has_tasks + names

    def _kind(self, name: str) -> object:
        return self._folder.features.get(name, {}).get("dtype")

    def _entries(self, name: str, keys: Keys) -> dict[int, Entry]:
        """By the number of each episode that has this feature."""
        is_everywhere = name == "task" or self._kind(name) == "video"
        episodes = [e for e in self._episodes if e.runs and (is_everywhere or name in e.columns)]
        if self._kind(name) in ("video", "image", None) and name != "task" and not keys.wants(name):
            return {e.number: Entry(problem="left out by keys=") for e in episodes}
        entries, failed, cause = {}, [], ""
        for episode in episodes:
            try:
                entries[episode.number] = self._feature(name).entry(episode)
            except FormatError as error:
                failed.append(episode)
                cause = cause or str(error).replace(f"{self._folder.what}: ", "")
        if not failed:
            return entries
        where = f" in {_listed(failed)}, which episodes= can leave out" if entries else ""
        problem = f"unreadable{where}: {cause.replace(self._folder.what, 'it')}"
        return {episode.number: Entry(problem=problem) for episode in episodes}

    def _feature(self, name: str) -> _Feature:
        if name not in self._features:
            folder, tables = self._folder, self._tables
            kind = self._kind(name)
            having = [episode for episode in self._episodes if name in episode.columns]
            with folder.reading(f"the feature {name!r}"):
                if kind == "video":
                    lengths = {episode.number: episode.length for episode in self._episodes}
                    camera = Camera(folder, tables, name, lengths)
                    self._features[name] = self._closing.enter_context(contextlib.closing(camera))
                elif name == "task" and not (kind and having):
                    self._features[name] = _Tasks(folder, tables)
                elif kind == "image":
                    self._features[name] = Stills(folder, tables, name, having)
                else:
                    self._features[name] = _Plain(folder, tables, name, having[0])
        return self._features[name]


def _listed(episodes: list[Recorded]) -> str:
    numbers = some(str(episode.number) for episode in episodes).replace("'", "")
    return f"episode{'s' * (len(episodes) > 1)} {numbers}"


class _Plain:
    """Numbers or text. They have the shape and dtype of the metadata, if the table's fit those."""

    def __init__(self, folder: Folder, tables: EpisodeTables, name: str, first: Recorded) -> None:
        self._tables, self._name, self._is_listed = tables, name, name in folder.features
        shape, dtype = kind_of(tables.cells(first, name, 0, 1)[0][1])
        feature = folder.features.get(name, {})
        stated, kind = feature.get("shape"), feature.get("dtype")
        if isinstance(stated, list) and [n for n in stated if n != 1] == [
            n for n in shape if n != 1
        ]:
            shape = tuple(map(int, stated))
        if kind in DTYPES and dtype.kind in "biuf" and np.can_cast(dtype, kind, "same_kind"):
            dtype = np.dtype(kind)
        self._shape, self._dtype = () if shape == (1,) else shape, dtype

    def entry(self, episode: Recorded) -> Entry:
        entry = Entry.of((episode.length, *self._shape), self._dtype)
        if entry.problem or not math.prod(self._shape):
            return entry._replace(problem=NOT_NUMBERS)
        if not self._is_listed:  # so nothing promises that its rows are alike
            self.read(episode, 0, episode.length)
        return entry

    def read(self, episode: Recorded, start: int, stop: int) -> Array:
        return self._tables.numbers(episode, self._name, start, stop, self._shape, self._dtype)


def _only_task(line: dict[str, Any]) -> str | None:
    tasks = line.get("tasks")
    return str(tasks[0]) if isinstance(tasks, list) and len(tasks) == 1 else None


class _Tasks:
    """Each row's task, as text. Where the rows have no number for it, it is their episode's."""

    def __init__(self, folder: Folder, tables: EpisodeTables) -> None:
        self._folder, self._texts, self._tables = folder, folder.tasks, tables

    def entry(self, episode: Recorded) -> Entry:
        return Entry((episode.length,), _TEXT)

    def read(self, episode: Recorded, start: int, stop: int) -> Array:
        task = _only_task(self._folder.episodes[episode.number])
        if task is not None and "task_index" not in episode.columns:
            return np.array([task] * (stop - start), object)
        numbers = self._tables.numbers(episode, "task_index", start, stop, (), float).tolist()
        if unknown := set(numbers) - self._texts.keys():
            raise FormatError(f"{self._folder.what} lacks task {unknown.pop():g}")
        return np.array([self._texts[number] for number in numbers], object)


def convention(columns: Columns, spare: list[str]) -> dict[str, Members]:
    """LeRobot's own names come first, and then those that other formats and its converters use."""

    def under(start: str) -> list[str]:
        return [name for name in spare if name.partition(".")[0] == start]

    endings = () if OUTCOMES["done"] in columns.entries else ENDINGS
    roles = by_usual_names(columns, spare, ("action", "reward", *endings))
    if under("action") or "action" not in roles:
        roles["action"] = Members(under("action") or under("actions"))
    own = OUTCOMES | {"action": "action"}
    roles |= {role: Members([name], name) for role, name in own.items() if name in spare}
    used = {name for members in roles.values() for name in members.names}
    others = {"task", *BOOKKEEPING, *used, *under("next")}
    obs = under("observation") or [name for name in spare if name not in others]
    if obs and not any(name.partition(".")[0] == "observation" for name in obs):
        columns.report.remark(f"no feature is named as an observation, so {some(obs)} form it")
    return {"obs": Members(obs), **roles}
