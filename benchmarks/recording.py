"""A robot's control loop while its buffer grows, and batches from a recording on disk."""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import simplejpeg

from shmreplay import Field, TrajectoryBuffer

from .measure import OURS, Row
from .rivals.robot import BATCH, CAMERAS, FPS, VGA, filmed

TICKS, EPISODE, PASSED_BYTES = 10_000, 300, 4 << 30
FIELDS = dict.fromkeys(CAMERAS, Field((*VGA, 3), "uint8", compress="jpeg"))


def _fill(buffer, nbytes):
    films = filmed(0, EPISODE + 1, VGA).items()
    jpegs = {
        name: [simplejpeg.encode_jpeg(i, 90, "RGB", "420") for i in film] for name, film in films
    }
    while buffer.stats()["nbytes"] < nbytes:
        buffer.add_episode(jpegs, np.zeros((EPISODE, 6)), np.zeros(EPISODE), terminated=True)


def _encode(obs):
    for image in obs.values():
        simplejpeg.encode_jpeg(image, 90, "RGB", "420", False)


def _save_until(buffer, path, stop):
    while not stop.is_set():
        buffer.save(path)


def control_loop():
    """10,000 steps at 30 Hz, with two VGA cameras, as the store passes 4 GiB and is saved (ms)"""
    films, context = filmed(1, 100, VGA), multiprocessing.get_context("spawn")
    with (
        TrajectoryBuffer.create(FIELDS, Field(6), 200_000) as buffer,
        tempfile.TemporaryDirectory() as folder,
    ):
        _fill(buffer, PASSED_BYTES - (400 << 20))
        saver = context.Process(
            target=_save_until, args=(buffer, f"{folder}/b.h5", stop := context.Event())
        )
        saver.start()
        writer, spent, start = buffer.writer(), np.empty((TICKS, 2, 2)), time.perf_counter()
        writer.reset({name: film[0] for name, film in films.items()})
        calls = lambda obs: writer.step(np.zeros(6), obs, 0.0, False, False), _encode
        for tick, half in np.ndindex(TICKS, 2):
            obs = {name: film[(tick + 50 * half) % len(film)] for name, film in films.items()}
            time.sleep(max(0, start + (tick + half / 2) / FPS - time.perf_counter()))
            before = time.thread_time(), time.perf_counter()
            calls[half](obs)
            spent[tick, half] = time.thread_time() - before[0], time.perf_counter() - before[1]
        stop.set()
        saver.join()
        assert buffer.stats()["nbytes"] > PASSED_BYTES and saver.exitcode == 0
    names = [
        f"{call}, {clock} time"
        for call in ("A step", "Encoding alone")
        for clock in ("CPU", "wall")
    ]
    for name, times in zip(names, 1000 * spent.reshape(TICKS, 4).T, strict=True):
        figures = np.quantile(times, [0.5, 0.99, 0.999, 1])
        row = Row(name, dict(zip(("Median", "99%", "99.9%", "Slowest"), figures, strict=True)))
        yield row.note(f"the slowest is {figures[-1] / figures[0]:.2f} of the median")


def _read_from_disk():
    return int(dict(map(str.split, Path("/proc/self/io").read_text().splitlines()))["read_bytes:"])


def cold_file():
    """A batch of 32 such steps, from a file of 1 GB whose images are not in memory (MB)"""
    with tempfile.TemporaryDirectory() as folder:
        with TrajectoryBuffer.create(FIELDS, Field(6), 20_000, path=f"{folder}/b.ring") as buffer:
            empty = buffer.stats()["nbytes"]
            _fill(buffer, 10**9)
            wanted = BATCH * (buffer.stats()["used_bytes"] - empty) / len(buffer)
        with open(f"{folder}/b.ring", "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with TrajectoryBuffer.open(f"{folder}/b.ring", seed=0) as buffer:
            buffer.sample(20_000, fields=["action"])
            before, start = _read_from_disk(), time.perf_counter()
            buffer.sample(BATCH, fields=["obs"])
            read, seconds = _read_from_disk() - before, time.perf_counter() - start
    row = Row("Read from the disk", {OURS: read / 1e6, "its JPEGs": wanted / 1e6}).within(
        "its JPEGs"
    )
    yield row.note(f"it takes {1000 * seconds:.0f} ms, with decoding")
