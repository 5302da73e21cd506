"""Writers flat out, one row a call, against prioritized learners that only sample and update."""

import contextlib
import mmap
import multiprocessing
import os
import time

import numpy as np

from .measure import Row, figure
from .workloads import IMAGE, VECTOR

SECONDS = 1.5


def write_rows(buffer, row, tally):
    obs, action, reward, next_obs, done = row.values()
    while not tally[0]:
        for _ in range(10):
            buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)
        tally[1] += 10


def _learn(buffer, n, tally):
    errors = np.random.default_rng(0).random(n)
    while not tally[0]:
        batch = buffer.sample(n)
        buffer.update_priorities(batch["indexes"] if isinstance(batch, dict) else batch.ids, errors)
        tally[1] += 1


@contextlib.contextmanager
def running(jobs, patience=60):
    """Yields each job's stop flag and count. A kill would hang cpprb, so it is the last resort."""
    tallies = [memoryview(mmap.mmap(-1, 16)).cast("q") for _ in jobs]
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=f, args=(*arguments, tally))
        for (f, *arguments), tally in zip(jobs, tallies, strict=True)
    ]
    try:
        for process in processes:
            process.start()
        time.sleep(0.4)
        yield tallies
    finally:
        for tally in tallies:
            tally[0] = 1
        for process in processes:
            process.join(patience)
            process.kill()
            process.join()


def _rates(buffer, workload, writers, learners):
    """Rows written and batches learned, a second."""
    jobs = [(write_rows, buffer, workload.row())] * writers + [
        (_learn, buffer, 256 if workload is VECTOR else 32)
    ] * learners
    with running(jobs) as tallies:
        before, start = [tally[1] for tally in tallies], time.perf_counter()
        time.sleep(SECONDS)
        rates = np.subtract([tally[1] for tally in tallies], before) / (time.perf_counter() - start)
    return rates[:writers].sum(), rates[writers:].sum()


def contention():
    """Writers against busy learners (rows or batches a second, over all processes)"""
    for workload in VECTOR, IMAGE:
        ours, peer = workload.ours(alpha=0.6), workload.cpprb("MPPrioritizedReplayBuffer")
        idle = _rates(ours, workload, 0, 1)[1]
        for writers, learners in ((1, 1), (2, 1), (4, 1), (8, 1), (14, 1), (4, 2)):
            (rows, batches), (their_rows, their_batches) = (
                _rates(b, workload, writers, learners) for b in (ours, peer)
            )
            values = {
                "rows": rows,
                "cpprb's rows": their_rows,
                "batches": batches,
                "cpprb's batches": their_batches,
            }
            row, ratio = (
                Row(f"{workload.name}, {writers} + {learners}", values),
                rows / max(their_rows, 1),
            )
            if writers + learners <= len(os.sched_getaffinity(0)):  # or else the scheduler decides
                row.note(f"{figure(ratio)} times cpprb's rows")
                if workload is VECTOR and learners == 1:
                    row.note(f"learner at {batches / idle:.0%} of idle")
            yield row


def latency():
    """One Vector add beside a busy learner (µs, including about 0.1 for the clock)"""
    obs, action, reward, next_obs, done = VECTOR.row().values()
    for name, buffer in (
        ("shmreplay", VECTOR.ours(alpha=0.6)),
        ("cpprb", VECTOR.cpprb("MPPrioritizedReplayBuffer")),
    ):
        times, clock = [], time.perf_counter_ns
        with running([(_learn, buffer, 256)]):
            end = clock() + 3e9
            while (start := clock()) < end:
                buffer.add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=done)
                times.append(clock() - start)
        yield Row(name, {f"p{q}": np.percentile(times, q) / 1000 for q in (50, 99.9)})
