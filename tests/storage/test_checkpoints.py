import errno
import json
import os
import random
import resource
import signal

import h5py
import numpy as np
import pytest
from support import (
    assert_same,
    finish,
    numbers,
    path_of,
    python,
    strike_at_line,
    with_tmpfs,
)
from workers import lap, tagged

from shmreplay import Field, FormatError, RateLimiter, ReplayBuffer, TrajectoryBuffer
from shmreplay._storage import blocks
from shmreplay._storage.formats import checksum


@pytest.fixture
def file(tmp_path):
    return tmp_path / "buffer.h5"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 400)


def assert_same_rows(found, expected):
    assert_same(found, expected)
    assert_same(found.ids, expected.ids)
    assert_same(found.probabilities, expected.probabilities)


def wrapped_rows(**options):
    fields = {
        "obs": {"a/b": Field((3,), store_as="float16"), "": (Field((), "bool"), Field((0,)))},
        "image": Field((8,), "uint8", compress="lz4", ratio=1),
    }
    buffer, rng = ReplayBuffer.create(fields, 50, alpha=0.6, **options), np.random.default_rng(0)
    obs = {"a/b": rng.normal(size=(130, 3)), "": (rng.random(130) < 0.5, np.zeros((130, 0)))}
    buffer.extend(obs, rng.integers(0, 256, (130, 8)), priority=rng.uniform(0, 9, 130))
    return buffer


def interleaved_episodes(capacity=60, compress=None):
    """Returns the buffer, and its writers, which have episodes open."""
    observation = Field((2,), compress=compress, ratio=compress and 1)
    buffer = TrajectoryBuffer.create(
        observation, Field(), capacity, extras={"q": Field()}, frame_stack=2, alpha=1
    )
    writers, rng, now = (
        [buffer.writer(defer_priority=i == 0) for i in range(3)],
        random.Random(0),
        {},
    )
    for t in range(100):
        i = rng.randrange(3)
        if i not in now or rng.random() < 0.05:
            writers[i].reset([t, t])
        else:
            ends = rng.random() < 0.1
            writers[i].step(
                t, [now[i], t], t % 3, ends, False, q=-t, priority=t if i == 1 else None
            )
            if ends:
                del now[i]
                continue
        now[i] = t
    return buffer, writers


def windows(buffer):
    return buffer.get(range(1000), n_step=3, partial=True)


@pytest.mark.parametrize("compression", [None, "lzf", "gzip"])
def test_a_checkpoint_keeps_rows_order_ids_and_priorities(compression, file, small_blocks):
    with wrapped_rows(batch_size=7) as buffer:
        buffer.shutdown()
        buffer.save(file, compression=compression)
        with ReplayBuffer.load(file) as loaded:
            assert_same_rows(loaded[:], buffer[:])
            assert (loaded.fields, loaded.capacity, loaded.sample().size) == (buffer.fields, 50, 7)
            loaded.check()


def test_a_new_process_resumes_exactly(file):
    with numbers(8, 13, alpha=1, eps=0, limiter=RateLimiter(1, 8, 6)) as buffer:
        buffer.update_priorities(range(5, 13), [1, 2, 3, 4, 5, 6, 7, 8])
        buffer.sample(4)
        buffer.save(file)
    code = """
        import sys, shmreplay
        buffer = shmreplay.ReplayBuffer.load(sys.argv[1])
        new_id, rows, stats = buffer.add(13), buffer[:], buffer.stats()
        priorities = (rows.probabilities * 43).round().tolist()
        print([new_id, rows["x"].tolist(), priorities, stats["added"], stats["sampled"]])
    """
    assert json.loads(python(code, file).stdout) == [
        13,
        list(range(6, 14)),
        [2, 3, 4, 5, 6, 7, 8, 8],
        14,
        4,
    ]


def test_plain_h5py_reads_a_checkpoint(file):
    with ReplayBuffer.create({"x": Field(), "inner": {"y": Field((2,), "int8")}}, 3) as buffer:
        buffer.extend(range(5), {"y": np.ones((5, 2))})
        buffer.save(file)
    with h5py.File(file) as root:
        assert root["x"][:].tolist() == [2, 3, 4] and root["inner/y"].shape == (3, 2)


