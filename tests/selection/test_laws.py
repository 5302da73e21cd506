"""Selections that live through every kind of change, against the naive model."""

import numpy as np
import pytest
from laws import LAWS, WINDOWS, World
from support import exhaustive

from shmreplay import TrajectoryBuffer

RINGS = {
    "plain": {"capacity": 90},
    "uniform, with stacks": {"capacity": 70, "stack": 3, "alpha": None},
    "evicting early": {"capacity": 300, "stack": 2, "crowded": True},
    "tiny": {"capacity": 9, "stack": 2},
}


def live_through_changes(world, changes):
    """Each selection keeps to three windows, and is looked at rarely enough to fall behind."""
    selections = [(world.buffer.select(**law.keywords), law) for law in LAWS.values()]
    windows = [world.random.choice(WINDOWS, 3) for _ in selections]
    for _ in range(changes):
        world.change()
        for (selection, law), own in zip(selections, windows, strict=True):
            if (luck := world.random.random()) < 0.25:
                window = world.random.choice(WINDOWS if luck < 0.02 else own)
                world.check(selection, law, window, draws=3000 * (luck > 0.24))
    world.buffer.check()
    return selections


@pytest.mark.filterwarnings("ignore:.*evicts rows before it is full")
@pytest.mark.parametrize("seeds", [range(1), exhaustive(range(1, 60))], ids=["one", "many"])
@pytest.mark.parametrize("ring", RINGS)
def test_each_law_is_exact_for_each_window_while_the_buffer_changes(ring, seeds):
    for seed in seeds:
        world = World(seed, **RINGS[ring])
        with world.buffer:
            live_through_changes(world, 200)
            assert (world.buffer.stats()["evicted_early"] > 0) == world.crowded


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_a_window_is_followed_step_by_step(window, closing):
    world = World(len(str(window)), 40, stack=2)
    selection = closing(world.buffer).select(balance="episode")
    for _ in range(120):
        world.change()
        world.check(selection, LAWS["episodes"], window)


def test_each_law_holds_in_a_buffer_that_was_loaded(closing, tmp_path):
    world = World(5, 90, stack=2)
    with world.buffer:
        while len(world.steps) < 200 or len(world.buffer) < 50:
            world.change()
        world.buffer.remove(world.buffer.ids()[20])
        for key in range(3):
            world.close(key)
        world.buffer.save(tmp_path / "saved.h5")
        ids = world.buffer.ids()
    world.buffer = closing(TrajectoryBuffer.load(tmp_path / "saved.h5", seed=0))
    assert np.array_equal(world.buffer.ids(), ids)
    for selection, law in live_through_changes(world, 0):
        for window in WINDOWS:
            world.check(selection, law, window)
    live_through_changes(world, 40)


@pytest.mark.parametrize("law", ["all", "uniform", "tasks", "everything"])
def test_large_groups_are_drawn_by_their_odds(law, closing):
    world = World(0, 900)
    selection = closing(world.buffer).select(**LAWS[law].keywords)
    for _ in range(3):
        for _ in range(500):
            world.step(0, chance_of_ending=0.01)
        world.check(selection, LAWS[law], {"n_step": 2}, draws=30_000)


@pytest.mark.parametrize("first", [2**32 - 50, 10**10, 2**60])
def test_a_half_life_holds_however_long_the_run(first, closing):
    world = World(0, 60)
    closing(world.buffer)._core.seek(first)
    selection = world.buffer.select(**LAWS["tasks"].keywords)
    for _ in range(15):
        for _ in range(10):
            world.step(0)
        world.check(selection, LAWS["tasks"], {}, draws=1000)
