"""`save`: finished episodes as a new LeRobot dataset."""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from .._arguments import FilePath, brief, file_path, flag, real, warn_the_caller
from .._errors import EmptyError
from .._selection.selection import Selection
from .._shm.exiting import file_work
from .._shm.interrupts import interrupted_safely, safe_point
from .._storage.atomic import new_folder
from .._storage.progress import progress_bar
from .._trajectory.buffer import TrajectoryBuffer
from .._values.batch import Batch
from .._values.nesting import Key, Path, as_keys, chosen, with_paths
from .._values.schema import Schema
from .._values.types import Array
from .features import COUNTERS, ENDINGS, Feature, features_of, with_names
from .files import TableFiles, VideoFiles, cells_of
from .metadata import Metadata, sample_of

_BYTES_AT_ONCE = 16 << 20
_FLAGS = ["terminated", "truncated"]
_TASK = ("task",)
_SAME_TIME = 1e-4  # seconds, as for LeRobot


@interrupted_safely
def save(
    source: TrajectoryBuffer | Selection,
    folder: FilePath,
    *,
    fps: float,
    task: str = "",
    fields: Iterable[Key] | None = None,
    lossless: bool = False,
    robot_type: str | None = None,
    names: Mapping[str, Sequence[str]] | None = None,
    progress: bool = False,
) -> None:
    """Write each finished episode that is stored whole to a new folder, in LeRobot's format 3.0.

    Of a selection, those are the episodes that have any of its steps. The folder appears only when
    it is whole. `task` is for a buffer that has no text called "task". `fields` names the only keys
    to write. Colour images become H.264 videos, which lose some detail, or if `lossless`, PNGs.
    `robot_type` and `names`, such as `{"action": ["elbow.pos", ...]}`, go into its metadata.
    """
    if not isinstance(source, TrajectoryBuffer | Selection):
        raise TypeError(f"source: expected a TrajectoryBuffer or a selection, got {brief(source)}")
    if not (isinstance(task, str) and isinstance(robot_type, str | None)):
        raise TypeError(f"task, robot_type: expected text, got {brief(task)}, {brief(robot_type)}")
    path, fps = file_path("folder", folder), real("fps", fps, 0.1, 10_000)
    lossless, progress = flag("lossless", lossless), flag("progress", progress)
    episodes = list(source.episodes(fields=_FLAGS))
    if not episodes:
        raise EmptyError("there is no finished episode that is stored whole")
    layout, stored = source._source.ring.layout, source.ids()
    schema = Schema(chosen(layout.schema.tree(), as_keys(fields)))
    keeps_times = ("timestamp",) in schema.fields and _has_own_times(source, fps)
    features = features_of(schema.fields, layout, keeps_times=keeps_times, lossless=lossless)
    features = with_names(features, names or {})
    made_up = ENDINGS * any(name in schema.names for name in _FLAGS) + COUNTERS
    has_tasks = _TASK in schema.fields and all(feature.path != _TASK for feature in features)
    if not features:
        raise ValueError("fields: expected an observation, an action, a reward or an extra")
    if has_tasks and task:
        raise ValueError("task: each step has its own; to replace those, leave them out of fields=")
    with (
        file_work(),
        new_folder(path) as root,
        contextlib.closing(_Export(root, features, made_up, fps)) as dataset,
        progress_bar(progress, "saving", sum(episode.size for episode in episodes)) as advance,
    ):
        written, paths = [], [feature.path for feature in features] + [_TASK] * has_tasks
        for episode in episodes:
            pieces = _pieces(source, episode.ids, paths, schema)
            if dataset.add(episode, pieces, None if has_tasks else task):
                written.append(episode.ids)
            advance(episode.size)
        if not written:
            raise EmptyError("each finished episode was evicted or removed before it was read")
        dataset.finish(robot_type)
        if left := len(np.setdiff1d(stored, np.concatenate(written), assume_unique=True)):
            warn_the_caller(f"left out {left:,} steps of episodes that are open or partly evicted")


