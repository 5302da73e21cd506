"""What the workers of cluster_cases.py do."""

import itertools
import os
import time

import numpy as np
from support import of_any_length

from shmreplay import ReplayBuffer

LIFE = 1 << 32  # a value is a life's seed times this, plus a count
EPISODE = 7


def tell_of_itself(worker, buffer, weights, queue):
    for x in range(worker.index, 600, worker.count):
        buffer.add(**{name: values[0] for name, values in of_any_length([x]).items()})
    queue.extend(**of_any_length(range(worker.index * 10, worker.index * 10 + 10)))
    first, version = weights.read()["w"], weights.wait(60)
    worker.report(
        seed=worker.seed,
        weights=(first[0], version, weights.read()["w"][0]),
        names=[name for name in os.listdir("/dev/shm") if "shmreplay" in name],
        gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


def count_for_ever(worker, buffer, folder, pause=0):
    """Its file has the number of rows that were acknowledged."""
    acknowledged = np.memmap(folder / str(worker.seed), np.int64, "w+", shape=1)
    for count in itertools.count():
        buffer.add(worker.seed * LIFE + count)
        acknowledged[0] = count + 1
        if pause:
            time.sleep(pause)


def write_all_kinds(worker, rows, steps, queue, weights, folder):
    """Every fifth episode is discarded, at its fourth step."""
    place = folder / f"{worker.seed}-{os.stat('/proc/self/ns/net').st_ino}"
    place.with_suffix(".new").write_bytes(bytes(8))
    acknowledged = np.memmap(place.with_suffix(".new").rename(place), np.int64, "r+")
    writer = steps.writer(defer_priority=True)
    for count in itertools.count():
        x, index = worker.seed * LIFE + count, count % EPISODE
        if not index:
            writer.reset(x)
            weights.read()
            time.sleep(0.005)
        step = writer.step(x, x + 1, 1, index == EPISODE - 1, False, said=str(x))
        steps.update_priorities([step], [1 + index])
        if index == 3 and count // EPISODE % 5 == 4:
            writer.discard()
        rows.add(x), queue.add(x)
        acknowledged[0] = count + 1


def add_some(worker, buffer, count):
    buffer.extend(np.arange(count))
    worker.report(index=worker.index)


def add_blanks(worker, buffer, count):
    buffer.extend(np.zeros((count, *buffer.fields["x"].shape), np.uint8))


def sample(worker, buffer):
    buffer.sample(1)


def attach(worker, name):
    ReplayBuffer.attach(name)


def hang(worker, buffer):
    time.sleep(600)
