"""Writes LeRobot's and Diffusion Policy's layouts, as those libraries do."""

import contextlib
import io
import json
import os
import subprocess
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import ROOT, picture

FPS, LENGTHS, TASKS = 30, (5, 1, 9, 4, 6), ("pick", "plaçe")
ROWS = np.arange(sum(LENGTHS))
EPISODE = np.arange(len(LENGTHS)).repeat(LENGTHS)
FRAME = np.concatenate([np.arange(length) for length in LENGTHS])
IS_LAST = np.append(FRAME[1:] == 0, True)
CAMERAS = {"observation.images.top": 0, "observation.images.wrist": 3}
SIZE = 64, 80
TOP = "observation.images.top"
# In version 3, these hold episodes 2 and 3, and episodes 3 and 4.
VIDEO, TABLE = f"videos/{TOP}/chunk-000/file-001.mp4", "data/chunk-000/file-001.parquet"


def pictures(rows, camera="observation.images.top"):
    return np.array([picture(row + CAMERAS[camera], *SIZE) for row in np.ravel(rows)])


def in_order(buffer, **options):
    (batch,) = buffer.epoch(999, **options)
    return batch.take(np.argsort(batch.ids))


def assert_frames(obs, rows, most):
    for camera in CAMERAS.keys() & obs.keys():
        errors = np.abs(obs[camera].astype(int) - pictures(rows, camera)).mean((1, 2, 3))
        assert errors.max() <= most


def by_lerobot(*arguments):
    if not (theirs := ROOT / "build" / "rivals" / "lerobot" / "bin" / "python").exists():
        pytest.skip("needs `benchmarks/rivals/install.sh lerobot`")
    script = Path(__file__).with_name("by_lerobot.py")
    subprocess.run([theirs, script, *arguments], check=True, timeout=800)


def numbers(rewards=True):
    outcome = {"next.reward": np.float32(ROWS / 4), "next.done": IS_LAST & (EPISODE % 2 == 0)}
    return {
        "observation.state": np.float32(ROWS[:, None] * [1, -1]),
        "observation.grid": np.int16(ROWS[:, None, None] + np.eye(2, 3)),
        "action": np.float32(ROWS[:, None] + [0.5, 0, 0]),
        **(outcome if rewards else {}),
        "timestamp": np.float32(FRAME / FPS),
        "frame_index": FRAME,
        "episode_index": EPISODE,
        "index": ROWS,
        "task_index": EPISODE % 2,
    }


def write_video(path, images, codec="libx264", fps=FPS, keys_apart=2, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    # As root, SVT-AV1 gives its caller real-time priority, which every later test would inherit.
    scheduler = os.sched_getscheduler(0), os.sched_getparam(0)
    with contextlib.ExitStack() as stack:
        stack.callback(os.sched_setscheduler, 0, *scheduler)
        file = stack.enter_context(av.open(str(path), "w", options=options))
        stream = file.add_stream(codec, fps, options={"g": str(keys_apart), "crf": "18"})
        stream.height, stream.width, stream.pix_fmt = *images.shape[1:3], "yuv420p"
        for frame in *map(av.VideoFrame.from_ndarray, images), None:
            file.mux(stream.encode(frame))


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=4)


def change_info(root, change):
    info = json.loads((path := root / "meta" / "info.json").read_text())
    change(info)
    path.write_text(json.dumps(info))


def change_table(path, name, change):
    table = pq.read_table(path).to_pydict()
    write_table(path, table | {name: change(table.get(name))})


def _column(array):
    if array.ndim == 1:
        return pa.array(array)
    return pa.FixedSizeListArray.from_arrays(
        _column(array.reshape(-1, *array.shape[2:])), array.shape[1]
    )


def embedded(image, kind="PNG"):
    Image.fromarray(image).save(file := io.BytesIO(), kind)
    return {"bytes": file.getvalue(), "path": "frame.png"}


def write_lerobot(root, version="v3.0", codec="libx264", rewards=True):
    """With no `codec`, images lie in the tables. In version 3, a file holds several episodes."""
    columns, is_new = numbers(rewards), version == "v3.0"
    features = {
        name: {"dtype": array.dtype.name, "shape": array.shape[1:] or [1]}
        for name, array in columns.items()
    }
    shape = [*SIZE, 3] if is_new else [3, *SIZE]
    features = {
        n: {"dtype": "video" if codec else "image", "shape": shape} for n in CAMERAS
    } | features
    info = {"codebase_version": version, "fps": FPS, "features": features, "chunks_size": 2}
    if is_new:
        file = "chunk-{chunk_index:03d}/file-{file_index:03d}"
        info |= {
            "data_path": f"data/{file}.parquet",
            "video_path": f"videos/{{video_key}}/{file}.mp4",
        }
    else:
        chunk, file = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
        info["data_path"] = f"data/{chunk}/{file}.parquet"
        info["video_path"] = f"videos/{chunk}/{{video_key}}/{file}.mp4"
    episodes = [{"episode_index": i, "length": n, "tasks": []} for i, n in enumerate(LENGTHS)]
    for key, together in {
        "data": 3,
        **dict(zip(CAMERAS if codec else (), (2, 4), strict=False)),
    }.items():
        file_of = EPISODE // (together if is_new else 1)
        for number in np.unique(file_of).tolist():
            rows, prefix = ROWS[file_of == number], key if key == "data" else f"videos/{key}"
            place = {"chunk_index": number // 2, "file_index": number % 2}
            names = place | {"episode_index": number, "episode_chunk": number // 2}
            if key == "data":
                table = {name: _column(array[rows]) for name, array in columns.items()}
                table |= {n: list(map(embedded, pictures(rows, n))) for n in CAMERAS if not codec}
                write_table(root / info["data_path"].format(**names), table)
            else:
                path = root / info["video_path"].format(video_key=key, **names)
                write_video(path, pictures(rows, key), codec)
            for i in np.unique(EPISODE[rows]) if is_new else ():
                start = np.argmax(EPISODE[rows] == i) / FPS
                times = {"from_timestamp": start, "to_timestamp": start + LENGTHS[i] / FPS}
                episodes[i] |= {f"{prefix}/{name}": v for name, v in (place | times).items()}
    (meta := root / "meta").mkdir()
    (meta / "info.json").write_text(json.dumps(info | {"total_episodes": len(LENGTHS)}))
    if is_new:
        write_table(meta / "tasks.parquet", {"task_index": [0, 1], "__index_level_0__": TASKS})
        for i, some in enumerate((episodes[:3], episodes[3:])):
            table = pa.Table.from_pylist(some).to_pydict()
            write_table(meta / f"episodes/chunk-000/file-00{i}.parquet", table)
    else:
        tasks = [{"task_index": i, "task": task} for i, task in enumerate(TASKS)]
        for name, lines in ("episodes", episodes), ("tasks", tasks):
            (meta / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return root


def write_zarr(path, arrays, ends=None, version=2, **options):
    import zarr

    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else path
    root = zarr.open_group(store, mode="w", zarr_format=version)
    data = root.create_group("data")
    for name, array in arrays.items():
        data.create_array(name, data=array, chunks=(7, *array.shape[1:]), **options)
    ends = np.cumsum(LENGTHS) if ends is None else np.array(ends)
    root.create_group("meta").create_array("episode_ends", data=ends)
    root.store.close()
    return path
