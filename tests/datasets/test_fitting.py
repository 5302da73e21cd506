"""`load`'s `compress=` and `frame_stack=`, and data that does not fit."""

import time

import numpy as np
import pytest
from recorded import write
from support import PATIENCE, assert_same, blocked, numbers, picture, python, with_tmpfs

from shmreplay import Field, ReplayBuffer, TrajectoryBuffer
from shmreplay._loading import importing
from shmreplay._shm import creating
from shmreplay._storage import blocks


def stacks(first, count):
    frames = [picture(max(first, t)).transpose(2, 0, 1) for t in range(first - 2, first + count)]
    return np.array([np.concatenate(frames[t : t + 3]) for t in range(count)])


@pytest.fixture
def drq(tmp_path):
    """Two episodes of stacks, with no observation after their terminal steps."""
    obs = np.concatenate([stacks(0, 6), stacks(20, 4)])
    arrays = {"obs/pixels": obs, "obs/state": np.arange(10.0), "actions": np.arange(10.0) + 1}
    return write(tmp_path / "d.h5", arrays | {"terminated": np.isin(range(10), [5, 9])}), obs


KEYS = {"episodes": "marked", "reward": "none"}


def test_a_datasets_stacks_are_stored_a_frame_at_a_time(drq, any_blocks):
    path, obs = drq
    options = {"keys": KEYS, "frame_stack": {"pixels": 3}, "compress": "lz4"}
    with TrajectoryBuffer.load(path, **options) as buffer:
        assert buffer.capacity == 10 + 2 * 3 and buffer.fields["obs"]["pixels"].compress == "lz4"
    with TrajectoryBuffer.load(path, capacity=16, **options) as buffer:
        for _ in range(2):
            batch = buffer.get(range(99), partial=True)
            assert_same(batch["obs"], {"pixels": obs, "state": np.arange(10)})
            assert_same(batch["next_obs"]["pixels"][:5], obs[1:6])
            buffer.restore(path, keys=KEYS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_stack": {"pixels": 9}}, "d.h5'.*a stack of 9 frames.*offsets="),
        ({"frame_stack": 3}, "'obs.state': frame_stack=3 needs"),
        ({"compress": "png"}, "expected 'jpeg', 'lz4' or a dict"),
        ({"compress": {"pixels": "jpeg"}}, "did you mean 'obs.pixels'"),
        ({"compress": {"obs": "jpeg"}}, "'obs.state': JPEG takes"),
        ({"compress": "lz4", "quality": 50}, "quality"),
    ],
)
def test_mistakes_in_fitting_a_dataset_are_refused(options, message, drq):
    with pytest.raises(ValueError, match=message):
        TrajectoryBuffer.load(drq[0], keys=KEYS, **options)


def test_a_checkpoint_keeps_its_stacks_and_small_arrays_are_no_images(tmp_path):
    with TrajectoryBuffer.create(Field((7, 7, 3), "uint8"), Field(), 4) as buffer:
        buffer.save(episodes := tmp_path / "a.h5")
    with numbers(4) as buffer:
        buffer.save(rows := tmp_path / "b.h5")
    with pytest.raises(ValueError, match="has 1, which it keeps"):
        TrajectoryBuffer.load(episodes, frame_stack=7)
    with pytest.raises(TypeError, match="is for TrajectoryBuffer"):
        ReplayBuffer.load(rows, frame_stack=2)
    with pytest.raises(ValueError, match="no field is a colour image"):
        TrajectoryBuffer.load(episodes, compress="jpeg")


def test_what_will_not_fit_is_refused_before_it_starts_with_the_remedies(tmp_path):
    noise = np.random.default_rng(0).integers(8, size=(400, 96, 96, 3), dtype=np.uint8)
    images = noise + [picture(i, 96, 96) for i in range(400)]
    np.savez(tmp_path / "images.npz", image=images)
    np.savez(tmp_path / "texts.npz", text=np.array([row.tobytes() for row in images + 1]))
    code = """
        import os, sys, warnings
        from shmreplay import ReplayBuffer
        from shmreplay._loading import importing

        os.chdir(sys.argv[1])
        warnings.simplefilter("ignore")
        write, writes = importing.Importer.write, []
        importing.Importer.write = lambda *arguments: (writes.append(1), write(*arguments))
        cases = ("images", None), ("images", "lz4"), ("texts", None), ("images", "jpeg")
        for name, compress in cases:
            try:
                print(len(ReplayBuffer.load(f"{name}.npz", compress=compress)))
            except OSError as error:
                assert f"{name}.npz' does not fit" in str(error) and "compress='jpeg'" in str(error)
                print(bool(writes), os.listdir("/dev/shm"))
    """
    result = python(code, tmp_path, before=with_tmpfs("/dev/shm", "4m"))
    assert result.stdout.splitlines() == ["False []", "False []", "True []", "400"]


def test_other_ranks_wait_for_as_long_as_a_load_goes_on(tmp_path, name, monkeypatch):
    def write_slowly(importer, block, write=importing.Importer.write):
        time.sleep(0.05)
        write(importer, block)

    monkeypatch.setattr(creating, "CREATOR_PATIENCE", 1.0)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16)
    monkeypatch.setattr(importing.Importer, "write", write_slowly)
    path = write(tmp_path / "d.npz", {"x": np.arange(40)})
    first = blocked(ReplayBuffer.load, path, name=name, exist_ok=True)
    with ReplayBuffer.load(path, name=name, exist_ok=True) as second, first.result(PATIENCE):
        assert len(second) == second.stats()["added"] == 40
