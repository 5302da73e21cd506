"""The core is clean under AddressSanitizer and UndefinedBehaviorSanitizer."""

import subprocess
import sys

import pytest
from cores import drive, long_run, with_fault_points
from support import ROOT, exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SANITIZERS = ("-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# Every other test file is run. These ask nothing new of the core, or build one of their own.
LEFT_OUT = [
    *("adapters", "cli", "collectors", "config", "datasets", "failing", "project"),
    *("ring/test_faults.py", "ring/test_models.py", "ring/test_sanitizers.py"),
    *("shm/test_exit.py", "shm/test_lifetime.py", "shm/test_room.py", "storage/test_lapped.py"),
    *("trajectory/test_environments.py", "values/test_other_libraries.py"),
    *("values/test_oversized.py", "shm/test_interrupts.py", "reading/test_first_rows.py"),
    *("cluster/test_killed_ends.py", "cluster/test_cluster.py", "weak_memory"),
]


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    # A stack for each allocation, and a long quarantine that each fork copies, are what is slow.
    options = "malloc_context_size=0:quarantine_size_mb=16"
    return with_fault_points(tmp_path_factory.mktemp("sanitized"), *SANITIZERS) | {
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": f"detect_leaks=0:allocator_may_return_null=1:{options}",
        "PYTHONMALLOC": "malloc",
        "PYTEST_PLUGINS": "patient_fork",
    }


@pytest.mark.parametrize("marks", ["not slow", exhaustive("slow and not exhaustive")])
def test_the_core_is_clean_in_the_other_tests(marks, env):
    ignored = [ROOT / "tests" / path for path in LEFT_OUT]
    assert all(path.exists() for path in ignored)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-n0",
        "-p",
        "no:cacheprovider",
        "--capture=sys",
    ]
    names = "killing or any_line or large or memory_does_not_grow or portable or fence"
    command += ["-m", marks, "-k", f"not ({names})"]
    command += [ROOT / "tests", *(f"--ignore={path}" for path in ignored)]
    subprocess.run(command, env=env, check=True, timeout=1700)


@pytest.mark.exhaustive
@long_run
def test_the_core_is_clean_at_every_fault_point(env):
    result = drive(env, "once")
    assert result.returncode == 0, result.stderr
