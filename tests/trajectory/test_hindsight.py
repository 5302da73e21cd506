import collections
import functools

import numpy as np
import pytest
from scipy import stats
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.her import HerReplayBuffer
from support import assert_same

from shmreplay import Field, Hindsight, Mixture, TrajectoryBuffer

GOALS = {"at": Field(), "achieved_goal": Field(), "desired_goal": Field()}

Stored = functools.partial(Hindsight, terminated="stored")


def distance(achieved, desired, infos):
    assert isinstance(achieved, np.ndarray) and infos == [{}] * len(achieved)
    return achieved - desired


@pytest.fixture
def buffer():
    """One episode that walks from 0 to 6, towards 100."""
    with TrajectoryBuffer.create(GOALS, Field(), 20, alpha=1, seed=0) as buffer:
        obs = {"at": range(7), "achieved_goal": range(7), "desired_goal": [100] * 7}
        buffer.add_episode(obs, range(6), np.full(6, 50), terminated=True)
        yield buffer


@pytest.mark.parametrize(("future", "strategy"), [("uniform", "future"), ("final", "final")])
def test_goals_and_rewards_are_distributed_as_stable_baselines3s(future, strategy, closing):
    env, rng = BitFlippingEnv(4, max_steps=6), np.random.default_rng(0)
    spaces = env.observation_space, env.action_space
    theirs = HerReplayBuffer(
        200, *spaces, DummyVecEnv([lambda: env]), "cpu", goal_selection_strategy=strategy
    )
    ours = closing(TrajectoryBuffer.create(*spaces, 200, seed=0))
    writer, (obs, _) = ours.writer(), env.reset(seed=0)
    writer.reset(obs)
    for _ in range(40):
        action = rng.integers(4)
        after, reward, terminated, truncated, _ = result = env.step(action)
        writer.step(action, *result)
        infos = [{"TimeLimit.truncated": truncated and not terminated}]
        theirs.add(
            obs,
            after,
            np.array([action]),
            np.array([reward]),
            np.array([terminated or truncated]),
            infos,
        )
        obs = after
        if terminated or truncated:
            writer.reset(obs := env.reset()[0])

    def tally(obs, next_obs, *others):
        columns = [obs["observation"], obs["desired_goal"], next_obs["desired_goal"], *others]
        table = np.column_stack([np.asarray(column, float) for column in columns])
        return collections.Counter(map(tuple, table.tolist()))

    np.random.seed(0)  # noqa: NPY002
    peer = theirs.sample(20_000)
    batch = ours.sample(20_000, hindsight=Stored(env.compute_reward, future=future))
    found = tally(*(batch[key] for key in ("obs", "next_obs", "action", "reward", "terminated")))
    expected = tally(
        peer.observations, peer.next_observations, peer.actions, peer.rewards, peer.dones
    )
    assert found.keys() == expected.keys()
    assert stats.chi2_contingency([[found[key], expected[key]] for key in found]).pvalue > 1e-4


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("batches", [None, 4])
def test_only_the_goal_and_reward_of_the_chosen_share_change(buffer, batches, device):
    options = {"hindsight": Stored(distance, share=0.25), "batches": batches}
    out = buffer.sample(4000, device=device, **options)
    assert buffer.sample(4000, out=out, **options) is out
    batch = out.to(None)
    plain, chosen = buffer.get(batch.ids), batch["relabelled"]
    assert list(batch) == [*plain, "relabelled"] and chosen.mean() == pytest.approx(0.25, abs=0.03)
    goal, reached = batch["obs"]["desired_goal"], plain["next_obs"]["achieved_goal"]
    assert (
        (goal[~chosen] == 100).all()
        and (reached[chosen] <= goal[chosen]).all()
        and goal[chosen].max() == 6
    )
    for key in "obs", "next_obs":
        plain[key]["desired_goal"] = goal
    plain["reward"][chosen] = (reached - goal)[chosen]
    assert_same(batch, {**plain, "relabelled": chosen})
    assert buffer.stats()["sampled"] == 2 * chosen.size


def test_hindsight_goes_with_fields_mixtures_loaders_and_other_names(buffer):
    hindsight = Stored(distance, share=1, future="final", achieved="at")
    with Mixture([(buffer, 1), (buffer, 1)]).loader(
        8, hindsight=hindsight, fields=["reward", "action"]
    ) as loader:
        reward, action = next(loader).values()
    assert (reward == action + 1 - 6).all()
    never = Stored(lambda *_: 1 / 0, share=0)
    assert (buffer.sample(8, hindsight=never)["reward"] == 50).all()