@pytest.mark.parametrize("capacity", [1, 7, 16, 17, 1000])
def test_another_capacity_keeps_the_newest_rows_in_order(capacity, file, small_blocks):
    with numbers(16, 16) as buffer:
        with buffer.view(3):  # so that some rows are laps older than their neighbours
            buffer.extend(range(16, 60))
        buffer.save(file)
        with ReplayBuffer.load(file, capacity=capacity) as loaded:
            assert_same(loaded[:], buffer[-capacity:])
            assert capacity not in (1, 16, 1000) or (loaded[:].ids == buffer[-capacity:].ids).all()
            assert loaded.add(0) > buffer[-1].ids
            loaded.check()


def test_options_replace_those_in_the_file(file, name, tmp_path):
    with numbers(2, 2, alpha=0.5, eps=0) as buffer:
        buffer.update_priorities([0, 1], [1, 9])
        buffer.save(file)
    for options, expected in [
        ({}, 0.25),
        ({"alpha": 1}, 0.1),
        ({"alpha": None, "path": tmp_path / "ring"}, 0.5),
    ]:
        with ReplayBuffer.load(file, name=name, **options) as loaded:
            assert loaded[0].probabilities == pytest.approx(expected)
            assert len(ReplayBuffer.load(file, name=name, exist_ok=True, **options)) == 2
    with pytest.raises(TypeError, match="did you mean 'alpha'"):
        ReplayBuffer.load(file, alhpa=1)
    with pytest.raises(FormatError, match="use ReplayBuffer.load"):
        TrajectoryBuffer.load(file)


def test_an_empty_buffer_round_trips_with_a_progress_bar(file, capsys):
    with numbers(4) as buffer:
        buffer.save(file, progress=True)
        assert (
            len(ReplayBuffer.load(file, progress=True)) == buffer.restore(file, progress=True) == 0
        )
    assert "saving" in capsys.readouterr().err


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_episodes_keep_their_links_and_open_ones_load_as_truncated(compress, file, small_blocks):
    buffer, writers = interleaved_episodes(compress=compress)
    buffer.save(file)
    for writer in writers:
        writer.close()
    with (
        buffer,
        TrajectoryBuffer.load(file) as loaded,
        TrajectoryBuffer.load(file, capacity=500) as roomy,
    ):
        assert_same_rows(windows(loaded), windows(buffer))
        assert_same(tuple(loaded.episodes()), tuple(buffer.episodes()))
        assert roomy.restore(file) == buffer.describe()["rows"]
        assert (
            len(buffer)
            == len(loaded)
            == len(roomy) / 2
            == buffer.get(range(999), partial=True).size
        )
        assert_same(tuple(roomy.episodes()), tuple(buffer.episodes()) * 2)
        loaded.check()
        roomy.check()


def test_restore_appends_all_or_nothing(file):
    with numbers(300, 300) as source, numbers(400, 2, alpha=1) as target:
        source.save(file)
        assert target.restore(file) == 300
        assert target[:]["x"].tolist() == [0, 1, *range(300)]
    for fields, message in [
        ({"x": Field((), "uint8")}, "cannot hold 256"),
        ({"y": Field()}, "field 'y'"),
    ]:
        with ReplayBuffer.create(fields, 400) as other:
            with pytest.raises(ValueError, match=message):
                other.restore(file)
            assert len(other) == 0


@pytest.mark.parametrize(("capacity", "words"), [(64, 8), (20_000, 8), (300, 3000)])
def test_a_save_that_writers_lap_holds_a_full_buffer_of_whole_rows(
    capacity, words, file, start, closing
):
    buffer = closing(ReplayBuffer.create(tagged(words), capacity, alpha=0.6))
    for writer in (1, 2):
        start(lap, buffer, writer)
    buffer.wait_for(capacity, timeout=60)
    for _ in range(5):
        buffer.save(file)
        with ReplayBuffer.load(file) as loaded:
            rows = loaded[:]
            assert rows.size == capacity and (rows["payload"] == rows["tag"][:, None]).all()
            loaded.check()


