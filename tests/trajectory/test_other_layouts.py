"""Stacks and last observations as other libraries lay them out: stored rightly, or refused."""

import numpy as np
import pytest
import torch
from support import assert_same

from shmreplay import Field, TrajectoryBuffer

STILL = [[0, 0, 0]] * 3


def write(buffer, episodes, vector):
    """Returns the ids of the steps."""
    writer = buffer.vector_writer(1, autoreset_mode="Disabled") if vector else buffer.writer()
    given, ids = (lambda value: [value]) if vector else (lambda value: value), []
    for first, *others in episodes:
        writer.reset(given(first))
        ids += [writer.step(*map(given, (0, obs, 0, False, False))) for obs in others]
    return np.ravel(ids)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    "episodes",
    [
        [[*STILL, [1, 0, 0]]],
        [STILL, [*STILL, [1, 0, 0]]],
        [[*STILL, [0, 0, 1], [0, 0, 2]]],
        [[[1, 2, 1], [2, 1, 2], [1, 2, 1], [3, 1, 2]]],
    ],
    ids=["newest first", "after an episode that stood still", "no stack", "after a flicker"],
)
def test_a_wrong_stack_is_refused_however_late_it_shows(episodes, vector):
    with TrajectoryBuffer.create(Field(3), Field(), 99, frame_stack=3) as buffer:
        with pytest.raises(ValueError, match="oldest first"):
            write(buffer, episodes, vector)
        assert len(buffer) == sum(len(episode) - 1 for episode in episodes) - 1


@pytest.mark.parametrize("vector", [False, True])
def test_a_right_one_that_starts_still_is_stored(vector):
    frames = [0, 0, 0, 0, 0, 1, 1, 2, np.nan, 3, 4, 4, 5]
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 3)
    with TrajectoryBuffer.create(Field(3), Field(), 99, frame_stack=3) as buffer:
        ids = write(buffer, [stacks, stacks], vector)
        assert_same(buffer.get(ids)["next_obs"], np.tile(stacks[1:], (2, 1)))


FINAL = {"a": np.array([[0, 0], [7, 8], [0, 0]]), "b": (np.array([0, 9, 0]), np.array([0, 6, 0]))}
ONE = {"a": [7, 8], "b": (9, 6)}


@pytest.mark.parametrize(
    "info",
    [
        {"final_obs": np.array([None, ONE, None])},
        {"final_observation": [None, ONE, None]},
        {"final_obs": FINAL | {"a": torch.tensor(FINAL["a"])}},
        [{}, {"terminal_observation": ONE}, {}],
    ],
    ids=["Gymnasium", "Gymnasium before 1.0", "Isaac Lab", "Stable-Baselines3"],
)
def test_the_last_observation_is_found_where_each_library_puts_it(info):
    fields = {"a": Field(2), "b": (Field(), Field())}
    obs, zeros = {"a": np.ones((3, 2)), "b": (np.ones(3), np.ones(3))}, np.zeros(3)
    with TrajectoryBuffer.create(fields, Field(), 99) as buffer:
        writer = buffer.vector_writer(3, autoreset_mode="SameStep")
        writer.reset(obs)
        with pytest.raises(ValueError, match="expected that for environment 1"):
            writer.step(zeros, obs, zeros, zeros, [0, 1, 0], {"other": 1})
        found = buffer.get(writer.step(zeros, obs, zeros, zeros, [0, 1, 0], info))["next_obs"]
    assert_same(found, {"a": [[1, 1], [7, 8], [1, 1]], "b": ([1, 9, 1], [1, 6, 1])})
