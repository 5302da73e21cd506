"""`collected` and `metrics` agree with counts that are kept by hand."""

import functools
import math
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from support import NUMBER, blocked, dead, die, eventually, finish, in_thread, numbers

from shmreplay import Field, Mixture, RateLimiter, ReplayBuffer, TrajectoryBuffer


def steps(capacity=50, **options):
    return TrajectoryBuffer.create(Field(), Field(), capacity, **options)


def play(writer, rewards, ended=True):
    writer.reset(0)
    for i, reward in enumerate(rewards, 1):
        writer.step(0, 0, reward, ended and i == len(rewards), False)


def episodes_in(metrics):
    return [metrics.get(key) for key in ("episodes", "episode_return", "episode_length")]


def test_collected_counts_writers_rows_through_clears_resumes_and_restores(tmp_path):
    np.savez(dataset := tmp_path / "dataset.npz", x=np.arange(7))
    buffer, file = ReplayBuffer.load(dataset, capacity=10), tmp_path / "a.h5"
    assert (buffer.collected, buffer.stats()["added"]) == (0, 7)
    buffer.extend(np.arange(25)), buffer.restore(dataset), buffer.remove(buffer.ids()[:2])
    for collected in 25, 26, 27:
        assert (buffer.collected, buffer.stats()["added"]) == (collected, collected + 14)
        buffer.save(file)
        buffer = ReplayBuffer.load(file, capacity=collected - 20)
        assert buffer.metrics() == {"added_per_second": 0, "sampled_per_second": 0} | {
            "fill": len(buffer) / buffer.capacity
        }
        buffer.clear(), buffer.add(0)
    assert (other := numbers(9)).restore(file) == 1 and other.collected == 0
    assert other.metrics()["added_per_second"] == 0


def test_collected_never_counts_a_restore_that_is_under_way(tmp_path, start):
    numbers(200_000, 200_000).save(file := tmp_path / "a.h5")
    buffer, seen = numbers(200_000, 5), set()
    restoring = start(buffer.restore, file)
    eventually(
        lambda: seen.update(buffer.collected for _ in range(9999)) or restoring.exitcode == 0
    )
    assert seen == {5} and len(buffer) == 200_000


def test_rates_cover_each_handles_own_interval():
    buffer = numbers(100, 30)
    before = time.monotonic()
    other = ReplayBuffer.attach(buffer.name)
    start = time.monotonic()
    buffer.extend(np.arange(10)), buffer.sample(80), time.sleep(0.05)
    end, metrics = time.monotonic(), other.metrics()
    assert end - start <= 10 / metrics["added_per_second"] <= time.monotonic() - before
    assert metrics["sampled_per_second"] == pytest.approx(8 * metrics["added_per_second"])
    assert (metrics["replay_ratio"], metrics["fill"]) == (8, 0.4)
    assert metrics["collectors_waiting"] == metrics["learners_waiting"] == 0
    assert {type(value) for value in metrics.values()} == {float}
    assert buffer.metrics()["replay_ratio"] == 2
    assert list(other.metrics()) == ["added_per_second", "sampled_per_second", "fill"]


def _viewed(buffer):
    with buffer.view(5) as one, buffer.view(5, spread=True) as other:
        return np.append(one.ids, other.ids)


def _mixed(buffer):
    old = buffer.select(lambda rows: rows["x"] < 250)
    return Mixture([(old, 0.75), (buffer, 0.25)]).sample(16).ids


