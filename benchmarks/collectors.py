"""What many supervised workers cost."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from shmreplay import Collectors, Field, ReplayBuffer

from .measure import Row

COUNT = 360


def _add_one(worker, buffer):
    buffer.add(worker.index)
    time.sleep(3600)


def _megabytes(pid):
    """Its proportional set size, in which a shared page counts by its share."""
    return int(re.search(r"Pss: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1000


def _measure(method, preload):
    multiprocessing.set_forkserver_preload(preload)
    with ReplayBuffer.create({"index": Field()}, COUNT) as buffer:
        start = time.perf_counter()
        with Collectors(_add_one, COUNT, args=(buffer,), start_method=method) as workers:
            buffer.wait_for(COUNT, timeout=600)
            started = time.perf_counter() - start
            megabytes, busy = sum(map(_megabytes, workers.pids)), time.process_time()
            time.sleep(3)
            busy, start = time.process_time() - busy, time.perf_counter()
        return {
            "start (s)": started,
            "stop (s)": time.perf_counter() - start,
            "MB a worker": megabytes / COUNT,
            "% of a core to supervise": 100 * busy / 3,
        }


def collectors():
    """360 collectors, from none until each has added a row"""
    for name, method, preload in (
        ("forkserver", "forkserver", []),
        ("forkserver, shmreplay preloaded", "forkserver", ["shmreplay"]),
        ("forkserver, shmreplay and torch preloaded", "forkserver", ["shmreplay", "torch"]),
        ("spawn", "spawn", []),
        ("fork", "fork", []),
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            yield Row(name, fresh.submit(_measure, method, preload).result())
