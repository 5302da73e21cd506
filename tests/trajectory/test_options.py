"""Vector rewards, stacks for some entries, writers from a count, and rewriting steps."""

import numpy as np
import pytest
from support import assert_same, eventually

from shmreplay import EmptyError, Field, TrajectoryBuffer, read_log

OBSERVATION = {"pixels": Field((3, 2)), "sound": {"left": Field(2)}, "speed": Field(3)}
OPTIONS = {"reward": Field(2), "frame_stack": {"sound": 2, "pixels": 3}}
CONFIG = """
capacity: 50
observation: {pixels: {shape: [3, 2]}, sound: {left: {shape: 2}}, speed: {shape: 3}}
action: float32
reward: [2]
frame_stack: {pixels: 3, sound: 2, speed: 1}
load: a.h5
"""


def obs_at(t):
    t = np.asarray(t)[..., None]
    pixels = (t + np.arange(-2, 1))[..., None] * [1, -1]
    return {
        "pixels": pixels,
        "sound": {"left": 10 * (t + np.arange(-1, 1))},
        "speed": t * [1, 2, 3],
    }


def assert_steps(batch, ahead=1):
    t = np.asarray(batch["action"])
    assert_same(batch["obs"], obs_at(t))
    assert_same(batch["next_obs"], obs_at(t + ahead))


def play(buffer):
    """Two lanes of episodes of 5 steps, whose action is the time."""
    with buffer.vector_writer(2, autoreset_mode="SameStep") as writer:
        writer.reset(obs_at([0, 0]))
        for t in [*range(5)] * 2:
            ended, info = [t == 4] * 2, {"final_obs": [obs_at(5)] * 2}
            writer.step([t, t], obs_at([(t + 1) % 5] * 2), [[1, t]] * 2, ended, [0, 0], info)


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_each_entry_keeps_its_own_stack_and_each_reward_its_own_sum(compress):
    observation = OBSERVATION | {"pixels": Field((3, 2), compress=compress, ratio=compress and 1)}
    with TrajectoryBuffer.create(observation, Field(), 50, **OPTIONS) as buffer:
        play(buffer)
        batch = buffer.sample(200, n_step=2, gamma=0.5, future="uniform")
        t = batch["action"]
        assert_steps(batch, np.where(t < 4, 2, 1))
        assert_same(batch["future_obs"], obs_at(t + batch["gap"]))
        assert_same(batch["reward"], np.c_[1 + 0.5 * (t < 4), t + 0.5 * (t + 1) * (t < 4)])
        assert_steps(buffer.sample_sequences(20, 6, burn_in=1, same_episode=False))
        for episode in buffer.episodes():
            assert_same(episode["obs"], obs_at(range(6)))
        buffer.add_episode(episode["obs"], episode["action"], episode["reward"], terminated=True)
        with pytest.raises(ValueError, match="'obs.sound.left': expected a stack of 2"):
            buffer.add_episode(
                obs_at(range(2)) | {"sound": obs_at([0, 5])["sound"]},
                [0],
                [[0, 0]],
                terminated=True,
            )


