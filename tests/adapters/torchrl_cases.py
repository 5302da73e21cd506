"""The adapter under TorchRL itself, and beside its buffers. test_torchrl.py runs these."""

import functools
import itertools
import pickle

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_distributed, eventually, finish, path_of
from tensordict import TensorDict, lazy_stack
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.checkpoint import Checkpoint
from torchrl.collectors import AsyncCollector, Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import (
    LazyTensorStorage,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers.samplers import prioritized
from torchrl.envs import GymEnv, RewardScaling, SerialEnv
from torchrl.modules import MLP, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import DDPGLoss, DQNLoss, SACLoss, SoftUpdate, TD3Loss
from torchrl.trainers import ReplayBufferTrainer, Trainer
from torchrl.trainers.algorithms import SACTrainer

from shmreplay import EmptyError, Field, FormatError, ReplayBuffer, TrajectoryBuffer
from shmreplay.torchrl import SharedReplayBuffer

pendulum = functools.partial(GymEnv, "Pendulum-v1")


@pytest.fixture
def make(closing):
    def make(example, capacity=1000, **options):
        buffer = SharedReplayBuffer(example, capacity, **options)
        closing(buffer.shared)
        return buffer

    return make


class PlainTree:
    """For TorchRL's compiled trees, which load only under the torch that they were built with."""

    def __init__(self, reduce, size):
        self.reduce, self.leaves = reduce, torch.zeros(size)

    def __getitem__(self, index):
        return self.leaves[index]

    def __setitem__(self, index, value):
        self.leaves[index] = value.float()

    def query(self, start, end):
        return self.reduce(self.leaves[start:end]).item()

    def scan_lower_bound(self, mass):
        return np.searchsorted(self.leaves.cumsum(0), mass)


@pytest.fixture(autouse=True)
def plain_trees(monkeypatch):
    for kind, reduce in ("Sum", torch.sum), ("Min", torch.min):
        for bits in 32, 64:
            tree = functools.partial(PlainTree, reduce)
            monkeypatch.setattr(prioritized, f"{kind}SegmentTreeFp{bits}", tree)


def peer(capacity=1000, **options):
    storage = LazyTensorStorage(capacity)
    if options:
        return TensorDictPrioritizedReplayBuffer(storage=storage, eps=1e-6, **options)
    return TensorDictReplayBuffer(storage=storage)


def numbered(count, **more):
    x = torch.arange(count)
    return TensorDict({"x": x, "next": {"y": x[:, None] / 2}, **more}, [count])


def assert_same_rows(found, expected):
    found, expected = (data.exclude("index", "priority_weight") for data in (found, expected))
    assert found.batch_size == expected.batch_size
    assert set(found.keys(True)) == set(expected.keys(True))
    for key, value in expected.items(True):
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(found[key], value, rtol=0, atol=0)
        else:
            assert found[key].batch_size == value.batch_size


def assert_odds(buffer, masses):
    masses = np.asarray(masses, float)
    np.testing.assert_allclose(buffer.shared[:].probabilities, masses / masses.sum(), rtol=1e-4)


# Rows


def test_rows_come_back_as_from_torchrls_buffer(make):
    agents = TensorDict({"obs": torch.randn(9, 3, 2), "inner": {"a": torch.rand(9, 3)}}, [9, 3])
    data = numbered(9, agents=agents, nothing={}, no_width=torch.zeros(9, 0))
    for dtype in "bool", "uint8", "int16", "float16", "bfloat16", "float64":
        data[dtype] = (torch.rand(9, 2) * 100).to(getattr(torch, dtype))
    ours, theirs = make(data[0]), peer()
    for buffer in ours, theirs:
        assert buffer.extend(data[:8].clone()).tolist() == list(range(8))
        assert buffer.add(data[8].clone()) == 8
    assert (len(ours), ours.write_count) == (len(theirs), theirs.write_count)
    batch, info = ours.sample(20, return_info=True)
    assert_same_rows(batch, theirs[batch["index"]])
    assert info["index"].equal(batch["index"]) and info["priority_weight"].tolist() == [1] * 20
    for index in slice(None), slice(-3, None), 4, [1, 5], torch.tensor([[0, 1], [2, 3]]):
        assert_same_rows(ours[index], data[index])


def test_each_element_of_several_batch_dimensions_is_a_row(make):
    data = numbered(24).reshape(2, 3, 4).permute(2, 0, 1)
    buffer = make(data, alpha=1, eps=0)
    index = buffer.extend(data.clone().set("td_error", data["x"] + 1.0))
    assert_same_rows(buffer[index], data)
    assert_odds(buffer, data["x"].flatten() + 1)
    buffer.update_priority(index, data["x"] + 5.0)
    assert_odds(buffer, data["x"].flatten() + 5)
    assert buffer.extend(data[:0].set("td_error", torch.ones(0, 2, 3))).shape == (0, 2, 3)


def test_an_index_never_leads_to_another_row(make):
    buffer = make(numbered(1), 4, alpha=1)
    index = buffer.extend(numbered(4))
    buffer.extend(numbered(6)[4:])
    buffer.update_priority(index[:2], torch.tensor([9.0, 9.0]))
    assert_odds(buffer, [1] * 4)
    batch = buffer.sample(20)
    assert_same_rows(buffer[batch["index"]], batch)
    with pytest.raises(KeyError):
        buffer[0]


def test_names_that_a_buffer_reserves_are_stored_under_a_prefix(make, name):
    keys = ["priority", "timeout", "ids", "_weight", "key:ids", "self", ("deep", "index")]
    data = TensorDict({key: torch.arange(3) + i for i, key in enumerate(keys)}, [3])
    buffer = make(data, alpha=1, name=name)
    buffer.extend(data)
    assert_same_rows(buffer[:], data)
    assert_odds(buffer, [1] * 3)
    with ReplayBuffer.attach(name) as plain:
        assert plain[:]["key:timeout"].tolist() == [1, 2, 3]


def test_examples_that_differ_in_order_join_one_buffer(make, name):
    make(TensorDict(a=1, b=2), name=name).add(TensorDict(a=3, b=4))
    assert make(TensorDict(b=2, a=1), name=name, exist_ok=True)[0]["b"] == 4


def test_a_sampled_batch_can_be_added_again_and_is_left_alone(make):
    buffer = make(numbered(1), alpha=1)
    buffer.extend(numbered(5))
    batch = buffer.sample(3).lock_()
    assert_same_rows(buffer[buffer.extend(batch)], batch)
    assert batch["index"].equal(batch["x"])


def with_a_ragged_part():
    parts = [TensorDict(y=torch.zeros(1)), TensorDict(y=torch.zeros(1), z=1)]
    return numbered(2).set("next", lazy_stack(parts))


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        (numbered(2).set(("next", "z"), torch.ones(2)), KeyError, "got also .*'next', 'z'"),
        (numbered(2).exclude("x"), KeyError, "got no 'x'"),
        (lazy_stack([numbered(1)[0], numbered(1, z=[1])[0]]), KeyError, "got also 'z'"),
        (with_a_ragged_part(), KeyError, "'next', 'z'.* in only some"),
        (
            lazy_stack([numbered(1)[0], numbered(1, td_error=[1.0])[0]]),
            KeyError,
            "'td_error'.* in only some",
        ),
        (numbered(2).set_non_tensor("note", "text"), TypeError, "'note'.*exclude it"),
        (numbered(2).set("x", torch.ones(2, 3)), ValueError, "'x': expected shape"),
        (numbered(2).set("x", torch.ones(2) / 2), ValueError, "cannot hold 0.5"),
        (numbered(2, td_error=[1, torch.nan]), ValueError, "priority: expected finite"),
        (numbered(2)[0], ValueError, "use add"),
        (numbered(2).to_dict(), TypeError, "expected a TensorDict, got dict"),
    ],
)
def test_data_that_does_not_fit_is_refused_whole(make, data, error, words):
    buffer = make(numbered(1), alpha=1)
    with pytest.raises(error, match=words):
        buffer.extend(data)
    assert buffer.write_count == 0


