"""What real environments gave is what comes back."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, TimeLimit
from support import assert_recorded, assert_same, atari, record_singly

from shmreplay import TrajectoryBuffer


class Counting(gym.Env):
    """Observes 100 * length + 10 * episode + step. Even episodes terminate, odd ones time out."""

    observation_space = gym.spaces.Dict(n=gym.spaces.Box(0, 10_000, (1,), np.int64))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.episode = length, -1

    def observe(self):
        return {"n": np.array([1000 * self.length + 10 * self.episode + self.t])}

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        return (
            self.observe(),
            float(self.t),
            over and self.episode % 2 == 0,
            over and self.episode % 2 == 1,
            {},
        )


def by_observation(buffer):
    rows = buffer.sample(len(buffer), replace=False).rows()
    return {
        row.obs["n"].tobytes(): (row.next_obs["n"].tolist(), row.reward, row.discount)
        for row in rows
    }


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_the_transitions_of_single_environments(
    mode, vector, stack, closing
):
    def make(length):
        return FrameStackObservation(Counting(length), stack) if stack > 1 else Counting(length)

    envs = vector([lambda: make(2), lambda: make(3)], autoreset_mode=mode)
    SyncVectorEnv([lambda: make(2)])  # made later, in another mode
    spaces = envs.single_observation_space, envs.single_action_space
    buffer, reference = (
        closing(TrajectoryBuffer.create(*spaces, 200, frame_stack=stack, alpha=1)) for _ in range(2)
    )
    writer, ids = buffer.vector_writer(envs), []
    writer.reset(envs.reset()[0])
    for _ in range(12):
        result = envs.step(action := np.zeros(2, int))
        ids.append(writer.step(action, *result, priority=[1, 2]))
        ended = result[2] | result[3]
        if mode == AutoresetMode.DISABLED and ended.any():
            with pytest.raises(ValueError, match=r"reset\(obs, mask\)"):
                writer.step(action, *result)
            writer.reset(envs.reset(options={"reset_mask": ended})[0], ended)
    envs.close()
    steps = (np.array(ids) >= 0).sum(axis=0)
    assert steps.tolist() == ([8, 9] if mode == AutoresetMode.NEXT_STEP else [12, 12])
    for length, count in zip((2, 3), steps, strict=True):
        record_singly(reference, make(length), count)
    assert by_observation(buffer) == by_observation(reference)
    assert buffer.get([i for i in np.ravel(ids) if i >= 0]).size == len(buffer)
    buffer.check()


def test_same_step_mode_needs_the_info():
    envs = SyncVectorEnv([lambda: Counting(1)], autoreset_mode=AutoresetMode.SAME_STEP)
    with TrajectoryBuffer.create(
        envs.single_observation_space, envs.single_action_space, 9
    ) as buffer:
        writer = buffer.vector_writer(envs)
        writer.reset(envs.reset()[0])
        with pytest.raises(ValueError, match="final_obs"):
            writer.step([0], *envs.step([0])[:4])
        with pytest.raises(TypeError, match="vector environment"):
            buffer.vector_writer(Counting(1))
        assert len(buffer) == 0


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_stacks_of_short_episodes_are_those_that_the_environment_gave(padding):
    env = FrameStackObservation(TimeLimit(gym.make("CartPole-v1"), 3), 4, padding_type=padding)
    with TrajectoryBuffer.create(
        env.observation_space, env.action_space, 200, frame_stack=4
    ) as buffer:
        assert_recorded(buffer, record_singly(buffer, env, 50))


def test_breakout_stacks_are_those_of_gymnasiums_wrapper():
    env = atari("Breakout")
    with TrajectoryBuffer.create(
        env.observation_space, env.action_space, 700, frame_stack=4
    ) as buffer:
        assert_recorded(buffer, record_singly(buffer, env, 600))
        assert len(list(buffer.episodes())) >= 2


def test_ales_own_vector_environment_gives_the_same_episodes_in_both_its_modes(closing):
    episodes = []
    for mode in AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP:
        envs = ale_py.AtariVectorEnv(
            "breakout", 2, autoreset_mode=mode, noop_max=0, max_num_frames_per_episode=60
        )
        buffer = closing(
            TrajectoryBuffer.create(
                envs.single_observation_space, envs.single_action_space, 500, frame_stack=4
            )
        )
        writer, obs, seen = buffer.vector_writer(envs), envs.reset(seed=0)[0], {}
        writer.reset(obs)
        for _ in range(50):
            after, _, terminated, truncated, info = result = envs.step(action := np.array([1, 2]))
            for lane, row_id in enumerate(writer.step(action, *result)):
                restarted = mode == AutoresetMode.SAME_STEP and (terminated | truncated)[lane]
                seen[row_id] = (
                    obs[lane].copy(),
                    (info["final_obs"] if restarted else after)[lane].copy(),
                )
            obs = after.copy()
        envs.close()
        seen.pop(-1, None)
        assert_recorded(buffer, seen)
        episodes.append([dict(episode) for episode in buffer.episodes()][:4])
    assert len(episodes[0]) == 4
    assert_same(*map(tuple, episodes))


def test_a_vector_step_needs_a_reset_first_and_a_row_for_each_environment():
    envs = gym.make_vec("CartPole-v1", 3)
    with TrajectoryBuffer.create(
        envs.single_observation_space, envs.single_action_space, 9
    ) as buffer:
        writer, obs, zeros = buffer.vector_writer(envs), envs.reset()[0], np.zeros(3, int)
        writer.reset(obs, [True, False, True])
        with pytest.raises(ValueError, match=r"environments \[1\]"):
            writer.step(zeros, obs, zeros, zeros, zeros)
        writer.reset(obs)
        with pytest.raises(ValueError, match="expected 3 rows, one for each environment, got 2"):
            writer.step(zeros[:2], obs[:2], zeros[:2], zeros[:2], zeros[:2])
        assert len(buffer) == 0


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_lost_life_ends_an_episode_without_a_reset(mode, closing):
    """The same game, with and without the option, has the same steps in more episodes."""
    steps = []
    for life_loss_info in (False, True):
        envs = ale_py.AtariVectorEnv(
            "breakout", 1, autoreset_mode=mode, noop_max=0, life_loss_info=life_loss_info
        )
        spaces = envs.single_observation_space, envs.single_action_space
        buffer = closing(TrajectoryBuffer.create(*spaces, 500, frame_stack=4))
        writer = buffer.vector_writer(envs)
        writer.reset(envs.reset(seed=0)[0])
        for _ in range(160):
            writer.step(action := np.array([1]), *envs.step(action))
        envs.close()
        steps.append(buffer.get(range(500), partial=True))
        buffer.check()
    games, lives = steps
    for key in ("obs", "action", "reward", "next_obs"):
        assert_same(lives[key], games[key])
    assert (games["terminated"].sum(), lives["terminated"].sum()) == (1, 6)


def test_info_may_be_a_list(closing):
    found = []
    for wrap in (lambda envs: envs, gym.wrappers.vector.DictInfoToList):
        envs = wrap(
            SyncVectorEnv(
                [lambda: Counting(2), lambda: Counting(3)], autoreset_mode=AutoresetMode.SAME_STEP
            )
        )
        spaces = envs.single_observation_space, envs.single_action_space
        buffer = closing(TrajectoryBuffer.create(*spaces, 99))
        writer = buffer.vector_writer(envs)
        writer.reset(envs.reset()[0])
        for _ in range(7):
            writer.step(action := np.zeros(2, int), *envs.step(action))
        found.append(by_observation(buffer))
    assert found[0] == found[1] and len(found[0]) == 14
