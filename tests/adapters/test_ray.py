"""Runs ray_cases.py on two local nodes, in a network namespace where that is allowed."""

import os
import pickle
import subprocess
import sys

import pytest
from support import ROOT, numbers, on_loopback, python, with_tmpfs


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_on_two_nodes():
    command = [
        *on_loopback(),
        sys.executable,
        "-m",
        "pytest",
        "-x",
        ROOT / "tests" / "adapters" / "ray_cases.py",
    ]
    subprocess.run(
        command, check=True, timeout=550, env={**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    )


def test_a_handle_on_another_machine_says_to_use_shards():
    with numbers(4) as buffer:
        code = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))"
        result = python(
            code, pickle.dumps(buffer).hex(), before=with_tmpfs("/dev/shm", "1m"), check=False
        )
    assert "another machine" in result.stderr and "ShardedBuffer" in result.stderr
