"""Most of the mass lies on steps that cannot be drawn, and the rest must keep their odds."""

import numpy as np
import pytest
from support import assert_distributed, dead, die, eventually

from shmreplay import EmptyError, Field, TrajectoryBuffer
from shmreplay._reading.at_random import RandomRows

HEAVY = 1e6


@pytest.fixture(autouse=True)
def without_a_scan(monkeypatch, request):
    """A scan of every row would give the right odds too, a hundred times later.

    For pairs in rings as small as these it can be the quickest way; the last test has a large one.
    """
    fill = RandomRows.fill

    def checked(self, *arguments):
        before, arrays = self.core.rows_scanned(), fill(self, *arguments)
        assert self.planned.gaps or self.core.rows_scanned() == before, "it took a scan"
        return arrays

    if "may_scan" not in request.fixturenames:
        monkeypatch.setattr(RandomRows, "fill", checked)


@pytest.fixture
def may_scan():
    pass


class Collecting:
    """Lanes of episodes that end at random. Each step's priority is in `masses`, by its id."""

    def __init__(self, closing, lanes, capacity, ending=0.02, stack=1):
        field = Field(stack) if stack > 1 else Field()
        self.buffer = closing(
            TrajectoryBuffer.create(field, Field(), capacity, frame_stack=stack, alpha=1, eps=0)
        )
        self._writer = self.buffer.vector_writer(lanes, autoreset_mode="NextStep")
        self._obs, self._zeros = np.zeros((lanes, *field.shape)), np.zeros(lanes)
        self._writer.reset(self._obs)
        self._rng, self._ending, self.masses = np.random.default_rng(0), ending, {}

    def play(self, steps):
        for _ in range(steps):
            ends, zeros = self._rng.random(len(self._zeros)) < self._ending, self._zeros
            ids = self._writer.step(zeros, self._obs, zeros, ends, zeros, priority=HEAVY)
            self.masses |= dict.fromkeys(ids[ids >= 0].tolist(), HEAVY)

    def learn(self, ids):
        """As a learner does, which only ever updates what it can draw."""
        priorities = self._rng.integers(1, 5, len(ids))
        self.buffer.update_priorities(ids, priorities)
        self.masses |= zip(ids.tolist(), priorities.tolist(), strict=True)

    def assert_odds(self, drawable, draw):
        masses = np.zeros(max(self.masses) + 1)
        masses[drawable] = [self.masses[i] for i in drawable.tolist()]
        assert_distributed([draw().ids for _ in range(len(drawable) // 8 + 4)], masses)


WINDOWS = {
    "n-step": {"n_step": 5},
    "stride": {"length": 6, "burn_in": 2, "stride": 4},
    "padded": {"length": 6, "stride": 3, "pad": True},
    "whole": {"length": 12},
    "across resets": {"length": 6, "stride": 2, "same_episode": False},
}


def sample(buffer, window, **options):
    call = buffer.sample_sequences if "length" in window else buffer.sample
    return call(256, **window, **options)


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("window", WINDOWS.values(), ids=WINDOWS)
def test_the_odds_are_those_of_what_get_can_read(window, stack, closing):
    run = Collecting(closing, 64, 3000, stack=stack)
    for steps in (30, 25, 1, 100):  # the ring fills, wraps, moves a little, and is lapped
        run.play(steps)
        drawable = run.buffer.get(list(run.masses), partial=True, **window).ids
        run.learn(drawable)
        run.assert_odds(drawable, lambda: sample(run.buffer, window))


@pytest.mark.parametrize("window", [WINDOWS["n-step"], WINDOWS["stride"]], ids=["n-step", "stride"])
def test_a_heavy_step_that_can_be_drawn_is_and_newest_and_replace_hold(window, closing):
    run = Collecting(closing, 128, 20_000)
    run.play(100)
    drawable = run.buffer.get(list(run.masses), partial=True, **window).ids
    run.learn(drawable)
    recent = drawable[drawable >= sorted(run.masses)[-3000]]
    run.assert_odds(recent, lambda: sample(run.buffer, window, newest=3000))
    assert len(set(sample(run.buffer, window, replace=False).ids)) == 256
    run.buffer.update_priorities(drawable[[0, -1]], HEAVY)
    batch = sample(run.buffer, window)
    assert min(np.mean(batch.ids == i) for i in drawable[[0, -1]]) > 0.3
    total = sum(run.masses.values()) + 2 * HEAVY
    np.testing.assert_allclose(batch.probabilities.max(), HEAVY / total, rtol=1e-4)


def test_futures_pass_over_open_episodes(closing):
    run = Collecting(closing, 64, 10_000, ending=0.05)
    run.play(60)
    finished = np.concatenate([episode.ids for episode in run.buffer.episodes()])
    run.learn(finished)
    run.assert_odds(finished, lambda: run.buffer.sample(256, future="final"))


def test_another_stride_and_a_clear_are_followed(closing):
    run = Collecting(closing, 16, 4000)
    for stride in (4, 3, 4):
        run.buffer.clear()
        run.play(100)
        window = {"length": 2, "stride": stride}
        drawable = run.buffer.get(list(run.masses), partial=True, **window).ids
        run.learn(drawable)
        run.assert_odds(drawable, lambda window=window: sample(run.buffer, window))


def test_with_nothing_to_draw_it_says_why(closing, may_scan):
    run = Collecting(closing, 256, 4000, ending=0)
    run.play(4)
    with pytest.raises(EmptyError, match="needs 5 steps"):
        run.buffer.sample(8, n_step=5)


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("max_gap", [39, 60, 10**6])
def test_far_gaps_are_uniform_over_those_that_an_episode_can_span(max_gap, alpha):
    with TrajectoryBuffer.create(Field(), Field(), 3000, alpha=alpha) as buffer:
        for length in [90] * 5 + [40, 20] * 100:  # the longest are evicted
            buffer.add_episode(range(length + 1), range(length), [0] * length, terminated=True)
        pairs = [buffer.sample_pairs(256, 10, max_gap) for _ in range(20)]
    starts, ends = (np.concatenate([pair[i]["obs"] for pair in pairs]).astype(int) for i in (0, 1))
    assert_distributed(ends - starts, np.arange(40) >= 10)
    assert_distributed(starts[ends - starts == 15], [2] * 5 + [1] * 20)
    assert all(
        (second.ids - first.ids == second["obs"] - first["obs"]).all() for first, second in pairs
    )


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("same_episode", [True, False])
def test_gaps_that_only_one_episode_spans_keep_their_odds(same_episode, alpha):
    with TrajectoryBuffer.create(Field(), Field(), 6000, alpha=alpha) as buffer:
        for length in [10] * 200 + [30] + [10] * 200:
            buffer.add_episode(range(length + 1), range(length), [0] * length, terminated=True)
        pairs = [buffer.sample_pairs(256, 8, 29, same_episode=same_episode) for _ in range(10)]
    starts, ends = (np.concatenate([pair[i]["obs"] for pair in pairs]).astype(int) for i in (0, 1))
    assert_distributed(ends - starts, np.arange(30) >= 8)
    assert_distributed(starts[ends - starts == 24], [1] * 6)


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("newest", [None, 30_000])
def test_rare_long_episodes_keep_their_odds_as_the_ring_turns(alpha, newest, closing):
    """The first lane's episodes have 75 steps, the second's 58, and the other 198 lanes' 6."""
    lengths = np.array([75, 58] + [6] * 198)
    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 50_000, alpha=alpha, eps=0))
    writer = buffer.vector_writer(200, autoreset_mode="SameStep")
    zeros, ids = np.zeros(200), []
    writer.reset(zeros)
    for _ in range(3):  # each time, the oldest long episodes have lost their starts
        for step in range(len(ids), len(ids) + 160):
            ends, options = (
                step % lengths == lengths - 1,
                {"priority": 1 + step % 3} if alpha else {},
            )
            info = {"final_obs": zeros}
            ids.append(writer.step(zeros, zeros, zeros, ends, zeros > 0, info=info, **options))
        table, steps = np.array(ids), np.arange(len(ids))[:, None]
        stored = table >= table.max() - 50_000 + 300  # the edge itself is left out of the count
        if newest:
            stored &= table >= np.sort(table, None)[-newest]
        for gap in (16, 31, 50, 70):
            buffer.sample_pairs(64, 16, 80, newest=newest)  # lists for other gaps come between
            first, second = buffer.sample_pairs(6000, gap, gap, newest=newest)
            fits = stored & (steps % lengths + gap < lengths) & (steps + gap < len(ids))
            starts, partners = table[fits], np.roll(table, -gap, 0)[fits]
            counted = first.ids >= table[stored].min()
            places = np.searchsorted(starts, first.ids[counted])
            assert (starts[places] == first.ids[counted]).all()
            assert (partners[places] == second.ids[counted]).all()
            assert_distributed(places, (fits * (1 + steps % 3 if alpha else 1))[fits])


def test_each_of_many_deferring_writers_is_found_dead_in_its_turn(start, closing):
    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 1000, alpha=1))
    buffer.add_episode([0, 0], [0], [0], terminated=True)
    living = [closing(buffer.attach(buffer.name)).writer(defer_priority=True) for _ in range(70)]

    def defer_and_die():
        (writer := buffer.writer(defer_priority=True)).reset(7)
        writer.step(0, 7, 0, True, False)
        die()

    dead(start(defer_and_die))
    eventually(lambda: 7 in buffer.sample(32)["obs"])
    assert buffer.stats()["handles"] == len(living) + 1


@pytest.mark.usefixtures("may_scan")
def test_calls_that_succeed_do_not_scan_a_large_ring():
    def scanned(call, *arguments, **keywords):
        before = buffer._core.rows_scanned()
        call(*arguments, **keywords)
        return buffer._core.rows_scanned() - before

    with TrajectoryBuffer.create(Field(), Field(), 300_000) as buffer:
        for steps in [100] * 1400 + [900] + [100] * 1500:
            buffer.add_episode(np.zeros(steps + 1), *np.zeros((2, steps)), terminated=True)
        assert scanned(buffer.sample_pairs, 256, 1, 10**6) == 0
        assert 0 < scanned(buffer.sample_pairs, 256, 1, 500, newest=1000) <= 5000
        every_one = {"newest": 300, "replace": False, "partial": True}
        assert scanned(buffer.sample_sequences, 299, 16, **every_one) == 300
