"""`Folder`: a LeRobot dataset's metadata, and the way to each of its files."""

import contextlib
import functools
import glob
import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...._arguments import brief, integer, real
from ...._errors import FormatError
from ...._storage import hdf5
from ..files import in_numeric_order, refuse_pointer
from .parquet import Tables

PANDAS_INDEX = "__index_level_0__"  # the column in which pandas keeps an index that has no name
PATHS_3 = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_PATHS_2 = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}


class Clip(NamedTuple):
    """Where an episode lies in a video. The times are seconds."""

    file: str
    start: float = 0.0
    end: float = math.inf  # as the metadata has it, which LeRobot does not check
    next_start: float = math.inf  # of another episode in that file


class Folder:
    """`episodes` has each one's line of metadata by its number. Files are named from the top."""

    def __init__(self, path: str, what: str) -> None:
        self._path, self.what = path, what
        with self.reading("'meta/info.json'"), open(self.file("meta/info.json"), "rb") as file:
            self._info = info = json.load(file)
            if not re.fullmatch(r"v?[23](\.\d+)+", version := str(info["codebase_version"])):
                raise FormatError(f"{what} is LeRobot {brief(version)}, and not 2.0, 2.1 or 3.0")
            self.fps = real("fps", info["fps"], 1e-3, 1e6)
            self.features = {name: {**feature} for name, feature in info["features"].items()}
            self.total_episodes = integer("total_episodes", info.get("total_episodes") or 0, 0)
            self.shares_files = version.lstrip("v").startswith("3")
        with self.reading("its list of episodes"):
            lines = self._table_of_episodes() if self.shares_files else self._lines("episodes")
            numbered = [(integer("episode_index", n["episode_index"], 0), n) for n in lines]
        self.episodes = dict(sorted(dict(numbered).items()))
        if self.shares_files and any(self.episodes[number] != line for number, line in numbered):
            raise FormatError(f"{what} lists an episode twice, in different places")
        self._clips: dict[str, dict[str, dict[int, Clip]]] = {}  # by camera, file and episode

    @contextlib.contextmanager
    def reading(self, where: str) -> Iterator[None]:
        with hdf5.reading(what := f"{self.what}: {where}"):
            try:
                yield
            except KeyError as error:
                raise FormatError(f"{what} lacks {error}") from None
            except AttributeError as error:  # of JSON that nests otherwise
                raise FormatError(f"{what} is damaged: {error}") from None

    def has(self, name: str) -> bool:
        if os.path.isabs(name) or ".." in name.split("/"):
            raise FormatError(f"{self.what} names a file outside itself, {brief(name)}")
        return os.path.isfile(os.path.join(self._path, name))

    def file(self, name: str) -> str:
        """Its path. Links are followed, since Hugging Face's cache is made of them."""
        if not self.has(name):
            raise FormatError(f"{self.what} lacks the file {name[:200]!r}")
        refuse_pointer(path := os.path.join(self._path, name), f"{self.what}: {name!r}")
        return path

    def tables_in(self, folder: str) -> list[str]:
        names = glob.glob(f"{folder}/*/*.parquet", root_dir=self._path)
        return sorted(names, key=in_numeric_order)

    def table_of(self, number: int) -> str:
        """Where the metadata puts an episode's rows, which in version 3 may be out of date."""
        line = self.episodes[number]
        with self.reading(f"the metadata of episode {number}"):
            place = {key: line.get(f"data/{key}") or 0 for key in ("chunk_index", "file_index")}
            return self._name("data_path", number, place if self.shares_files else {})

    def clip_of(self, number: int, camera: str) -> Clip:
        with self.reading(f"the metadata of episode {number}"):
            clip = self._clip(number, camera)
        return self.clips_in(clip.file, camera)[number] if self.shares_files else clip

    def clips_in(self, file: str, camera: str) -> dict[int, Clip]:
        """Of each episode in a video that several may share."""
        if camera not in self._clips:
            by_file: dict[str, dict[int, Clip]] = {}
            for number in self.episodes if self.shares_files else ():
                with contextlib.suppress(
                    LookupError, TypeError, ValueError
                ):  # it has no such video
                    clip = self._clip(number, camera)
                    by_file.setdefault(clip.file, {})[number] = clip
            for clips in by_file.values():
                in_order = sorted(clips.items(), key=lambda pair: pair[1].start)
                for (number, clip), (_, following) in itertools.pairwise(in_order):
                    clips[number] = clip._replace(next_start=following.start)
            self._clips[camera] = by_file
        return self._clips[camera].get(file, {})

    def _clip(self, number: int, camera: str) -> Clip:
        if not self.shares_files:
            return Clip(self._name("video_path", number, {"video_key": camera}))
        line, of = self.episodes[number], f"videos/{camera}"
        place = {key: line[f"{of}/{key}"] for key in ("chunk_index", "file_index")}
        return Clip(
            self._name("video_path", number, place | {"video_key": camera}),
            real("from_timestamp", line[f"{of}/from_timestamp"], 0),
            float(line.get(f"{of}/to_timestamp") or 0),
        )

    def _name(self, key: str, number: int, place: dict[str, Any]) -> str:
        """In version 2 a file has its episode's number, so it is also looked for as usual."""
        chunk = number // integer("chunks_size", self._info.get("chunks_size") or 1000, 1)
        values = {"episode_index": number, "episode_chunk": chunk, "chunk_index": chunk} | place
        usual = (PATHS_3 if self.shares_files else _PATHS_2)[key]
        name = _filled(self._info.get(key) or usual, values)
        if not (self.shares_files or self.has(name)) and self.has(_filled(usual, values)):
            return _filled(usual, values)
        return name

    @functools.cached_property
    def tasks(self) -> dict[int, str]:
        with self.reading("its list of tasks"):
            if not self.shares_files:
                return {line["task_index"]: str(line["task"]) for line in self._lines("tasks")}
            columns = self._whole_table("meta/tasks.parquet")
            numbers = columns.pop("task_index", None)
            texts = columns["task" if "task" in columns else PANDAS_INDEX]
            return dict(zip(numbers or range(len(texts)), map(str, texts), strict=True))

    def _lines(self, kind: str) -> Iterator[Any]:
        with open(self.file(name := f"meta/{kind}.jsonl"), encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if not line.strip():
                    continue
                with self.reading(f"line {number} of {name!r}"):
                    try:
                        parsed = json.loads(line)
                    except json.JSONDecodeError as error:
                        raise ValueError(f"{error.msg}, at column {error.pos + 1}") from None
                    integer(key := f"{kind[:-1]}_index", parsed[key], 0)
                yield parsed

    def _table_of_episodes(self) -> Iterator[dict[str, Any]]:
        for name in self.tables_in("meta/episodes"):
            columns = self._whole_table(name)
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))

    def _whole_table(self, name: str) -> dict[str, list[Any]]:
        with self.reading(repr(name)), contextlib.closing(Tables()) as tables:
            path = self.file(name)
            columns = [column for column in tables.names(path) if not column.startswith("stats/")]
            return {column: tables.read(path, column).to_pylist() for column in columns}


def _filled(template: str, values: dict[str, Any]) -> str:
    """Not by `str.format`, which would look up whatever attributes the template names."""

    def value(match: re.Match[str]) -> str:
        return format(int(values[match[1]]), match[2]) if match[2] else str(values[match[1]])

    return re.sub(r"\{(\w+)(?::(\d{0,2}d))?\}", value, template)
