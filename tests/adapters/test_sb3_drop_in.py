"""What code written for Stable-Baselines3's own buffers does, beyond `add` and `sample`."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from support import assert_same, finish
from test_sb3 import BOX, CASES, Normalizer, feed

from shmreplay import ReplayBuffer
from shmreplay._values.nesting import flatten_tree
from shmreplay.sb3 import SharedReplayBuffer

ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
ROW_CASES = [case for case in CASES if case != "n-step"]
LEAN = {"optimize_memory_usage": True, "handle_timeout_termination": False}
MODES = {"rows": {}, "n-step": {"n_steps": 3, "gamma": 0.99}, "lean": LEAN}


def pair(observation=BOX, action=BOX, peer=buffers.ReplayBuffer, size=60, n_envs=3, **options):
    kinds = SharedReplayBuffer, peer
    return [kind(size, observation, action, "cpu", n_envs=n_envs, **options) for kind in kinds]


def assert_same_arrays(ours, peer):
    assert (ours.size(), ours.pos, ours.full) == (peer.size(), peer.pos, peer.full)
    for name in ARRAYS:
        found, expected = (flatten_tree(getattr(buffer, name)) for buffer in (ours, peer))
        for mine, theirs in zip(found, expected, strict=True):
            assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
            assert_same(mine[: peer.size()], theirs[: peer.size()])


def assert_same_samples(ours, peer, positions, env=None):
    samples = []
    for buffer in ours, peer:
        np.random.seed(0)  # noqa: NPY002
        samples.append(buffer._get_samples(positions, env))
    assert type(samples[0]) is type(samples[1])
    for found, expected in zip(*map(flatten_tree, samples), strict=True):
        if expected is None:
            assert found is None
        else:
            np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-6)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)


def count(targets, start, stop):
    """Steps of one unfinished episode, whose observations and rewards count up."""
    for step in range(start, stop):
        for target in targets:
            obs, n = np.full((target.n_envs, 2), step, np.float32), target.n_envs
            target.add(obs, obs + 1, obs, np.full(n, step), np.zeros(n), [{}] * n)


@pytest.mark.parametrize("case", ROW_CASES)
def test_arrays_and_positions_agree_as_it_fills_wraps_and_is_reset(case):
    observation, action, peer_class, options, _ = CASES[case]
    both = ours, peer = pair(observation, action, peer_class, size=20, **options)
    assert_same_arrays(*both)
    for steps in 4, 5, "reset", 2, 9, "reset", 8:
        if steps == "reset":
            ours.reset()
            peer.reset()
        else:
            feed(both, observation, action, steps)
            assert_same_samples(*both, np.arange(peer.size()).repeat(3), Normalizer())
        assert_same_arrays(*both)


def test_arrays_are_live_views_that_refuse_writes():
    ours, _ = pair()
    rewards, observations = ours.rewards, ours.observations
    count([ours], 7, 8)
    assert (rewards[0] == 7).all() and (observations[0] == 7).all()
    for name in ARRAYS:
        with pytest.raises(ValueError, match="read-only"):
            getattr(ours, name)[0] = 1
    for name in ARRAYS:
        with pytest.raises(AttributeError, match=rf"{name} .* use add\(\)"):
            setattr(ours, name, 5)
    for name in ("pos", "full"):
        before = getattr(ours, name)
        with pytest.warns(UserWarning, match=rf"{name} .* use add\(\)"):
            setattr(ours, name, 55)
        assert getattr(ours, name) == before


def test_positions_follow_what_other_processes_add_and_clear(start):
    both = ours, peer = pair(size=4, n_envs=1)

    def collect(clear):
        buffer, obs = ReplayBuffer.attach(ours.name), np.full(2, 9)
        if clear:
            buffer.clear()
        buffer.add(obs, obs, 9, obs + 1, terminated=True, truncated=True)

    for clear in False, True:
        count(both, 0, 5)
        finish(start(collect, clear))
        if clear:
            peer.reset()
        obs = np.full((1, 2), 9)
        peer.add(obs, obs + 1, obs, 9, True, [{}])
        assert_same_arrays(*both)
        assert_same_samples(*both, np.arange(peer.size()))


def test_positions_close_up_while_removed_rows_leave_holes():
    ours, _ = pair(size=8, n_envs=1)
    count([ours], 0, 10)
    ours.shared.remove([2, 5])
    kept = [3, 4, 6, 7, 8, 9]
    assert ours.rewards[: ours.size(), 0].tolist() == kept and (ours.pos, ours.full) == (6, False)
    assert ours._get_samples(np.arange(6)).rewards[:, 0].tolist() == kept
    count([ours], 10, 14)
    assert ours.rewards[:, 0].tolist() == [8, 9, 10, 11, 12, 13, 6, 7]
    assert (ours.pos, ours.full) == (6, True)


def test_positions_can_be_read_while_another_process_laps_the_buffer(start, closing):
    ours, _ = pair(size=500, n_envs=1)
    closing(ours.shared)

    def collect():
        buffer, obs = ReplayBuffer.attach(ours.name), np.ones(2)
        for _ in range(10**8):
            buffer.add(obs, obs, 1, obs, False, False)

    start(collect)
    ours.shared.wait_for(500, timeout=30)
    for _ in range(50):
        assert ours.full and ours._get_samples(np.arange(500)).rewards.all()
    assert np.shares_memory(ours.rewards, ours.shared.arrays()["reward"])


@pytest.mark.parametrize(("dropped", "steps"), [(0, 4), (0, 27), (7, 4), (27, 18)])
def test_a_loaded_buffer_has_the_same_arrays_and_carries_on(dropped, steps):
    both = ours, peer = pair()
    count([ours], 0, dropped)
    ours.reset()
    feed(both, BOX, BOX, steps)
    both = pickle.loads(pickle.dumps(ours)), peer
    assert_same_arrays(*both)
    count(both, 0, 21)
    assert_same_arrays(*both)


def test_extend_takes_another_buffers_arrays():
    both = pair()
    feed(both, BOX, BOX, 20)
    for buffer in both:
        old = copy.deepcopy(buffer)
        infos = [[{"TimeLimit.truncated": flag} for flag in row] for row in old.timeouts[:7]]
        buffer.extend(*(getattr(old, name)[:7] for name in ARRAYS[:5]), infos)
    assert_same_arrays(*both)


PIXELS = spaces.Box(0, 255, (2, 2), np.uint8)
USUAL = {
    "obs": np.arange(12).reshape(3, 2, 2),
    "next_obs": np.ones((3, 2, 2), np.uint8),
    "action": np.arange(3),
    "reward": np.arange(3.0),
    "done": np.array([True, False, True]),
    "infos": [{}, {}, {"TimeLimit.truncated": True}],
}


@pytest.mark.parametrize(
    "unusual",
    [
        {"obs": np.full((3, 2, 2), 2.7), "next_obs": np.full((3, 2, 2), 300)},
        {"obs": np.eye(2), "next_obs": np.ones((1, 3, 2, 2))},
        {"obs": np.arange(12).reshape(2, 2, 3).T, "next_obs": USUAL["obs"].tolist()},
        {"action": np.array([[0.0, 1.9, 2.0]])},
        {"reward": 2, "done": True},
        {"reward": [[1, 2, 3]], "done": np.array([0.0, 1.0, 1.0])},
        {"done": np.ones(1), "infos": ({"TimeLimit.truncated": np.float32(1)},)},
    ],
    ids=lambda unusual: "+".join(unusual),
)
def test_add_broadcasts_and_casts_alike(unusual):
    both = pair(PIXELS, spaces.Discrete(3))
    for buffer in both:
        buffer.add(**USUAL | unusual)
    assert_same_arrays(*both)


def test_entries_that_the_space_lacks_are_left_out():
    both = pair(spaces.Dict(x=PIXELS), spaces.Discrete(3), buffers.DictReplayBuffer)
    for buffer in both:
        buffer.add(**USUAL | {key: {"y": "?", "x": USUAL[key]} for key in ("obs", "next_obs")})
    assert_same_arrays(*both)
    with pytest.raises(ValueError, match=r"obs: expected a dict with \['x'\], got \['y'\]"):
        both[0].add(**USUAL | {"obs": {"y": 0}})


@pytest.mark.parametrize("mode", ["rows", "n-step"])
@pytest.mark.parametrize("key", USUAL)
def test_what_the_peer_refuses_is_refused_by_name_and_stores_nothing(key, mode, closing):
    ours = SharedReplayBuffer(60, PIXELS, spaces.Discrete(3), n_envs=3, **MODES[mode])
    peer = buffers.ReplayBuffer(60, PIXELS, spaces.Discrete(3), n_envs=3)
    wrong = USUAL | {key: None if key == "infos" else np.ones(5)}
    with pytest.raises((ValueError, TypeError)) as refusal:
        peer.add(**wrong)
    with pytest.raises(refusal.type, match=f"^{key}: expected"):
        ours.add(**wrong)
    assert not len(closing(ours.shared))


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("lean", [False, True])
def test_cleanrls_loop_stores_the_same_steps(lean, n_envs):
    envs = gym.make_vec(
        "CartPole-v1",
        n_envs,
        "sync",
        vector_kwargs={"autoreset_mode": "SameStep"},
        max_episode_steps=12,
    )
    shapes = envs.single_observation_space, envs.single_action_space
    options = {"n_envs": n_envs, "handle_timeout_termination": False}
    ours = SharedReplayBuffer(200, *shapes, "cpu", optimize_memory_usage=lean, **options)
    peer = buffers.ReplayBuffer(200, *shapes, "cpu", **options)
    obs, _ = envs.reset(seed=0)
    for step in range(30):
        actions = np.full(n_envs, step < 10 or step % 2)
        next_obs, rewards, terminations, truncations, infos = envs.step(actions.astype(int))
        real_next_obs = next_obs.copy()
        for index in np.flatnonzero(truncations):
            real_next_obs[index] = infos["final_obs"][index]
        for buffer in ours, peer:
            buffer.add(obs, real_next_obs, actions, rewards, terminations, infos)
        obs = next_obs
    assert peer.dones.any()
    assert_same_samples(ours, peer, np.arange(30).repeat(8))


def test_time_limits_are_read_from_gymnasiums_one_dict_too():
    both = ours, peer = pair(PIXELS, spaces.Discrete(3))
    for one, each in ({}, [{}] * 3), ({"TimeLimit.truncated": np.arange(3) == 2}, USUAL["infos"]):
        ours.add(**USUAL | {"infos": one})
        peer.add(**USUAL | {"infos": each})
    assert_same_arrays(*both)


def test_n_step_positions_agree_up_to_an_open_episodes_newest_step():
    both = pair(peer=buffers.NStepReplayBuffer, size=120, n_steps=3, gamma=0.5)
    feed(both, BOX, BOX, 10)
    count(both, 0, 2)
    for buffer in both:  # a time limit without `done` ends the return too
        obs = np.full((3, 2), 2)
        buffer.add(obs, obs + 1, obs, 1, False, [{"TimeLimit.truncated": True}])
    count(both, 3, 7)
    assert_same_samples(*both, np.arange(17)[::-1].repeat(6), Normalizer())


@pytest.mark.parametrize("mode", MODES)
def test_a_position_without_a_step_is_refused(mode):
    ours = SharedReplayBuffer(10, BOX, BOX, **MODES[mode])
    count([ours], 0, 6)
    ours.reset()
    count([ours], 0, 2)
    for position, message in (2, "position 2 holds no step"), (10, "below 10, got 10"):
        with pytest.raises(IndexError, match=message):
            ours._get_samples(np.array([0, position]))


@pytest.mark.parametrize("mode", ["n-step", "lean"])
@pytest.mark.parametrize("name", ARRAYS)
def test_episodes_have_no_arrays_and_say_so(name, mode):
    ours = SharedReplayBuffer(10, BOX, BOX, **MODES[mode])
    for read in np.asarray, lambda array: array[0], lambda array: array.shape:
        with pytest.raises((AttributeError, TypeError), match=f"{name} needs a buffer of rows"):
            read(getattr(ours, name))


def test_setting_the_newest_done_ends_the_episode_though_the_observations_go_on():
    ours = SharedReplayBuffer(20, BOX, BOX, "cpu", n_steps=3, gamma=0.5, **LEAN)
    peer = buffers.NStepReplayBuffer(20, BOX, BOX, "cpu", n_steps=3, gamma=0.5)
    count([ours, peer], 0, 4)
    for position, value in (2, True), (3, False), (slice(None), True):
        with pytest.raises(ValueError, match=r"expected dones\[3\] = True"):
            ours.dones[position] = value
    ours.dones[3] = peer.dones[3] = peer.timeouts[3] = True
    assert [len(episode["reward"]) for episode in ours.shared.episodes()] == [4]
    count([ours, peer], 4, 8)
    assert_same_samples(ours, peer, np.arange(8))


def small_dqn(env, **options):
    options |= {"replay_buffer_class": SharedReplayBuffer, "policy_kwargs": {"net_arch": []}}
    return DQN("MlpPolicy", env, buffer_size=1000, seed=0, **options)


def test_learning_again_cuts_the_last_trajectory(closing):
    model = small_dqn("CartPole-v1", optimize_memory_usage=True).learn(4)
    with pytest.warns(UserWarning, match="last trajectory"):
        model.learn(4)
    (episode,) = closing(model.replay_buffer.shared).episodes()
    assert episode["truncated"].tolist() == [False] * 3 + [True]
    assert model.replay_buffer.size() == 8


@pytest.mark.parametrize("n_steps", [1, 3])
def test_a_model_loaded_for_one_environment_joins_the_buffer_of_three(
    name, tmp_path, closing, n_steps
):
    options = {"name": name, "n_steps": n_steps, "gamma": 0.99}
    model = small_dqn(make_vec_env("CartPole-v1", 3), replay_buffer_kwargs=options).learn(12)
    model.save(tmp_path / "model")
    beside = DQN.load(tmp_path / "model", env=gym.make("CartPole-v1")).learn(4)
    made, joined = (closing(each.replay_buffer.shared) for each in (model, beside))
    assert len(made) == len(joined) == beside.replay_buffer.size() == 16


def test_three_environments_join_a_capacity_that_they_do_not_divide(name):
    one = SharedReplayBuffer(10, BOX, BOX, name=name)
    three = SharedReplayBuffer(10, BOX, BOX, n_envs=3, name=name)
    count([three], 1, 5)
    assert one.rewards.ravel().tolist() == [4, 4, 1, 2, 2, 2, 3, 3, 3, 4] and one.pos == 2
    assert three.rewards.tolist() == [[4, 4, 1], [2, 2, 2], [3, 3, 3]] and three.full


def test_rows_saved_by_three_environments_load_into_the_buffer_of_one(name):
    saved = SharedReplayBuffer(10, BOX, BOX, n_envs=3, name=name)
    count([saved], 1, 3)
    saved = pickle.dumps(saved)
    built = SharedReplayBuffer(20, BOX, BOX, name=name)
    loaded = pickle.loads(saved)
    assert (built.size(), loaded.buffer_size, loaded.pos) == (6, 6, 2)
    assert loaded.rewards[:2].tolist() == [[1] * 3, [2] * 3]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"observation_space": PIXELS}, r"needs obs to be Field\(\(2, 2\), 'uint8'\), and it has"),
        ({"action_space": spaces.Discrete(2)}, r"needs action to be Field\(\(1,\), 'int64'\)"),
        ({"n_envs": 11}, "needs 11 slots, and it has 10"),
        ({"n_steps": 2, "gamma": 1}, "ReplayBuffer"),
    ],
)
def test_a_running_buffer_that_does_not_suit_is_refused(name, other, message):
    usual = {"buffer_size": 10, "observation_space": BOX, "action_space": BOX, "name": name}
    running = SharedReplayBuffer(**usual)
    with pytest.raises(ValueError, match=message):
        SharedReplayBuffer(**usual | other)
    running.shared.check()
