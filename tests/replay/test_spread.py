import contextlib
import functools
import time

import numpy as np
import pytest
from support import assert_distributed, numbers

from shmreplay import EmptyError, Field, ReplayBuffer


def view_of(buffer, n):
    """Its ids, and whether it is the buffer's own memory."""
    with buffer.view(n, spread=True, timeout=0) as view:
        assert len(set(view.ids)) == n and not view["x"].flags.writeable
        assert (buffer.get(view.ids)["x"] == view["x"]).all()
        return view.ids.copy(), np.shares_memory(view["x"], buffer._segment.body())


def assert_even(buffer, n, beside=contextlib.nullcontext):
    """Every stored row is as likely. Returns the share in place."""
    views, stored = [], buffer[:].ids
    for _ in range(3000):
        with beside():
            views.append(view_of(buffer, n))
    ids, in_place = zip(*views, strict=True)
    # One row of each view, since those of one view are not independent.
    single = np.array(ids)[np.arange(3000), np.random.default_rng(0).integers(n, size=3000)]
    places = np.searchsorted(stored, single)
    for bins in np.arange(len(stored)) % 31, np.arange(len(stored)) * 20 // len(stored):
        assert_distributed(bins[places], np.bincount(bins))
    return np.mean(in_place)


@pytest.mark.parametrize(("added", "n"), [(5000, 16), (3001, 16), (12_345, 32)])
def test_rows_are_equally_likely_and_mostly_in_place_with_even_spacing(added, n):
    with numbers(5000, added, seed=0) as buffer:
        assert assert_even(buffer, n) > 0.75
        views = [view_of(buffer, n) for _ in range(50)]
        steps = np.diff([ids % 5000 for ids, in_place in views if in_place])
        assert (steps == steps[:, :1]).all() and len(np.unique(steps)) > 1
        assert n * steps.min() >= len(buffer) * 15 / 16


@pytest.mark.parametrize(("stored", "n"), [(203, 5), (1000, 32)])
def test_the_rows_at_the_very_ends_come_as_often_as_the_others(stored, n):
    counts, views = np.zeros(stored), 8000
    with numbers(stored, stored, seed=0) as buffer:
        for _ in range(views):
            with buffer.view(n, spread=True) as view:
                counts[view.ids] += 1
    due = views * n / stored
    assert np.abs(counts - due).max() < 4.5 * due**0.5


@pytest.mark.parametrize(("stored", "n"), [(700, 64), (100, 64), (64, 16)])
def test_where_no_spacing_is_fair_they_are_a_copy_and_all_equally_likely(stored, n):
    with numbers(5000, stored, alpha=1, seed=0) as buffer:
        buffer.update_priorities([0], [1e6])
        assert assert_even(buffer, n) == 0
        assert buffer.stats()["sampled"] == 3000 * n


def test_no_spacing_is_in_step_with_the_lanes():
    with numbers(16_384, 16_384, seed=0) as buffer:
        for n in 16, 32, 64, 128, 256:
            views = [view_of(buffer, n) for _ in range(20)]
            for lanes in (*range(2, 17), 24, 30, 32, 48, 64, 100, 128, 256):
                for ids, in_place in views:  # a copy has three quarters of a grid, in two runs
                    assert len(set(ids % lanes)) >= min(n if in_place else n * 3 // 8, lanes)


@pytest.mark.parametrize("spread", [False, True])
def test_another_view_changes_no_rows_odds(spread):
    with numbers(5000, 5000, seed=0) as buffer:
        beside = functools.partial(buffer.view, 100 if spread else 1500, spread=spread)
        assert assert_even(buffer, 16, beside=beside) < 1
        buffer.check()


@pytest.mark.parametrize(("wrapped", "in_place"), [(2000, True), (9, False)])
def test_wrapping_after_a_clear_changes_no_rows_odds(wrapped, in_place):
    with numbers(5000, 3000, seed=0) as buffer:
        buffer.clear()
        buffer.extend(range(2000 + wrapped))
        share = assert_even(buffer, 10)
        assert share > 0.75 if in_place else share == 0


def test_the_gaps_of_a_checkpoint_in_a_larger_ring_change_no_rows_odds(tmp_path):
    with numbers(1000, 1000, seed=0) as buffer, buffer.view(300):
        buffer.extend(range(2100))  # which steps over the view, lap after lap
        buffer.save(tmp_path / "a.h5")
    with ReplayBuffer.load(tmp_path / "a.h5", capacity=9999, seed=0) as larger:
        ids = larger[:].ids
        assert np.ptp(ids) > 2000 and assert_even(larger, 8) == 0


def test_under_running_writers_views_stand_still_and_cover_the_ring(start, closing):
    buffer = closing(ReplayBuffer.create({"x": Field(16, "int64")}, 20_000))

    def write(first):
        for x in range(first, 10**12, 2):
            buffer.extend(np.full((64, 16), x))

    for first in range(2):
        start(write, first)
    buffer.wait_for(20_000, timeout=60)
    counts, before, in_place = np.zeros(20), buffer.stats()["added"], 0
    for _ in range(500):
        with buffer.view(100, spread=True, device="cpu", timeout=60) as view:
            rows, copy = view["x"].numpy(), view["x"].numpy().copy()
            in_place += np.shares_memory(rows, buffer._segment.body())
            time.sleep(0.001)
            assert (rows == copy[:, :1]).all()
            counts += np.bincount(view.ids.numpy() % 20_000 // 1000, minlength=20)
    assert buffer.stats()["added"] - before > 100_000 and in_place
    assert np.abs(counts / counts.mean() - 1).max() < 0.25


def test_too_few_rows_raise_and_too_many_holds_do_not_wait():
    with numbers(8, 3) as buffer:
        with pytest.raises(EmptyError, match="no 4 rows"):
            view_of(buffer, 4)
        buffer.extend(range(5))
        with buffer.view(4, spread=True), buffer.view(4, spread=True, device="cpu") as second:
            assert second.size == 4
        buffer.check()
