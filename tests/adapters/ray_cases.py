"""Run by test_ray.py. The last test takes a node away."""

import os
import resource
import signal

from shmreplay import Hindsight

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import crossing
import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import (
    ANY_LENGTH,
    NUMBER,
    PATIENCE,
    assert_distributed,
    assert_of_any_length,
    blocked,
    eventually,
    numbers,
    of_any_length,
    path_of,
    python,
)

from shmreplay import ClosedError, EmptyError, Field
from shmreplay.ray import ShardedBuffer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def cluster():
    node = {
        "num_cpus": 1,
        "object_store_memory": 10**8,
        "node_ip_address": "127.0.0.1",
        "plasma_directory": "/tmp",
    }
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    ray.init(cluster.address, _node_ip_address="127.0.0.1")  # now, or it may join the other node
    cluster.add_node(**node)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def on(node, function, *arguments):
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.get(
        ray.remote(function).options(scheduling_strategy=strategy).remote(*arguments),
        timeout=PATIENCE,
    )


def filled(**options):
    """Rows 0 to 9 on this node and 10 to 39 on the other, each with priority x + 1."""
    buffer = ShardedBuffer.create(NUMBER, 100, seed=0, **options)
    for node, xs in zip(buffer._nodes, (np.arange(10), np.arange(10, 40)), strict=True):
        on(
            node,
            lambda b, xs: b.local().extend(xs, priority=xs + 1 if options else None),
            buffer,
            xs,
        )
    return buffer


def test_shards_wait_for_their_first_sequences_and_take_a_batch_for_its_ids(cluster):
    with ShardedBuffer.create_trajectories(Field(), Field(), 100, alpha=1) as buffer:
        with pytest.raises(EmptyError, match="waited 0.05 s"):
            buffer.sample_sequences(4, 3, timeout=0.05)
        first = blocked(next, loader := buffer.loader(4, length=3))
        buffer.local().add_episode(np.arange(4), [0] * 3, [1] * 3, terminated=True)
        assert first.result(PATIENCE)["obs"].tolist() == [[0, 1, 2]] * 4
        loader.close()
        buffer.update_priorities(buffer.sample_sequences(4, 3), [9] * 4)
        assert buffer.stats()["updated"] == 4 and "2 shards" in repr(buffer)


