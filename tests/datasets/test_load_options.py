"""`episodes=`, `resize=` and `workers=`; JPEGs in files; and a buffer that its dataset fills."""

import threading

import h5py
import numpy as np
import pytest
import simplejpeg
from PIL import Image
from recorded import warns_of
from robots import CAMERAS, EPISODE, IS_LAST, ROWS, TOP, in_order, pictures, write_zarr
from support import assert_same, python

from shmreplay import Field, FormatError, ReplayBuffer, TrajectoryBuffer, read_log

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FLAT = {"obs": ROWS + 1, "actions": ROWS + 1, "terminated": IS_LAST, "truncated": ROWS < 0}


def flat(folder, **arrays):
    np.savez(path := folder / "flat.npz", **FLAT | arrays)
    return path


def by_episode(folder, kind):
    """They are numbered 0, 10, 20, 30 and 40."""
    (folder := folder / kind).mkdir()
    for episode in range(5):
        name = f"demo_{10 * episode}"
        file, group = (f"{name}.h5", "") if kind == "files" else ("all.h5", f"data/{name}/")
        with h5py.File(folder / file, "a") as root:
            root.update({group + key: array[episode == EPISODE] for key, array in FLAT.items()})
    return folder if kind == "files" else folder / "all.h5"


@pytest.mark.parametrize("kind", ["files", "groups", "zarr", "flat"])
def test_episodes_are_chosen_by_the_datasets_own_numbers(kind, tmp_path, any_blocks):
    if kind in ("files", "groups"):
        path, numbers = by_episode(tmp_path, kind), np.array([30, 0])
    else:
        path = flat(tmp_path) if kind == "flat" else write_zarr(tmp_path / "d.zarr", FLAT)
        numbers = range(0, 4, 3)
    if kind == "files":
        (path / "demo_10.h5").write_text("never opened")
    expected = ROWS[np.isin(EPISODE, (0, 3))] + 1
    with TrajectoryBuffer.load(path, episodes=numbers, capacity=99) as buffer:
        assert buffer.restore(path, episodes=iter(numbers)) == len(expected)
        assert_same(in_order(buffer)["action"], np.tile(expected, 2))
    with pytest.raises(ValueError, match=r"has no episode 7; it has 5, from 0 to 40?$"):
        TrajectoryBuffer.load(path, episodes=[0, 7])
    if kind == "flat":
        with pytest.raises(ValueError, match="does not number its episodes"):
            ReplayBuffer.load(path, episodes=numbers)
    else:
        with ReplayBuffer.load(path, episodes=numbers) as rows:
            assert_same(rows[:]["actions"], expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"episodes": []}, ValueError, "at least one"),
        ({"episodes": [-1]}, ValueError, "no episode -1"),
        ({"episodes": 3}, TypeError, "a list of numbers"),
        ({"episodes": [True, False]}, TypeError, "integers"),
        ({"resize": (0, 8)}, ValueError, "resize"),
        ({"resize": (8, 10**6)}, ValueError, "resize"),
        ({"resize": 224}, TypeError, "a height and a width"),
        ({"resize": {"obs.side": (8, 8)}}, ValueError, "there is no"),
        ({"resize": {"action": (8, 8)}}, ValueError, "only an image"),
        ({"workers": 0}, ValueError, "workers"),
    ],
)
def test_bad_options_are_refused_and_add_nothing(options, error, message, written):
    with pytest.raises(error, match=message):
        TrajectoryBuffer.load(written(), **options)
    with TrajectoryBuffer.load(written(), capacity=99) as buffer:
        with pytest.raises(error, match=message):
            buffer.restore(written(), **options)
        assert buffer.stats()["added"] == len(ROWS)


def by_pillow(images, size, how):
    return np.array([Image.fromarray(image).resize(size[::-1], how) for image in images])