def _has_own_times(source: Any, fps: float) -> bool:
    """Whether its "timestamp" says more than the one that LeRobot needs."""
    for episode in source.episodes(fields=["timestamp"]):
        times = episode["timestamp"]
        is_plain = (
            isinstance(times, np.ndarray) and times.size == episode.size and times.dtype.kind == "f"
        )
        if not (
            is_plain and np.allclose(times.ravel(), np.arange(episode.size) / fps, 0, _SAME_TIME)
        ):
            return True
    return False


def _pieces(
    source: Any, ids: Array, paths: list[Path], schema: Schema
) -> Iterator[dict[Path, Array]]:
    """A long episode's images would not fit into memory at once. It stops at a missing step."""
    step = max(1, _BYTES_AT_ONCE // sum(8 + math.prod(schema.fields[path].shape) for path in paths))
    for start in range(0, len(ids), step):
        safe_point()
        some = ids[start : start + step]
        batch = source.get(some, fields=paths, partial=True)
        if batch.size < len(some):
            return
        yield dict(with_paths(dict(batch)))


class _Export:
    def __init__(
        self, root: str, features: list[Feature], made_up: list[Feature], fps: float
    ) -> None:
        self._root, self._features, self._made_up = root, features, made_up
        self._metadata, self._tables = Metadata(features + made_up), TableFiles(root)
        rate = Fraction(fps).limit_denominator(1001)
        self._fps = float(rate)
        self._videos = {
            feature.name: VideoFiles(root, feature, rate)
            for feature in features
            if feature.kind == "video"
        }

    def add(self, episode: Batch, pieces: Iterable[dict[Path, Array]], task: str | None) -> bool:
        """With no `task`, the pieces have each step's.

        False if they end early. Their frames then stay unused, as a discarded take's do.
        """
        cells, samples = collections.defaultdict(list), collections.defaultdict(list)

        def take(feature: Feature, values: Array) -> None:
            rows = feature.rows(values)
            if feature.kind == "video":
                self._videos[feature.name].write(rows)
            else:
                cells[feature.name].append(cells_of(feature, rows))
            if feature.kind != "string":
                samples[feature.name].append(sample_of(feature, rows))

        places, tasks = self._begin_videos(episode.size), list[str]()
        for piece in pieces:
            for feature in self._features:
                take(feature, piece[feature.path])
            tasks += (
                list(piece[_TASK]) if task is None else [task] * len(next(iter(piece.values())))
            )
        if len(tasks) < episode.size:
            return False
        counted = dict(zip(ENDINGS + COUNTERS, self._counted(episode, tasks), strict=True))
        for feature in self._made_up:
            take(feature, counted[feature])
        self._tables.write(
            pa.table({name: pa.chunked_array(parts) for name, parts in cells.items()})
        )
        places |= {f"data/{key}": number for key, number in self._tables.place.items()}
        joined = {name: np.concatenate(parts, 1) for name, parts in samples.items()}
        self._metadata.add_episode(tasks, places, joined)
        return True

    def _begin_videos(self, frames: int) -> dict[str, Any]:
        places: dict[str, Any] = {}
        for name, video in self._videos.items():
            video.begin_episode()
            times = {
                "from_timestamp": video.seconds,
                "to_timestamp": video.seconds + frames / self._fps,
            }
            places |= {f"videos/{name}/{key}": v for key, v in {**video.place, **times}.items()}
        return places

    def _counted(self, episode: Batch, tasks: list[str]) -> list[Array]:
        """In the order of `ENDINGS` and `COUNTERS`."""
        terminated, steps = episode["terminated"], np.arange(episode.size)
        return [
            terminated | episode["truncated"],
            episode["truncated"] & ~terminated,
            steps / self._fps,
            steps,
            np.full_like(steps, len(self._metadata.episodes)),
            steps + self._metadata.frames,
            self._metadata.task_numbers(tasks),
        ]

    def finish(self, robot_type: str | None) -> None:
        for files in self._tables, *self._videos.values():
            files.finish()
        details = {name: video.details() for name, video in self._videos.items()}
        self._metadata.write(self._root, self._fps, robot_type, details)

    def close(self) -> None:
        for files in self._tables, *self._videos.values():
            files.abandon()
