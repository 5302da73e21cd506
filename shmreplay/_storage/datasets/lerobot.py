"""LeRobot's folders, versions 2 and 3: metadata, Parquet tables of frames, and videos."""

import contextlib
import functools
import glob
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from ..._arguments import brief, integer, real
from ..._errors import FormatError
from ..._values.field import DTYPES, Field
from ..._values.types import Array
from .. import hdf5
from .arrays import NOT_NUMBERS, Entry
from .columns import Columns, Tree
from .files import in_numeric_order
from .parquet import Tables, as_numpy
from .part import Part
from .pictures import Video, decode_images
from .report import Report

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_ROLES = {"reward": "next.reward", "terminated": "next.done", "truncated": "next.truncated"}
_TEXT = np.dtype(str)


class _Clip(NamedTuple):
    file: str
    start: float  # seconds


class _Episode(NamedTuple):
    number: int
    length: int
    file: str
    clips: dict[str, _Clip]


class LeRobot:
    def __init__(self, folder: str, report: Report) -> None:
        self._folder, self._what = folder, report.what
        self._tables, self._videos = Tables(), dict[str, Video]()
        self._frames_in: dict[str, int] = {}  # of each video file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._tables.close()
        for video in self._videos.values():
            video.close()

    @contextlib.contextmanager
    def _reading(self, where: str) -> Iterator[None]:
        with hdf5.reading(what := f"{self._what}: {where}"):
            try:
                yield
            except KeyError as error:
                raise FormatError(f"{what} lacks {error}") from None
            except AttributeError as error:  # of JSON that nests otherwise
                raise FormatError(f"{what} is damaged: {error}") from None

    def _file(self, template: str, **values: Any) -> str:
        """Links are followed, since Hugging Face's cache is made of them."""
        place = r"\{(\w+)(?::(\d{0,2}d))?\}"
        name = re.sub(place, lambda match: format(values[match[1]], match[2] or ""), template)
        if os.path.isabs(name) or ".." in name.split("/"):
            raise FormatError(f"{self._what} names a file outside itself, {brief(name)}")
        if not os.path.isfile(path := os.path.join(self._folder, name)):
            raise FormatError(f"{self._what} lacks the file {name[:200]!r}")
        return path

    def _named(self, path: str) -> str:
        return repr(path.removeprefix(self._folder).lstrip("/"))

    def parts(self) -> list[Part]:
        with self._reading("'meta/info.json'"), open(self._file("meta/info.json"), "rb") as file:
            self._info = info = json.load(file)
            if (version := info["codebase_version"]) not in _VERSIONS:
                raise FormatError(f"{self._what} is LeRobot {brief(version)}, not 2.1 or 3.0")
            self._fps, features = real("fps", info["fps"], 1e-3, 1e6), info["features"]
            self._kinds = {name: feature["dtype"] for name, feature in features.items()}
            self._entries = {name: _entry(feature) for name, feature in features.items()}
            self._cameras = [name for name, kind in self._kinds.items() if kind == "video"]
            total = info["total_episodes"]
        with self._reading("its list of episodes or of tasks"):
            episodes = list(self._episodes_3() if version == "v3.0" else self._episodes_2())
            self._tasks = dict(self._tasks_3() if version == "v3.0" else self._tasks_2())
        if not episodes or len(episodes) != total:
            raise FormatError(f"{self._what} lists {len(episodes):,} of {brief(total)} episodes")
        self._entries = {"task": Entry((), _TEXT)} | self._entries
        numbers_in = functools.lru_cache(1)(lambda file: self._numbers(file, "episode_index"))
        return [self._part(episode, numbers_in(episode.file)) for episode in episodes]

    def _lines(self, name: str) -> Iterator[Any]:
        with open(self._file(name), encoding="utf-8-sig") as file:
            yield from map(json.loads, filter(str.strip, file))

    def _tasks_2(self) -> Iterator[tuple[int, str]]:
        return ((line["task_index"], line["task"]) for line in self._lines("meta/tasks.jsonl"))

    def _tasks_3(self) -> Iterator[tuple[int, str]]:
        file = self._file("meta/tasks.parquet")
        text = "task" if "task" in self._tables.names(file) else "__index_level_0__"  # pandas' name
        columns = (self._tables.read(file, name).to_pylist() for name in ("task_index", text))
        return zip(*columns, strict=True)

    def _episodes_2(self) -> Iterator[_Episode]:
        for line in self._lines("meta/episodes.jsonl"):
            number, length = (integer(key, line[key], 0) for key in ("episode_index", "length"))
            chunk = number // integer("chunks_size", self._info["chunks_size"], 1)
            place = {"episode_index": number, "episode_chunk": chunk}
            clips = {key: self._clip(key, 0, length / self._fps, place) for key in self._cameras}
            yield _Episode(number, length, self._file(self._info["data_path"], **place), clips)

    def _episodes_3(self) -> Iterator[_Episode]:
        files = glob.glob("meta/episodes/*/*.parquet", root_dir=self._folder)
        for file in map(self._file, sorted(files, key=in_numeric_order)):
            names = [name for name in self._tables.names(file) if not name.startswith("stats/")]
            for values in zip(
                *(self._tables.read(file, n).to_pylist() for n in names), strict=True
            ):
                yield self._episode_3(dict(zip(names, values, strict=True)))

    def _episode_3(self, row: dict[str, Any]) -> _Episode:
        def place(of: str) -> dict[str, int]:
            return {key: row[f"{of}/{key}"] for key in ("chunk_index", "file_index")}

        number, length = (integer(key, row[key], 0) for key in ("episode_index", "length"))
        clips = {}
        for key in self._cameras:
            start, end = (real(key, row[f"videos/{key}/{e}_timestamp"], 0) for e in ("from", "to"))
            if round((end - start) * self._fps) != length:
                raise FormatError(
                    f"{self._what}: episode {number} has {length:,} rows, and its video of "
                    f"{brief(key)} has {round((end - start) * self._fps):,} frames"
                )
            clips[key] = self._clip(key, start, end, place(f"videos/{key}"))
        return _Episode(number, length, self._file(self._info["data_path"], **place("data")), clips)

    def _clip(self, key: str, start: float, end: float, place: dict[str, int]) -> _Clip:
        file = self._file(self._info["video_path"], video_key=key, **place)
        self._frames_in[file] = max(self._frames_in.get(file, 0), round(end * self._fps))
        return _Clip(file, start)

    def _numbers(self, file: str, name: str, *span: int, dtype: Any = np.int64) -> Array:
        with self._reading(f"{name!r} in {self._named(file)}"):
            return as_numpy(self._tables.read(file, name, *span), (), np.dtype(dtype))

    def _part(self, episode: _Episode, numbers: Array) -> Part:
        rows = np.flatnonzero(numbers == episode.number)
        if len(rows) != episode.length or (np.diff(rows) != 1).any():
            raise FormatError(
                f"{self._what}: episode {episode.number} should have {episode.length:,} rows in "
                f"one run, and {self._named(episode.file)} has {len(rows):,}"
            )
        first = int(rows[0]) if len(rows) else 0

        def read(name: str, start: int, stop: int) -> Array:
            return self._read(episode, name, first + start, first + min(stop, episode.length))

        entries = {
            n: e._replace(shape=(episode.length, *e.shape)) for n, e in self._entries.items()
        }
        return Part(f"episode {episode.number}", entries, read, is_episode=True, nests=False)

    def _read(self, episode: _Episode, name: str, *span: int) -> Array:
        (shape, dtype, _), kind, file = self._entries[name], self._kinds.get(name), episode.file
        where = f"{brief(name)} in {self._named(file)}"
        with self._reading(where):
            if kind is None:
                indexes = self._numbers(file, "task_index", *span).tolist()
                if unknown := set(indexes) - self._tasks.keys():
                    raise FormatError(f"{self._what} lacks task {unknown.pop()}")
                return np.array([self._tasks[index] for index in indexes], object)
            if kind == "video":
                times = self._numbers(file, "timestamp", *span, dtype=np.float64)
                clip = episode.clips[name]
                return self._video(name, clip.file).frames_at((clip.start + times).tolist())
            rows = self._tables.read(file, name, *span)
            if kind == "image":
                files = list(map(self._image_file, rows.to_pylist()))
                return decode_images(files, shape, f"{self._what}: an image of {where}")
            return as_numpy(rows, shape, dtype)

    def _image_file(self, cell: dict[str, Any]) -> bytes:
        if cell["bytes"] is not None:
            return bytes(cell["bytes"])
        with open(self._file("{path}", path=cell["path"]), "rb") as file:
            return file.read()

    def _video(self, name: str, file: str) -> Video:
        if name in self._videos and self._videos[name].path != file:
            self._videos.pop(name).close()
        if name not in self._videos:
            what, shape = f"{self._what}: {self._named(file)}", self._entries[name].shape
            self._videos[name] = Video(file, what, shape, self._fps, self._frames_in[file])
        return self._videos[name]


