"""What users stored with any release still opens. The files in tests/data/ never change."""

import gzip
import json
import pickle

import numpy as np
import pytest
import torch
from support import ROOT, assert_same

from shmreplay import (
    Field,
    FormatError,
    RateLimiter,
    ReplayBuffer,
    RolloutBuffer,
    SharedWeights,
    TrajectoryBuffer,
    _core,
    read_log,
)
from shmreplay._ring.layout import RingLayout
from shmreplay._shm.segment import parse_description

DATA = ROOT / "tests" / "data"
LAYOUTS = {
    version: json.loads((DATA / f"layouts-v{version}.json").read_text()) for version in (1, 2)
}
# Version 2 differs only for compressed fields, so the other cases hold for it too.
LAYOUTS[2] = LAYOUTS[1] | LAYOUTS[2]
ROW_FIELDS = {
    "x": Field((), "int64", store_as="int16"),
    "image": Field((40,), "uint8", compress="lz4"),
}


def test_files_of_each_format_version_still_open(tmp_path):
    expected = {"x": np.arange(2, 6), "image": np.arange(2, 6).repeat(40).reshape(4, 40)}
    for name in ("rows-v1.ring", "rows-v2.ring"):
        (tmp_path / name).write_bytes(gzip.decompress((DATA / f"{name}.gz").read_bytes()))
    for buffer in (
        ReplayBuffer.load(DATA / "rows-v1.h5"),
        ReplayBuffer.load(DATA / "rows-v1.log"),
        ReplayBuffer.open(tmp_path / "rows-v1.ring"),
        ReplayBuffer.open(tmp_path / "rows-v2.ring"),
    ):
        with buffer:
            buffer.check()
            assert_same(buffer[-4:], expected)
            np.testing.assert_allclose(
                buffer[-4:].probabilities / buffer[-1].probabilities, np.arange(2, 6) / 5, rtol=1e-5
            )
    (tmp_path / "ring").write_bytes(gzip.decompress((DATA / "episodes-v1.ring.gz").read_bytes()))
    for buffer in (
        TrajectoryBuffer.load(DATA / "episodes-v1.h5"),
        TrajectoryBuffer.load(DATA / "episodes-v1.log"),
        TrajectoryBuffer.open(tmp_path / "ring"),
    ):
        with buffer:
            (episode,) = buffer.episodes()
            assert episode["obs"].tolist() == [[0, 1], [1, 2], [2, 3]]
            assert episode["reward"].tolist() == [7, 8]
    assert next(read_log(DATA / "episodes-v1.log", 9))["action"].tolist() == [5, 6]


def test_an_sb3_pickle_of_each_version_still_opens():
    buffer = pickle.loads(gzip.decompress((DATA / "sb3-v1.pkl.gz").read_bytes()))
    assert buffer.size() == 1 and buffer.sample(1).rewards.item() == 7


def places_in(layout):
    if hasattr(layout, "slot_bytes"):
        offsets, sizes = [place.start for place in layout.places.values()], ["slot_bytes"]
    elif hasattr(layout, "num_envs"):
        offsets, sizes = list(layout.offsets.values()), []
    else:
        offsets = [column.offset for column in layout.columns.values()]
        sizes = ["stride", "rows_at", "heap_at", "heap_bytes"]
        sizes += ["blocks", "block_bytes"] if layout.pooled else []
    return {"offsets": offsets} | {size: getattr(layout, size) for size in [*sizes, "body_bytes"]}


@pytest.mark.parametrize(("version", "case"), [(v, case) for v in LAYOUTS for case in LAYOUTS[v]])
def test_a_description_puts_every_field_where_its_version_did(version, case):
    """A segment stores no offsets, so a change to their rules would misread old files."""
    parsers = {}
    for kind in (ReplayBuffer, TrajectoryBuffer, RolloutBuffer, SharedWeights):
        parsers |= kind._parsers
    stored = LAYOUTS[version][case]
    layout = parse_description(json.dumps(stored["description"]), version, parsers, case)
    assert places_in(layout) == stored["places"]


@pytest.fixture
def old_ring(tmp_path):
    (tmp_path / "ring").write_bytes(gzip.decompress((DATA / "rows-v1.ring.gz").read_bytes()))
    return tmp_path / "ring"


def test_a_version_1_file_takes_more_rows_and_moves_to_a_pool_through_a_checkpoint(
    old_ring, tmp_path
):
    with ReplayBuffer.open(old_ring) as old:
        old.add(6, np.full(40, 6))
        old.save(tmp_path / "a.h5")
    with ReplayBuffer.load(tmp_path / "a.h5", path=tmp_path / "new") as new:
        for _ in range(100):
            new.update([6], image=[np.full(40, 9)])
        assert new[:]["image"][:, 0].tolist() == [3, 4, 5, 9]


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
    with ReplayBuffer.open(old_ring) as buffer:
        assert buffer._layout.version == 1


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


def test_pickled_batches_still_load():
    for batch in unpickled("batch"), unpickled("tensor_batch"):
        assert_same(batch, {"x": [5, 6], "inner": {"y": [[1, 2], [3, 4]]}})
        assert (batch.ids.tolist(), batch.weights.tolist()) == ([0, 1], [1, 1])
        np.testing.assert_allclose(batch.probabilities, [0.25, 0.75], rtol=1e-5)
    assert isinstance(batch.ids, torch.Tensor)
    assert unpickled("row").rows()[0].x == 5
    assert unpickled("view")["x"].tolist() == [7]
    assert unpickled("mixed_batch").source.tolist() == [0, 0]


@pytest.fixture
def on_the_pickles_machine(monkeypatch):
    monkeypatch.setattr("shmreplay._shm.handle.machine_identity", lambda: ("any machine", 0))


@pytest.mark.usefixtures("on_the_pickles_machine")
@pytest.mark.parametrize(
    "create",
    [
        lambda: ReplayBuffer.create({"x": Field()}, 4, name="pickled-rows"),
        lambda: TrajectoryBuffer.create(Field(), Field(), 4, name="pickled-episodes"),
        lambda: RolloutBuffer.create(Field(), Field(), 1, 1, name="pickled-rollout"),
        lambda: SharedWeights.create({"w": np.ones(1)}, name="pickled-weights"),
    ],
)
def test_a_pickled_handle_still_attaches(create):
    with create() as made, unpickled(type(made).__name__) as handle:
        assert (type(handle), handle.name) == (type(made), made.name)


@pytest.mark.usefixtures("on_the_pickles_machine")
def test_a_pickled_mixture_still_samples():
    with ReplayBuffer.create({"x": Field()}, 2, name="pickled-part") as part:
        part.add(3)
        assert unpickled("mixture").sample(2)["x"].tolist() == [3, 3]