@pytest.mark.parametrize(
    ("example", "options", "error", "words"),
    [
        (numbered(1, index=[0]), {}, ValueError, "sets 'index'"),
        (numbered(1, priority_weight=[0]), {}, ValueError, "sets 'priority_weight'"),
        (numbered(1, z=torch.tensor([1j])), {}, TypeError, "'z'.*complex"),
        (numbered(1).set_non_tensor("note", "text"), {}, TypeError, "'note'"),
        ({"x": 1}, {}, TypeError, "expected a TensorDict"),
        (numbered(1), {"beta": -1}, ValueError, "beta"),
        (numbered(1), {"priority_key": 3}, TypeError, "priority_key"),
        (numbered(1), {"prefetch": 3}, TypeError, "no option 'prefetch'"),
        (numbered(1), {"transform": RewardScaling(0, 1)}, TypeError, "no transforms"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_creation(example, options, error, words, name):
    with pytest.raises(error, match=words):
        SharedReplayBuffer(example, 4, name=name, **options)
    assert not path_of(name).exists()


def test_the_adapter_iterates_without_end(make):
    buffer = make(numbered(1), batch_size=3)
    buffer.extend(numbered(2))
    assert [batch.shape for batch in itertools.islice(buffer, 5)] == [(3,)] * 5


def test_transforms_are_refused(make):
    with pytest.raises(NotImplementedError, match="postproc"):
        make(numbered(1)).append_transform(RewardScaling(0, 1))


def test_emptying_counts_as_in_torchrls_buffer(make):
    for buffer in peer(), make(numbered(1)):
        buffer.extend(numbered(5))
        buffer.empty(empty_write_count=False)
        assert (len(buffer), buffer.write_count) == (0, 5)
        buffer.empty()
        buffer.extend(numbered(2))
        assert (len(buffer), buffer.write_count) == (2, 2)
    buffer.empty()
    with pytest.raises(EmptyError):
        buffer.sample(1)


# Priorities


def test_odds_and_weights_are_those_of_torchrls_sampler(make):
    errors = torch.tensor([0.5, 1, 2, 4, 8])
    ours, theirs = make(numbered(1), alpha=0.7, beta=0.5, seed=0), peer(alpha=0.7, beta=0.5)
    np.random.seed(0)  # noqa: NPY002
    weights = []
    for buffer in ours, theirs:
        buffer.extend(numbered(5, td_error=errors))
        batch = buffer.sample(5000)
        assert_distributed(batch["x"], errors**0.7)
        weights.append(torch.zeros(5).scatter(0, batch["x"], batch["priority_weight"]))
    torch.testing.assert_close(*weights)
    for _ in range(20):  # a batch without the rarest row differs by a factor
        batch = ours.sample(2)
        expected = weights[1][batch["x"]]
        torch.testing.assert_close(batch["priority_weight"], expected / expected.max())
    ours.beta = 0
    assert ours.sample(50)["priority_weight"].tolist() == [1] * 50


def test_a_row_with_several_errors_gets_the_largest_as_in_torchrl(make):
    key, errors = ("next", "error"), torch.tensor([[1.0, 3], [4, 2]], requires_grad=True)
    ours = make(numbered(1), alpha=1, beta=1, priority_key=key)
    for buffer in ours, peer(alpha=1, beta=1, priority_key=key):
        buffer.extend(numbered(2))
        buffer.update_tensordict_priority(numbered(2, index=[0, 1]).set(key, errors))
        batch = buffer.sample(200)
        torch.testing.assert_close(batch["priority_weight"], 1 - batch["x"] / 4)


def test_a_new_row_gets_the_largest_priority_unless_it_brings_its_own(make):
    buffer = make(numbered(1), alpha=1)
    buffer.extend(numbered(2, td_error=[2.0, 5.0]))
    assert "td_error" not in buffer.sample(1)
    buffer.extend(numbered(1))
    buffer.extend(numbered(1, td_error=[9.0]), update_priority=False)
    buffer.add(numbered(1, td_error=[3.0])[0])
    assert_odds(buffer, [2, 5, 5, 5, 3])


def test_an_update_without_its_keys_is_refused_unless_the_buffer_is_uniform(make):
    make(numbered(1)).update_tensordict_priority(numbered(2))
    with pytest.raises(ValueError, match="alpha"):
        make(numbered(1)).update_priority(0, 1.0)
    buffer = make(numbered(1), alpha=1)
    for data, words in (numbered(1, index=[0]), "td_error"), (numbered(1, td_error=[1]), "index"):
        with pytest.raises(KeyError, match=words):
            buffer.update_tensordict_priority(data)


# Collectors and processes


def sac_actor():
    network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal)


def critic():
    return ValueOperator(MLP(4, 1, 1, 8), ["observation", "action"])


def example_of(env, policy):
    return Collector(env, policy, frames_per_batch=2).fake_tensordict()


def seeded(env, policy, **options):
    collector = Collector(env, policy, **options)
    collector.set_seed(0)
    collector.reset()
    torch.manual_seed(0)
    return collector


@pytest.mark.parametrize("extend_buffer", [True, False])
@pytest.mark.parametrize("env", [pendulum, lambda: SerialEnv(2, pendulum)], ids=["one", "batched"])
def test_a_collector_stores_what_it_would_have_yielded(make, env, extend_buffer):
    actor, options = sac_actor(), {"frames_per_batch": 10, "total_frames": 30}
    expected = torch.cat([batch.reshape(-1) for batch in seeded(env, actor, **options)])
    buffer = make(example_of(env, actor))
    list(seeded(env, actor, replay_buffer=buffer, extend_buffer=extend_buffer, **options))
    found, expected = (rows[rows["observation"][:, 0].argsort()] for rows in (buffer[:], expected))
    assert_same_rows(found, expected)


def test_random_steps_get_nan_for_the_policys_outputs_and_for_nothing_else(make):
    actor = sac_actor()
    buffer = make(example := example_of(pendulum, actor))
    options = {"frames_per_batch": 10, "total_frames": 20, "init_random_frames": 10}
    list(Collector(pendulum, actor, replay_buffer=buffer, **options))
    assert buffer[:10]["scale"].isnan().all() and (buffer[10:]["scale"] > 0).all()
    mixed = lazy_stack([buffer[10].exclude("loc", "scale"), buffer[11]])
    assert (buffer[buffer.extend(mixed)]["scale"].flatten() > 0).tolist() == [False, True]
    for key in "observation", "action", ("next", "reward"), "collector":
        with pytest.raises(KeyError, match="got no"):
            buffer.extend(example.exclude(key))


def test_the_padding_of_split_trajectories_is_left_out(make):
    collector = Collector(pendulum, None, frames_per_batch=250, total_frames=250, split_trajs=True)
    (padded,) = collector
    real = padded["collector", "mask"]
    assert real.shape == (2, 200)
    buffer = make(padded[0, 0])
    indices = buffer.extend(padded)
    assert indices[real].tolist() == list(range(250)) and (indices[~real] == -1).all()
    assert len(buffer) == 250
    assert_whole_steps(buffer[:])


def test_a_collectors_thread_writes_whole_episodes(make):
    buffer = make(example_of(pendulum, None))
    collector = Collector(
        pendulum, None, frames_per_batch=50, replay_buffer=buffer, replay_write_mode="trajectory"
    )
    collector.start()
    try:
        buffer.shared.wait_for(200, PATIENCE)
    finally:
        collector.async_shutdown(PATIENCE)
    assert buffer[:200]["next", "done"].flatten().tolist() == [False] * 199 + [True]


def assert_whole_steps(rows):
    cos, sin, speed = rows["observation"].unbind(1)
    cost = torch.atan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * rows["action"][:, 0] ** 2
    torch.testing.assert_close(rows["next", "reward"][:, 0], -cost, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [MultiSyncCollector, AsyncCollector])
def test_worker_processes_fill_it_as_their_collector_is_iterated(make, kind):
    actor = sac_actor()
    buffer = make(example_of(pendulum, actor), alpha=0.6)
    envs = pendulum if kind is AsyncCollector else [pendulum] * 2
    collector = kind(envs, actor, frames_per_batch=20, total_frames=60, replay_buffer=buffer)
    try:
        assert list(collector) == [None] * 3
    finally:
        collector.shutdown()
    assert len(buffer) == buffer.write_count >= 60
    assert_whole_steps(buffer[:])


def test_a_started_collector_keeps_the_rows_and_priorities_that_were_there(make):
    buffer = make(example := example_of(pendulum, None), 100_000, alpha=1)
    buffer.extend(example.set("td_error", torch.tensor([1.0, 7.0])))
    buffer.sample(1)
    collector = MultiAsyncCollector([pendulum] * 2, None, frames_per_batch=20, replay_buffer=buffer)
    try:
        collector.start()
        eventually(lambda: len(buffer[2:]["collector", "traj_ids"].unique()) >= 2)
    finally:
        collector.async_shutdown(PATIENCE)
    assert_whole_steps(buffer[2:])
    assert_odds(buffer, [1] + [7] * (len(buffer) - 1))


def add_and_reprioritize(buffer):
    buffer.update_priority(0, 3.0)
    buffer.extend(numbered(1, td_error=[2.0]))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_gets_the_name_and_changes_the_same_priorities(make, start, method):
    buffer = make(numbered(1), 10_000, alpha=1)
    buffer.extend(numbered(5000))
    assert len(pickle.dumps(buffer)) < 2000
    finish(start(add_and_reprioritize, buffer, method=method))
    assert_odds(buffer, [3] + [1] * 4999 + [2])


# Losses and trainers


def dqn():
    env = GymEnv("CartPole-v1")
    actor = QValueActor(nn.Linear(4, 2), spec=env.action_spec)
    return env, actor, DQNLoss(actor, action_space=env.action_spec)


def sac():
    env, actor = pendulum(), sac_actor()
    return env, actor, SACLoss(actor, critic(), action_spec=env.action_spec)


def td3():
    env, actor = pendulum(), TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])
    return env, actor, TD3Loss(actor, critic(), action_spec=env.action_spec)


