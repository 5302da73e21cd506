"""What users stored with any release still opens. The files in tests/data/ never change."""

import gzip
import json
import operator
import pickle

import numpy as np
import pytest
import torch
from support import DATA, assert_of_any_length, assert_same, path_of, picture, unzipped

from shmreplay import (
    Field,
    FormatError,
    Hindsight,
    RateLimiter,
    ReplayBuffer,
    SharedQueue,
    TrajectoryBuffer,
    _core,
    load_state,
    read_log,
)
from shmreplay._ring.layout import RingLayout
from shmreplay._shm.segment import EVERY_KIND, parse_description

LAYOUTS = {
    version: json.loads((DATA / f"layouts-v{version}.json").read_text()) for version in (1, 2, 3, 4)
}
# A later version lists only the cases that differ.
LAYOUTS[2] = LAYOUTS[1] | LAYOUTS[2]
LAYOUTS[3] = LAYOUTS[2] | LAYOUTS[3]
LAYOUTS[4] = LAYOUTS[3] | LAYOUTS[4]
ROW_FIELDS = {
    "x": Field((), "int64", store_as="int16"),
    "image": Field((40,), "uint8", compress="lz4"),
}


def test_files_of_each_format_version_still_open(tmp_path):
    expected = {"x": np.arange(2, 6), "image": np.arange(2, 6).repeat(40).reshape(4, 40)}
    for buffer in (
        ReplayBuffer.load(DATA / "rows-v1.h5"),
        ReplayBuffer.load(DATA / "rows-v1.log"),
        *(ReplayBuffer.open(unzipped(f"rows-v{version}", tmp_path)) for version in (1, 2, 3, 4)),
    ):
        with buffer:
            buffer.check()
            assert_same(buffer[-4:], expected)
            np.testing.assert_allclose(
                buffer[-4:].probabilities / buffer[-1].probabilities, np.arange(2, 6) / 5, rtol=1e-5
            )
    for buffer in (
        TrajectoryBuffer.load(DATA / "episodes-v1.h5"),
        TrajectoryBuffer.load(DATA / "episodes-v1.log"),
        TrajectoryBuffer.open(unzipped("episodes-v1", tmp_path)),
    ):
        with buffer:
            (episode,) = buffer.episodes()
            assert episode["obs"].tolist() == [[0, 1], [1, 2], [2, 3]]
            assert episode["reward"].tolist() == [7, 8]
    assert next(read_log(DATA / "episodes-v1.log", 9))["action"].tolist() == [5, 6]


def test_values_of_any_length_still_open(tmp_path):
    for buffer in (
        ReplayBuffer.load(DATA / "lengths-v2.h5"),
        ReplayBuffer.load(DATA / "lengths-v3.h5"),
        ReplayBuffer.load(DATA / "lengths-v2.log"),
        ReplayBuffer.open(unzipped("lengths-v3", tmp_path)),
    ):
        with buffer:
            buffer.check()
            assert buffer[:]["x"].tolist() == list(range(6))
            assert_of_any_length(buffer[:])


@pytest.mark.parametrize(("version", "ids"), [(3, [3, 4, 5, 6]), (4, [3, 4, 5, 2])])
def test_a_queue_of_each_version_still_opens_and_can_put_rows_back(version, ids, name, tmp_path):
    path_of(name).write_bytes(unzipped(f"queue-v{version}", tmp_path).read_bytes())
    with SharedQueue.attach(name) as queue:
        queue.unlink()
        (offer := queue._core.offer(0, 1, 1)).reserve(), offer.close()
        queue.check()
        assert_of_any_length(batch := queue.take(4, timeout=0))
        assert batch["x"].tolist() == [3, 4, 5, 2] and batch.ids.tolist() == ids


def test_jpegs_and_joined_stacks_still_open(tmp_path):
    expected = [np.concatenate([picture(t), picture(t + 1)], -1) for t in range(3)]
    for buffer in (
        TrajectoryBuffer.load(DATA / "camera-v2.h5"),
        TrajectoryBuffer.open(unzipped("camera-v3", tmp_path)),
    ):
        with buffer:
            (episode,) = buffer.episodes()
            assert np.abs(episode["obs"].astype(int) - expected).mean() < 3


def test_a_learners_state_still_opens():
    state = load_state(DATA / "state-v3.h5")
    assert state["model"]["weight"].tolist() == [[1, 1]]
    assert state["optimizer"]["state"][0]["step"] == 1
    assert state["half"].dtype == torch.bfloat16 and state["half"].tolist() == [1.5]
    assert state["rest"] == [None, True, 2**70, 0.1, "é", b"\0", (np.int8(3),)]
    assert state["array"].tolist() == [0, 1]
    assert ReplayBuffer.load(DATA / "state-v3.h5").collected == 2


def test_older_checkpoints_count_their_rows_as_collected():
    assert ReplayBuffer.load(DATA / "rows-v1.h5").collected == 6


def test_an_sb3_pickle_of_each_version_still_opens():
    buffer = pickle.loads(gzip.decompress((DATA / "sb3-v1.pkl.gz").read_bytes()))
    assert buffer.size() == 1 and buffer.sample(1).rewards.item() == 7