def test_a_seed_repeats_the_draws_of_every_shard(cluster):
    def drawn(seed):
        with ShardedBuffer.create(NUMBER, 1000, seed=seed) as sharded:
            for number in range(2):
                with type(sharded.local()).attach(f"{sharded._name}.{number}") as shard:
                    shard.extend(np.arange(1000))
            return sharded.sample(200).ids

    first = drawn(1)
    assert first.tolist() == drawn(1).tolist() != drawn(2).tolist()
    assert len(set(first // 2)) > 160  # so the two shards did not draw alike


@pytest.mark.parametrize("has_rows", [True, False], ids=["rows", "episodes"])
def test_each_call_and_destination_gives_the_models_windows(cluster, has_rows):
    if has_rows:
        sharded = ShardedBuffer.create({"x": crossing.NUMBER}, **crossing.OPTIONS)
    else:
        options = crossing.OPTIONS | {"extras": crossing.EXTRAS}
        sharded = ShardedBuffer.create_trajectories(*crossing.STEP, **options)
    fill = crossing.fill_with_rows if has_rows else crossing.fill_with_steps
    with sharded:
        kind, models = type(sharded.local()), []
        for number in range(2):  # both nodes are on this machine
            with kind.attach(f"{sharded._name}.{number}") as shard:
                models.append(fill(shard, number))
        for window in crossing.WINDOWS:
            if (window == "rows") == has_rows:
                crossing.cross(crossing.SHARDS, crossing.Subject(sharded, models), window)


def test_a_plain_handle_works_in_tasks_and_actors(cluster):
    class Collector:
        def __init__(self, buffer):
            self.buffer = buffer

        def add(self, x):
            return self.buffer.add(x)

    with numbers(8) as buffer:
        on(ray.get_runtime_context().get_node_id(), lambda b: b.add(1), buffer)
        actor = ray.remote(Collector).remote(buffer)
        ray.get(actor.add.remote(2), timeout=PATIENCE)
        assert buffer[:]["x"].tolist() == [1, 2]
        buffer.unlink()


def test_the_distribution_and_weights_are_those_of_one_buffer(cluster):
    with filled(alpha=1, eps=0) as buffer:
        masses = np.arange(1.0, 41)
        for _ in range(2):
            batch = buffer.sample(30_000, beta=0.5)
            assert_distributed(batch["x"], masses)
            assert_distributed(
                np.concatenate([buffer.sample(8)["x"] for _ in range(300)]) // 10,
                masses.reshape(4, 10).sum(1),
            )
            shares = masses[batch["x"]] / masses.sum()
            np.testing.assert_allclose(batch.probabilities, shares, rtol=1e-5)
            np.testing.assert_allclose(batch.weights, (shares.min() / shares) ** 0.5, rtol=1e-5)
            masses = np.where(masses <= 10, 100, 2.0)
            buffer.update_priorities(batch.ids, masses[batch["x"]])
        remote = on(buffer._nodes[1], lambda b: dict(next(b.loader(5000))), buffer)
        assert_distributed(remote["x"], np.where(np.arange(40) < 10, 2, 100))


def test_uniform_shards_are_weighed_by_size_and_survive_save_and_load(cluster, tmp_path):
    with filled() as buffer:
        buffer.save(tmp_path / "saved")
        buffer.shutdown()
        with pytest.raises(ClosedError):
            buffer.wait_for(99)
    with ShardedBuffer.load(tmp_path / "saved") as loaded:
        assert_distributed(loaded.sample(20_000)["x"], np.ones(40))
    (tmp_path / "saved" / "shard-0000.h5").unlink()
    with ShardedBuffer.load(tmp_path / "saved") as loaded:
        assert (len(loaded), loaded.stats()["shards"]) == (30, 2)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_save_that_fails_on_one_node_leaves_the_folder_as_it_was(cluster, tmp_path, failing):
    def limit_files(actor, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def contents():
        return {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    with filled() as buffer:
        buffer.save(tmp_path)
        before, actor = contents(), buffer._actors[failing]
        buffer.local().add(99)
        ray.get(actor.__ray_call__.remote(limit_files, 100), timeout=PATIENCE)
        with pytest.raises(OSError, match="File too large"):
            buffer.save(tmp_path)
        assert contents() == before


def test_a_folder_of_more_files_than_nodes_loads_once_and_ages_like_any_rows(cluster, tmp_path):
    for shard in range(5):
        with numbers(4) as one:
            one.extend(range(4 * shard, 4 * shard + 4))
            one.save(tmp_path / f"shard-{shard:04}.h5")
    for _ in range(2):
        with ShardedBuffer.load(tmp_path) as loaded:
            assert (len(loaded), loaded.stats()["shards"]) == (20, 2)
            loaded.save(tmp_path)
            assert sorted(os.listdir(tmp_path)) == ["shard-0000.h5", "shard-0001.h5"]
            for node in loaded._nodes:
                on(node, lambda buffer: buffer.local().extend([-1] * 12), loaded)
            assert (loaded.sample(500)["x"] == -1).all()


def test_trajectories_and_errors_cross_nodes(cluster):
    with pytest.raises(ValueError, match="capacity"):
        ShardedBuffer.create(NUMBER, 0)
    with ShardedBuffer.create_trajectories(Field(), Field(), 50) as buffer:
        with pytest.raises(EmptyError):
            buffer.sample(1)
        on(
            buffer._nodes[1],
            lambda b: b.local().add_episode(range(5), range(4), [1] * 4, terminated=True),
            buffer,
        )
        buffer.wait_for(4, PATIENCE)
        batch = buffer.sample(50, n_step=9, gamma=1, device="cpu")
        assert (batch["reward"] == 4 - batch["obs"]).all()
        assert buffer.sample(5, length=4)["obs"].tolist() == [[0, 1, 2, 3]] * 5


def test_shards_are_weighed_by_the_steps_that_can_be_drawn(cluster):
    def fill(buffer, value, lengths):
        for length in lengths:
            steps = np.full(length, value)
            buffer.local().add_episode(np.full(length + 1, value), steps, steps, terminated=True)

    with ShardedBuffer.create_trajectories(Field(), Field(), 999, seed=0) as buffer:
        on(buffer._nodes[0], fill, buffer, 0, [29])  # each has 20 sequences of 10 steps
        on(buffer._nodes[1], fill, buffer, 1, [29] + [9] * 10)
        batches = [buffer.sample(200, length=10) for _ in range(40)]
    assert np.mean([batch["action"][:, 0] for batch in batches]) == pytest.approx(0.5, abs=0.04)
    np.testing.assert_allclose(batches[0].weights, 1, rtol=1e-5)


def test_batches_fields_and_hindsight_cross_nodes(cluster):
    def fill(buffer):
        obs = {"achieved_goal": range(5), "desired_goal": [9] * 5}
        buffer.local().add_episode(obs, range(4), np.ones((4, 2)), terminated=True)

    goals = {"achieved_goal": Field(), "desired_goal": Field()}
    with ShardedBuffer.create_trajectories(goals, Field(), 9, reward=Field(2), alpha=1) as buffer:
        for node in buffer._nodes:
            on(node, fill, buffer)
        hindsight = Hindsight(
            lambda a, b, _: np.c_[a, b], share=1, future="final", terminated="stored"
        )
        batch = buffer.sample(40, batches=3, hindsight=hindsight, fields=["reward", "action"])
        assert (batch["reward"][..., 0] == batch["action"] + 1).all() and batch.ids.shape == (3, 40)
        assert (batch["reward"][..., 1] == 4).all() and set((batch.ids % 2).flat) == {0, 1}
        buffer.update_priorities(batch.ids, batch["action"] + 1)
        batch = buffer.sample(40, length=2, pad=True)
        assert (batch.step_ids[:, 0] == batch.ids).all() and (
            (batch.step_ids < 0) != batch["mask"]
        ).all()
        with pytest.raises(ValueError, match="newest"):
            buffer.sample(1, newest=1)


def test_values_of_any_length_cross_nodes_and_survive_save_and_load(cluster, tmp_path):
    def write(buffer, first):
        buffer.local().extend(**of_any_length(range(first, first + 20)))

    with ShardedBuffer.create(ANY_LENGTH, 30) as buffer:
        for i, node in enumerate(buffer._nodes):
            on(node, write, buffer, 20 * i)
        assert_of_any_length(batch := buffer.sample(100, device="cpu"))
        assert batch["x"].min() < 20 <= batch["x"].max()
        buffer.save(tmp_path / "shards")
    with ShardedBuffer.load(tmp_path / "shards") as loaded:
        assert_of_any_length(loaded.sample(100))


def test_a_wait_ends_when_the_shards_are_as_full_as_they_can_get(cluster):
    def fill(buffer):
        for _ in range(3):
            buffer.local().add_episode(range(5), range(4), [1] * 4, terminated=True)

    with ShardedBuffer.create_trajectories(Field(), Field(), 10) as buffer:
        for node in buffer._nodes:
            on(node, fill, buffer)
        buffer.wait_for(20, PATIENCE)
        assert len(buffer) == 16
        with pytest.raises(ValueError, match="at most 20"):
            buffer.wait_for(21)


def test_a_killed_actor_is_restarted_with_its_rows(cluster):
    with filled() as buffer:
        os.kill(
            ray.get(buffer._actors[1].__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL
        )
        eventually(lambda: numbers(1).close() or len(buffer) == 40)  # each create sweeps
        assert buffer.lost == []


def test_a_killed_runs_shards_are_refused_joined_or_replaced(cluster, name):
    code = """
        import os, sys, shmreplay as s
        shard = s.ReplayBuffer.create({"x": s.Field((), "int64")}, 9, name=sys.argv[1])
        shard.extend(range(3)), os._exit(0)
    """
    python(code, f"{name}.0")
    with pytest.raises(FileExistsError, match="3 rows"):
        ShardedBuffer.create(NUMBER, 9, name=name)
    with pytest.raises(KeyError), ShardedBuffer.create(NUMBER, 9, name=name, exist_ok=True) as run:
        raise KeyError(rows := len(run))
    assert rows == 3 and path_of(f"{name}.0").exists()
    with ShardedBuffer.create(NUMBER, 9, name=name, overwrite=True) as run:
        assert len(run) == 0
        ShardedBuffer.create(NUMBER, 9, name=name, exist_ok=True).close()
        assert path_of(f"{name}.1").exists()


def test_unnamed_shards_that_lose_their_actors_go_at_the_next_create(cluster):
    with filled() as buffer:
        paths = [path_of(f"{buffer._name}.{number}") for number in range(2)]
        _, _, (shards, holders, *_), _ = buffer._end.detach()  # as if its driver were killed
        for actor in *shards, *holders:
            ray.kill(actor)
    eventually(lambda: numbers(1).close() or not any(path.exists() for path in paths))


def test_the_learner_carries_on_when_a_node_is_lost_and_says_so(cluster):
    with filled(alpha=1, name="doomed") as buffer:
        before = buffer.sample(100)
        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        with pytest.warns(RuntimeWarning) as caught:
            eventually(lambda: buffer.sample(8) and buffer.lost)
        assert "is lost" in str(caught[-1].message) and buffer.lost == [buffer._nodes[1]]
        buffer.update_priorities(before.ids, before["x"] + 1)
        assert_distributed(buffer.sample(10_000)["x"], range(1, 11))
    os.unlink("/dev/shm/shmreplay.doomed.1")  # a real node would have taken its memory along