def ddpg():
    env, actor = pendulum(), TensorDictModule(nn.Linear(3, 1), ["observation"], ["action"])
    return env, actor, DDPGLoss(actor, critic())


@pytest.mark.parametrize("algorithm", [dqn, sac, td3, ddpg])
def test_a_losss_errors_become_priorities(make, algorithm):
    env, actor, loss = algorithm()
    data = next(iter(Collector(env, actor, frames_per_batch=8)))
    buffer = make(data, alpha=1, batch_size=8)
    buffer.extend(data)
    loss(batch := buffer.sample())
    buffer.update_tensordict_priority(batch)
    expected = np.ones(8)
    expected[batch["index"]] = batch["td_error"].flatten()
    assert_odds(buffer, expected + 1e-6)


def hooked_trainer(make, **options):
    env, actor, loss = dqn()
    buffer = make(example_of(env, actor), 32, alpha=1)
    trainer = Trainer(
        collector=Collector(env, actor, frames_per_batch=20, total_frames=40),
        total_frames=40,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        progress_bar=False,
        **options,
    )
    ReplayBufferTrainer(buffer, batch_size=8, flatten_tensordicts=True).register(trainer)
    return trainer, buffer


@pytest.mark.parametrize("backend", ["Checkpoint", "torch", "memmap"])
def test_a_trainer_fills_reprioritizes_saves_and_resumes_it(make, backend, tmp_path, monkeypatch):
    def options():
        return {"checkpoint": Checkpoint()} if backend == "Checkpoint" else {}

    if backend != "Checkpoint":
        monkeypatch.setenv("CKPT_BACKEND", backend)
    trainer, buffer = hooked_trainer(make, save_trainer_file=tmp_path / "run", **options())
    trainer.train()
    assert len(set(buffer.shared[:].probabilities)) > 5
    later, resumed = hooked_trainer(make, **options())
    later.load_from_file(tmp_path / "run")
    assert_same_rows(resumed[:], buffer[:])
    assert_odds(resumed, buffer.shared[:].probabilities)
    assert resumed.write_count == 40


