import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import PATIENCE, assert_distributed, eventually, finish, numbers, python, slow
from workers import add_tags, draw_into, lap, read_whole_rows, tagged

from shmreplay import ClosedError, ReplayBuffer

METHODS = ["fork", slow("spawn"), slow("forkserver"), slow("unrelated")]


@pytest.fixture
def launch(start):
    """Runs a function of workers.py by some start method, and returns a way to wait for it."""
    with ThreadPoolExecutor(8) as pool:

        def launch(method, function, buffer, *args):
            if method != "unrelated":
                process = start(function, buffer, *args, method=method)
                return lambda: finish(process)
            code = f"""
                import shmreplay, workers
                workers.{function.__name__}(shmreplay.ReplayBuffer.attach({buffer.name!r}), *{args})
            """
            env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            return pool.submit(python, code, env=env).result

        yield launch


@pytest.mark.parametrize(("words", "alpha"), [(8, None), (3584, 0.6)], ids=["64B", "28KB"])
@pytest.mark.parametrize("method", METHODS)
def test_lapped_writers_tear_no_row(method, words, alpha, launch, closing):
    buffer = closing(ReplayBuffer.create(tagged(words), 64, alpha=alpha))
    buffer.add(0, np.zeros(words))
    try:
        waits = [launch(method, lap, buffer, writer) for writer in (1, 2, 3)]
        waits += [launch(method, read_whole_rows, buffer) for _ in range(2)]
        eventually(lambda: buffer.stats()["processes"] == 6)
        before = buffer.stats()
        time.sleep(0.7)
        eventually(lambda: all(buffer.stats()[k] > before[k] + 2000 for k in ("added", "sampled")))
    finally:
        buffer.shutdown()
    for wait in waits:
        wait()
    assert len(buffer) == 64
    buffer.check()


@pytest.mark.parametrize("capacity", [70_000, 1000])
@pytest.mark.parametrize("method", METHODS)
def test_every_acknowledged_row_is_there_once_until_evicted(
    method, capacity, launch, closing, tmp_path
):
    buffer = closing(ReplayBuffer.create(tagged(4), capacity, alpha=0.6))
    waits = [
        launch(method, add_tags, buffer, w, 20_000, 3, str(tmp_path / f"{w}.npy"))
        for w in (1, 2, 3)
    ]
    for wait in waits:
        wait()
    logs = [np.load(tmp_path / f"{w}.npy") for w in (1, 2, 3)]
    assert all((np.diff(ids) > 0).all() for ids, _ in logs)
    acknowledged = dict(zip(*np.concatenate(logs, axis=1).tolist(), strict=True))
    rows = buffer[:]
    assert len(acknowledged) == buffer.stats()["added"] == 60_000
    assert len(buffer) == rows.size == min(capacity, 60_000)
    assert rows["tag"].tolist() == [acknowledged[i] for i in rows.ids]
    evicted_up_to = max(acknowledged) - capacity
    assert {i for i in acknowledged if i > evicted_up_to} <= set(rows.ids)
    buffer.check()


@pytest.mark.parametrize("method", METHODS)
def test_other_processes_draw_by_our_priorities_with_streams_of_their_own(
    method, launch, closing, tmp_path
):
    buffer = closing(numbers(50, 50, alpha=1, seed=0))
    buffer.update_priorities(range(50), range(1, 51))
    for wait in [launch(method, draw_into, buffer, str(tmp_path / f"{i}.npy")) for i in range(2)]:
        wait()
    draws = [np.load(tmp_path / f"{i}.npy") for i in range(2)] + [buffer.sample(30_000).ids]
    assert len({tuple(ids[:40]) for ids in draws}) == 3
    assert_distributed(draws, range(1, 51))


def test_threads_share_one_handle():
    words = 40_000  # large enough that copies release the GIL
    with ReplayBuffer.create(tagged(words), 16, alpha=0.6) as buffer, ThreadPoolExecutor(5) as pool:
        buffer.add(0, np.zeros(words))
        jobs = [pool.submit(lap, buffer, writer) for writer in (1, 2, 3)]
        jobs += [pool.submit(read_whole_rows, buffer) for _ in range(2)]
        try:
            eventually(lambda: buffer.stats()["added"] > 2000 or any(job.done() for job in jobs))
        finally:
            buffer.shutdown()
        assert [job.result(PATIENCE) for job in jobs] == [None] * 5
        buffer.check()


def test_closing_under_busy_threads_raises_in_them_and_hurts_nothing():
    def until_closed(call):
        with pytest.raises(ClosedError):
            while True:
                call()

    rows = np.zeros(8, int), np.zeros((8, 40_000), int)
    with ReplayBuffer.create(tagged(40_000), 32, alpha=1) as buffer, ThreadPoolExecutor(2) as pool:
        buffer.extend(*rows)
        for _ in range(20):
            guest = ReplayBuffer.attach(buffer.name)
            calls = (lambda g=guest: g.extend(*rows)), (lambda g=guest: g.sample(8))
            jobs = [pool.submit(until_closed, call) for call in calls]
            time.sleep(0.005)
            guest.close()
            assert [job.result(PATIENCE) for job in jobs] == [None, None]
        buffer.check()


def test_readers_see_an_update_all_at_once(start, closing):
    buffer = closing(ReplayBuffer.create(tagged(4000), 4))
    buffer.extend(np.zeros(4), np.zeros((4, 4000)))

    def rewrite():
        for tag in range(10**9):
            buffer.update([tag % 4], tag=[tag], payload=np.full((1, 4000), tag))

    start(rewrite)
    seen, deadline = set(), time.monotonic() + PATIENCE
    while len(seen) < 2000 and time.monotonic() < deadline:
        rows = buffer.get(range(4))
        assert (rows["payload"] == rows["tag"][:, None]).all()
        seen.update(rows["tag"])
    assert len(seen) >= 2000


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_clearing_under_writers_keeps_the_length_exact(alpha, start, closing):
    buffer, resting = (
        closing(numbers(2**20, alpha=alpha)),
        multiprocessing.Barrier(3, timeout=PATIENCE),
    )

    def bursts():
        for _ in range(30):
            for _ in range(3000):
                buffer.add(0)
            resting.wait()
            resting.wait()

    writers = [start(bursts) for _ in range(2)]
    for _ in range(30):
        buffer.clear()
        resting.wait()
        buffer.check()
        assert len(buffer) == buffer[:].size
        resting.wait()
    finish(*writers)


def test_a_ring_of_one_slot_can_be_read_under_a_busy_writer(start, closing):
    buffer = closing(ReplayBuffer.create(tagged(8), 1, alpha=0.6))
    buffer.add(0, np.zeros(8))
    start(lap, buffer, 1)
    eventually(lambda: buffer.stats()["added"] > 100)
    for _ in range(200):
        batch = buffer.sample(4)
        assert (batch["payload"] == batch["tag"][:, None]).all()


def test_forking_beside_busy_threads_is_safe(start, closing):
    buffer, stop = closing(ReplayBuffer.create(tagged(40_000), 16, alpha=1)), threading.Event()
    row = 0, np.zeros(40_000, int)

    def churn():
        while not stop.is_set():
            with ReplayBuffer.attach(buffer.name) as guest:
                guest.add(*row)
                buffer.sample(4)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(churn)
        try:
            for _ in range(10):
                finish(start(buffer.add, *row))
        finally:
            stop.set()
        job.result(PATIENCE)
    assert buffer.stats()["handles"] == 1
    buffer.check()
