"""JPEG fields, against Pillow."""

import io
import os
import pickle
import re
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from PIL import Image
from support import PATIENCE, assert_same, finish, picture

from shmreplay import Field, Mixture, ReplayBuffer, SharedQueue, TrajectoryBuffer, read_log

CAMERA = Field((32, 40, 3), "uint8", compress="jpeg")
PICTURES = np.array([picture(i) for i in range(6)])


def by_pillow(image, **options):
    Image.fromarray(image).save(file := io.BytesIO(), **{"format": "JPEG"} | options)
    return file.getvalue()


def assert_close(found, expected, most=3):
    errors = np.abs(np.asarray(found).astype(int) - expected).reshape(len(found), -1).mean(1)
    assert found.shape == expected.shape and errors.max() <= most


@pytest.mark.parametrize(
    "images",
    [
        PICTURES,
        PICTURES.transpose(0, 3, 1, 2),
        PICTURES[..., 0],
        PICTURES[..., :1],
        PICTURES[:, None, ..., 0],
        PICTURES.reshape(3, 2, 32, 40, 3),
        PICTURES[:, :31, :17],
    ],
    ids=lambda images: str(images.shape[1:]),
)
def test_grey_and_rgb_with_channels_first_or_last(images):
    with ReplayBuffer.create({"x": Field(images.shape[1:], "uint8", compress="jpeg")}, 9) as buffer:
        buffer.add(images[0].tolist())
        buffer.extend(images[1:])
        assert_close(buffer[:]["x"], images)
        assert_close(buffer.get([1, 1, 0], device="cpu")["x"], images[[1, 1, 0]])
        buffer.update([0, 1], x=images[1:3])
        batch = buffer.sample(5, out=buffer.sample(5, device="cpu"))
        assert_close(batch["x"], buffer.get(batch.ids)["x"], 0)
        assert_close(buffer[:2]["x"], images[1:3])


def test_quality_trades_memory_for_detail():
    image = (picture(0, 96, 96) + np.random.default_rng(0).integers(20, size=(96, 96, 3))).astype(
        "u1"
    )
    sizes, errors = [], []
    for quality in 30, None, 100:
        field = Field(image.shape, "uint8", compress="jpeg", quality=quality)
        with ReplayBuffer.create({"x": field}, 50) as buffer, buffer.attach(buffer.name) as other:
            buffer.extend([image] * 50)
            sizes.append(buffer.stats()["used_bytes"])
            errors.append(np.abs(other[0]["x"].astype(int) - image).mean())
            assert other.fields["x"] == pickle.loads(pickle.dumps(field)) == eval(repr(field))
    assert sizes == sorted(set(sizes)) and errors == sorted(set(errors), reverse=True)


def test_bytes_are_kept_as_they_are_through_files(tmp_path):
    jpegs = [by_pillow(image, quality=70, progressive=i % 2) for i, image in enumerate(PICTURES)]
    decoded = np.array([Image.open(io.BytesIO(data)) for data in jpegs])
    with ReplayBuffer.create({"x": CAMERA}, 6) as buffer:
        with buffer.record(tmp_path / "a.log"):
            buffer.add(bytearray(jpegs[0]))
            buffer.extend(jpegs[1:])
        buffer.update(2, x=jpegs[2])
        assert_close(stored := buffer[:]["x"], decoded, 0.5)
    with ReplayBuffer.load(tmp_path / "a.log", compress="jpeg", quality=20) as loaded:
        loaded.save(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["x/values"][:].tobytes() == b"".join(jpegs)
    assert_same(next(read_log(tmp_path / "a.h5", 6))["x"], stored)
    with ReplayBuffer.load(tmp_path / "a.h5", compress={"x": None}) as raw:
        assert_same(raw.arrays()["x"], stored)


WHOLE = by_pillow(PICTURES[0])


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"no image",
        WHOLE[:-60],
        by_pillow(PICTURES[0][:, :32]),
        by_pillow(PICTURES[0].transpose(1, 0, 2)),
        by_pillow(PICTURES[0], format="PNG"),
        WHOLE.replace(b"\x00\x20\x00\x28", b"\xff\x00\xff\x00"),
    ],
    ids=["empty", "text", "cut short", "narrower", "turned", "PNG", "claims 4 gigapixels"],
)
def test_bytes_that_are_no_jpeg_of_its_size_change_nothing(data):
    with TrajectoryBuffer.create(CAMERA, Field(), 9) as buffer:
        (writer := buffer.writer()).reset(WHOLE)
        for call in (
            lambda: writer.step(0, data, 0, False, False),
            lambda: writer.reset(data),
            lambda: buffer.add_episode([WHOLE, WHOLE, data], [0, 0], [0, 0], terminated=True),
        ):
            with pytest.raises(ValueError, match="'obs': expected a whole JPEG, 32 high and 40"):
                call()
        assert writer.step(0, WHOLE, 0, False, False) == 1 and len(buffer) == 1