@pytest.mark.slow
def test_killing_a_save_at_any_line_leaves_the_previous_checkpoint(file):
    with numbers(8, 3) as buffer:
        buffer.save(file)
        before, nth = file.read_bytes(), 0
        buffer.add(3)
        while file.read_bytes() == before:
            nth += 1
            assert strike_at_line(
                lambda: buffer.save(file),
                nth,
                signal.SIGKILL,
                ["_storage/atomic", "_storage/checkpoint"],
            )
    assert nth > 50 and len(ReplayBuffer.load(file)) == 4


def test_a_full_disk_leaves_the_previous_checkpoint_and_nothing_else(tmp_path):
    code = """
        import os, sys, numpy, shmreplay
        os.chdir(sys.argv[1])
        buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field(1000)}, 2000)
        buffer.add(numpy.ones(1000))
        buffer.save("a.h5")
        buffer.extend(numpy.random.rand(1999, 1000))
        for compression in None, "lzf":
            try: buffer.save("a.h5", compression=compression)
            except OSError as error: print(error.errno, os.listdir(), len(buffer.load("a.h5")))
    """
    result = python(code, tmp_path, before=with_tmpfs(tmp_path, "1m"))
    assert (result.stdout, result.stderr) == (f"{errno.ENOSPC} ['a.h5'] 1\n" * 2, "")


