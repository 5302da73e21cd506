"""Spaces whose samples have any length go from environments to a learner as they are."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import PATIENCE, assert_same

from shmreplay import Collectors, Field, ReplayBuffer, TrajectoryBuffer

BOX = spaces.Box(-1, 1, (2,))
SPACE = spaces.Dict(
    said=spaces.Text(9, min_length=0),
    listed=spaces.Sequence(BOX),
    stacked=spaces.Sequence(spaces.Discrete(5), stack=True),
    entities=spaces.Sequence(spaces.Dict(kind=spaces.Discrete(3), place=BOX)),
    graph=spaces.Graph(BOX, spaces.Discrete(4)),
    nodes=spaces.Graph(spaces.Discrete(4), None),
)


def as_stored(obs):
    graph = obs["graph"]
    return {
        "said": obs["said"],
        "listed": np.reshape(obs["listed"], (-1, 2)),
        "stacked": obs["stacked"],
        "entities": {
            "kind": [entity["kind"] for entity in obs["entities"]],
            "place": np.reshape([entity["place"] for entity in obs["entities"]], (-1, 2)),
        },
        "graph": {
            "nodes": graph.nodes,
            "edges": [] if graph.edges is None else graph.edges,
            "edge_links": np.zeros((0, 2)) if graph.edges is None else graph.edge_links,
        },
        "nodes": {"nodes": obs["nodes"].nodes},
    }


def assert_stored(found, obs):
    assert_same(found, {key: as_stored(obs)[key] for key in found})


class Varied(gym.Env):
    observation_space, action_space = SPACE, spaces.Text(4)

    def __init__(self, log):
        self.log = log

    def observe(self):
        obs = SPACE.sample()
        if self.np_random.random() < 0.3:
            obs |= {
                "listed": (),
                "entities": (),
                "graph": spaces.GraphInstance(BOX.low[None], None, None),
            }
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.observe()
        return self.obs, {}

    def step(self, action):
        self.log.append((self.obs, action, obs := self.observe()))
        self.obs = obs
        return obs, len(self.log) - 1, self.np_random.random() < 0.3, False, {}


def assert_logged(buffer, log):
    assert len(buffer) == len(log)
    for row in buffer.sample(len(log), replace=False).rows():
        obs, action, next_obs = log[int(row.reward)]
        assert_stored(row.obs, obs)
        assert_stored(row.next_obs, next_obs)
        assert row.action == action


def test_a_writer_takes_each_kind():
    SPACE.seed(0)
    env = Varied(log := [])
    with TrajectoryBuffer.create(SPACE, env.action_space, 200) as buffer:
        (writer := buffer.writer()).reset(env.reset(seed=0)[0])
        for _ in range(60):
            writer.step(action := env.action_space.sample(), *(result := env.step(action)))
            if result[2]:
                writer.reset(env.reset()[0])
        assert_logged(buffer, log)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_writer_takes_each_kind_of_space(mode):
    SPACE.seed(0)
    log = []
    envs = gym.vector.SyncVectorEnv([lambda: Varied(log)] * 3, autoreset_mode=mode)
    with TrajectoryBuffer.create(SPACE, envs.single_action_space, 200) as buffer:
        (writer := buffer.vector_writer(envs)).reset(envs.reset(seed=0)[0])
        for _ in range(25):
            writer.step(action := envs.action_space.sample(), *envs.step(action))
        assert_logged(buffer, log)


def test_asking_a_space_for_its_fields_leaves_its_random_stream_alone():
    ours, theirs = spaces.Text(9, seed=3), spaces.Text(9, seed=3)
    with ReplayBuffer.create({"said": ours}, 4) as buffer:
        assert buffer.fields == {"said": Field((), str)} and ours.sample() == theirs.sample()


@pytest.mark.parametrize("inner", [spaces.Text(3), spaces.Sequence(BOX)])
def test_two_axes_of_any_length_are_refused(inner):
    with pytest.raises(TypeError, match="'a': .* only one axis of any length"):
        ReplayBuffer.create({"a": spaces.Sequence(inner)}, 4)


def baby_ai():
    return gym.make("minigrid:BabyAI-GoToLocal-v0")


def wander(seed):
    """Each step of a random walk: what it began with, its action, and what came of it."""
    (env := baby_ai()).action_space.seed(seed)
    obs = env.reset(seed=seed)[0]
    for _ in range(200):
        result = env.step(action := env.action_space.sample())
        yield obs, action, result
        obs = env.reset()[0] if result[2] or result[3] else result[0]


def collect(worker, buffer):
    writer, is_over = buffer.writer(), True
    for t, (obs, action, result) in enumerate(wander(worker.index)):
        if is_over:
            writer.reset(obs)
        writer.step(action, *result, place=(worker.index, t))
        is_over = result[2] or result[3]


def test_baby_ai_goes_from_two_collectors_to_a_learner():
    env, extras = baby_ai(), {"place": Field(2, "int64")}
    with TrajectoryBuffer.create(env.observation_space, env.action_space, 999, extras=extras) as b:
        with Collectors(collect, 2, args=(b,)):
            b.wait_for(400, PATIENCE)
        batch = b.sample(400, replace=False, device="cpu")
    walks = [list(wander(seed)) for seed in range(2)]
    for row in batch.rows():
        obs, _, result = walks[row.place[0]][row.place[1]]
        for found, expected in (row.obs, obs), (row.next_obs, result[0]):
            assert_same(found, {key: expected[key] for key in found})
    assert len(set(batch["obs"]["mission"])) > 2 and len(batch["obs"]) == 3