def test_the_sac_trainer_learns_from_it_while_processes_collect(make):
    _, actor, loss = sac()
    buffer = make(example_of(pendulum, actor), alpha=0.6, batch_size=16)
    collector = MultiAsyncCollector(
        [pendulum] * 2, actor, frames_per_batch=20, init_random_frames=40, replay_buffer=buffer
    )
    trainer = SACTrainer(
        collector=collector,
        total_frames=1000,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        replay_buffer=buffer,
        target_net_updater=SoftUpdate(loss, tau=0.01),
        async_collection=True,
        log_rewards=False,
        progress_bar=False,
    )
    try:
        trainer.train()
    finally:
        collector.shutdown()
    assert buffer.shared.stats()["updated"] >= 16 and buffer.write_count >= 1000
    assert_whole_steps(buffer[:])


# Checkpoints


def through_a_state_dict(source, target, path):
    torch.save(source.state_dict(), path)
    target.load_state_dict(torch.load(path, weights_only=True))


def through_a_directory(source, target, path):
    source.dumps(path)
    target.loads(path)


@pytest.mark.parametrize("count", [0, 6])
@pytest.mark.parametrize("copy", [through_a_state_dict, through_a_directory])
def test_loading_replaces_rows_priorities_and_write_count(make, copy, count, tmp_path):
    data = numbered(count, half=torch.randn(count).bfloat16())
    source, target = make(data, 4, alpha=1), make(data, 4, alpha=1)
    source.extend(data.clone().set("td_error", data["x"] + 1.0))
    target.extend(numbered(3, half=torch.ones(3)))
    copy(source, target, tmp_path / "saved")
    assert_same_rows(target[:], data[-4:])
    assert_odds(target, data["x"][-4:] + 1)
    assert target.write_count == pickle.loads(pickle.dumps(target)).write_count == count