WAYS = {
    "sample": lambda buffer: buffer.sample(33).ids,
    "tensors": lambda buffer: buffer.sample(33, device="cpu").ids.numpy(),
    "batches": lambda buffer: buffer.sample(5, batches=3, replace=False).ids,
    "partial": lambda buffer: buffer.sample(500, replace=False, partial=True).ids,
    "get": lambda buffer: buffer.get([0, 201, 299], count=True, partial=True).ids,
    "draw": lambda buffer: buffer.draw(9).ids,
    "views": _viewed,
    "epoch": lambda buffer: np.concatenate([batch.ids for batch in buffer.epoch(30)]),
    "selection": lambda buffer: buffer.select(ids=[210, 290]).sample(9).ids,
    "mixture": _mixed,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_age_is_the_mean_distance_from_the_newest_row(way):
    (buffer := numbers(100, 300)).metrics()
    buffer.get([200]), buffer[:5]  # which do not count
    ids = WAYS[way](buffer)
    buffer.extend(np.arange(10))
    metrics = buffer.metrics()
    assert metrics["sampled_age"] == pytest.approx(299 - ids.mean())
    assert metrics["replay_ratio"] == ids.size / 10


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_episodes_agree_with_gymnasiums_though_the_buffer_is_shorter_than_they_are(mode):
    envs = gym.make_vec("CartPole-v1", 3, "sync", vector_kwargs={"autoreset_mode": mode})
    buffer = TrajectoryBuffer.create(Field(4), Field((), "int64"), 12)
    (writer := buffer.vector_writer(envs)).reset(envs.reset(seed=0)[0])
    rng, returns, lengths, total = np.random.default_rng(0), np.zeros(3), np.zeros(3), 0
    for _ in range(4):
        ended = []
        for _ in range(60):
            obs, reward, terminated, *rest = envs.step(action := rng.integers(2, size=3))
            reward = (reward * rng.normal(size=3)).astype(np.float32)
            is_step = writer.step(action, obs, reward, terminated, *rest) >= 0
            returns, lengths, total = returns + reward, lengths + is_step, total + is_step.sum()
            ended += zip(returns[terminated], lengths[terminated], strict=True)
            returns[terminated] = lengths[terminated] = 0
        buffer.clear()
        assert episodes_in(buffer.metrics()) == pytest.approx([len(ended), *np.mean(ended, 0)])
        assert buffer.collected == total


def test_episodes_that_a_step_or_a_reset_ends_count_through_deaths_and_resumes(start, tmp_path):
    def play_and_die():
        play(writer := buffer.writer(), [1, 2]), play(writer, [50], ended=False), die()

    buffer = steps()
    dead(start(play_and_die)), finish(start(lambda: play(buffer.writer(), [-0.5, -0.25, 0, 0])))
    play(writer := buffer.writer(), [4], ended=False), play(writer, [1, 1, 1])
    buffer.add_episode([0, 0], [0], [0.75], terminated=False)
    assert episodes_in(buffer.metrics()) == [5, 2, 2.2] and buffer.collected == 12
    buffer.save(file := tmp_path / "a.h5"), buffer.restore(file)
    for each in buffer, TrajectoryBuffer.load(file):
        assert episodes_in(each.metrics()) == [0, None, None] and each.collected == 12


def test_threads_beside_a_busy_writer_see_each_episode_once_and_whole(start, request):
    def write():
        writer = buffer.vector_writer(64, autoreset_mode="SameStep")
        writer.reset(zeros := np.zeros(64, np.float32))
        ends, info = np.ones(64, bool), {"final_obs": np.array([np.float32(0)] * 64, object)}
        for _ in range(30_000):
            writer.step(zeros, zeros, zeros + 500, ends, ~ends, info)

    def watch():
        seen = []
        while buffer.collected < 64 * 30_000 and time.monotonic() < deadline:
            seen.append(episodes_in(buffer.metrics()))
        return seen

    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    buffer, deadline = steps(1000), time.monotonic() + 30
    writing, watchers = start(write), [in_thread(watch), in_thread(watch)]
    finish(writing)
    seen = [*watchers[0].result(40), *watchers[1].result(40), episodes_in(buffer.metrics())]
    assert sum(count for count, _, _ in seen) == 64 * 30_000
    assert {(mean, length) for count, mean, length in seen if count} == {(500, 1)}


@pytest.mark.parametrize("reward", [math.nan, math.inf, -1e30])
def test_a_wild_return_spoils_only_its_own_interval(reward):
    play(writer := (buffer := steps()).writer(), [reward])
    assert math.isnan(buffer.metrics()["episode_return"])
    play(writer, [2**-20])
    assert buffer.metrics()["episode_return"] == 2**-20


def test_several_rewards_have_no_one_return():
    play((buffer := steps(reward=Field(2))).writer(), [[1, 2]])
    assert episodes_in(buffer.metrics()) == [1, None, 1]


def test_the_side_that_a_limiter_holds_up_is_the_one_that_waits():
    buffer = ReplayBuffer.create(NUMBER, 100, limiter=RateLimiter(1, 1, 2))
    held, busy = (ReplayBuffer.attach(buffer.name) for _ in "ab")
    for _ in range(3):
        held.add(0)
    adding = blocked(held.add, 0)
    buffer.metrics(), time.sleep(0.4)
    metrics = buffer.metrics()
    assert metrics["collectors_waiting"] > 0.7 and "learners_waiting" not in metrics
    time.sleep(0.4), buffer.sample(2), adding.result(9), busy.add(0)
    metrics = buffer.metrics()
    assert 0.3 < metrics["collectors_waiting"] < 0.6 and metrics["learners_waiting"] == 0
    with pytest.raises(TimeoutError):
        buffer.sample(3), buffer.sample(3, timeout=0.4)
    metrics = buffer.metrics()
    assert metrics["learners_waiting"] > 0.7 and "collectors_waiting" not in metrics


def test_a_loaders_own_waits_count_only_while_the_learner_waits_for_it():
    buffer = numbers(100)
    with buffer.loader(1) as loader:
        time.sleep(0.2)
        assert buffer.metrics().get("learners_waiting", 0) == 0
        batch = in_thread(next, loader)
        time.sleep(0.4)
        assert buffer.metrics()["learners_waiting"] > 0.7
        buffer.add(0), batch.result(9)
