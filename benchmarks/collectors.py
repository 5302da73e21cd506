"""What many supervised workers cost."""

import importlib
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from shmreplay import Collectors, Field, ReplayBuffer

from .measure import Row

COUNT = 360


def _add_one(worker, buffer, modules):
    buffer.add(worker.index)
    time.sleep(3600)


def _megabytes(pid):
    """Its proportional set size, in which a shared page counts by its share."""
    return int(re.search(r"Pss: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1000


def _measure(method, library):
    """Workers are handed the library, so they need it, as if the script had imported it."""
    modules = [importlib.import_module(library)] if library else []
    with ReplayBuffer.create({"index": Field()}, COUNT) as buffer:
        start = time.perf_counter()
        with Collectors(_add_one, COUNT, args=(buffer, modules), start_method=method) as workers:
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
    for name, method, library in (
        ("forkserver, the default", "forkserver", None),
        ("forkserver, with torch", "forkserver", "torch"),
        ("fork", "fork", None),
    ):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            yield Row(name, fresh.submit(_measure, method, library).result())