def places_in(layout):
    store = {}
    if hasattr(layout, "slot_bytes"):
        offsets, sizes = [place.start for place in layout.places.values()], ["slot_bytes"]
    elif hasattr(layout, "num_envs"):
        offsets, sizes = list(layout.offsets.values()), []
    else:
        offsets, sizes = (
            [column.offset for column in layout.columns.values()],
            ["stride", "rows_at"],
        )
        if layout.is_outdated:
            old = layout.old_store
            store = {"heap_at": layout.stores_at, "heap_bytes": old.heap_bytes}
            store |= {"blocks": old.blocks, "block_bytes": old.block_bytes} if old.is_pool else {}
        elif layout.in_store:
            sizes += ["stores_at", "pages", "page_bytes"]
        else:
            store = {"heap_at": layout.stores_at, "heap_bytes": 0}
    return {"offsets": offsets, **store} | {
        size: getattr(layout, size) for size in [*sizes, "body_bytes"]
    }


@pytest.mark.parametrize(("version", "case"), [(v, case) for v in LAYOUTS for case in LAYOUTS[v]])
def test_a_description_puts_every_field_where_its_version_did(version, case):
    """A segment stores no offsets, so a change to their rules would misread old files."""
    stored = LAYOUTS[version][case]
    layout = parse_description(json.dumps(stored["description"]), version, EVERY_KIND, case)
    assert places_in(layout) == stored["places"]


@pytest.fixture
def old_ring(tmp_path):
    return unzipped("rows-v1", tmp_path)


def test_an_upgraded_file_takes_more_rows_and_any_number_of_updates(old_ring):
    with ReplayBuffer.open(old_ring) as buffer:
        buffer.add(6, np.full(40, 6))
        for _ in range(100):
            buffer.update([6], image=[np.full(40, 9)])
        assert buffer[:]["image"][:, 0].tolist() == [3, 4, 5, 9]


def add_an_option(monkeypatch):
    describe = RingLayout.describe
    monkeypatch.setattr(RingLayout, "describe", lambda self: describe(self) | {"later": 0})


def raise_the_version(monkeypatch):
    monkeypatch.setattr(_core, "LAYOUT_VERSION", _core.LAYOUT_VERSION + 1)


@pytest.mark.parametrize("change", [add_an_option, raise_the_version])
def test_old_files_outlast_a_later_release(change, old_ring, monkeypatch):
    change(monkeypatch)
    for reopen in (
        lambda: ReplayBuffer.load(DATA / "rows-v1.h5"),
        lambda: ReplayBuffer.load(DATA / "rows-v1.log"),
        lambda: ReplayBuffer.open(old_ring),
        lambda: ReplayBuffer.create(ROW_FIELDS, 4, alpha=1, eps=0, path=old_ring, exist_ok=True),
    ):
        with reopen() as buffer:
            assert buffer[-4:]["x"].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("change", [add_an_option, raise_the_version])
def test_a_later_releases_file_is_refused_as_such(change, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        change(patch)
        ReplayBuffer.create(ROW_FIELDS, 4, path=tmp_path / "ring").close()
    with pytest.raises(FormatError, match="newer shmreplay"):
        ReplayBuffer.open(tmp_path / "ring")


def unpickled(name):
    return pickle.loads((DATA / "pickles-v1" / f"{name}.pkl").read_bytes())


def test_pickled_values_still_load():
    assert unpickled("field") == Field((2, 3), store_as="float16", compress="lz4", ratio=8)
    assert unpickled("limiter") == RateLimiter(2, 10, 64)
    assert unpickled("error").lanes == [1, 2]
    assert unpickled("read_log") is read_log


def test_values_that_were_pickled_in_their_later_modules_still_load():
    values = pickle.loads((DATA / "pickles-v2.pkl").read_bytes())
    assert values["fields"] == (Field(2), Field(2, compress="lz4", ratio=4))
    assert values["limiter"] == RateLimiter(2, 10, 64)
    assert values["batch"]["action"].tolist() == [4, 5] and values["view"]["x"].tolist() == [7]
    assert values["sequences"].step_ids.tolist() == [[1, 2]]
    assert values["mixed_batch"].source.tolist() == [0, 0]


def test_new_pickles_of_values_name_only_public_paths():
    values = pickle.loads((DATA / "pickles-v2.pkl").read_bytes())
    assert b"shmreplay._" not in pickle.dumps(values)
    assert_same(pickle.loads(pickle.dumps(values))["view"], values["view"])


def test_pickled_batches_still_load():
    for batch in unpickled("batch"), unpickled("tensor_batch"):
        assert_same(batch, {"x": [5, 6], "inner": {"y": [[1, 2], [3, 4]]}})
        assert (batch.ids.tolist(), batch.weights.tolist()) == ([0, 1], [1, 1])
        np.testing.assert_allclose(batch.probabilities, [0.25, 0.75], rtol=1e-5)
    assert isinstance(batch.ids, torch.Tensor)
    assert unpickled("row").rows()[0].x == 5
    assert unpickled("view")["x"].tolist() == [7]
    assert unpickled("mixed_batch").source.tolist() == [0, 0]


def test_a_pickled_hindsight_still_loads():
    loaded = pickle.loads((DATA / "hindsight-v2.pkl").read_bytes())
    assert loaded == Hindsight(operator.sub, share=0.5, future=0.9)
    assert b"_reading" not in pickle.dumps(loaded)
