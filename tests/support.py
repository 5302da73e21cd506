"""Small helpers that several test files share."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from shmreplay import Field, ReplayBuffer

ROOT = Path(__file__).parent.parent
PATIENCE = 60
NUMBER = {"x": Field((), "int64")}


def numbers(capacity, count=0, **options):
    """A buffer whose row i holds x = i."""
    buffer = ReplayBuffer.create(NUMBER, capacity, **options)
    buffer.extend(np.arange(count))
    return buffer


def path_of(name):
    return Path(f"/dev/shm/shmreplay.{name}")


def finish(*processes):
    for process in processes:
        process.join(PATIENCE)
        assert process.exitcode == 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dead(process):
    process.join(PATIENCE)
    assert process.exitcode == -signal.SIGKILL


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def blocked(call, *args, **kwargs):
    """Starts a call in a thread, asserts that it blocks, and returns its future."""
    future = Future()

    def run():
        try:
            future.set_result(call(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    time.sleep(0.15)
    assert not future.done(), f"it did not block: {future.result()}"
    return future


def python(code, *args, before=(), check=True, **options):
    """Runs code in an interpreter that is not related to this one."""
    command = [*before, sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=2 * PATIENCE, **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def unshare(*flags):
    """The prefix that runs a command in new namespaces. Skips the test if that is forbidden."""
    prefix = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), *flags]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True, timeout=PATIENCE)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot make namespaces here")
    return prefix


def with_tmpfs(directory, size):
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    return [*unshare("--mount"), "sh", "-c", script, str(directory)]


def assert_distributed(drawn, masses):
    """`drawn` indexes `masses`: a chi-square test, and nothing drawn without mass."""
    masses = np.asarray(masses, float)
    counts = np.bincount(np.ravel(drawn), minlength=len(masses))
    assert not counts[masses == 0].any()
    expected = masses[masses > 0] / masses.sum() * counts.sum()
    assert stats.chisquare(counts[masses > 0], expected).pvalue > 1e-5


def assert_same(found, expected):
    """Nested values are equal, keys in order too."""
    if hasattr(expected, "keys"):
        assert list(found) == list(expected)
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_array_equal(found, expected)


def atari(game):
    """The usual preprocessing, and a stack of four frames."""
    import ale_py
    import gymnasium as gym

    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)
