"""Robots' batches beside LeRobot's loader and the codec, loading its datasets, and epochs."""

import statistics
import time

import av
import numpy as np
import simplejpeg
from av.video.reformatter import VideoReformatter

from shmreplay import Field, TrajectoryBuffer

from . import rivals
from .measure import FLOOR, OURS, Row, most_private_megabytes, race
from .rivals.robot import ACT, BATCH, CAMERAS, CHUNK, DATASET, EPISODES, SHAPE, STEPS, filmed
from .workloads import vector_episodes

WINDOW = {"offsets": {"action": range(CHUNK)}, "fields": ["obs", "action", "mask"]}
RIVAL = "LeRobot"
QUALITY = 90, "RGB", "420", False


def _filled(compress):
    cameras = dict.fromkeys(CAMERAS, Field(SHAPE, "uint8", compress=compress))
    buffer = TrajectoryBuffer.create(cameras, Field(6), EPISODES * (STEPS + 1))
    for episode in range(EPISODES):
        films = filmed(episode, STEPS + 1)
        buffer.add_episode(films, np.zeros((STEPS, 6)), np.zeros(STEPS), terminated=False)
    return buffer


def robot_batches():
    """ACT's batch: 32 steps, each with two 224 x 224 images and 100 actions (ms a call, or MB)"""
    raw, jpeg = _filled(None), _filled("jpeg")
    images = np.concatenate(list(raw.sample(BATCH)["obs"].values()))
    jpegs = [simplejpeg.encode_jpeg(image, *QUALITY) for image in images]

    def by_hand():
        chunks = raw.sample_sequences(BATCH, CHUNK, pad=True, fields=["action", "mask"])
        return raw.get(chunks.ids, fields=["obs"])

    def decode():
        for data, image in zip(jpegs, images, strict=True):
            simplejpeg.decode_jpeg(data, buffer=image)

    with rivals.running({RIVAL: "lerobot"}) as (turns, _):
        for name, other, buffer, floor in (
            ("Raw images", "Two calls by hand", raw, by_hand),
            ("JPEG at quality 90", "simplejpeg alone", jpeg, decode),
        ):
            calls = {
                OURS: f"ours.sample({BATCH}, **window)",
                FLOOR: "floor()",
                **turns.get(ACT, {}),
            }
            times = race(calls, round_seconds=0.2, ours=buffer, window=WINDOW, floor=floor)
            row = Row(name, {key: each / 1000 for key, each in times.items()}).compared_with(other)
            yield row.faster(RIVAL) if turns else row

    take = "for _ in ours.epoch(32, workers={}, **window): pass"
    times = race({OURS: take.format(2), FLOOR: take.format(1)}, 7, ours=jpeg, window=WINDOW)
    times = {key: each / 1000 / len(jpeg.epoch(BATCH)) for key, each in times.items()}
    yield Row("JPEG, with two workers", times).compared_with("One worker")
    sizes = {OURS: jpeg.stats()["nbytes"] / 1e6, FLOOR: raw.stats()["nbytes"] / 1e6}
    yield Row("Memory, with JPEG", sizes).compared_with("Raw images")


def _decode_videos(encode):
    for path in DATASET.glob("videos/*/*/*.mp4"):
        with av.open(str(path)) as file:
            reformatter = VideoReformatter()
            for frame in file.decode(video=0):
                image = reformatter.reformat(frame, format="rgb24").to_ndarray()
                if encode:
                    simplejpeg.encode_jpeg(np.ascontiguousarray(image), *QUALITY)


def _cpu_seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def robot_datasets():
    """Loading 1,200 steps that LeRobot wrote, with two AV1 videos (seconds of CPU, or MB)"""
    if not DATASET.exists():  # which `robot_batches` leaves, if LeRobot is installed
        return
    for name, other, compress in (
        ("Raw", "Decoding the videos", None),
        ("As JPEG", "That, and encoding", "jpeg"),
    ):
        calls = {
            OURS: lambda compress=compress: TrajectoryBuffer.load(
                DATASET, compress=compress
            ).close(),
            FLOOR: lambda compress=compress: _decode_videos(compress),
        }
        rounds = [{key: _cpu_seconds(call) for key, call in calls.items()} for _ in range(6)][1:]
        times = {key: statistics.median(each[key] for each in rounds) for key in calls}
        yield Row(name, times).compared_with(other)
    yield Row("Private memory at its peak", {OURS: most_private_megabytes(calls[OURS])})


def epochs():
    """An epoch of a million Vector steps, beside as many rows from `sample` (ms)"""
    with vector_episodes(1_001_000, 1000) as ours:
        for name, size, window in (
            ("Sequences of 64, 32 a batch", 32, {"length": 64}),
            ("The same, with a stride of 64", 32, {"length": 64, "stride": 64}),
            ("Chunks of 50 actions, 256 a batch", 256, {"offsets": {"action": range(50)}}),
            ("Transitions, 256 a batch", 256, {}),
        ):
            count = len(ours.epoch(size, **window))
            calls = {
                OURS: "for _ in ours.epoch(size, **window): pass",
                "sample": f"for _ in range({count}): ours.sample(size, **window)",
            }
            times = race(calls, 7, ours=ours, size=size, window=window)
            yield Row(name, {key: each / 1000 for key, each in times.items()}).within("sample")
