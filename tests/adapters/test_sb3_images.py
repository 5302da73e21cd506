"""The adapter's frame stacks, compression and priorities."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from support import assert_distributed, slow
from test_sb3 import BOX, distinct
from test_sb3_drop_in import assert_same_samples, count, pair

from shmreplay.sb3 import SharedReplayBuffer

SAME_STEP = gym.vector.AutoresetMode.SAME_STEP


def breakout():
    import ale_py

    gym.register_envs(ale_py)
    return "BreakoutNoFrameskip-v4"


def cleanrls_loop(envs, targets, steps):
    """Only a time limit gets its final observation. Returns how many episodes ended each way."""
    obs, endings = envs.reset(seed=0)[0], np.zeros(2, int)
    envs.action_space.seed(0)
    for _ in range(steps):
        actions = envs.action_space.sample()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        real_next_obs = next_obs.copy()
        for i in np.flatnonzero(truncations):
            real_next_obs[i] = infos["final_obs"][i]
        for target in targets:
            target.add(obs, real_next_obs, actions, rewards, terminations, infos)
        obs, endings = next_obs, endings + np.sum([terminations, truncations], 1)
    return endings


def both_for(envs, size, **options):
    arguments = size, envs.single_observation_space, envs.single_action_space, "cpu", envs.num_envs
    ours = SharedReplayBuffer(*arguments, handle_timeout_termination=False, **options)
    return ours, buffers.ReplayBuffer(*arguments, handle_timeout_termination=False)


def stacked_cartpoles(mode=SAME_STEP):
    def make():
        env = gym.make("CartPole-v1", max_episode_steps=20)
        return gym.wrappers.FrameStackObservation(env, 3)

    return gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)


def test_cleanrls_loop_gives_the_same_batches_also_after_a_save():
    ours, peer = both_for(envs := stacked_cartpoles(), 400, frame_stack=3)
    assert (endings := cleanrls_loop(envs, [ours, peer], 100)).all()
    assert endings.max() < ours.shared.metrics()["episodes"] <= endings.sum()
    assert_same_samples(ours, peer, np.arange(100).repeat(8))
    expected = distinct(peer.sample(5000))
    for each in ours, pickle.loads(pickle.dumps(ours)):
        np.testing.assert_equal(distinct(each.sample(5000)), expected)
        assert each.shared.collected == 200


@pytest.mark.parametrize("compress", [slow(None), "lz4"])
def test_cleanrls_atari_loop_gives_the_same_batches_through_lost_lives_and_time_limits(compress):
    def make():
        env = gym.wrappers.ReshapeObservation(AtariWrapper(gym.make(breakout())), (84, 84))
        return gym.wrappers.FrameStackObservation(gym.wrappers.TimeLimit(env, 40), 4)

    envs = gym.vector.SyncVectorEnv([make], autoreset_mode=SAME_STEP)
    ours, peer = both_for(envs, 1000, frame_stack=4, compress=compress)
    assert cleanrls_loop(envs, [ours, peer], 300).all()
    assert_same_samples(ours, peer, np.arange(300))


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("n_steps", [slow(1), 3])
def test_dqn_on_atari_stores_what_it_would_in_its_own_buffer(n_steps):
    env = make_atari_env(breakout(), 2, 0, env_kwargs={"max_episode_steps": 330})
    options = {"frame_stack": 4, "compress": "lz4", "n_steps": n_steps, "gamma": 0.99}
    model = DQN(
        *("CnnPolicy", VecFrameStack(env, 4)),
        buffer_size=600,
        learning_starts=290,
        batch_size=4,
        n_steps=n_steps,
        replay_buffer_class=SharedReplayBuffer,
        replay_buffer_kwargs=options,
        seed=0,
    )
    ours, add = model.replay_buffer, model.replay_buffer.add
    peer = buffers.NStepReplayBuffer(
        600, ours.observation_space, ours.action_space, "cpu", 2, n_steps=n_steps
    )
    ours.add = lambda *step: (add(*step), peer.add(*step))
    model.learn(300)
    assert peer.timeouts.any() and (peer.dones > peer.timeouts).any()
    samples = []
    for buffer in ours, peer:
        np.random.seed(0)  # noqa: NPY002
        samples.append(buffer._get_samples(np.arange(145).repeat(4))[:5])
    for found, expected in zip(*samples, strict=True):
        torch.testing.assert_close(found, expected)


def test_time_limits_under_vec_normalize_are_taken():
    env = make_vec_env("CartPole-v1", 2, 0, env_kwargs={"max_episode_steps": 12})
    options = {
        "replay_buffer_class": SharedReplayBuffer,
        "replay_buffer_kwargs": {"frame_stack": 4},
    }
    model = DQN(
        "MlpPolicy", VecNormalize(VecFrameStack(env, 4)), buffer_size=500, seed=0, **options
    )
    ours, add = model.replay_buffer, model.replay_buffer.add
    peer = buffers.ReplayBuffer(500, ours.observation_space, ours.action_space, "cpu", 2)
    ours.add = lambda *step: (add(*step), peer.add(*step))
    model.learn(100)
    assert peer.timeouts.any()
    assert_same_samples(ours, peer, np.arange(50).repeat(4))


def test_a_step_that_is_no_stack_is_refused_and_changes_nothing():
    ours, peer = both_for(envs := stacked_cartpoles("NextStep"), 100, frame_stack=3)
    with pytest.raises(ValueError, match="next_obs is not obs moved on .*SAME_STEP"):
        cleanrls_loop(envs, [ours, peer], 19)
    assert 0 < ours.pos == peer.pos == ours.shared.collected / 2


def test_stacks_in_a_dict_and_with_their_channels_last():
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 6), np.uint8), speed=BOX)
    ours = SharedReplayBuffer(50, space, BOX, "cpu", frame_stack={"image": 2}, compress="lz4")
    peer = buffers.DictReplayBuffer(50, space, BOX, "cpu")
    space.seed(0)
    obs = {key: value[None] for key, value in space.sample().items()}
    for step in range(9):
        next_obs = {key: value[None] for key, value in space.sample().items()}
        if not (jumps := step in (3, 4, 8)):
            next_obs["image"][..., :3] = obs["image"][..., 3:]
        for each in ours, peer:
            each.add(obs, next_obs, np.zeros(2), np.ones(1), np.array([jumps]), [{}])
        obs = next_obs
    assert_same_samples(ours, peer, np.arange(9))
    assert [field.compress for field in ours.shared.fields["obs"].values()] == ["lz4", None]


def test_a_collectors_step_with_both_flags_keeps_its_own_next_observation():
    ours = SharedReplayBuffer(50, BOX, BOX, "cpu", frame_stack=2)
    (writer := ours.shared.writer()).reset([1, 2])
    writer.step([0, 0], [2, 3], 0, True, True), writer.reset([7, 8])
    assert ours.sample(1).next_observations.tolist() == [[2, 3]]


@pytest.mark.parametrize("options", [{}, {"optimize_memory_usage": True}, {"n_steps": 2}])
def test_priorities_decide_the_odds_and_the_weights(options):
    ours = SharedReplayBuffer(20, BOX, BOX, "cpu", alpha=0.5, gamma=0, seed=0, **options)
    count([ours], 0, 5)
    ours.add([5, 5], [6, 6], [0, 0], 5, True, [{}])
    data = ours.sample(200)
    assert isinstance(data, ReplayBufferSamples) and len(data) == 6
    ours.update_priorities(data.ids, (data.rewards.requires_grad_() + 1) ** 2)
    ours.beta = 1
    for each in ours, pickle.loads(pickle.dumps(ours)):
        data = each.sample(4000)
        assert_distributed(data.rewards.int(), np.arange(1, 7))
        torch.testing.assert_close(data.weights, 1 / (data.rewards + 1))


def test_a_loop_that_never_gives_priorities_is_told():
    count([ours := SharedReplayBuffer(9, BOX, BOX, "cpu", alpha=1)], 0, 1)
    with pytest.warns(UserWarning, match="update_priorities") as caught:
        for _ in range(300):
            ours.sample(1)
    assert len(caught) == 1


def test_prioritized_samples_of_dicts_keep_their_type_and_uniform_ones_refuse_priorities():
    ours = SharedReplayBuffer(9, spaces.Dict(a=BOX), BOX, "cpu", alpha=1)
    ours.add({"a": [0, 0]}, {"a": [0, 0]}, [0, 0], 0, False, [{}])
    assert isinstance(data := ours.sample(2), DictReplayBufferSamples) and data.ids.shape == (2,)
    assert ours.update_priorities(data._replace(rewards=None), [1, 1]) > 0
    with pytest.raises(ValueError, match="alpha="):
        pair()[0].update_priorities([], [])


@pytest.mark.parametrize(
    "options",
    [{"frame_stack": 3}, {"frame_stack": 0}, {"compress": "lz4"}, {"alpha": -1}, {"beta": "1"}],
)
def test_options_that_do_not_suit_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        SharedReplayBuffer(9, BOX, BOX, "cpu", **options)