def test_the_options_survive_checkpoints_logs_files_and_the_config(tmp_path):
    with TrajectoryBuffer.create(
        OBSERVATION, Field(), 50, path=tmp_path / "ring", **OPTIONS
    ) as buffer:
        with buffer.record(tmp_path / "a.log"):
            play(buffer)
        buffer.save(tmp_path / "a.h5")
        expected = tuple(buffer.episodes())
    (tmp_path / "buffer.yaml").write_text(CONFIG)
    for reopen in (
        lambda: TrajectoryBuffer.load(tmp_path / "a.h5"),
        lambda: TrajectoryBuffer.load(tmp_path / "a.log"),
        lambda: TrajectoryBuffer.open(tmp_path / "ring"),
        lambda: TrajectoryBuffer.create(
            OBSERVATION, Field(), 50, path=tmp_path / "ring", exist_ok=True, **OPTIONS
        ),
        lambda: TrajectoryBuffer.from_config(tmp_path / "buffer.yaml"),
    ):
        with reopen() as again:
            assert_same(tuple(again.episodes()), expected)
            assert_steps(again.sample_sequences(20, 7, same_episode=False))
    (steps,) = read_log(tmp_path / "a.log", 99)
    assert_steps(steps)
    assert steps["reward"].shape == (20, 2) and len(expected) == 4
    with (
        TrajectoryBuffer.create(
            OBSERVATION, Field(), 9, reward=Field(2), frame_stack={"pixels": 3}
        ) as other,
        pytest.raises(ValueError, match="frame_stack.*'obs.sound.left'"),
    ):
        other.restore(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frame_stack": {"pixel": 3}}, ValueError, "did you mean 'pixels'"),
        ({"frame_stack": {"pixels": 4}}, ValueError, "first axis"),
        ({"frame_stack": {"pixels": 0}}, ValueError, "frame_stack"),
        ({"frame_stack": {"pixels": 3}, "observation": Field(3)}, ValueError, "no dict"),
        ({"reward": 3}, TypeError, "reward: expected a Field"),
        ({"reward": Field(3, "int8")}, ValueError, "float32"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        TrajectoryBuffer.create(
            **{"observation": OBSERVATION, "action": Field(), "capacity": 9} | options
        )


def test_a_count_of_environments_needs_a_mode():
    with TrajectoryBuffer.create(Field(), Field(), 9) as buffer:
        with pytest.raises(TypeError, match="needs autoreset_mode"):
            buffer.vector_writer(8)
        with pytest.raises(ValueError, match="num_envs"):
            buffer.vector_writer(0, autoreset_mode="NextStep")


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("compress", [None, "lz4"])
def test_latents_are_written_back_through_step_ids(compress, device):
    extras = {"latent": Field(64, compress=compress, ratio=compress and 1)}
    with TrajectoryBuffer.create(Field(), Field(), 12, extras=extras, seed=0) as buffer:
        for _ in range(2):
            buffer.add_episode(
                range(6), range(5), range(5), terminated=True, latent=np.zeros((5, 64))
            )
        for _ in range(50):
            batch = buffer.sample_sequences(4, 3, burn_in=1, pad=True, device=device)
            latent = batch["latent"] * 0 + batch["obs"][..., None] + 1
            assert buffer.update(batch.step_ids, latent=latent) == batch["mask"].sum()
        for episode in buffer.episodes():
            assert (episode["latent"] == np.arange(1, 6)[:, None]).all()
        assert len(buffer) == 10
        buffer.check()


def test_get_waits_for_a_step_that_another_process_is_rewriting(start, closing):
    buffer = closing(TrajectoryBuffer.create(Field(), Field(20_000), 9))
    ids = buffer.add_episode(range(5), np.zeros((4, 20_000)), range(4), terminated=True)

    def rewrite():
        for value in range(10**9):
            buffer.update(ids, action=np.full((4, 20_000), value, np.float32))

    everything = buffer.select()
    start(rewrite)
    eventually(lambda: buffer.get(ids[:1])["action"].any())
    for _ in range(500):
        actions = buffer.get(ids[:1], length=4)["action"]
        assert (actions == actions[..., :1]).all()
        assert buffer.sample(1, length=4).size == everything.sample(1, length=4).size == 1


def test_what_cannot_be_combined_or_rewritten_is_refused():
    with TrajectoryBuffer.create(Field(), Field(), 9) as buffer:
        ids = buffer.add_episode([0, 1], [2], [3], terminated=True)
        for call, message in [
            (lambda: buffer.update(ids, obs=[1], reward=[0]), "cannot change 'obs'"),
            (lambda: buffer.update(ids, terminated=[0]), "cannot change 'terminated'"),
            (lambda: buffer.get(ids, length=1, n_step=2), "n_step"),
            (lambda: buffer.get(ids, burn_in=1), "needs length="),
            (lambda: buffer.sample_sequences(1, 1, pad=True, same_episode=False), "no pad"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        with pytest.raises(EmptyError, match="2 stored steps of one writer"):
            buffer.sample_sequences(1, 2, same_episode=False)
        assert buffer.get(ids)["reward"] == 3
