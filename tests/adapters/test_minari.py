"""Datasets that Minari itself writes and reads back."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import assert_same, python, with_tmpfs

from shmreplay import EmptyError, Field, ReplayBuffer, TrajectoryBuffer
from shmreplay._values.nesting import map_tree

pytestmark = pytest.mark.filterwarnings("ignore:.*(set to None|env_spec is None)")


@pytest.fixture
def minari(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    import minari

    return minari


@pytest.fixture
def ours(minari):
    import shmreplay.minari

    return shmreplay.minari


def recorded(minari, space, black=False):
    """Twelve episodes with an info, of which every third is truncated."""
    episodes, action_space = [], spaces.Discrete(4)
    for i in range(12):
        steps, last = 2 + i % 4, np.arange(2 + i % 4) == 1 + i % 4
        (batched := gym.vector.utils.batch_space(space, steps + 1)).seed(i)
        episodes.append(
            minari.data_collector.EpisodeBuffer(
                observations=0 * batched.sample() if black else batched.sample(),
                actions=np.arange(steps) % 4,
                rewards=np.arange(steps) / 4 + i,
                terminations=last & bool(i % 3),
                truncations=last & (not i % 3),
                infos={"t": np.arange(steps + 1)},
            )
        )
    return minari.create_dataset_from_buffers(
        "test/in-v0", episodes, observation_space=space, action_space=action_space
    )


def as_ours(episode):
    arrays = {"obs": episode.observations, "action": episode.actions}
    arrays |= {"reward": episode.rewards.astype(np.float32), "terminated": episode.terminations}
    arrays |= {"truncated": episode.truncations}
    return arrays | (
        {"infos": {k: a[1:] for k, a in episode.infos.items()}} if episode.infos else {}
    )


def assert_holds(buffer, dataset):
    assert len(buffer) == dataset.total_steps
    for found, expected in zip(buffer.episodes(), dataset, strict=True):
        assert_same(found, as_ours(expected))


NESTED = spaces.Dict(
    pair=spaces.Tuple((spaces.Discrete(5), spaces.MultiBinary(2))), x=spaces.Box(-1, 1, (2,))
)
IMAGE = spaces.Box(0, 255, (32, 32, 3), np.uint8)


@pytest.mark.parametrize("space", [NESTED, IMAGE], ids=["nested", "JPEG"])
def test_a_dataset_survives_a_round_trip(space, minari, ours):
    dataset = recorded(minari, space)
    with pytest.warns(UserWarning, match="reset's row of 'infos/t'"):
        buffer = ours.load("test/in-v0", alpha=0.6)
    with buffer:
        assert_holds(buffer, dataset)
        ours.save(buffer, "test/out-v0", algorithm_name="random")
    again = minari.load_dataset("test/out-v0")
    assert again.storage.metadata["algorithm_name"] == "random"
    for found, expected in zip(again, dataset, strict=True):
        assert_same(as_ours(found), as_ours(expected))
        assert_same(found.infos, expected.infos)
    assert again.observation_space.contains(map_tree(np.asarray, space.sample()))


@pytest.mark.filterwarnings("ignore:(?s).*reset's row")
def test_minaris_file_loads_without_minari_and_keeps_its_jpegs(minari, tmp_path):
    dataset = recorded(minari, NESTED)
    for path in dataset.storage.data_path, dataset.storage.data_path / "main_data.hdf5":
        with TrajectoryBuffer.load(path) as buffer:
            assert_holds(buffer, dataset)
    minari.delete_dataset("test/in-v0")
    for black in False, True:  # which makes them all compress to one size
        dataset = recorded(minari, IMAGE, black)
        with pytest.warns(match="read as RGB"):
            buffer = TrajectoryBuffer.load(dataset.storage.data_path)
        with buffer:
            assert buffer.fields["obs"].compress == "jpeg"
            assert_holds(buffer, dataset)
        minari.delete_dataset("test/in-v0")


def test_a_filtered_dataset_and_keys_choose_what_is_read(minari, ours):
    chosen = recorded(minari, NESTED).filter_episodes(lambda episode: episode.id % 5 == 1)
    keys = {"obs": "observations/x", "action": "actions", "reward": "rewards"}
    with ours.load(chosen, keys=keys | {"terminated": "terminations"}) as buffer:
        assert_same(
            tuple(e["obs"] for e in buffer.episodes()), tuple(e.observations["x"] for e in chosen)
        )


def test_saving_says_what_it_left_out_and_leaves_nothing_if_it_fails(minari, ours):
    with TrajectoryBuffer.create(Field(4), Field((), "int64"), 99, extras={"q": Field()}) as buffer:
        (writer := buffer.writer()).reset(np.zeros(4))
        writer.step(0, np.ones(4), 1, False, False, q=0)
        with pytest.raises(EmptyError, match="no finished episode"):
            ours.save(buffer, "out-v0")
        buffer.add_episode(np.ones((3, 4)), [0, 1], [1, 1], terminated=True, q=[5, 6])
        with pytest.raises(ValueError, match=r"obs: the buffer has \(4,\), and the space has \(6"):
            ours.save(buffer, "out-v0", env="Acrobot-v1")
        with pytest.raises(ValueError, match="Malformed"):
            ours.save(buffer, "../out-v0")
        with pytest.warns(UserWarning, match="left out 1 steps"):
            dataset = ours.save(buffer, "out-v0", env="CartPole-v1")
        with pytest.raises(FileExistsError):
            ours.save(buffer, "out-v0")
    assert dataset.action_space == spaces.Discrete(2) and dataset[0].infos["q"].tolist() == [
        0,
        5,
        6,
    ]
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    with ReplayBuffer.create({"x": Field()}, 1) as rows, pytest.raises(TypeError, match="Traj"):
        ours.save(rows, "rows-v0")
    with pytest.raises(FileNotFoundError):
        ours.load("absent-v0")


@pytest.mark.slow
def test_a_dataset_from_minaris_collector_loads_with_both_kinds_of_ending(tmp_path, minari, ours):
    """In a process apart, since the collector starts JAX's threads."""
    code = """
        import gymnasium as gym, minari
        env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=15))
        env.action_space.seed(0)
        for seed in range(11):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
        env.create_dataset("cartpole-v0")
    """
    python(code)
    with ours.load("cartpole-v0") as buffer:
        assert_holds(buffer, minari.load_dataset("cartpole-v0"))
        assert {bool(e["terminated"][-1]) for e in buffer.episodes()} == {True, False}


