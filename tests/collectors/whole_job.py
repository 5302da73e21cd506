"""A job as the manual advises, for test_whole_job.py. Arguments: a name, and a folder.

Each worker notes the rows that it was told are stored, in a file of its own.
"""

import itertools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

from shmreplay import Collectors, Field, RateLimiter, ReplayBuffer, SharedQueue, SharedWeights

FIELDS = {"tag": Field((), "int64"), "version": Field((), "int64")}
LIMITER = RateLimiter(samples_per_insert=4, min_size=20, tolerance=100)


def collect(worker, buffer, weights, scratch, folder):
    model = {"w": np.zeros(1)}
    with open(folder / f"{os.getpid()}.tags", "ab", buffering=0) as notes:
        for tag in itertools.count(worker.seed << 32):  # so a seed that comes twice shows
            weights.pull(model)
            buffer.add(tag, weights.pulled_version)
            notes.write(np.int64(tag).tobytes())


def save(buffer, weights, folder):
    (folder / "draft").write_text(str(weights.version))
    (folder / "draft").replace(folder / "version")
    buffer.save(folder / "buffer.h5")


def main(name, folder):
    signals, options, version = set(), {"name": name, "exist_ok": True}, 1
    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, lambda number, _: signals.add(number))
    if (folder / "buffer.h5").exists():
        buffer = ReplayBuffer.load(folder / "buffer.h5", **options, overwrite=True)
        version = int((folder / "version").read_text())
    else:
        buffer = ReplayBuffer.create(FIELDS, 10**6, alpha=0.6, limiter=LIMITER, **options)
    model = {"w": np.zeros(1)}
    weights = SharedWeights.create(model, version=version, name=f"{name}-w", exist_ok=True)
    scratch = SharedQueue.create(FIELDS, 1)  # which has an automatic name
    args, seed = (buffer, weights, scratch, folder), (0, buffer.stats()["added"])
    with Collectors(collect, 2, args=args, restarts=30, seed=seed):
        print(scratch.name, flush=True)
        for update in itertools.count(1):
            batch = buffer.sample(16)
            buffer.update_priorities(batch.ids, batch["tag"] % 7)
            weights.publish(model)
            time.sleep(0.002)
            if signal.SIGTERM in signals:
                break
            if update % 50 == 0 or signal.SIGUSR1 in signals:
                signals.discard(signal.SIGUSR1)
                save(buffer, weights, folder)
    save(buffer, weights, folder)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