def test_colour_is_blended_and_masks_and_depth_take_the_nearest_value(tmp_path):
    rng, rgb, size = np.random.default_rng(0), pictures(ROWS), (40, 32)
    mask = rng.choice(np.uint8([0, 4, 9]), (len(ROWS), 64, 80))
    nearest = {"mask": mask, "range": mask.astype("u2") * 900, "depth": np.float32(mask)}
    nearest["robot_seg"] = np.stack([mask] * 3, -1)
    blended = {"rgb": rgb, "first": np.moveaxis(rgb, -1, 1), "floats": np.float32(rgb)}
    others = {"cloud": rng.random((len(ROWS), 512, 3)), "matrix": rng.random((len(ROWS), 40, 40))}
    np.savez(
        path := tmp_path / "d.npz",
        **{f"the_{k}": v for k, v in (nearest | blended | others).items()},
    )
    with ReplayBuffer.load(path, resize=size) as buffer:
        rows = {name.removeprefix("the_"): array for name, array in buffer[:].items()}
    for name, images in nearest.items():
        assert_same(
            rows[name],
            images[:, np.int64((np.arange(40) + 0.5) * 1.6)][
                :, :, np.int64((np.arange(32) + 0.5) * 2.5)
            ],
        )
    for images in rows["rgb"], np.moveaxis(rows["first"], 1, -1), rows["floats"]:
        assert np.abs(np.float32(images) - by_pillow(rgb, size, Image.BILINEAR)).max() <= 1.01
    assert_same({name: rows[name] for name in others}, others)
    with ReplayBuffer.load(path, compress="jpeg", resize={"the_matrix": (2, 2)}) as buffer:
        jpegs = {name[4:] for name, field in buffer.fields.items() if field.compress}
        assert jpegs == set(blended) and buffer.fields["the_matrix"].shape == (2, 2)


@pytest.mark.parametrize("codec", ["libx264", None])
def test_the_result_does_not_depend_on_the_workers(codec, written, monkeypatch, any_blocks):
    monkeypatch.setattr("shmreplay._loading.converting._BYTES_AT_ONCE", 1)
    root, batches, threads = written("v3.0", codec, True), [], threading.active_count()
    for workers in 1, 5:
        with TrajectoryBuffer.load(root, resize=(32, 48), compress="jpeg", workers=workers) as b:
            batches.append(dict(in_order(b)))
    assert_same(*batches)
    expected = by_pillow(pictures(ROWS), (32, 48), Image.BILINEAR)
    assert np.abs(np.int16(batches[0]["obs"][TOP]) - expected).mean((1, 2, 3)).max() < 8
    assert threading.active_count() == threads


