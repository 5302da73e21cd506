import gc
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from support import dead, die, finish, slow

from shmreplay import ReplayBuffer
from shmreplay._values.nesting import flatten_tree
from shmreplay.sb3 import SharedReplayBuffer

BOX = spaces.Box(-9, 9, (2,), np.float32)


class Normalizer:
    def normalize_obs(self, obs):
        return {k: v / 2 for k, v in obs.items()} if isinstance(obs, dict) else obs / 2

    def normalize_reward(self, reward):
        return np.clip(reward * 3, -1, 1)  # not linear, so the order of sum and clip shows


def feed(targets, observation_space, action_space, steps):
    """Three environments, with terminations and time limits; all end on the last step."""
    observations, actions = (
        gym.vector.utils.batch_space(space, 3) for space in (observation_space, action_space)
    )
    observations.seed(0)
    actions.seed(0)
    rng, obs = np.random.default_rng(0), observations.sample()
    for step in range(steps):
        done, next_obs, fresh = (
            (rng.random(3) < 0.2) | (step == steps - 1),
            observations.sample(),
            observations.sample(),
        )
        infos = [{"TimeLimit.truncated": bool(ended and rng.random() < 0.5)} for ended in done]
        arguments = (
            obs,
            next_obs,
            actions.sample(),
            rng.normal(size=3).astype(np.float32),
            done,
            infos,
        )
        for target in targets:
            target.add(*arguments)
        for new, old in zip(flatten_tree(fresh), flatten_tree(next_obs), strict=True):
            new[~done] = old.reshape(new.shape)[~done]
        obs = fresh


def distinct(samples):
    columns = [tensor for tensor in flatten_tree(tuple(samples)) if tensor is not None]
    rows = np.hstack([tensor.reshape(len(tensor), -1).numpy() for tensor in columns])
    return np.unique(rows.astype(float), axis=0), [
        (tensor.shape, tensor.dtype) for tensor in columns
    ]


CASES = {
    "box": (BOX, spaces.Box(-1, 1, (2,), np.float64), buffers.ReplayBuffer, {}, 30),
    "discrete": (spaces.Discrete(999), spaces.Discrete(4), buffers.ReplayBuffer, {}, 30),
    "dict": (
        spaces.Dict(a=BOX, b=spaces.Discrete(5)),
        spaces.MultiDiscrete([2, 3]),
        buffers.DictReplayBuffer,
        {},
        30,
    ),
    "time limits as endings": (
        BOX,
        BOX,
        buffers.ReplayBuffer,
        {"handle_timeout_termination": False},
        30,
    ),
    "n-step": (BOX, BOX, buffers.NStepReplayBuffer, {"n_steps": 3, "gamma": 0.5}, 12),
}