def test_a_checkpoint_that_cannot_be_loaded_costs_no_rows(make, tmp_path):
    buffer, theirs = make(numbered(1), alpha=1), peer()
    buffer.extend(numbered(900))
    theirs.extend(numbered(3))
    theirs.dumps(tmp_path)
    good = buffer.state_dict()
    flipped = good["rows"].clone()
    flipped[flipped.numpy().tobytes().index((np.arange(5, 9) / 2).astype("f4").tobytes())] ^= 1
    for state, error, words in [
        (good | {"version": 2}, FormatError, "newer shmreplay"),
        (good | {"write_count": None}, FormatError, "damaged"),
        (good | {"rows": None}, FormatError, "damaged"),
        (good | {"rows": flipped}, FormatError, "checksum"),
        (make(numbered(1, z=[1])).state_dict(), ValueError, "'z'"),
        (theirs.state_dict(), FormatError, "TorchRL's"),
    ]:
        with pytest.raises(error, match=words):
            buffer.load_state_dict(state)
    with pytest.raises(FormatError, match="TorchRL's"):
        buffer.loads(tmp_path)
    assert_same_rows(buffer[:], numbered(900))
    buffer.extend(theirs[:])  # as that error advises
    assert buffer.write_count == 903


def test_a_rollout_that_it_saved_loads_as_its_episodes(tmp_path):
    env = GymEnv("CartPole-v1", categorical_action_encoding=True, max_episode_steps=15)
    env.set_seed(0)
    torch.manual_seed(0)
    env.rollout(200, break_when_any_done=False).to_h5(tmp_path / "d.h5").close()
    theirs = TensorDict.from_h5(tmp_path / "d.h5").to_tensordict()
    with pytest.warns(UserWarning, match="under 'next/'"):
        buffer = TrajectoryBuffer.load(tmp_path / "d.h5")
    with buffer:
        episodes = list(buffer.episodes(device="cpu"))
    done, after = theirs["next", "done"][:, 0], theirs["next"]
    assert after["terminated"].any() and after["truncated"].any()
    assert len(episodes) == done[:-1].sum() + 1
    for ours, expected in [
        ([e["obs"][:-1] for e in episodes], theirs["observation"]),
        ([e["obs"][1:] for e in episodes], after["observation"]),
        ([e["action"] for e in episodes], theirs["action"]),
        *(([e[key] for e in episodes], after[key][:, 0]) for key in ("reward", "terminated")),
    ]:
        assert torch.cat(ours).equal(expected)


