import contextlib
import os
import signal
import time

import numpy as np
import pytest
from support import PATIENCE, blocked, eventually, finish, numbers

from shmreplay import ClosedError, RateLimiter


def test_wait_for_ends_when_another_process_has_added_enough(start):
    with numbers(8, 1) as buffer:
        with pytest.raises(TimeoutError, match="3 rows"):
            buffer.wait_for(3, timeout=0.01)
        with pytest.raises(ValueError, match="size"):
            buffer.wait_for(9)
        waiting = blocked(buffer.wait_for, 3)
        finish(start(buffer.extend, [1, 2]))
        waiting.result(PATIENCE)


def test_a_wait_sleeps_rather_than_spins():
    with numbers(8) as buffer:
        before = time.thread_time()
        with pytest.raises(TimeoutError):
            buffer.wait_for(1, timeout=0.5)
        assert time.thread_time() - before < 0.1


@pytest.mark.parametrize("call", ["wait_for", "sample", "add"])
def test_a_wait_answers_ctrl_c(call, start):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            while True:
                getattr(buffer, call)(7 if call == "wait_for" else 1)

    with numbers(8, limiter=RateLimiter(1, 2, 2)) as buffer:
        child = start(interrupted)
        eventually(lambda: buffer.stats()["processes"] == 2)
        time.sleep(0.1)
        os.kill(child.pid, signal.SIGINT)
        finish(child)


def test_shutdown_ends_waits_and_writes_everywhere_but_not_reads(start):
    with numbers(8, 4, alpha=1) as buffer:
        waiting = blocked(buffer.wait_for, 8)
        finish(start(buffer.shutdown))
        assert isinstance(waiting.exception(PATIENCE), ClosedError)
        for write in (
            lambda: buffer.add(1),
            lambda: buffer.extend([1]),
            lambda: buffer.update([0], x=[1]),
            lambda: buffer.update_priorities([0], [1]),
            buffer.clear,
        ):
            with pytest.raises(ClosedError, match="shut down"):
                write()
        assert buffer.sample(2).size == buffer[:2].size == 2


def test_close_ends_this_handles_waits():
    buffer = numbers(8)
    waiting = blocked(buffer.wait_for, 1)
    buffer.close()
    assert isinstance(waiting.exception(PATIENCE), ClosedError)


def test_the_limiter_blocks_each_side_until_the_other_moves():
    with numbers(
        100, 9, limiter=RateLimiter(samples_per_insert=2, min_size=10, tolerance=6)
    ) as buffer:
        sampling = blocked(buffer.sample, 6)
        buffer.add(0)
        assert sampling.result(PATIENCE).size == 6
        with pytest.raises(TimeoutError):
            buffer.sample(1, timeout=0)
        buffer.extend(range(5))
        buffer.add(0)
        with pytest.raises(TimeoutError):
            buffer.add(0, timeout=0.01)
        assert len(buffer) == 16
        adding = blocked(buffer.add, 0)
        buffer.draw(2)
        assert adding.result(PATIENCE) == 16


def test_a_batch_too_large_for_the_window_is_refused():
    with pytest.raises(ValueError, match="tolerance of at least"):
        RateLimiter(8, 1, 2)
    with numbers(100, 50, limiter=RateLimiter(2, 50, 6)) as buffer:
        with pytest.raises(ValueError, match="tolerance of at least 7"):
            buffer.sample(12)
        with pytest.raises(ValueError, match="tolerance of at least"):
            buffer.extend(range(6))


@pytest.mark.parametrize(("insert", "batch"), [(1, 32), (9, 36)], ids=["roomy", "each alone fits"])
def test_the_ratio_holds_across_processes(insert, batch, start):
    def collect():
        with contextlib.suppress(ClosedError):
            while True:
                buffer.extend(np.zeros(insert, int))

    with numbers(1000, limiter=RateLimiter(4, 100, 20)) as buffer:
        collectors = [start(collect) for _ in range(2)]
        for _ in range(200):
            buffer.sample(batch, timeout=PATIENCE)
            stats = buffer.stats()
            assert -20 <= (stats["added"] - 100) * 4 - stats["sampled"] <= 20 + 2 * 4 * insert
        buffer.shutdown()
        finish(*collectors)


def test_adding_is_free_again_after_clear():
    with numbers(100, 10, limiter=RateLimiter(1, 10, 2)) as buffer:
        buffer.extend([0, 0])
        buffer.clear()
        for _ in range(10):
            buffer.add(0, timeout=0)
        assert buffer.sample(2, timeout=0).size == 2
