"""Runs ray_cases.py on two local nodes, in a network namespace where that is allowed."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from support import ROOT, numbers, on_loopback, python, strike_at_line, with_tmpfs

from shmreplay._ray.folder import Save, files_in


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_shards_pass_their_cases_on_two_nodes():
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


def test_a_folder_holds_one_whole_save_wherever_its_saver_is_killed(tmp_path):
    def save(folder, shards):
        made = Save(folder, shards)
        for shard in range(shards):
            (file := Path(made.file(shard))).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(str(shards))
        made.commit([])

    for nth in itertools.count(1):
        save(folder := tmp_path / str(nth), 3)
        killed = strike_at_line(partial(save, folder, 2), nth, signal.SIGKILL, ["_ray/folder"])
        assert [Path(file).read_text() for file in files_in(folder)] in (["3"] * 3, ["2"] * 2)
        save(folder, 1)
        assert os.listdir(folder) == ["shard-0000.h5"]
        if not killed:
            break
    assert nth > 15
