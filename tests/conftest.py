import contextlib
import gc
import multiprocessing
import os
import secrets
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from shmreplay._cli.report import all_reports

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool does not survive the forks in these tests


RUN = f"test-{secrets.token_hex(3)}-"  # in the name of every segment that this process makes
OWN_SHM = [
    *("unshare", *["--map-root-user"] * (os.geteuid() != 0), "--mount"),
    *("sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"),
]


def pytest_xdist_auto_num_workers(config):
    """Tests run side by side only if each runner can have a /dev/shm of its own."""
    if all(".py" in argument for argument in config.args):  # a few files start quicker alone
        return 0
    try:
        subprocess.run([*OWN_SHM, "true"], check=True, capture_output=True, timeout=60)
    except (OSError, subprocess.CalledProcessError):
        return 0
    return min(len(os.sched_getaffinity(0)), 4)


def pytest_xdist_setupnodes(specs):
    for spec in specs:
        spec.python = shlex.join([*OWN_SHM, sys.executable])


def pytest_collection_modifyitems(items):
    """Those with the most time come first, so that no runner is left alone with one at the end."""

    def allowance(item):
        return marker.args[0] if (marker := item.get_closest_marker("timeout")) else 0

    items.sort(key=lambda item: allowance(item) < 500)


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and JAX


@pytest.fixture(autouse=True)
def nothing_is_left_in_shared_memory(monkeypatch):
    """Other programs' segments are never removed, not even by the sweep in `create`."""

    def is_left(report):
        if f"shmreplay.{report['name']}" in before or report["state"] == "being created":
            return False
        if RUN not in report["name"]:  # an interpreter that a test started, or else a stranger
            return report["name"].startswith("auto-") and report["state"] == "abandoned"
        return report["state"] != "in use" or {s["pid"] for s in report["attached"]} == {
            os.getpid()
        }

    def leftovers():
        nothing_new = set(os.listdir("/dev/shm")) <= before
        return [] if nothing_new else [r["name"] for r in all_reports() if is_left(r)]

    monkeypatch.setattr("shmreplay._shm.names.AUTOMATIC", f"auto-{RUN}")
    before = set(os.listdir("/dev/shm"))
    yield
    if leftovers():
        gc.collect()
    left = leftovers()
    for name in left:
        if RUN in name:
            Path(f"/dev/shm/shmreplay.{name}").unlink(missing_ok=True)
    assert not left


@pytest.fixture(autouse=True)
def workers_start_without_torch(monkeypatch):
    """Test modules lead to it, so each `Collectors` would import it for its workers."""
    monkeypatch.setattr("shmreplay._collectors.setup._LIBRARIES", ())


@pytest.fixture
def name():
    return RUN + secrets.token_hex(4)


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
