"""A rollout's valid steps are the real ones, which are those that a vector writer stores."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from support import assert_same

from shmreplay import Field, RolloutBuffer, TrajectoryBuffer


def cartpoles(mode):
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 12}
    return gym.make_vec("CartPole-v1", 2, "sync", **options)


def breakouts(mode):
    envs = ale_py.AtariVectorEnv("breakout", 2, autoreset_mode=mode, life_loss_info=True)
    ale_py.AtariVectorEnv("breakout", 1).close()  # whose mode its class's metadata now has
    return envs


@pytest.mark.parametrize(
    ("make", "mode"),
    [(cartpoles, mode) for mode in AutoresetMode]
    + [(breakouts, mode) for mode in (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)],
)
def test_both_writers_agree_on_which_steps_are_real(make, mode, closing):
    envs, zeros, rng = make(mode), np.zeros(2), np.random.default_rng(0)
    spaces = envs.single_observation_space, envs.single_action_space
    rollout = closing(RolloutBuffer.create(*spaces, 2, 35))
    steps = closing(TrajectoryBuffer.create(*spaces, 999)).vector_writer(envs)
    lanes, obs, endings = rollout.writer(range(2), envs), envs.reset(seed=0)[0], 0
    steps.reset(obs)
    for _ in range(6):
        lanes.wait_reset()
        real = []
        for _ in range(35):
            after, *outcome = envs.step(action := rng.integers(2, size=2))
            real.append(steps.step(action, after, *outcome) >= 0)
            lanes.add(obs, action, *outcome, value=zeros, log_prob=zeros, final_value=zeros)
            obs, ended = after, outcome[1] | outcome[2]
            endings += ended.sum()
            if mode == AutoresetMode.DISABLED and ended.any():
                steps.reset(obs := envs.reset(options={"reset_mask": ended})[0], ended)
                lanes.reset(ended)
        lanes.finish(zeros)
        assert_same(rollout.arrays()["valid"], real)
        rollout.reset()
    envs.close()
    assert endings >= 8


def test_ale_pys_steps_are_refused_without_their_info(closing):
    envs, one = ale_py.AtariVectorEnv("breakout", 1), np.ones(1, int)
    spaces = envs.single_observation_space, envs.single_action_space
    lanes = closing(RolloutBuffer.create(*spaces, 1, 1)).writer([0], envs)
    steps = closing(TrajectoryBuffer.create(*spaces, 9)).vector_writer(envs)
    steps.reset(obs := envs.reset()[0])
    outcome = envs.step(one)[1:4]
    with pytest.raises(ValueError, match="only its info shows"):
        lanes.add(obs, one, *outcome, value=one, log_prob=one)
    with pytest.raises(ValueError, match="only its info shows"):
        steps.step(one, obs, *outcome)
    envs.close()


def test_the_environments_must_be_as_many_as_the_lanes():
    with RolloutBuffer.create(Field(), Field(), 3, 1) as rollout:
        with pytest.raises(ValueError, match="expected 3, one for each lane, got 2"):
            rollout.writer(range(3), cartpoles(AutoresetMode.NEXT_STEP))
        rollout.writer(range(3), autoreset_mode="Disabled").close()


def test_after_the_collectors_own_reset_the_next_step_is_real():
    zeros, ended = np.zeros(2), np.ones(2, bool)
    with RolloutBuffer.create(Field(), Field(), 2, 1) as rollout:
        writer, valid = rollout.writer(range(2), "NextStep"), []
        for _ in range(2):
            writer.wait_reset()
            writer.reset([True, False])
            writer.add(zeros, zeros, zeros, ended, zeros, value=zeros, log_prob=zeros)
            writer.finish(zeros)
            valid.append(rollout.arrays()["valid"][0].tolist())
            rollout.reset()
    assert valid == [[True, True], [True, False]]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_no_return_runs_across_a_reset_in_mid_episode(mode):
    with RolloutBuffer.create(Field(), Field(), 1, 3, gamma=0.5, gae_lambda=1) as rollout:
        writer = rollout.writer(0, mode)
        for value in 0, 10, 100:
            if value == 100:
                writer.reset()
            writer.add(0, 0, 1, False, False, value=value, log_prob=0)
        writer.finish(1000)
        block = {key: array[:, 0].tolist() for key, array in rollout.arrays().items()}
    assert block["valid"] == [True, False, True] and block["truncated"] == [False, True, False]
    assert block["returns"][::2] == block["reward_to_go"][::2] == [1 + 10 / 2, 1 + 1000 / 2]


@pytest.mark.parametrize("valid", [0, 3, 961, 1024])
def test_there_are_as_many_minibatches_whatever_is_valid(valid):
    with RolloutBuffer.create(Field(), Field(), 1, 1024) as rollout:
        writer = rollout.writer(0, "Disabled")
        for _ in range(valid):
            writer.add(0, 0, 0, False, False, value=0, log_prob=0)
        writer.finish(0)
        sizes = [batch.size for batch in rollout.minibatches(64)]
    assert (len(sizes), sum(sizes)) == (min(valid, 16), valid) and len(set(sizes)) <= 2
