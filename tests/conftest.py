import contextlib
import gc
import multiprocessing
import os
import secrets
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from shmreplay._cli.report import all_reports

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive the forks in these tests


@pytest.fixture(autouse=True)
def nothing_is_left_in_shared_memory():
    def leftovers():
        """New segments, except those that other programs on this machine are using."""
        if set(os.listdir("/dev/shm")) <= before:
            return []
        return [
            r["name"]
            for r in all_reports()
            if f"shmreplay.{r['name']}" not in before
            and r["state"] != "being created"
            and (r["state"] != "in use" or {s["pid"] for s in r["attached"]} == {os.getpid()})
        ]

    before = set(os.listdir("/dev/shm"))
    yield
    if leftovers():
        gc.collect()
    left = leftovers()
    for name in left:
        Path(f"/dev/shm/shmreplay.{name}").unlink(missing_ok=True)
    assert not left


@pytest.fixture
def name():
    return f"test-{secrets.token_hex(6)}"


@pytest.fixture
def closing():
    """`closing(handle)` returns it, and closes it after the test and the test's processes."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def start(closing):
    """Starts `target(*args)` in a process, which is killed if it outlives the test."""
    processes = []

    def start(target, *args, method="fork"):
        process = multiprocessing.get_context(method).Process(target=target, args=args)
        process.start()
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.join(10)
