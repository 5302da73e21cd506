"""`Metadata`: a LeRobot dataset's lists of episodes and tasks, its statistics, and its info."""

import json
import math
import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._datasets.formats.lerobot.folder import PATHS_3
from .._summary.statistics import Figures
from .._values.types import Array
from .features import Feature
from .files import FILES_IN_A_CHUNK, TABLE_MEGABYTES, VIDEO_MEGABYTES

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SIDE = 16  # an image counts with about so many pixels a side
_NUMBERS_AT_ONCE = 1 << 20
# LeRobot reads the tasks with pandas, and takes the table's index for their texts.
_AS_PANDAS = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


def sample_of(feature: Feature, rows: Array) -> Array:
    """The numbers that count in its statistics, in a row for each figure."""
    if not feature.is_picture:
        return rows.reshape(len(rows), -1).T
    step = max(1, min(feature.shape[:2]) // _SIDE)
    return rows[:, step // 2 :: step, step // 2 :: step].reshape(-1, feature.shape[-1]).T.copy()


def _statistics(feature: Feature, figures: Figures, count: int) -> dict[str, Any]:
    """An image has a figure for each channel, with bytes scaled to 0 to 1."""
    found = figures.result((feature.shape[-1], 1, 1) if feature.is_picture else feature.shape)
    found |= dict(zip(_QUANTILES, found.pop("quantiles"), strict=True))
    scale = 255 if feature.is_picture and not feature.is_depth else 1
    lists = {
        name: (np.asarray(array, np.float64) / scale).tolist() for name, array in found.items()
    }
    return lists | {"count": [count]}


def _figures() -> Figures:
    return Figures(np.array([*_QUANTILES.values()]))


class Metadata:
    def __init__(self, features: list[Feature]) -> None:
        self.episodes: list[dict[str, Any]] = []
        self.frames = 0
        self._features, self._tasks = features, dict[str, int]()
        self._figures = {feature: _figures() for feature in features if feature.kind != "string"}

    def task_numbers(self, tasks: list[str]) -> Array:
        return np.array([self._tasks.setdefault(task, len(self._tasks)) for task in tasks])

    def add_episode(
        self, tasks: list[str], places: dict[str, Any], samples: dict[str, Array]
    ) -> None:
        """`tasks` has one for each row, and `samples` each feature's `sample_of`."""
        start, self.frames = self.frames, self.frames + len(tasks)
        line = {"episode_index": len(self.episodes), "tasks": list(dict.fromkeys(tasks))}
        line |= {"length": len(tasks), "dataset_from_index": start, "dataset_to_index": self.frames}
        for feature, overall in self._figures.items():
            own, sample = _figures(), samples[feature.name]
            for piece in np.array_split(
                sample, min(sample.shape[1], 1 + sample.size // _NUMBERS_AT_ONCE), 1
            ):
                own.add(piece)
                overall.add(piece)
            statistics = _statistics(feature, own, len(tasks))
            places |= {f"stats/{feature.name}/{name}": v for name, v in statistics.items()}
        own_place = {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
        self.episodes.append(line | places | own_place)

    def write(
        self, root: str, fps: float, robot_type: str | None, videos: dict[str, dict[str, Any]]
    ) -> None:
        """`videos` has the details of each."""
        os.makedirs(folder := f"{root}/meta/episodes/chunk-000")
        tasks = pa.table({"task_index": range(len(self._tasks)), "task": list(self._tasks)})
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(_AS_PANDAS)})
        tables = {
            f"{folder}/file-000": pa.Table.from_pylist(self.episodes),
            f"{root}/meta/tasks": tasks,
        }
        for path, table in tables.items():
            with open(f"{path}.parquet", "xb") as file:
                pq.write_table(table, file)
        features = {feature.name: feature.described() for feature in self._features}
        for name, details in videos.items():
            features[name]["info"] |= details
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot_type,
            "fps": math.floor(fps) if fps.is_integer() else fps,
            "total_episodes": len(self.episodes),
            "total_frames": self.frames,
            "total_tasks": len(self._tasks),
            "splits": {"train": f"0:{len(self.episodes)}"},
            "chunks_size": FILES_IN_A_CHUNK,
            "data_files_size_in_mb": TABLE_MEGABYTES,
            "video_files_size_in_mb": VIDEO_MEGABYTES,
            **PATHS_3,
            "features": features,
        }
        stats = {
            f.name: _statistics(f, figures, self.frames) for f, figures in self._figures.items()
        }
        for name, content in ("info", info), ("stats", stats):
            with open(f"{root}/meta/{name}.json", "x") as text:
                json.dump(content, text, indent=4)
