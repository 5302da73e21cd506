"""A checkpoint of episodes keeps their windows, however slowly it is compressed."""

import contextlib
import time
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from support import PATIENCE, eventually

from shmreplay import ClosedError, Field, OverrunError, TrajectoryBuffer
from shmreplay._storage import saving
from shmreplay._storage.export import BlockReader
from shmreplay._storage.log import write_header

LANES, CAPACITY = 4096, 200_000


@pytest.fixture
def buffer(closing):
    return closing(TrajectoryBuffer.create(Field(4), Field(), CAPACITY))


def stepper(buffer):
    """Returns a function that makes so many steps in every lane."""
    writer = buffer.vector_writer(SimpleNamespace(num_envs=LANES, autoreset_mode="NextStep"))
    obs, zeros = np.random.default_rng(0).random((50, LANES, 4), np.float32), np.zeros(LANES, bool)
    writer.reset(obs[0])

    def step(count):
        for t in range(count):
            writer.step(zeros, obs[t % 50], zeros, zeros, zeros)

    return step


def windows_in(file):
    with TrajectoryBuffer.load(file) as loaded:
        loaded.check()
        return loaded.sample_sequences(CAPACITY, 16, replace=False, partial=True).size


LIVE = CAPACITY - 16 * LANES


def test_beside_a_writer_of_850_000_steps_a_second(buffer, start, tmp_path):
    def write():
        step, began = stepper(buffer), time.monotonic()
        with contextlib.suppress(ClosedError):
            for count in range(int(PATIENCE * 850_000 / LANES)):
                time.sleep(max(0, began + count * LANES / 850_000 - time.monotonic()))
                step(1)

    buffer.save(tmp_path / "a.h5")  # which imports h5py
    start(write)
    eventually(lambda: buffer.stats()["added"] > CAPACITY)
    buffer.save(tmp_path / "a.h5", compression="gzip")
    buffer.shutdown()
    assert windows_in(tmp_path / "a.h5") >= 0.9 * LIVE


@pytest.fixture
def lapping(buffer, monkeypatch):
    """The ring moves on by a fifth each time that a block is compressed."""
    step, store = stepper(buffer), h5py.Dataset.__setitem__
    step(60)

    def slowly(dataset, *arguments):
        step(10 * (dataset.name == "/obs"))
        store(dataset, *arguments)

    monkeypatch.setattr(h5py.Dataset, "__setitem__", slowly)


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("lapping")
def test_a_save_that_is_overtaken_starts_again_and_loses_nothing(buffer, tmp_path):
    buffer.save(tmp_path / "a.h5", compression="lzf")
    assert windows_in(tmp_path / "a.h5") == LIVE
    assert [path.name for path in tmp_path.iterdir()] == ["a.h5"]


@pytest.mark.usefixtures("lapping")
def test_with_little_memory_the_copy_goes_beside_the_checkpoint(buffer, tmp_path, monkeypatch):
    monkeypatch.setattr("shmreplay._shm.room._memory_limits", lambda: [("a limit", 0, 0)])
    monkeypatch.delattr("shmreplay._core.memory_file")
    buffer.save(tmp_path / "a.h5", compression="lzf")
    monkeypatch.undo()
    assert windows_in(tmp_path / "a.h5") == LIVE


@pytest.mark.parametrize("laps", [2, 1000])
def test_a_copy_that_is_lapped_too_is_made_again_and_never_replaces_the_old_file(
    laps, buffer, tmp_path, monkeypatch
):
    def lapped(reader, ids, **options):
        step(20 * (len(copies) <= laps))
        return read(reader, ids, **options)

    step, read, copies, file = stepper(buffer), BlockReader.read, [], tmp_path / "a.h5"
    step(60)
    buffer.save(file)
    good = file.read_bytes()
    monkeypatch.setattr(BlockReader, "read", lapped)
    monkeypatch.setattr(saving, "write_header", lambda *a: copies.append(write_header(*a)))
    with contextlib.nullcontext() if laps == 2 else pytest.raises(OverrunError, match="as it was"):
        buffer.save(file)
    assert (file.read_bytes() == good) == (laps > 2) and windows_in(file) == LIVE
