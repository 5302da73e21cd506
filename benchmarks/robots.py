"""Robots' batches beside LeRobot's loader and the codec, loading its datasets, and epochs."""

import time

import av
import numpy as np
import simplejpeg
import torch  # noqa: F401  # which resizes, and is imported before anything is timed
from av.video.reformatter import VideoReformatter

from shmreplay import Field, TrajectoryBuffer

from . import rivals
from .measure import FLOOR, OURS, Row, most_private_megabytes, race
from .rivals.robot import BATCH, CAMERAS, CHUNK, EPISODES, SMALL, STEPS, VGA, dataset_at, filmed
from .workloads import vector_episodes

WINDOW = {"offsets": {"action": range(CHUNK)}, "fields": ["obs", "action", "mask"]}
RIVAL = "LeRobot"
QUALITY = 90, "RGB", "420", False


def _filled(compress):
    cameras = dict.fromkeys(CAMERAS, Field((*SMALL, 3), "uint8", compress=compress))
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
                **turns.get(str(SMALL), {}),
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


def _decode_videos(to_rgb):
    for path in dataset_at(VGA).glob("videos/*/*/*.mp4"):
        with av.open(str(path)) as file:
            reformatter, file.streams.video[0].thread_count = VideoReformatter(), 1
            for frame in file.decode(video=0):
                if to_rgb:
                    reformatter.reformat(frame, format="rgb24", threads=1)


def _load(**options):
    return TrajectoryBuffer.load(dataset_at(VGA), **{"workers": 1} | options)


def robot_datasets():
    """Loading 1,200 steps that LeRobot wrote, with two 480 x 640 AV1 videos (ms a step)"""
    if not dataset_at(VGA).exists():  # which `robot_batches` leaves, if LeRobot is installed
        return
    kinds = {
        "Resized to 224 x 224": {"resize": SMALL},
        "Resized, as JPEG": {"resize": SMALL, "compress": "jpeg"},
        "Whole": {},
        "Whole, as JPEG": {"compress": "jpeg"},
    }
    for name, options in kinds.items():
        calls = {
            OURS: "load(**options).close()",
            "Two workers": "load(**options, workers=2).close()",
            "Decoding alone": "decode(to_rgb=True)",
        }
        times = race(calls, 5, load=_load, options=options, decode=_decode_videos)
        times = {key: each / 1000 / (EPISODES * STEPS) for key, each in times.items()}
        row = Row(name, times).within("Decoding alone")
        private = most_private_megabytes(
            lambda options=options: _load(**options, workers=2).close()
        )
        gain = times[OURS] / times["Two workers"]
        yield row.note(f"two are {gain:.2f} times as fast, with {private:.0f} MB of private memory")


def robot_training():
    """ACT's batch, from that dataset (ms a call)"""
    with rivals.running({RIVAL: "lerobot"}) as (turns, _):
        sizes = {"JPEG at 224 x 224": SMALL, "JPEG at 480 x 640": None} if turns else {}
        for name, resize in sizes.items():
            start = time.perf_counter()
            with _load(resize=resize, compress="jpeg", workers=2) as ours:
                seconds, size = time.perf_counter() - start, ours.stats()["nbytes"] / 1e6
                calls = {OURS: f"ours.sample({BATCH}, **window)", **turns[str(VGA)]}
                times = race(calls, 9, 0.2, ours=ours, window=WINDOW)
            row = Row(name, {key: each / 1000 for key, each in times.items()}).faster(RIVAL)
            yield row.note(f"two workers load it in {seconds:.1f} s, into {size:.0f} MB")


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
