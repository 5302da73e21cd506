import contextlib
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.buffers import RolloutBuffer as PeerBuffer
from support import PATIENCE, assert_distributed, blocked, dead, die, finish

from shmreplay import ClosedError, EmptyError, Field, RolloutBuffer, SharedWeights, WriterDiedError


def scalars(num_envs, num_steps, **options):
    return RolloutBuffer.create(Field(), Field(), num_envs, num_steps, **options)


def fill(writer, lanes, steps, obs=0.0):
    zeros = np.zeros(lanes)
    for t in range(steps):
        writer.add(zeros + obs, zeros + t, zeros + 1, zeros, zeros, value=zeros, log_prob=zeros)


@pytest.mark.parametrize("mode", ["SameStep", "Disabled", gym.vector.AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize(("terminated", "expected"), [(False, [4, 6]), (True, [1.5, 1])])
def test_gae_at_a_time_limit(terminated, expected, mode):
    with scalars(1, 3, gamma=0.5, gae_lambda=1) as rollout, rollout.writer(0, mode) as writer:
        next_step = not isinstance(mode, str)
        writer.add(0, 0, 1, False, False, value=0, log_prob=0)
        writer.add(
            0,
            0,
            1,
            terminated,
            not terminated,
            value=0,
            log_prob=0,
            final_value=None if next_step else 10,
        )
        writer.add(0, 0, 0, False, False, value=10 if next_step else 77, log_prob=0)
        writer.finish(99)
        block = rollout.arrays()
        assert (
            block["advantage"][:2, 0].tolist() == block["reward_to_go"][:2, 0].tolist() == expected
        )
        assert block["valid"][:, 0].tolist() == [True, True, not next_step]


def plain_loops(reward, value, terminated, truncated, final, last, gamma, lam):
    """One lane's advantage and reward-to-go at each step, summed forward from the definition."""
    following, results = [*value[1:], last], []
    for start in range(len(reward)):
        advantage = to_go = 0.0
        for k, t in enumerate(range(start, len(reward))):
            ahead = 0 if terminated[t] else final[t] if truncated[t] else following[t]
            advantage += (gamma * lam) ** k * (reward[t] + gamma * ahead - value[t])
            to_go += gamma**k * reward[t]
            if terminated[t] or truncated[t] or t == len(reward) - 1:
                results.append((advantage, to_go + gamma ** (k + 1) * ahead))
                break
    return np.reshape(results, (-1, 2)).T


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_advantages_agree_with_plain_loops_over_several_rollouts(mode):
    rng, lanes, ended = np.random.default_rng(0), [4, 0, 3, 1, 2], np.zeros(5, bool)
    with (
        scalars(5, 30, gamma=0.9, gae_lambda=0.8) as rollout,
        rollout.writer(lanes, mode) as writer,
    ):
        for steps in (30, 17, 0, 1, 30, 30):
            reward, value, final = rng.normal(size=(3, steps, 5)).astype(np.float32)
            terminated, truncated = rng.random((2, steps, 5)) < 0.15
            valid, last = np.ones((steps, 5), bool), rng.normal(size=5)
            for t in range(steps):
                valid[t] = ~ended | (mode != "NextStep")
                terminated[t] &= valid[t]
                truncated[t] &= valid[t]
                ended = terminated[t] | truncated[t]
                given = None if mode == "NextStep" else np.where(truncated[t], final[t], np.nan)
                writer.add(
                    *[reward[t]] * 3,
                    terminated[t],
                    truncated[t],
                    value=torch.tensor(value[t])[:, None],
                    log_prob=list(value[t]),
                    final_value=given,
                )
            writer.finish(torch.tensor(last, requires_grad=True)[:, None])
            rollout.wait_full(0)
            if mode == "NextStep":
                final = np.vstack([value, last])[1:]
            block = rollout.arrays()
            for i, lane in enumerate(lanes):
                columns = (array[:, i] for array in (reward, value, terminated, truncated, final))
                advantage, to_go = plain_loops(*columns, last[i], 0.9, 0.8) * valid[:, i]
                assert block["valid"][:, lane].tolist() == [*valid[:, i], *[False] * (30 - steps)]
                for key, expected in {
                    "advantage": advantage,
                    "reward_to_go": to_go,
                    "returns": advantage + value[:, i],
                }.items():
                    np.testing.assert_allclose(block[key][:steps, lane], expected, atol=1e-5)
            assert len(rollout) == valid.sum()
            rollout.reset()
            writer.wait_reset(0)


def test_advantages_agree_with_stable_baselines3():
    rng, space = np.random.default_rng(0), gym.spaces.Box(-9, 9, (1,))
    peer = PeerBuffer(64, space, space, gae_lambda=0.95, gamma=0.99, n_envs=8)
    with (
        RolloutBuffer.create(space, space, 8, 64) as rollout,
        rollout.writer(range(8), "SameStep") as writer,
    ):
        done = np.ones(8, bool)
        for _ in range(64):
            reward, value, final = rng.normal(size=(3, 8)).astype(np.float32)
            terminated, truncated = rng.random((2, 8)) < 0.1
            writer.add(
                reward,
                reward,
                reward,
                terminated,
                truncated,
                value=value,
                log_prob=value,
                final_value=final,
            )
            bootstrapped = reward + 0.99 * final * (truncated & ~terminated)  # as its PPO does
            peer.add(
                reward[:, None],
                reward,
                bootstrapped,
                done,
                torch.tensor(value),
                torch.tensor(value),
            )
            done = terminated | truncated
        writer.finish(final)
        peer.compute_returns_and_advantage(torch.tensor(final), done)
        np.testing.assert_allclose(rollout.arrays()["advantage"], peer.advantages, atol=1e-4)
        np.testing.assert_allclose(rollout.arrays()["returns"], peer.returns, atol=1e-4)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_minibatches_hold_each_valid_step_once_and_samples_are_uniform(device, monkeypatch):
    monkeypatch.setattr("shmreplay._rollout.buffer._GATHER_BYTES", 3000)
    observation, extras = {"a": Field((2,)), "b": Field((), "int8")}, {"hidden": Field((3,))}
    with RolloutBuffer.create(observation, Field(), 4, 25, extras=extras, seed=0) as rollout:
        for lanes, steps in (np.array([0, 1]), 25), (np.array([2, 3]), 10):
            writer = rollout.writer(lanes, "Disabled")
            for t in range(steps):
                ids, zeros = 4 * t + lanes, np.zeros(2)
                writer.add(
                    {"a": np.ones((2, 2)), "b": ids},
                    ids,
                    zeros,
                    zeros,
                    zeros,
                    value=zeros,
                    log_prob=zeros,
                    hidden=np.ones((2, 3)),
                )
            with pytest.raises(EmptyError, match="not finished"):
                rollout.minibatches(8)
            writer.finish(zeros)
        valid = rollout.arrays()["valid"].ravel()
        batches = list(rollout.minibatches(8, device=device))
        order = np.concatenate([batch["obs"]["b"] for batch in batches]).tolist()
        assert [batch.size for batch in batches] == [5, 5, 6, 5, 5, 6, 5, 6, 5, 5, 6, 5, 6]
        assert sorted(order) == np.flatnonzero(valid).tolist() != order
        assert all((batch["action"] == batch.ids).all() for batch in batches)
        assert_distributed(np.asarray(rollout.sample(20_000, device=device).ids), valid)
        unread = rollout.minibatches(8)
        rollout.reset()
        with pytest.raises(EmptyError, match="reset"):
            next(unread)


def test_the_learners_tensors_are_the_block_that_collectors_fill(start):
    with scalars(2, 3) as rollout:
        obs = rollout.tensors()["obs"]
        finish(start(lambda: fill(rollout.writer([1], "Disabled"), 1, 3, obs=7)))
    assert obs.view(-1).tolist() == [0, 7] * 3


def test_every_step_was_collected_with_its_rollouts_weights(start, closing):
    rollout, weights = closing(scalars(6, 8)), closing(SharedWeights.create({"w": np.zeros(1)}))

    def collect(lanes):
        model, writer = {"w": np.zeros(1)}, rollout.writer(lanes, "SameStep")
        with contextlib.suppress(ClosedError):
            while True:
                weights.pull(model)
                fill(writer, 2, 8, obs=model["w"])
                writer.finish([0, 0])
                writer.wait_reset(PATIENCE)

    collectors = [start(collect, slice(i, i + 2)) for i in (0, 2, 4)]
    for version in range(200):
        if version % 10 != 9:  # or else give up on it, however far it has come
            rollout.wait_full(PATIENCE)
            time.sleep(0.001)
            assert (rollout.arrays()["obs"] == version).all()
        weights.publish({"w": np.full(1, version + 1.0)})
        rollout.reset()
    rollout.shutdown()
    finish(*collectors)


def test_each_side_blocks_until_the_other_has_done_its_part():
    with scalars(1, 1) as rollout, rollout.writer([0], "Disabled") as writer:
        learner = blocked(rollout.wait_full)
        fill(writer, 1, 1)
        writer.finish(0)
        learner.result(PATIENCE)
        with pytest.raises(TimeoutError):
            writer.wait_reset(0.01)
        collector = blocked(writer.wait_reset)
        rollout.reset()
        collector.result(PATIENCE)


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "exited"])
def test_a_lost_collector_is_reported_by_lane_and_replaced(killed, start):
    def collect(steps):
        writer = rollout.writer([1, 3], "Disabled")
        fill(writer, 2, steps, obs=steps)
        return writer.finish([0, 0]) if steps == 4 else killed and die()

    with scalars(4, 4) as rollout, rollout.writer([0, 2], "Disabled") as survivor:
        (dead if killed else finish)(start(collect, 2))
        with pytest.raises(WriterDiedError, match=r"lanes \[1, 3\]") as caught:
            rollout.wait_full(PATIENCE)
        assert caught.value.lanes == [1, 3]
        fill(survivor, 2, 4, obs=4)
        survivor.finish([0, 0])
        replacement = start(collect, 4)
        rollout.wait_full(PATIENCE)
        finish(replacement)
        assert (rollout.arrays()["obs"] == 4).all()


