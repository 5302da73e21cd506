"""Small helpers that several test files share."""

import contextlib
import gzip
import multiprocessing
import os
import re
import shutil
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

from shmreplay import Field, Ragged, ReplayBuffer

ROOT = Path(__file__).parent.parent
PATIENCE = 60
DATA = ROOT / "tests" / "data"
NUMBER = {"x": Field((), "int64")}
START_METHODS = ["forkserver", "spawn", "fork"]


def slow(*values, **options):
    """A parameter that only `pytest -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def exhaustive(*values, **options):
    """A parameter that CI leaves out, since a shorter one covers the same ground."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.exhaustive], **options)


each_start_method = pytest.mark.parametrize("method", ["forkserver", slow("spawn"), "fork"])


def numbers(capacity, count=0, **options):
    """A buffer whose row i holds x = i."""
    buffer = ReplayBuffer.create(NUMBER, capacity, **options)
    buffer.extend(np.arange(count))
    return buffer


ANY_LENGTH = {
    "x": Field((), "int64"),
    "points": Field((None, 3), store_as="float16"),
    "group": Field((2, None), "int32", compress="lz4"),
    "text": Field((), str),
    "blobs": Field(2, bytes),
}


def of_any_length(xs):
    """The values of `ANY_LENGTH` that go with these numbers, as lists."""
    xs = np.asarray(xs).tolist()
    return {
        "x": xs,
        "points": [np.full((x % 4 * 3, 3), x % 1000, np.float32) for x in xs],
        "group": [[np.arange(x % 7 * 100, dtype=np.int32), [x] * (x % 2)] for x in xs],
        "text": ["\0é🦾" * (x % 3) for x in xs],
        "blobs": [np.array([b"\xff\0" * (x % 5), b""], object) for x in xs],
    }


def assert_of_any_length(batch):
    assert batch.size
    expected = of_any_length(batch["x"])
    assert_same(batch, expected | {"text": np.array(expected["text"], object)})
    assert batch["text"].tolist() == expected["text"]  # since NumPy ignores NULs at the end


def of_any_lengths(capacity, count, **options):
    buffer = ReplayBuffer.create(ANY_LENGTH, capacity, **options)
    buffer.extend(**of_any_length(range(count)))
    return buffer


def path_of(name):
    return Path(f"/dev/shm/shmreplay.{name}")


def finish(*processes):
    for process in processes:
        process.join(PATIENCE)
        if process.is_alive():
            os.kill(process.pid, signal.SIGABRT)  # a forked child then prints its stack
            process.join(PATIENCE)
            pytest.fail(f"{process.name} was still running after {PATIENCE} s")
        assert process.exitcode == 0


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dead(process):
    process.join(PATIENCE)
    assert process.exitcode == -signal.SIGKILL


def abandon(start, **options):
    """Returns the name of a buffer of three rows whose only user was killed."""
    receiver, sender = multiprocessing.Pipe()

    def create_and_die():
        buffer = numbers(8, 3, **options)
        sender.send(buffer.name)
        die()

    dead(start(create_and_die))
    assert receiver.poll(PATIENCE)
    return receiver.recv()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def processes_with(variable):
    """The running processes that have "NAME=value" in the environment that they started with."""

    def has_it(pid):
        try:
            return variable.encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            return False

    return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and has_it(pid)]


def signal_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def in_thread(call, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(call(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def blocked(call, *args, **kwargs):
    """Starts a call in a thread, asserts that it blocks, and returns its future."""
    future = in_thread(call, *args, **kwargs)
    time.sleep(0.15)
    assert not future.done(), f"it did not block: {future.result()}"
    return future


def python(code, *args, before=(), check=True, timeout=2 * PATIENCE, **options):
    """Runs code in an interpreter that is not related to this one."""
    command = [*before, sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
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
    elif isinstance(found, Ragged):
        assert_same(tuple(found), tuple(expected))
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


def strike_at_line(
    action,
    nth,
    signal_number,
    modules=(
        "_shm/segment",
        "_shm/creating",
        "_shm/attachment",
        "_shm/names",
        "_shm/header",
        "_shm/linux",
    ),
):
    """Runs `action` in a child, up to its nth line in these modules. None if it has fewer."""
    files = tuple(f"shmreplay/{module}.py" for module in modules)
    seen = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if (place := (frame.f_code, frame.f_lineno, frame.f_back.f_lineno)) not in seen:
            seen.add(place)
            if len(seen) == nth:
                os.kill(os.getpid(), signal_number)
        return trace

    if not (pid := os.fork()):
        try:
            sys.settrace(trace)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitpid(pid, os.WUNTRACED)[1]
    assert not os.WIFEXITED(status) or status == 0
    return None if status == 0 else pid


def record_singly(buffer, env, steps):
    """Returns each step's id, with its observations as the environment gave them."""
    seen, writer, obs = {}, buffer.writer(), env.reset(seed=0)[0]
    env.action_space.seed(0)
    writer.reset(obs)
    for _ in range(steps):
        result = env.step(action := env.action_space.sample())
        seen[writer.step(action, *result)] = obs, result[0]
        obs = result[0]
        if result[2] or result[3]:
            writer.reset(obs := env.reset()[0])
    return seen


def assert_recorded(buffer, seen):
    batch = buffer.sample(len(seen), replace=False)
    for row_id, row in zip(batch.ids, batch.rows(), strict=True):
        assert_same((row.obs, row.next_obs), seen[row_id])


def on_loopback():
    """The prefix that gives a command a network of its own, and ends its processes with it."""
    # Ray notes a running cluster's address in its folder, and another test would try to join that.
    own = "mkdir -p /tmp/ray && mount -t tmpfs tmpfs /tmp/ray && mount -t tmpfs tmpfs /dev/shm"
    script = f'ip link set lo up && {own} && "$@"'
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    return [
        *unshare("--net", "--pid", "--fork", "--mount-proc", "--kill-child"),
        "sh",
        "-c",
        script,
        "sh",
    ]


def snippets(page, language="python"):
    """A page's fenced code; for the page of idioms, then the last cell of each table row too."""
    text = page.read_text()
    cells = re.findall(r"(?m)\| `([^`]*)` \|$", text) if page.stem == "migrating" else []
    return "\n".join(re.findall(f"```{language}\n(.*?)```", text, re.DOTALL) + cells)


def unzipped(name, folder):
    """A copy of one of the file-backed buffers that earlier releases wrote."""
    (folder / name).write_bytes(gzip.decompress((DATA / f"{name}.ring.gz").read_bytes()))
    return folder / name


def picture(number, height=32, width=40):
    """A smooth RGB image, which differs plainly from those of nearby numbers."""
    y, x = np.mgrid[:height, :width]
    waves = np.sin((x / width + y / height / 2 + number * 0.9)[..., None] + np.arange(3))
    return (128 + 90 * waves).astype(np.uint8)