def test_values_that_are_no_image_of_the_field_are_refused():
    for shape in (40,), (32, 32, 4), (32, 0), (70_000, 20):
        with pytest.raises(ValueError, match="JPEG takes grey or RGB|1 byte"):
            ReplayBuffer.create({"x": Field(shape, "uint8", compress="jpeg")}, 4)
    for options in {"dtype": "float32"}, {"quality": 0}, {"compress": "lz4", "quality": 90}:
        with pytest.raises(ValueError, match="uint8|quality"):
            Field((32, 32), **{"dtype": "uint8", "compress": "jpeg"} | options)
    grey = Field((3, 32, 40), "uint8", compress="jpeg")
    with TrajectoryBuffer.create(grey, Field(), 9, frame_stack=3) as buffer:
        with pytest.raises(TypeError, match="as an array"):
            buffer.writer().reset(WHOLE)
        with pytest.raises(ValueError, match="0.5"):
            buffer.writer().reset(np.full(grey.shape, 0.5))


def test_queues_mixtures_views_ratios_and_config_files(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "capacity: 6\nfields:\n  n: int64\n"
        "  x: {shape: [32, 40, 3], dtype: uint8, compress: jpeg, quality: 80, ratio: 3}"
    )
    with ReplayBuffer.from_config(config) as buffer, SharedQueue.create(buffer.fields, 6) as queue:
        assert (buffer.fields["x"].quality, list(buffer.arrays())) == (80, ["n"])
        for shared in buffer, queue:
            shared.extend(range(6), PICTURES)
        with queue.view(2) as view:
            for batch in view, queue.take(4), Mixture([(buffer, 1), (buffer, 1)]).sample(9):
                assert_close(batch["x"], PICTURES[batch["n"]])


def test_loader_threads_get_whole_images_under_a_fast_writer(start):
    def write():
        for _ in range(300):
            buffer.extend(range(6), PICTURES)

    with ReplayBuffer.create({"n": Field((), "int64"), "x": CAMERA}, 16) as buffer:
        writer = start(write)
        buffer.wait_for(16, PATIENCE)
        with buffer.loader(8, workers=2) as loader:
            while writer.is_alive():
                batch = next(loader)
                assert_close(batch["x"], PICTURES[batch["n"]])
        finish(writer)


def test_loading_as_jpeg_keeps_a_quality_that_the_file_has(tmp_path):
    with ReplayBuffer.create(
        {"x": Field((32, 40, 3), "uint8", compress="jpeg", quality=98)}, 2
    ) as one:
        one.save(tmp_path / "a.h5")
        with pytest.raises(ValueError, match="'x' is compressed"), one.view(1, fields=["x"]):
            pass
    with ReplayBuffer.load(tmp_path / "a.h5", compress="jpeg") as loaded:
        assert loaded.fields["x"].quality == 98


def test_a_webcams_spare_bytes_do_no_harm_but_hide_no_cut():
    noise = np.random.default_rng(0).integers(256, size=CAMERA.shape, dtype=np.uint8)
    clean = cv2.imencode(".jpg", noise, [cv2.IMWRITE_JPEG_RST_INTERVAL, 1])[1].tobytes()
    at = clean.index(b"\xff\xd1", clean.index(b"\xff\xda"))
    spare = clean[:at] + bytes(20) + clean[at:]
    with ReplayBuffer.create({"camera": CAMERA}, 4) as buffer:
        buffer.extend(camera=[clean, spare + bytes(9), spare.replace(b"\xff\xda", b"abc\xff\xda")])
        assert_same(buffer[:]["camera"], np.array([Image.open(io.BytesIO(clean))] * 3))
        for cut in spare[:-10], spare[: at + 40] + b"\xff\xd9":
            with pytest.raises(ValueError, match="expected a whole JPEG"):
                buffer.add(camera=cut)


@pytest.mark.parametrize(("compress", "most"), [("jpeg", 1 << 19), ("lz4", 5 << 19)])
def test_no_write_waits_for_more_than_a_little_new_memory(compress, most):
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    value, sizes = by_pillow(noise, quality=100) if compress == "jpeg" else noise, []
    with ReplayBuffer.create({"x": Field(noise.shape, "uint8", compress=compress)}, 999) as buffer:
        while len(sizes) < 2 or sizes[-1] < 80 << 20:
            buffer.add(value)
            sizes.append(buffer.stats()["nbytes"])
    assert np.diff(sizes).max() <= most


def test_a_batch_from_a_file_on_disk_reads_little_more_than_its_bytes(tmp_path):
    def read_from_disk():
        return int(re.search(r"\nread_bytes: (\d+)", Path("/proc/self/io").read_text())[1])

    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    fields, jpeg = {"x": Field(noise.shape, "uint8", compress="jpeg")}, by_pillow(noise)
    with ReplayBuffer.create(fields, 500, path=(path := tmp_path / "b.ring")) as buffer:
        buffer.extend(x=[jpeg] * 500)
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with ReplayBuffer.open(path) as buffer:
        ids, before = buffer.ids()[::50], read_from_disk()
        buffer.get(ids)
        if not (read := read_from_disk() - before):
            pytest.skip("this file system keeps its files in memory")
    assert read < 2 * len(ids) * len(jpeg)
