"""Runs ray_cases.py on two local nodes, in a network namespace where that is allowed."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import NUMBER, ROOT, numbers, on_loopback, python, strike_at_line, with_tmpfs

from shmreplay import TrajectoryBuffer
from shmreplay._ray.folder import Save, files_in
from shmreplay._ray.shard import draw
from shmreplay._reading.windows.window import window_of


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


def test_a_shards_estimate_of_its_windows_errs_by_less_than_a_large_batch_varies():
    with TrajectoryBuffer.create(NUMBER["x"], NUMBER["x"], 1000, seed=0) as buffer:
        writer, n = buffer.writer(), 2000
        for step in range(600):
            if step % 3 == 0:
                writer.reset(0)
            writer.step(0, 0, 0, step % 3 == 2, False)
        window = window_of({"length": 3}, True)
        shards = [draw(buffer, window, n, False) for _ in range(100)]
    errors = [shard.mass * shard.drawable / 200 - 1 for shard in shards]  # one window an episode
    assert np.mean(np.square(errors)) < 0.5 / n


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