@pytest.mark.parametrize(
    ("hindsight", "options", "error", "message"),
    [
        (
            Stored(distance, achieved="acheived_goal"),
            {},
            ValueError,
            "did you mean 'achieved_goal'",
        ),
        (Stored(distance, desired="achieved_goal"), {}, ValueError, "two entries"),
        (Stored(lambda *_: 0.0), {}, ValueError, "compute_reward's result: expected shape"),
        (
            Stored(lambda *_: [0.0]),
            {},
            ValueError,
            "compute_reward's result: expected .* rewards",
        ),
        (Stored(lambda a, *_: np.c_[a, a]), {}, ValueError, "compute_reward's result"),
        (Stored(lambda *_: 1 / 0), {}, ZeroDivisionError, None),
        (Stored(distance), {"n_step": 3}, ValueError, "n_step"),
        (Stored(distance), {"future": "final"}, ValueError, "future="),
        (Stored(distance), {"batches": 2}, ValueError, "out"),
        (distance, {}, TypeError, "expected a Hindsight"),
    ],
)
def test_what_cannot_work_says_so_and_changes_nothing(buffer, hindsight, options, error, message):
    out = buffer.sample(50, hindsight=Stored(distance))
    before, stats_before = out.take(slice(None)), buffer.stats()
    with pytest.raises(error, match=message):
        buffer.sample(50, hindsight=hindsight, out=out, **options)
    assert_same(out, before)
    assert buffer.stats() == stats_before


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"share": 2}, ValueError),
        ({"future": "episode"}, ValueError),
        ({"terminated": True}, TypeError),
        ({"desired": 0}, TypeError),
        ({"compute_reward": None}, TypeError),
    ],
)
def test_a_bad_option_is_named(option, error):
    with pytest.raises(error, match=next(iter(option))):
        Stored(**{"compute_reward": distance, **option})


@pytest.mark.parametrize("observation", [Field(), GOALS | {"desired_goal": Field(2)}])
def test_hindsight_needs_two_goals_of_one_shape(observation):
    with (
        TrajectoryBuffer.create(observation, Field(), 9) as buffer,
        pytest.raises(ValueError, match="hindsight"),
    ):
        buffer.sample(1, hindsight=Stored(distance))


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        ("gap", lambda buffer: buffer.sample(1, future="final")),
        ("future_obs", lambda buffer: buffer.sample(1, future=0.5)),
        ("relabelled", lambda buffer: buffer.sample(1, hindsight=Stored(distance))),
        ("is_first", lambda buffer: buffer.sample_sequences(1, 1, same_episode=False)),
    ],
)
def test_an_extra_with_a_keys_name_refuses_only_the_call_that_adds_it(name, sample):
    with TrajectoryBuffer.create(GOALS, Field(), 9, extras={name: Field()}) as buffer:
        buffer.add_episode({key: [0, 1] for key in GOALS}, [0], [0], terminated=True, **{name: [7]})
        with pytest.raises(ValueError, match=f"adds the key '{name}'"):
            sample(buffer)
        assert buffer.sample(1)[name] == 7


@pytest.mark.parametrize("batches", [None, 2])
@pytest.mark.parametrize(
    "reached",
    [lambda a, b, _: a == b, lambda a, b, _: bool(np.linalg.norm(a - b) < 0.5)],
    ids=["for all rows", "for one row, as Gymnasium-Robotics' are"],
)
def test_a_relabelled_step_ends_where_it_reaches_its_new_goal(reached, batches, buffer):
    hindsight = Hindsight(distance, terminated=reached, share=0.5)
    batch = buffer.sample(500, hindsight=hindsight, gamma=0.5, batches=batches)
    at_goal = batch["next_obs"]["achieved_goal"] == batch["next_obs"]["desired_goal"]
    expected = np.where(batch["relabelled"], at_goal, batch["action"] == 5)
    assert_same(batch["terminated"], expected)
    assert_same(batch["discount"], np.where(expected, 0, 0.5))
    only = buffer.sample(500, hindsight=hindsight, fields=["reward", "discount", "relabelled"])
    assert_same(
        (only["discount"] == 0)[only["relabelled"]], (only["reward"] == 0)[only["relabelled"]]
    )


def test_without_a_rule_for_endings_even_one_terminal_step_is_refused():
    obs, zeros = dict.fromkeys(GOALS, np.zeros(5001)), np.zeros(5000)
    with TrajectoryBuffer.create(GOALS, Field(), 20_000) as buffer:
        buffer.add_episode(obs, zeros, zeros, terminated=False)
        assert buffer.sample(1, hindsight=Hindsight(distance)).size == 1
        buffer.add_episode(obs, zeros, zeros, terminated=True)
        for _ in range(2):
            with pytest.raises(ValueError, match="terminal steps.*a function.*'stored'"):
                buffer.sample(1, hindsight=Hindsight(distance))
        assert buffer.stats()["sampled"] == 1


def test_each_info_holds_its_steps_extras():
    def cost(achieved, desired, infos):
        return [info["effort"] + info["contact"]["force"].sum() for info in infos]

    extras = {"effort": Field(), "contact": {"force": Field(2)}}
    with TrajectoryBuffer.create(GOALS, Field(), 9, extras=extras) as buffer:
        steps, obs = np.arange(5), dict.fromkeys(GOALS, np.zeros(6))
        contact = {"force": np.c_[steps, steps]}
        buffer.add_episode(obs, steps, -steps, terminated=False, effort=steps, contact=contact)
        batch = buffer.sample(50, hindsight=Hindsight(cost, share=1), fields=["action", "reward"])
    assert_same(batch, {"action": batch["action"], "reward": 3 * batch["action"]})
