"""Compressed fields with no ratio take memory as they need it, and no more than there is."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, assert_same, blocked, finish, path_of, python, slow, with_tmpfs

from shmreplay import Field, FormatError, ReplayBuffer, SharedQueue

WIDTH, MB = 10_000, 2**20
NOISE = np.random.default_rng(0).integers(1, 256, (256, WIDTH), np.uint8)
FIELDS = {"i": Field((), "int64"), "x": Field(WIDTH, "uint8", compress="lz4")}


def rows(numbers, noisy=WIDTH):
    numbers = np.asarray(numbers)
    return {"i": numbers, "x": NOISE[numbers % 256] * (np.arange(WIDTH) < noisy)}


def nbytes(buffer):
    return buffer.stats()["nbytes"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("noisy", [1000, WIDTH])
def test_a_growing_buffer_keeps_its_capacity_in_little_more_than_the_datas_bytes(noisy):
    with ReplayBuffer.create(FIELDS, 2000) as buffer:
        empty = nbytes(buffer)
        for start in range(0, 10_000, 100):
            buffer.extend(**rows(range(start, start + 100), noisy))
        assert_same(buffer[:], rows(range(8000, 10_000), noisy))
        stats, payload = buffer.stats(), 2000 * noisy
        assert payload < stats["used_bytes"] - empty <= stats["nbytes"] - empty < 1.25 * payload
        assert stats["evicted_early"] == 0
        assert abs(path_of(buffer.name).stat().st_blocks * 512 - stats["nbytes"]) < 2**17
        buffer.check()


def test_cleared_rows_give_their_room_to_new_ones():
    with ReplayBuffer.create(FIELDS, 10_000) as buffer:
        buffer.extend(**rows(range(500)))
        before = nbytes(buffer)
        for _ in range(5):
            buffer.clear()
            buffer.extend(**rows(range(450)))
        assert nbytes(buffer) == before and buffer.stats()["evicted_early"] == 0
        assert_same(buffer[:], rows(range(450)))


def test_a_handle_reads_what_others_have_grown_since_and_so_does_a_reopened_file(start, tmp_path):
    with ReplayBuffer.create(FIELDS, 1000, path=tmp_path / "ring") as buffer:
        buffer.extend(**rows([0]))
        finish(start(lambda: buffer.extend(**rows(range(1, 1000)))))
        assert_same(buffer[:], rows(range(1000)))
    with ReplayBuffer.open(tmp_path / "ring") as buffer:
        assert_same(buffer[:], rows(range(1000)))
    os.truncate(tmp_path / "ring", 5 * MB)
    with pytest.raises(FormatError, match="truncated"):
        ReplayBuffer.open(tmp_path / "ring")


def test_closing_unmaps_what_has_grown():
    def mappings():
        with open("/proc/self/maps") as maps:
            return maps.read().count(buffer.name)

    with ReplayBuffer.create(FIELDS, 1000) as buffer:
        buffer.extend(**rows(range(1000)))
        assert mappings() > 2
    assert mappings() == 0


def test_a_budget_stays_fixed_beside_a_field_that_grows():
    fields = FIELDS | {"y": Field(WIDTH, "uint8", compress="lz4", ratio=10)}
    with ReplayBuffer.create(fields, 1000) as buffer:
        buffer.extend(**rows(range(1000)), y=np.zeros((1000, WIDTH)))
        assert len(buffer) == 1000
        with pytest.warns(RuntimeWarning, match="worse than their ratio"):
            buffer.extend(**(last := rows(range(500))), y=last["x"])
        assert 100 <= len(buffer) < 130
        assert_same(buffer[-100:]["y"], last["x"][-100:])
        buffer.check()


@pytest.mark.parametrize("width", [3 * MB, slow(2**30)])
def test_a_value_may_span_many_pages(width):
    value = np.random.default_rng(0).integers(256, size=width, dtype=np.uint8)
    with ReplayBuffer.create({"x": Field(width, "uint8", compress="lz4")}, 2) as buffer:
        for _ in range(3):
            value[: width // 3] = 0 if value[:9].any() else value[-(width // 3) :]
            assert np.array_equal(buffer.get([buffer.add(value)])["x"][0], value)
        buffer.check()


def test_threads_of_one_handle_write_and_read_at_once():
    def work(first):
        for start in range(first, first + 2000, 40):
            buffer.extend(**rows(range(start, start + 40), 5000))
            batch = buffer.sample(32)
            assert_same(batch, rows(batch["i"], 5000))

    with ReplayBuffer.create(FIELDS, 3000) as buffer, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(0, 8000, 2000), timeout=PATIENCE))
        assert len(buffer) == 3000
        buffer.check()


def test_a_growing_buffer_leaves_some_of_its_cgroups_memory(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.max").write_text(f"{20 * MB}")
    (tmp_path / "memory.current").write_text(f"{10 * MB}")
    monkeypatch.setattr("shmreplay._shm.room._CGROUPS", tmp_path)
    monkeypatch.setattr("shmreplay._shm.room._MEMBERSHIP", tmp_path / "membership")
    with ReplayBuffer.create(FIELDS, 2000) as buffer:
        empty = nbytes(buffer)
        with pytest.warns(RuntimeWarning, match="no more memory"):
            for i in range(2000):
                buffer.extend(**rows([i]))
                (tmp_path / "memory.current").write_text(f"{10 * MB + nbytes(buffer) - empty}")
        assert nbytes(buffer) - empty == 9 * MB and 850 < len(buffer) < 950


def in_a_small_shm(code):
    prelude = f"""
        import json, os, time, warnings, numpy as np
        from shmreplay import Field, ReplayBuffer, SharedQueue
        noise = np.random.default_rng(0).integers(1, 256, (4000, {WIDTH}), np.uint8)
        fields = {{"i": Field((), "int64"), "x": Field({WIDTH}, "uint8", compress="lz4")}}
        def fill_up():
            with open("/dev/shm/filler", "wb") as filler:
                os.posix_fallocate(filler.fileno(), 0, os.statvfs("/dev/shm").f_bavail * 4096)
        def assert_whole(batch):
            assert (batch["x"] == noise[batch["i"]]).all()
    """
    result = python(prelude + code, before=with_tmpfs("/dev/shm", "16m"))
    return json.loads(result.stdout), result.stderr


def test_when_dev_shm_fills_up_it_evicts_warns_and_later_grows_again():
    (short, later), errors = in_a_small_shm("""
        buffer = ReplayBuffer.create(fields, 1000)
        buffer.extend(range(300), noise[:300])
        fill_up()
        for i in range(300, 2000):
            buffer.add(i, noise[i])
        assert buffer.update([1999], x=noise[1999:2000]) == 1
        assert_whole(buffer[:]), buffer.check(), buffer.wait_for(1000, timeout=0)
        assert buffer[:]["i"].tolist() == list(range(2000 - len(buffer), 2000))
        short = buffer.stats()
        os.remove("/dev/shm/filler"), time.sleep(1.1)
        buffer.extend(range(2000, 3000), noise[2000:3000])
        assert_whole(buffer[:]), buffer.check()
        print(json.dumps([short, buffer.stats()]))
    """)
    assert 300 <= short["size"] < 400 and short["evicted_early"] == 2000 - short["size"]
    assert later["size"] == 1000 and later["evicted_early"] == short["evicted_early"]
    assert errors.count("evicts rows before it is full") == 1 and "enlarge /dev/shm" in errors


def test_a_row_that_can_never_fit_is_refused_and_costs_no_other():
    (message, size), _ = in_a_small_shm("""
        buffer = ReplayBuffer.create({"x": Field(noise.size, "uint8", compress="lz4")}, 9)
        buffer.extend(np.zeros((3, noise.size), np.uint8))
        try:
            buffer.add(noise.reshape(-1))
        except OSError as error:
            buffer.check()
            print(json.dumps([str(error), len(buffer)]))
    """)
    assert "more for one row" in message and size == 3


def test_a_queue_waits_instead_and_loses_nothing():
    (waited, got), _ = in_a_small_shm("""
        queue, got, waited = SharedQueue.create(fields, 1000), [], 0
        queue.extend(range(100), noise[:100])
        fill_up()
        for i in range(100, 2000):
            try:
                queue.add(i, noise[i], timeout=0)
            except TimeoutError:
                assert_whole(batch := queue.take(50))
                got, waited = got + batch["i"].tolist(), waited + 1
                queue.add(i, noise[i], timeout=0)
        queue.check()
        print(json.dumps([waited, got + queue.take(1000, partial=True)["i"].tolist()]))
    """)
    assert waited > 30 and got == list(range(2000))


def test_a_queues_memory_follows_the_rows_that_wait_and_a_view_has_every_field():
    with SharedQueue.create(FIELDS, 10_000) as queue:
        empty = nbytes(queue)
        for start in range(0, 5000, 40):
            queue.extend(**rows(range(start, start + 40)))
            assert_same(queue.take(30), rows(range(start, start + 30)))
            with queue.view(10) as view:
                assert_same(view, rows(range(start + 30, start + 40)))
        assert nbytes(queue) - empty < MB and queue.stats()["used_bytes"] == empty
        queue.check()


def test_a_take_of_more_than_a_queues_budget_can_hold_is_refused(monkeypatch):
    monkeypatch.setattr("shmreplay._ring.room._MAKE_DO", 0.02)
    fields = FIELDS | {"x": Field(WIDTH, "uint8", compress="lz4", ratio=4)}
    with SharedQueue.create(fields, 100) as queue:
        adding = blocked(queue.extend, **rows(range(50)))
        with pytest.raises(OSError, match="50 rows can never be there at once"):
            queue.take(50, timeout=PATIENCE)
        taken = [queue.take(10, timeout=PATIENCE)["i"] for _ in range(5)]
        assert_same(np.concatenate(taken), adding.result(PATIENCE))
