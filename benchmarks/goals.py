"""Future goals and hindsight relabelling."""

import time

import numpy as np

from shmreplay import Field, Hindsight, TrajectoryBuffer

from .measure import OURS, Row, race
from .workloads import VECTOR, vector_episodes

GOALS = {"observation": Field(11), "achieved_goal": Field(3), "desired_goal": Field(3)}


def _sb3_hindsight(capacity, length):
    """Filled by its own `add`, a thousand environments at a time."""
    from gymnasium.spaces import Box, Dict
    from stable_baselines3 import HerReplayBuffer

    class Rewards:
        @staticmethod
        def env_method(name, *arguments, indices):
            return [_goal_reward(*arguments)]

    spaces = Dict({key: Box(0, 1, field.shape) for key, field in GOALS.items()}), Box(0, 1, (6,))
    buffer = HerReplayBuffer(capacity, *spaces, Rewards, "cpu", n_envs=1000)
    obs = {key: np.ones((1000, *field.shape), np.float32) for key, field in GOALS.items()}
    for step in range(1, capacity // 1000 + 1):
        done = np.full(1000, step % length == 0)
        buffer.add(obs, obs, np.ones((1000, 6)), np.ones(1000), done, [{}] * 1000)
    return buffer


def _goal_reward(achieved, desired, infos):
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def goals():
    """Future goals, in batches of 256 from a million steps (µs a call)"""
    for length in 50, 1000:
        buffer = vector_episodes(VECTOR.capacity, length)
        start = time.perf_counter()
        buffer.sample(256, future="uniform")
        first = (time.perf_counter() - start) * 1e6
        calls = {OURS: "buffer.sample(256, future='uniform')", "sample": "buffer.sample(256)"}
        times = race(calls, buffer=buffer) | {"the first call": first}
        yield Row(f"future=, episodes of {length:,}", times).within("sample")

    buffer = TrajectoryBuffer.create(GOALS, Field(6), VECTOR.capacity)
    obs = {key: np.ones((51, *field.shape), np.float32) for key, field in GOALS.items()}
    for _ in range(VECTOR.capacity // 50):
        buffer.add_episode(obs, np.ones((50, 6)), np.ones(50), terminated=True)
    names = {"buffer": buffer, "hindsight": Hindsight(_goal_reward, terminated="stored")}
    names["sb3"] = _sb3_hindsight(VECTOR.capacity, 50)
    for kind, device in ("arrays", None), ("tensors", "cpu"):  # SB3 always gives tensors
        calls = {
            OURS: f"buffer.sample(256, hindsight=hindsight, device={device!r})",
            "SB3": "sb3.sample(256)",
        }
        yield Row(f"hindsight=, episodes of 50, as {kind}", race(calls, **names)).faster("SB3")