@pytest.mark.parametrize("key", ["camera/top", "/joint_states", "."])
def test_a_key_that_would_be_a_path_is_refused(key, ours, minari):
    with TrajectoryBuffer.create({key: Field()}, Field(), 9) as buffer:
        buffer.add_episode({key: [0, 1]}, [0], [0], terminated=True)
        with pytest.raises(ValueError, match="for a path"):
            ours.save(buffer, "demo/run-v0")
    assert not minari.list_local_datasets()


def test_text_goes_there_and_back_and_other_lengths_are_refused(ours):
    text, said = Field((), str), ["", "geh", "über"]
    with TrajectoryBuffer.create({"goal": text}, text, 8, extras={"note": text}) as buffer:
        buffer.add_episode({"goal": said}, said[1:], [1, 2], terminated=True, note=said[:2])
        ours.save(buffer, "texts-v0")
    with pytest.warns(UserWarning, match="reset's row"), ours.load("texts-v0") as again:
        (episode,) = again.episodes()
    found = episode["obs"]["goal"], episode["action"], episode["infos"]["note"]
    assert_same(found, (said, said[1:], [b"", b"geh"]))  # Minari reads infos as bytes
    with (
        TrajectoryBuffer.create(Field((None,)), text, 8) as buffer,
        pytest.raises(TypeError, match="'obs': Minari takes fixed shapes"),
    ):
        ours.save(buffer, "lengths-v0")


def test_a_full_disk_is_an_error_and_leaves_no_dataset(tmp_path):
    code = """
        import os, sys, numpy as np, shmreplay.minari
        os.environ["MINARI_DATASETS_PATH"] = sys.argv[1]
        buffer = shmreplay.TrajectoryBuffer.create(shmreplay.Field(99_999), shmreplay.Field(), 99)
        for _ in range(30):
            buffer.add_episode(np.ones((2, 99_999)), [0], [0], terminated=True)
        try:
            shmreplay.minari.save(buffer, "large-v0")
        except OSError as error:
            print(error, os.listdir(sys.argv[1]))
    """
    output = python(code, tmp_path, before=with_tmpfs(tmp_path, "10m")).stdout
    assert "the next episode" in output and output.endswith("[]\n")
