"""The rows that are measured, and full buffers of them from each library."""

from dataclasses import dataclass

import numpy as np

from shmreplay import Field, ReplayBuffer, TrajectoryBuffer


@dataclass(frozen=True)
class Workload:
    name: str
    fields: dict
    capacity: int

    def rows(self, n):
        rng = np.random.default_rng(0)
        return {
            key: rng.integers(0, 2, (n, *f.shape), np.uint8).astype(f.dtype)
            for key, f in self.fields.items()
        }

    def row(self):
        """As an environment gives it: arrays, and Python scalars."""
        return {
            key: rows[0] if rows.ndim > 1 else rows.item() for key, rows in self.rows(1).items()
        }

    def fill(self, extend, capacity=None):
        rows = self.rows(1000)
        for _ in range((capacity or self.capacity) // 1000):
            extend(**rows)

    def ours(self, capacity=None, **options):
        buffer = ReplayBuffer.create(self.fields, capacity or self.capacity, **options)
        self.fill(buffer.extend, capacity)
        return buffer

    def cpprb(self, kind="MPReplayBuffer", capacity=None, full=True):
        import cpprb

        columns = {key: {"shape": f.shape or 1, "dtype": f.dtype} for key, f in self.fields.items()}
        buffer = getattr(cpprb, kind)(capacity or self.capacity, columns)
        if full:
            self.fill(buffer.add, capacity)
        return buffer

    def numpy(self):
        buffer = NumpyBuffer(self.fields, self.capacity)
        self.fill(buffer.extend)
        return buffer


def transition(obs, action):
    return {
        "obs": obs,
        "action": action,
        "reward": Field(),
        "next_obs": obs,
        "done": Field((), "bool"),
    }


VECTOR = Workload("Vector", transition(Field(17), Field(6)), 1_000_000)
IMAGE = Workload("Image", transition(Field((4, 84, 84), "uint8"), Field((), "int64")), 20_000)
# Spelled out, as users write it: `**row` would time the unpacking of a dict too.
KEYWORDS = "obs=obs, action=action, reward=reward, next_obs=next_obs, done=done"


def vector_episodes(capacity, length, **options):
    buffer = TrajectoryBuffer.create(Field(17), Field(6), capacity, **options)
    rows = VECTOR.rows(length + 1)
    for _ in range(capacity // length):
        buffer.add_episode(rows["obs"], rows["action"][1:], rows["reward"][1:], terminated=True)
    return buffer


def breakout(steps):
    """One more stack of frames than steps."""
    import ale_py

    envs = ale_py.AtariVectorEnv("breakout", 1)
    obs = [envs.reset(seed=0)[0][0]]
    while len(obs) <= steps:  # an episode lasts longer than this
        obs.append(envs.step(np.array([len(obs) % 4]))[0][0])
    return np.array(obs)


def atari_episodes(obs, capacity, compress=None, ratio=10, **options):
    field = Field(obs.shape[1:], "uint8", compress=compress, ratio=compress and ratio)
    steps = len(obs) - 1
    buffer = TrajectoryBuffer.create(field, Field((), "int64"), capacity, frame_stack=4, **options)
    for _ in range(capacity // steps):
        buffer.add_episode(obs, np.zeros(steps, int), np.zeros(steps), terminated=False)
    return buffer


class NumpyBuffer:
    """The hand-written buffer, at its quickest: private, with no checks, and `take` to sample."""

    def __init__(self, fields, capacity):
        self.columns = [np.zeros((capacity, *f.shape), f.dtype) for f in fields.values()]
        self.obs, self.action, self.reward, self.next_obs, self.done = self.columns
        self.capacity, self.position, self.rng = capacity, 0, np.random.default_rng(0)

    def add(self, obs, action, reward, next_obs, done):
        i = self.position
        self.obs[i] = obs
        self.action[i] = action
        self.reward[i] = reward
        self.next_obs[i] = next_obs
        self.done[i] = done
        self.position = (i + 1) % self.capacity

    def extend(self, **rows):
        n = len(rows["obs"])
        start = self.position if self.position + n <= self.capacity else 0
        for column, values in zip(self.columns, rows.values(), strict=True):
            column[start : start + n] = values
        self.position = (start + n) % self.capacity

    def sample(self, n):
        slots = self.rng.integers(0, self.capacity, n)
        return [column.take(slots, axis=0) for column in self.columns]


class PlainCopy:
    """One memcpy of as many bytes, to or from a ring as large, so as far from the cache."""

    def __init__(self, nbytes, ring_bytes):
        self.ring = np.ones((ring_bytes // nbytes, nbytes), np.uint8)
        self.near, self.position = np.ones(nbytes, np.uint8), 0

    def write(self):
        self.position = (self.position + 1) % len(self.ring)
        self.ring[self.position] = self.near

    def read(self):
        self.position = (self.position + 1) % len(self.ring)
        return self.ring[self.position].copy()
