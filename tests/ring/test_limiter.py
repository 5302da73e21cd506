import contextlib

import numpy as np
import pytest
from support import PATIENCE, blocked, finish, numbers

from shmreplay import ClosedError, RateLimiter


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