def test_a_load_goes_on_if_no_thread_can_be_started(written, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with TrajectoryBuffer.load(written("v3.0", None, True), workers=4) as buffer:
        monkeypatch.undo()
        assert_same(in_order(buffer)["obs"][TOP], pictures(ROWS))


def test_datasets_with_cameras_of_other_sizes_fit_one_buffer(written, tmp_path):
    small = write_zarr(
        tmp_path / "d.zarr", {"img": pictures(ROWS)[:, ::2, ::2], "action": ROWS + 1}
    )
    keys = {"obs": {"img": TOP}, "action": "index"}
    with TrajectoryBuffer.load(written(), keys=keys, resize=(48, 48), capacity=99) as buffer:
        with pytest.raises(ValueError, match=r"has \(32, 40, 3\); pass resize=True"):
            buffer.restore(small)
        assert buffer.restore(small, resize=True) == len(ROWS)
        first, second = np.split(np.int16(in_order(buffer)["obs"]["img"]), 2)
    assert first.shape[1:] == (48, 48, 3) and np.abs(first - second).mean() < 6


def test_a_checkpoint_is_resized_too_but_has_no_numbers_for_episodes(written, tmp_path):
    with TrajectoryBuffer.load(written(), compress={f"obs.{TOP}": "jpeg"}) as buffer:
        buffer.save(path := tmp_path / "buffer.h5")
        whole = in_order(buffer)["obs"]
    with TrajectoryBuffer.load(path, resize=(32, 32)) as buffer:
        assert buffer.fields["obs"][TOP] == Field((32, 32, 3), "uint8", compress="jpeg")
        for name in CAMERAS:
            expected = by_pillow(whole[name], (32, 32), Image.BILINEAR)
            assert np.abs(np.int16(in_order(buffer)["obs"][name]) - expected).mean() < 7
    with pytest.raises(ValueError, match="episodes= is for other people's"):
        TrajectoryBuffer.load(path, episodes=[0])


JPEGS = [simplejpeg.encode_jpeg(np.ascontiguousarray(image)) for image in pictures(range(6))]


def with_jpegs(folder, spelling, jpegs=JPEGS):
    for number in range(2):
        width = max(map(len, jpegs)) + number
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"] = np.ones(len(jpegs))
            if spelling == "lists":
                lists = file.create_dataset("obs/cam", len(jpegs), h5py.vlen_dtype("u1"))
                for row, jpeg in enumerate(jpegs):
                    lists[row] = np.frombuffer(jpeg, "u1")
            else:
                padded = np.array(jpegs, f"S{width}")
                file["obs/cam"] = padded if spelling == "text" else padded[:, None].view("u1")
    return folder


@pytest.mark.parametrize("spelling", ["padded", "text", "lists"])
def test_jpegs_in_a_file_become_a_jpeg_field(spelling, tmp_path, any_blocks):
    expected = np.array([simplejpeg.decode_jpeg(jpeg) for jpeg in JPEGS] * 2)
    folder, keys = with_jpegs(tmp_path, spelling), {"rows": "frames"}
    for compress in None, "jpeg", {"obs.cam": None}:
        with warns_of("read as RGB", "no rewards", "nothing marks"):
            buffer = TrajectoryBuffer.load(folder, keys=keys, compress=compress)
        with buffer:
            assert_same(in_order(buffer)["obs"]["cam"], expected)
            assert bool(buffer.fields["obs"]["cam"].compress) != isinstance(compress, dict)
    assert_same(next(read_log(folder, 99))["obs"]["cam"], expected)


@pytest.mark.parametrize("resize", [None, (32, 32)])
@pytest.mark.parametrize(
    "bad",
    [b"", JPEGS[3][:-200], simplejpeg.encode_jpeg(np.zeros((8, 8, 3), "u1"))],
    ids=["empty", "cut", "small"],
)
def test_a_row_that_is_no_such_jpeg_is_refused(bad, resize, tmp_path):
    folder = with_jpegs(tmp_path, "text", [*JPEGS, bad])
    with pytest.raises(FormatError, match=f"{tmp_path.name}.*JPEG"):
        TrajectoryBuffer.load(folder, resize=resize)
    with ReplayBuffer.load(folder, keys={"jpegs": "bytes"}) as buffer:
        assert buffer[6]["obs"]["cam"] == bad.rstrip(b"\0")


@pytest.mark.parametrize("kind", [TrajectoryBuffer, ReplayBuffer])
def test_a_buffer_that_only_fits_its_dataset_refuses_new_rows(kind, tmp_path, name):
    def add(buffer):
        if kind is ReplayBuffer:
            return buffer.add(**{key: array[0] for key, array in FLAT.items()})
        return buffer.add_episode([1, 2], [1], [0], terminated=True)

    with kind.load(path := flat(tmp_path), name=name, alpha=1) as buffer:
        assert buffer.update_priorities([2], [5]) == 1
        buffer.save(checkpoint := tmp_path / "buffer.h5")
        with kind.attach(name) as other, kind.load(checkpoint) as resumed:
            for call in lambda: add(other), lambda: add(resumed), lambda: buffer.restore(path):
                with pytest.raises(ValueError, match="capacity="):
                    call()
        assert buffer.stats()["added"] == len(buffer) == len(ROWS)
        buffer.clear()
        add(buffer)
        assert len(buffer) == 1
    for source in path, checkpoint:
        with kind.load(source, capacity=99) as roomy:
            add(roomy)
            assert len(roomy) == len(ROWS) + 1


def test_loading_plain_images_imports_no_torch(written):
    code = "import sys, shmreplay; shmreplay.ReplayBuffer.load(sys.argv[1]); print(*sys.modules)"
    assert "torch" not in python(code, written()).stdout.split()