def _entry(feature: dict[str, Any]) -> Entry:
    """With the shape of one row. Images have their channels last, whatever the metadata has."""
    kind, shape = feature["dtype"], Field(feature["shape"], "uint8").shape
    if kind in ("image", "video"):
        details = feature.get("info") or feature.get("video_info") or {}
        if details.get("is_depth_map") or details.get("video.is_depth_map"):
            return Entry(shape, problem="a depth map")
        if len(shape) != 3 or not {1, 3} & {shape[0], shape[2]}:
            return Entry(shape, problem="not a grey or RGB image")
        height, width, channels = shape if shape[2] in (1, 3) else (*shape[1:], shape[0])
        return Entry((height, width, 3 if kind == "video" else channels), np.dtype(np.uint8))
    shape = () if shape == (1,) else shape
    if kind not in (*DTYPES, "string") or None in shape or not math.prod(shape):
        return Entry(shape, problem=NOT_NUMBERS)
    return Entry(shape, _TEXT if kind == "string" else np.dtype(kind))


def conventions(columns: Columns, spare: list[str]) -> dict[str, Tree]:
    def under(start: str) -> dict[str, str]:
        return {name: name for name in spare if name.partition(".")[0] == start}

    roles = {role: name for role, name in _ROLES.items() if name in spare}
    action = "action" if "action" in spare else under("action")
    return {"obs": under("observation"), "action": action, **roles}