def test_bad_files_get_an_error_that_says_so_and_leave_no_buffer(file, name):
    with numbers(1000, 1000) as buffer:
        buffer.save(file)
    good = file.read_bytes()
    with h5py.File(file, "r+") as root:
        root["_shmreplay"].attrs["version"] = 99
    for data, message in [
        (file.read_bytes(), "version 99, from a newer shmreplay"),
        (good[: len(good) // 2], "cut short"),
        (b"", "cut short"),
        (good.replace(np.int64(777).tobytes(), np.int64(778).tobytes(), 1), "damaged"),
        (good.replace(b'"capacity": 1000', b'"capacity": 9000'), "damaged"),
        (b"\x80\x04 a pickle, say", "not a checkpoint"),
    ]:
        file.write_bytes(data)
        with pytest.raises(FormatError, match=message):
            ReplayBuffer.load(file, name=name)
        assert not path_of(name).exists()


@pytest.mark.parametrize("kind", ["checkpoint", "log", "npz"])
def test_a_fuzzed_file_loads_unchanged_or_gets_a_clear_error(kind, tmp_path):
    file = tmp_path / "fuzzed"
    with numbers(20, alpha=1) as buffer:
        with buffer.record(file):
            buffer.extend(range(20))
        if kind == "checkpoint":
            buffer.save(file)
        elif kind == "npz":
            with open(file, "wb") as stream:
                np.savez_compressed(stream, x=np.arange(20))
    good, rng = file.read_bytes(), random.Random(0)
    for _ in range(300):
        data, at = bytearray(good), rng.randrange(len(good) - 8)
        data[at : at + 8] = rng.choice(
            [b"\xff" * 8, rng.randbytes(8), bytes([data[at] ^ 1]) + data[at + 1 : at + 8]]
        )
        file.write_bytes(data)
        try:
            with ReplayBuffer.load(file) as loaded:
                assert loaded[:]["x"].tolist() == list(range(20))
        except FormatError:
            pass


def test_sizes_that_a_file_only_claims_are_refused_at_once(file):
    with numbers(4, 4) as buffer:
        buffer.save(file)
    good = file.read_bytes()
    for change in [
        {"rows": 10**12},
        {"block_rows": 0},
        {"block_rows": 2**40},
        {"rows": None},
        {"buffer": []},
        {"rows": 3},
    ]:
        file.write_bytes(good)
        with h5py.File(file, "r+") as root:
            text = json.dumps(json.loads(root["_shmreplay/description"][()]) | change).encode()
            del root["_shmreplay/description"]
            root["_shmreplay/description"] = np.bytes_(text)
            root["_shmreplay"].attrs["checksum"] = np.uint64(checksum(text))
        with pytest.raises(FormatError, match="damaged"):
            ReplayBuffer.load(file)


PEAK = """
    import sys, threading, time, h5py, numpy, shmreplay
    def private():
        return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) * 1024
    def watch():
        global peak
        while True: peak = max(peak, private()); time.sleep(0.002)
    file, width, rows = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field(width, "uint8")}, rows, alpha=0.6)
    def marked(start):
        return (numpy.arange(start, start + 100)[:, None] % 251).astype("uint8").repeat(width, 1)
    for start in range(0, rows, 100): buffer.extend(marked(start))
    peak = before = private()
    threading.Thread(target=watch, daemon=True).start()
    buffer.save(file)
    buffer.close()
    buffer = shmreplay.ReplayBuffer.load(file)
    print(peak - before)
    for start in range(0, rows, rows // 50):
        assert (buffer[start : start + 100]["x"] == marked(start)).all()
    assert (buffer[-100:]["x"] == marked(rows - 100)).all()
    assert buffer.arrays()["x"][-1, -1] == (rows - 1) % 251
"""


@pytest.mark.parametrize(
    ("width", "rows"),
    [
        (30_000, 10_000),
        pytest.param(
            170,
            11_000_000,
            marks=[pytest.mark.slow, pytest.mark.exhaustive],
            id="2 GB of small rows",
        ),
        pytest.param(45_000, 100_000, marks=pytest.mark.slow, id="past 2**32 bytes"),
    ],
)
def test_large_buffers_come_back_intact_with_little_private_memory(width, rows, file):
    try:
        assert int(python(PEAK, file, width, rows).stdout) < 100e6
    finally:
        file.unlink(missing_ok=True)


@pytest.mark.filterwarnings("error")
def test_a_suffix_that_promises_another_format_gets_a_warning(tmp_path):
    with numbers(4, 2) as buffer:
        for fitting in ("a.h5", "a.HDF5", "a.ckpt", "a"):
            buffer.save(tmp_path / fitting)
        with pytest.warns(UserWarning, match="will hold HDF5, not .npz"):
            buffer.save(tmp_path / "a.npz")
        with pytest.warns(UserWarning, match="will hold a log, not .h5"):
            buffer.record(tmp_path / "b.h5")
        with pytest.warns(UserWarning, match="not .npy"):
            numbers(4, path=tmp_path / "c.npy").close()
        with pytest.raises(TypeError, match="progress"):
            buffer.save(tmp_path / "a.h5", progress="no")
    assert len(ReplayBuffer.load(tmp_path / "a.npz")) == 2


def test_load_takes_path_only_as_the_place_of_the_new_buffer(tmp_path):
    with numbers(16, 4) as buffer:
        buffer.save(file := tmp_path / "a.h5")
        for call in buffer.restore, ReplayBuffer.load:
            with pytest.raises(TypeError, match="path|source"):
                call(path=file)
        assert buffer.restore(source=file) == 4


@pytest.mark.parametrize("spare", range(4))
def test_a_good_file_is_not_called_damaged_when_descriptors_run_out(spare, file, start):
    def load():
        highest = max(map(int, os.listdir("/proc/self/fd")))
        while os.open("/dev/null", os.O_RDONLY) < highest:
            pass
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 1 + spare,) * 2)
        with pytest.raises(OSError, match="Too many open files|files open"):
            ReplayBuffer.load(file)

    with numbers(4, 4) as buffer:
        buffer.save(file)
    ReplayBuffer.load(file).close()
    finish(start(load))


def test_a_second_ctrl_c_stops_a_restore_which_then_says_how_far_it_got(
    file, small_blocks, monkeypatch
):
    def interrupt(importer, prepared):
        if signals and len(buffer):
            signal.raise_signal(signals.pop())

    with numbers(1000, 500) as buffer:
        buffer.save(file)
        monkeypatch.setattr("shmreplay._loading.importing.Importer.note_written", interrupt)
        for count in 1, 2:
            signals = [signal.SIGINT] * count
            buffer.clear()
            with pytest.raises(KeyboardInterrupt) as caught:
                buffer.restore(file)
            assert len(buffer) == 500 if count == 1 else caught.value.stored == len(buffer) < 500