def test_a_successor_does_not_write_under_the_learner():
    with scalars(1, 2) as rollout:
        with rollout.writer([0], "Disabled") as writer:
            fill(writer, 1, 2)
            writer.finish(0)
        successor = rollout.writer([0], "Disabled")
        with pytest.raises(ValueError, match="wait_reset"):
            fill(successor, 1, 1)
        rollout.wait_full(0)
        rollout.reset()
        successor.wait_reset(0)
        fill(successor, 1, 1)


def test_two_living_writers_cannot_share_a_lane(start):
    def rival():
        with pytest.raises(ValueError, match="lane 1 has a living writer"):
            rollout.writer([0, 1], "Disabled")
        with pytest.raises(ClosedError):
            fill(writer, 1, 1)

    with scalars(2, 2) as rollout, rollout.writer([1], "Disabled") as writer:
        finish(start(rival))
        with pytest.raises(ValueError, match="living writer"):
            rollout.writer(1, "Disabled")
        rollout.writer([0], "Disabled").close()


def test_misuse_is_refused_and_changes_nothing():
    with scalars(2, 1) as rollout:
        for lanes in ([], [2], [-1], [0, 0], slice(0, 3)):
            with pytest.raises(ValueError, match="lanes"):
                rollout.writer(lanes, "Disabled")
        with pytest.raises(TypeError, match="lanes"):
            rollout.writer([0.5], "Disabled")
        with pytest.raises(ValueError, match="autoreset_mode"):
            rollout.writer([0], None)
        writer, two = rollout.writer([0, 1], "SameStep"), [0, 0]
        with pytest.raises(ValueError, match="final_value"):
            writer.add(two, two, two, two, [0, 1], value=two, log_prob=two)
        with pytest.raises(ValueError, match="expected 2 rows, one for each lane"):
            fill(writer, 3, 1)
        fill(writer, 2, 1)
        with pytest.raises(ValueError, match="finish"):
            fill(writer, 2, 1)
        with pytest.raises(ValueError, match="last_value"):
            writer.finish(0)
        writer.finish(two)
        with pytest.raises(ValueError, match="wait_reset"):
            fill(writer, 2, 1)
        assert len(rollout) == rollout.stats()["added"] == 2
