"""Values of any length in checkpoints and logs."""

import contextlib
import struct

import h5py
import numpy as np
import pytest
from support import assert_of_any_length, assert_same, of_any_length, of_any_lengths

from shmreplay import Batch, Field, FormatError, ReplayBuffer, TrajectoryBuffer, read_log
from shmreplay._loading.opening import open_source
from shmreplay._storage import blocks, checkpoint, log


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8000)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_rows_come_back_and_plain_h5py_reads_them(compression, tmp_path, small_blocks):
    with of_any_lengths(100, 130, alpha=1) as buffer:
        buffer.update_priorities(range(130), np.arange(130))
        buffer.save(path := tmp_path / "rows.h5", compression=compression)
        with ReplayBuffer.load(path) as loaded:
            assert_same((loaded[:], loaded[:].probabilities), (buffer[:], buffer[:].probabilities))
            assert loaded.restore(path) == 100
            assert_of_any_length(loaded[:])
    assert_of_any_length(Batch.concatenate(read_log(path, 7, device="cpu")))
    expected = of_any_length(range(30, 130))
    with h5py.File(path) as file:
        points = np.split(file["points/values"][:], file["points/lengths"][:].cumsum()[:-1])
        assert_same(tuple(points), tuple(expected["points"]))
        assert file["text/values"][:].tobytes().decode() == "".join(expected["text"])


def test_a_log_comes_back_and_a_cut_costs_only_its_last_frame(tmp_path, small_blocks):
    with of_any_lengths(200, 0) as buffer, buffer.record(path := tmp_path / "rows.log"):
        buffer.extend(**of_any_length(range(150)))
    assert_of_any_length(rows := Batch.concatenate(read_log(path, 64)))
    path.write_bytes(path.read_bytes()[:-1])
    with ReplayBuffer.load(path) as loaded:
        assert rows.size == 150 > len(loaded) > 0
        assert_of_any_length(loaded[:])


@pytest.mark.parametrize("name", ["episodes.h5", "episodes.log"])
def test_episodes_come_back_with_stacks_beside_them(name, tmp_path, small_blocks):
    obs = {"frames": Field((2, 1), "int64"), "text": Field((), str), "points": Field((None, 3))}
    path = tmp_path / name
    with TrajectoryBuffer.create(obs, Field((2, None)), 200, frame_stack={"frames": 2}) as buffer:
        with buffer.record(path) if name.endswith("log") else contextlib.nullcontext():
            for first in range(0, 60, 6):
                values = of_any_length(times := np.arange(first, first + 6))
                values["frames"] = (times[:, None] + [0, 1])[..., None]
                seen = {key: values[key] for key in obs}
                buffer.add_episode(seen, values["group"][1:], times[1:], terminated=True)
        if name.endswith("h5"):
            buffer.save(path)
        with TrajectoryBuffer.load(path) as loaded:
            assert_same(tuple(loaded.episodes()), tuple(buffer.episodes()))
        steps = Batch.concatenate(read_log(path, 16))
        stored = buffer.get(steps.ids)
    before = of_any_length(steps["reward"].astype(int) - 1)
    assert steps.size == 50 and steps["obs"]["text"].tolist() == before["text"]
    assert_same(steps["obs"]["points"], before["points"])
    assert_same((steps["next_obs"], steps["action"]), (stored["next_obs"], stored["action"]))


def test_an_empty_buffer_and_only_empty_values(tmp_path):
    for count in 0, 1:
        with of_any_lengths(4, count) as buffer:
            buffer.save(tmp_path / "rows.h5")
        with ReplayBuffer.load(tmp_path / "rows.h5") as loaded:
            assert len(loaded) == count and not loaded[:]["group"].values.size


CLAIMS = [-1, -(2**63), 2**63 - 1, 2**62, 2**31, 2**30, 0, 1, 7]


@pytest.fixture(params=[False, True], ids=["checksums", "forged checksums"])
def forged(request, monkeypatch):
    """With it, the other checks stand alone."""
    if request.param:
        for module in checkpoint, log:
            monkeypatch.setattr(module, "checksum", lambda *_: 0)
    return request.param


def is_refused(path, forged):
    try:
        with ReplayBuffer.load(path) as loaded:
            loaded.check()
            if len(loaded) and not forged:
                assert_of_any_length(loaded[:])
    except FormatError as error:
        assert "is damaged" in str(error)  # noqa: PT017
        return True
    return False


def test_any_lengths_in_a_checkpoint_give_the_rows_or_a_clear_error(tmp_path, forged):
    rng, path, refused = np.random.default_rng(0), tmp_path / "rows.h5", 0
    with of_any_lengths(12, 12) as buffer:
        buffer.save(path)
    whole = path.read_bytes()
    for _ in range(60):
        path.write_bytes(whole)
        with h5py.File(path, "r+") as file:
            group = file[rng.choice(["points", "group", "text", "blobs"])]
            lengths, way = group["lengths"][:], rng.integers(3)
            places = rng.integers(lengths.size, size=2)
            if way == 0:
                lengths.flat[places] = rng.choice(CLAIMS, 2)
            elif way == 1:  # with the same sum
                np.add.at(lengths.reshape(-1), places, np.array([1, -1]) * rng.choice(CLAIMS))
            else:
                group["values"].resize(rng.choice([0, 5, 2**40]), axis=0)
            group["lengths"][:] = lengths
        refused += is_refused(path, forged)
    assert refused > 40


def test_any_lengths_in_a_log_give_the_rows_or_a_clear_error(tmp_path, forged):
    rng, path, refused = np.random.default_rng(0), tmp_path / "rows.log", 0
    with of_any_lengths(12, 0) as buffer, buffer.record(path):
        buffer.extend(**of_any_length(range(12)))
    whole = path.read_bytes()
    counts = 24 + struct.unpack_from("<I", whole, 12)[0] + 16
    lengths = counts + 4 * 16 + 12 * 8
    for _ in range(150):
        data, claim = bytearray(whole), rng.choice(CLAIMS)
        if rng.random() < 0.3:
            struct.pack_into("<qq", data, counts + 16 * rng.integers(4), claim, ~claim)
        else:
            struct.pack_into("<q", data, lengths + 8 * rng.integers(12 * 6), claim)
        path.write_bytes(data)
        refused += is_refused(path, forged)
    assert refused > 100


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_blocks_stay_small_however_uneven_the_values_are(compress, tmp_path, monkeypatch):
    monkeypatch.setattr("shmreplay._storage.blocks.BLOCK_BYTES", 10_000)
    rows = [np.ones(1, np.uint8)] * 2000 + [np.zeros(5000, np.uint8)] * 100
    with ReplayBuffer.create({"x": Field((None,), "uint8", compress=compress)}, 3000) as buffer:
        with buffer.record(tmp_path / "a.log"):
            buffer.extend(rows)
        buffer.save(tmp_path / "a.h5")
    for file in "a.log", "a.h5":
        with open_source(tmp_path / file) as source:
            blocks = [source.read(i).fields[0] for i in range(len(source.bounds) - 1)]
        assert max(block.values.nbytes for block in blocks) <= 50_000 and len(blocks) < 100
        assert [len(row) for block in blocks for row in block] == list(map(len, rows))
