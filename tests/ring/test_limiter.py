import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from support import PATIENCE, blocked, finish, numbers

from shmreplay import ClosedError, EmptyError, Field, RateLimiter, ReplayBuffer, TrajectoryBuffer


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


def test_writers_pass_while_samplers_find_no_window_and_the_ratio_then_recovers():
    lanes, limiter = 256, RateLimiter(1, 10_000, 2000)
    envs, zeros = SimpleNamespace(num_envs=lanes, autoreset_mode="NextStep"), np.zeros(lanes)
    with TrajectoryBuffer.create(Field(), Field(), 100_000, limiter=limiter) as buffer:
        writer = buffer.vector_writer(envs)
        writer.reset(zeros)

        def steps(count):
            for _ in range(count):
                writer.step(zeros, zeros, zeros, zeros, zeros, timeout=0)

        with pytest.raises(TimeoutError):
            steps(80)
        with pytest.raises(EmptyError, match="lets writers through"):
            buffer.sample_sequences(32, 80)
        steps(80 - len(buffer) // lanes)
        assert buffer.sample_sequences(32, 80).size == 32
        with pytest.raises(TimeoutError):
            steps(1)


@pytest.mark.parametrize("sample", ["distinct", "partial", "view"])
def test_writers_pass_whatever_a_sampler_lacks(sample):
    with numbers(100, 3, alpha=1, eps=0, limiter=RateLimiter(1, 1, 3)) as buffer:
        buffer.add(0)
        buffer.update_priorities(range(4), 0)
        with pytest.raises(TimeoutError):
            buffer.add(0, timeout=0)
        with contextlib.suppress(EmptyError):
            if sample == "view":
                buffer.view(5).__enter__()
            buffer.sample(5, replace=sample != "distinct", partial=sample == "partial")
        buffer.add(0, timeout=0)


def test_a_full_buffer_of_episodes_has_reached_any_size():
    with TrajectoryBuffer.create(
        Field(), Field(), 1000, limiter=RateLimiter(1, 1000, 100)
    ) as buffer:
        for _ in range(48):
            with pytest.raises(TimeoutError):
                buffer.wait_for(1000, timeout=0)
            buffer.add_episode(np.zeros(21), np.zeros(20), np.zeros(20), terminated=True)
        buffer.wait_for(1000, timeout=0)
        assert len(buffer) < 1000 and buffer.sample(32, timeout=0).size == 32
        with pytest.raises(TimeoutError):  # and so adding is no longer free
            for _ in range(20):
                buffer.add_episode(
                    np.zeros(21), np.zeros(20), np.zeros(20), terminated=True, timeout=0
                )
        buffer.clear()
        with pytest.raises(TimeoutError):
            buffer.wait_for(1, timeout=0)


def test_a_buffer_that_is_out_of_compressed_bytes_has_reached_any_size():
    noise = np.random.default_rng(0).integers(0, 256, (100, 1000))
    fields = {"x": Field(1000, "uint8", compress="lz4", ratio=4)}
    with ReplayBuffer.create(fields, 200, limiter=RateLimiter(1, 100, 50)) as buffer:
        with pytest.warns(RuntimeWarning, match="evicts rows"):
            buffer.extend(noise)
        buffer.wait_for(200, timeout=0)
        assert len(buffer) < 100 and buffer.sample(8, timeout=0).size == 8