def test_balanced_episodes_have_the_odds_of_the_sampler_that_td_mpc2_uses(closing):
    """There an episode of T steps is T + 1 rows, and so is a slice."""
    horizon, draws, lengths = 3, 40_000, [2, 3, 5, 40, 200]
    sampler = SliceSampler(
        num_slices=draws, end_key=None, traj_key="episode", truncated_key=None, strict_length=True
    )
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(1000), sampler=sampler)
    ours = closing(TrajectoryBuffer.create(Field((), "int64"), Field(), 1000, seed=0))
    for episode, steps in enumerate(lengths):
        obs = torch.arange(steps + 1) + len(theirs)
        theirs.extend(TensorDict({"obs": obs, "episode": 0 * obs + episode}, [steps + 1]))
        ours.add_episode(obs, np.zeros(steps), np.zeros(steps), terminated=False)
    torch.manual_seed(0)
    slices = theirs.sample(draws * (horizon + 1))["obs"].view(draws, -1).numpy()
    batch = ours.select(balance="episode").sample(draws, length=horizon, joined=True)
    np.testing.assert_array_equal(np.unique(batch["obs"], axis=0), np.unique(slices, axis=0))
    odds = np.zeros(len(theirs))
    odds[batch["obs"][:, 0]] = batch.probabilities
    assert odds.sum() == pytest.approx(1)
    assert_distributed(slices[:, 0], odds)
    assert_distributed(batch["obs"][:, 0], odds)
