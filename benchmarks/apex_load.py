"""The replay traffic of the Ape-X paper (Horgan et al., 2018). It needs 15 GB of shared memory."""

import itertools
import statistics
import time

import numpy as np

from .measure import Row
from .workloads import atari_episodes, breakout

CAPACITY, ACTORS = 2_000_000, 360
STEPS, BATCHES, BATCH = 12_500, 19, 512  # a second


def _play(buffer, obs, start):
    """Each `next` adds one step with its priority."""
    writer = buffer.writer()
    while True:
        writer.reset(obs[start])
        for stack in obs[start + 1 :]:
            yield writer.step(0, stack, 0.0, False, False, priority=1.0)
        start = 0


def apex_load():
    """Ape-X's load: 360 actors add 12,500 Atari steps a second, and 19 batches of 512 go out"""
    obs, errors = breakout(120), np.random.default_rng(0).random(BATCH)
    for name, compress, ratio in [
        ("Plain", None, None),
        ("LZ4", "lz4", None),
        ("LZ4, ratio=10", "lz4", 10),
    ]:
        with atari_episodes(obs, CAPACITY, compress, ratio, alpha=0.6) as buffer:
            actors = itertools.cycle([_play(buffer, obs, i % 100) for i in range(ACTORS)])
            adding, sampling = [], []
            for _ in range(9):
                start = time.process_time()
                for actor in itertools.islice(actors, STEPS):
                    next(actor)
                adding.append((middle := time.process_time()) - start)
                for _ in range(BATCHES):
                    buffer.update_priorities(buffer.sample(BATCH, n_step=3).ids, errors)
                sampling.append(time.process_time() - middle)
            add, sample = (100 * statistics.median(times) for times in (adding, sampling))
            values = {"adding (% of a core)": add, "sampling (%)": sample}
            row = Row(name, values | {"GB": buffer.stats()["nbytes"] / 1e9})
        yield row.note(f"{add + sample:.0f}% of a core")
