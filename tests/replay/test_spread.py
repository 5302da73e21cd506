import time

import numpy as np
import pytest
from support import assert_distributed, blocked, numbers

from shmreplay import EmptyError, Field, ReplayBuffer


def slots_of(buffer, n):
    with buffer.view(n, spread=True, timeout=0) as view:
        assert np.shares_memory(view["x"], buffer._segment.body())
        return view.ids % buffer.capacity


@pytest.mark.parametrize(("stored", "n"), [(5000, 16), (3001, 16), (12_345, 64), (700, 64)])
def test_rows_are_evenly_spaced_and_equally_likely_but_at_the_ends(stored, n):
    with numbers(5000, stored, seed=0) as buffer:
        drawn = np.array([slots_of(buffer, n) for _ in range(4000)])
    size, steps = min(stored, 5000), np.diff(drawn)
    assert (steps == steps[:, :1]).all() and len(np.unique(steps)) > 1
    edge = size // 128 + 2 * n
    assert (n * steps[:, 0] >= size - edge).all()
    # One row of each view, since those of one view are not independent.
    single = drawn[np.arange(4000), np.random.default_rng(0).integers(n, size=4000)]
    inner = single[(single >= edge) & (single < size - edge)] - edge
    bins = np.arange(size - 2 * edge) % 31, np.arange(size - 2 * edge) * 20 // (size - 2 * edge)
    for binned in bins:
        assert_distributed(binned[inner], np.bincount(binned))


def test_the_rows_at_the_very_ends_are_drawn_too():
    with numbers(203, 203, seed=0) as buffer:
        assert {slot for _ in range(3000) for slot in slots_of(buffer, 10)} == {*range(203)}


def test_under_running_writers_views_stand_still_and_cover_the_ring(start, closing):
    buffer = closing(ReplayBuffer.create({"x": Field(16, "int64")}, 20_000))

    def write(first):
        for x in range(first, 10**12, 2):
            buffer.extend(np.full((64, 16), x))

    for first in range(2):
        start(write, first)
    buffer.wait_for(20_000, timeout=60)
    counts, before = np.zeros(20), buffer.stats()["added"]
    for _ in range(500):
        with buffer.view(100, spread=True, device="cpu", timeout=60) as view:
            rows, copy = view["x"].numpy(), view["x"].numpy().copy()
            assert np.shares_memory(rows, buffer._segment.body())
            time.sleep(0.001)
            assert (rows == copy[:, :1]).all()
            counts += np.bincount(view.ids.numpy() % 20_000 // 1000, minlength=20)
    assert buffer.stats()["added"] - before > 100_000
    assert np.abs(counts / counts.mean() - 1).max() < 0.25


def test_something_that_stays_in_the_way_divides_the_ring_fairly():
    with numbers(1000, 1000, seed=3) as buffer, buffer.view(200) as wall:
        first = wall.ids[0]
        assert 20 <= first <= 780
        sides = [int(slots_of(buffer, 20)[0] > first) for _ in range(1000)]
    assert_distributed(sides, [first, 800 - first])


def test_rows_that_wrap_after_a_clear_are_all_reached():
    with numbers(100, 70, seed=0) as buffer:
        buffer.clear()
        buffer.extend(range(60))
        assert {slot for _ in range(500) for slot in slots_of(buffer, 5)} == {
            *range(30),
            *range(70, 100),
        }


def test_too_few_rows_raise_and_too_many_holds_wait():
    with numbers(8, 3) as buffer:
        with pytest.raises(EmptyError, match="no 4 evenly spaced rows"):
            slots_of(buffer, 4)
        buffer.extend(range(5))
        with buffer.view(3, spread=True):
            second = buffer.view(3, spread=True, timeout=60)
            waiting = blocked(second.__enter__)
        assert waiting.result(60).size == 3
        second.__exit__()
        buffer.check()
