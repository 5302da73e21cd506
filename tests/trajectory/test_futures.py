"""`future=` over a long life: the learner's lists of episodes are extended, moved and forgotten."""

import threading

import numpy as np
import pytest
from support import PATIENCE

from shmreplay import EmptyError, Field, TrajectoryBuffer


@pytest.mark.parametrize("ending", [0.3, 0.02, 0])
def test_gaps_stay_right_over_many_laps(ending):
    """An observation is its lane's episode and step."""
    lanes, rng, number = 5, np.random.default_rng(0), Field(2, "int64")
    with TrajectoryBuffer.create(number, Field((), "int64"), 300, seed=0) as buffer:
        writer, obs = (
            buffer.vector_writer(lanes, autoreset_mode="Disabled"),
            np.zeros((lanes, 2), int),
        )
        writer.reset(obs)
        lengths = {}
        for step in range(1500):
            obs[:, 1] += 1
            ended = rng.random(lanes) < ending
            writer.step(range(lanes), obs, np.zeros(lanes), ended, np.zeros(lanes))
            lengths |= {(lane, episode): t for lane, (episode, t) in enumerate(obs.tolist())}
            obs[ended] = np.c_[obs[ended, 0] + 1, np.zeros(ended.sum())]
            writer.reset(obs, ended)
            if step == 700:
                buffer.clear()
            batch = buffer.sample(
                16, future="final" if ending and step % 2 else 1 - 1e-9, partial=True
            )
            assert (batch["future_obs"] == batch["obs"] + batch["gap"][:, None] * [0, 1]).all()
            stored = [lengths[key] for key in zip(batch["action"], batch["obs"][:, 0], strict=True)]
            reached = batch["future_obs"][:, 1] == stored
            assert (
                reached.all()
                if ending and step % 2
                else (batch["future_obs"][:, 1] <= stored).all()
            )
        newest = buffer.sample(5000, future=1 - 1e-9)["future_obs"][:, 1].max()
        assert ending or newest == 1500


def test_threads_share_a_handle():
    with TrajectoryBuffer.create(Field(2000), Field(), 500) as buffer:
        for length in range(5, 30):
            obs = np.arange(length + 1)[:, None].repeat(2000, 1)
            buffer.add_episode(obs, np.full(length, length), np.zeros(length), terminated=True)
        results = []

        def learn():
            for _ in range(100):
                batch = buffer.sample(64, future="final")
                results.append((batch["future_obs"] == batch["action"][:, None]).all())

        threads = [threading.Thread(target=learn) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(PATIENCE)
    assert results == [True] * 300


def test_an_open_episode_has_no_uniform_future_until_its_writer_goes():
    with TrajectoryBuffer.create(Field(), Field(), 9) as buffer:
        with buffer.writer() as writer:
            writer.reset(0)
            writer.step(0, 1, 0, False, False)
            assert buffer.sample(1, future=0.5)["gap"] == 1
            with pytest.raises(EmptyError, match="episode that has ended"):
                buffer.sample(1, future="uniform")
        assert buffer.sample(1, future="uniform")["future_obs"] == 1


@pytest.mark.parametrize(
    ("future", "error"),
    [("next", ValueError), (0, ValueError), (1, ValueError), (True, TypeError), ([0.5], TypeError)],
)
def test_a_bad_future_is_named(future, error):
    with (
        TrajectoryBuffer.create(Field(), Field(), 9) as buffer,
        pytest.raises(error, match="future"),
    ):
        buffer.sample(1, future=future)