@pytest.mark.parametrize("env", [None, Normalizer()], ids=["raw", "normalized"])
@pytest.mark.parametrize("case", CASES)
def test_the_adapter_holds_the_same_transitions_as_stable_baselines3s_own(case, env):
    observation_space, action_space, peer_class, options, steps = CASES[case]
    ours, peer = (
        kind(60, observation_space, action_space, "cpu", n_envs=3, **options)
        for kind in (SharedReplayBuffer, peer_class)
    )
    feed([ours, peer], observation_space, action_space, steps)
    (found, types), (expected, peer_types) = (
        distinct(ours.sample(3000, env)),
        distinct(peer.sample(3000, env)),
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert types == peer_types and (ours.size(), ours.pos, ours.full) == (
        peer.size(),
        peer.pos,
        peer.full,
    )
    ours.reset()
    assert ours.size() == 0


def in_a_dict(env):
    return gym.wrappers.TransformObservation(
        env, lambda obs: {"x": obs}, spaces.Dict(x=env.observation_space)
    )


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize(
    ("algorithm", "task"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1"), slow(TD3, "Pendulum-v1")]
)
def test_the_algorithms_train_on_it(algorithm, task, n_steps):
    envs = VecNormalize(make_vec_env(task, 2, wrapper_class=in_a_dict))
    options = {
        "replay_buffer_class": SharedReplayBuffer,
        "replay_buffer_kwargs": {"n_steps": n_steps, "gamma": 0.99},
    }
    model = algorithm(
        "MultiInputPolicy",
        envs,
        buffer_size=200,
        learning_starts=0,
        batch_size=8,
        policy_kwargs={"net_arch": [8]},
        **options,
    )
    model.learn(40).learn(40)
    assert (
        len(model.replay_buffer.shared) == 80 and model.replay_buffer.shared.stats()["sampled"] > 0
    )
    model.replay_buffer.shared.check()


def test_save_and_load_keep_the_data_and_a_fixed_name(name, tmp_path, start):
    options = {"replay_buffer_class": SharedReplayBuffer, "replay_buffer_kwargs": {"name": name}}
    model = DQN("MlpPolicy", "CartPole-v1", buffer_size=100, **options).learn(20)
    finish(start(lambda: ReplayBuffer.attach(name).add(np.ones(4), 1, 7, np.ones(4), False, False)))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")

    beside = DQN.load(tmp_path / "model")
    with pytest.warns(UserWarning, match="still running"):
        beside.load_replay_buffer(tmp_path / "buffer")
    assert beside.replay_buffer.size() == model.replay_buffer.size() == 21

    del model, beside
    gc.collect()
    resumed = DQN.load(tmp_path / "model")
    assert resumed.replay_buffer.size() == 0
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert ReplayBuffer.attach(name)[:]["reward"].tolist() == [1] * 20 + [7]


def test_a_new_run_gets_a_killed_runs_rows_only_if_it_asks(name, start):
    def build(rows=0, **options):
        buffer = SharedReplayBuffer(99, BOX, BOX, "cpu", name=name, **options)
        for _ in range(rows):
            buffer.add(*np.zeros((3, *BOX.shape)), [0], [True], [{}])
        return buffer

    with (other_run := build(1)).shared:
        other_runs_file = pickle.dumps(other_run)
    dead(start(lambda: (build(3), die())))
    for use in build().size, lambda: build(1), lambda: pickle.loads(other_runs_file):
        with pytest.raises(FileExistsError, match="did not end well"):
            use()
    build(overwrite=True), build(exist_ok=True)  # as `model.load` does, to predict or to resume
    dead(start(lambda: (build(1, exist_ok=True), die())))
    with ReplayBuffer.attach(name) as left:
        assert len(left) == 4
    with build(overwrite=True).shared as fresh:
        assert len(fresh) == 0


@pytest.mark.parametrize("n_steps", [1, 2])
def test_a_killed_learner_resumes_under_its_name_with_each_row_once(n_steps, name, start, tmp_path):
    def build():
        spaces = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)
        return SharedReplayBuffer(99, *spaces, "cpu", name=name, n_steps=n_steps, gamma=1)

    def resume(file):
        _built_by_model_load = build()
        return pickle.loads((tmp_path / file).read_bytes())

    def add(buffer, *rewards):
        for reward in rewards:
            buffer.add(np.zeros(1), np.ones(1), np.zeros(1), [reward], [True], [{}])

    def first_run():
        buffer = build()
        for file, rewards in ("early", [0]), ("late", [1, 2]):
            add(buffer, *rewards)
            (tmp_path / file).write_bytes(pickle.dumps(buffer))
        add(buffer, 3)
        die()

    def assert_resumes_with(file, rewards):
        with (buffer := resume(file)).shared as shared:
            assert buffer.name == name
            assert sorted(shared.sample(len(shared), replace=False)["reward"]) == rewards

    dead(start(first_run))
    assert_resumes_with("late", [0, 1, 2, 3])
    for _ in range(2):
        dead(start(lambda: (resume("late"), die())))
    assert_resumes_with("late", [0, 1, 2])
    dead(start(lambda: (resume("early"), die())))  # and the job went on elsewhere
    assert_resumes_with("late", [0, 1, 2])


@pytest.mark.parametrize(
    ("its", "ours"),
    [({}, {"n_steps": 3}), ({}, {"n_steps": 3, "gamma": 0.99}), ({"n_steps": 3}, {})],
    ids=["no gamma", "another gamma", "n_steps for the algorithm alone"],
)
def test_n_step_returns_that_would_not_be_the_algorithms_are_refused(its, ours):
    options = {"replay_buffer_class": SharedReplayBuffer, "buffer_size": 9, "gamma": 0.9, **its}
    with pytest.raises(ValueError, match=r"replay_buffer_kwargs={'n_steps': 3, 'gamma': 0\.9}"):
        DQN("MlpPolicy", "CartPole-v1", replay_buffer_kwargs=ours, **options)
    with pytest.raises(ValueError, match="gamma"):
        SharedReplayBuffer(9, BOX, BOX, "cpu", n_steps=3)
