import json
import pickle
import shutil

import numpy as np
import pytest
from recorded import warns_of
from robots import IS_LAST, LENGTHS, ROWS, pictures, write_zarr
from support import assert_same, python

from shmreplay import FormatError, ReplayBuffer, TrajectoryBuffer

ARRAYS = {"action": ROWS[:, None] + [0.5, 1], "img": pictures(ROWS), "state": ROWS + 1}


def steps(path, *phrases, **options):
    with warns_of(*phrases), TrajectoryBuffer.load(path, **options) as buffer:
        assert tuple(episode.size for episode in buffer.episodes()) == LENGTHS
        return buffer.get(range(99), partial=True)


@pytest.mark.parametrize(("name", "version"), [("d.zarr", 2), ("d.zarr", 3), ("d.zarr.zip", 2)])
def test_arrays_with_no_role_form_the_observation(name, version, tmp_path, any_blocks):
    batch = steps(path := write_zarr(tmp_path / name, ARRAYS, version=version))
    for key, rows in ("obs", ROWS), ("next_obs", ROWS + ~IS_LAST):
        assert_same(batch[key], {name: ARRAYS[name][rows] for name in ("img", "state")})
    assert_same((batch["action"], batch["reward"]), (ARRAYS["action"], 0 * ROWS))
    assert not batch["terminated"].any()
    with ReplayBuffer.load(path) as rows:
        assert_same(rows[:], ARRAYS)


def test_the_usual_names_have_their_roles_and_keys_names_others(tmp_path):
    arrays = {"obs": ROWS + 1, "action": -ROWS - 1, "reward": ROWS + 2, "terminated": IS_LAST}
    batch = steps(write_zarr(tmp_path / "a.zarr", arrays, config={"write_empty_chunks": True}))
    assert_same({name: batch[name] for name in arrays}, arrays)
    path = write_zarr(tmp_path / "b.zarr", {"arm/pose": ROWS + 1, "arm/grip": ROWS + 2})
    with pytest.raises(FormatError, match="episodes need 'action'"):
        steps(path)
    batch = steps(path, keys={"action": "arm/grip", "others": "read"})
    assert_same((batch["obs"], batch["action"]), ({"arm": {"pose": ROWS + 1}}, ROWS + 2))


def test_images_that_are_kept_as_floats_become_bytes_for_jpeg(tmp_path):
    path = write_zarr(tmp_path / "a.zarr", ARRAYS | {"img": np.float32(ARRAYS["img"])})
    images = steps(path, compress="jpeg")["obs"]["img"]
    assert images.dtype == np.uint8 and np.abs(np.int16(images) - ARRAYS["img"]).mean() < 3
    path = write_zarr(tmp_path / "b.zarr", ARRAYS | {"img": ARRAYS["img"] / 255})
    with pytest.raises(ValueError, match="'obs.img'.*uint8"):
        steps(path, compress="jpeg")


@pytest.mark.parametrize(
    ("ends", "message"),
    [([5, 24], "have 24 rows"), ([9, 5, 25], "to rise"), ([2**40], "to rise"), ([25.0], "whole")],
)
def test_ends_that_do_not_fit_are_refused(ends, message, tmp_path):
    with pytest.raises(FormatError, match=message):
        steps(write_zarr(tmp_path / "d.zarr", ARRAYS, ends))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def test_damage_is_named_and_nothing_is_unpickled(tmp_path):
    path = write_zarr(tmp_path / "d.zarr", ARRAYS)
    (path / "data/state/1").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(FormatError, match="'state'"):
        steps(path)
    description = json.loads((file := path / "data/state/.zarray").read_text())
    for codec, message in ("pickle", "pickle"), ("imagecodecs_jpegxl", "imagecodecs_jpegxl"):
        file.write_text(json.dumps(description | {"compressor": {"id": codec}}))
        with pytest.raises(FormatError, match=message):
            steps(path)
    file.write_text(json.dumps(description))
    (path / "data/state/1").unlink()
    assert not steps(path, "never written of 'state'")["obs"]["state"][7:14].any()


def test_a_store_is_found_in_a_zipped_folder_and_an_unknown_codec_can_be_left_out(tmp_path):
    file = write_zarr(tmp_path / "d.zarr", ARRAYS) / "data/img/.zarray"
    codec = {"compressor": {"id": "imagecodecs_jpegxl"}}
    file.write_text(json.dumps(json.loads(file.read_text()) | codec))
    path = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "d.zarr")
    with pytest.raises(
        FormatError, match="(?s)pip install imagecodecs.*{'obs': {'state': 'state'}"
    ):
        steps(path)
    assert_same(steps(path, keys={"obs": "state", "action": "action"})["obs"], ARRAYS["state"])


def test_an_older_zarr_is_named_as_the_cause(tmp_path):
    code = "import sys, zarr, shmreplay; zarr.__version__ = '2.18.3'\n"
    code += "shmreplay.ReplayBuffer.load(sys.argv[1])"
    error = python(code, write_zarr(tmp_path / "d.zarr", ARRAYS), check=False).stderr
    assert "needs zarr 3.1 or later, and not 2.18.3: pip install 'shmreplay[zarr]'" in error
