"""A TrajectoryBuffer and whole episodes in lists, given the same interleaved writers."""

import itertools
import multiprocessing
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, dead, die

from shmreplay import EmptyError, Field, TrajectoryBuffer

EVERYTHING = 200


@dataclass
class Episode:
    writer: int
    frames: list  # (row id, value)
    steps: list = field(default_factory=list)  # (id, action, reward, terminated, truncated)
    over: bool = False


class Model:
    def __init__(self, capacity, stack):
        self.capacity, self.stack = capacity, stack
        self.episodes, self.open, self.rows = [], {}, 0

    def row(self):
        self.rows += 1
        return self.rows - 1, 1000 + self.rows

    def end(self, writer):
        if writer in self.open:
            self.open.pop(writer).over = True

    def reset(self, writer):
        self.end(writer)
        self.open[writer] = Episode(writer, [self.row() for _ in range(self.stack)])
        self.episodes.append(self.open[writer])
        return self.obs(self.open[writer], 0)

    def step(self, writer, terminated, truncated):
        episode = self.open[writer]
        episode.frames.append(row := self.row())
        episode.steps.append((row[0], -row[1], row[0] % 7 - 2.0, terminated, truncated))
        if terminated or truncated:
            self.end(writer)
        return episode.steps[-1], self.obs(episode, len(episode.steps))

    def obs(self, episode, t):
        values = [value for _, value in episode.frames[t : t + self.stack]]
        return values if self.stack > 1 else values[0]

    def stored(self, episode, t):
        """Whether the episode is there from the observation before step t on."""
        return episode.frames[t][0] >= self.rows - self.capacity

    def all_steps(self):
        return [(e, t) for e in self.episodes for t in range(len(e.steps))]

    def transitions(self, n, gamma):
        found = {}
        for episode, t in self.all_steps():
            steps = episode.steps[t : t + n]
            if self.stored(episode, t) and (len(steps) == n or episode.over):
                found[steps[0][0]] = {
                    "obs": self.obs(episode, t),
                    "action": steps[0][1],
                    "reward": sum(step[2] * gamma**i for i, step in enumerate(steps)),
                    "next_obs": self.obs(episode, t + len(steps)),
                    "discount": 0 if steps[-1][3] else gamma ** len(steps),
                    "terminated": steps[-1][3],
                    "memory": steps[0][1],
                }
        return found

    def timestep(self, episode, t):
        if not 0 <= t < len(episode.steps):
            nothing = np.zeros_like(self.obs(episode, 0))
            return nothing, 0, 0, nothing, False, False, False
        _, action, reward, terminated, truncated = episode.steps[t]
        truncated |= episode.over and t == len(episode.steps) - 1 and not terminated
        return (
            self.obs(episode, t),
            action,
            reward,
            self.obs(episode, t + 1),
            terminated,
            truncated,
            True,
        )

    def sequences(self, length, burn_in, stride, pad):
        found, names = (
            {},
            ["obs", "action", "reward", "next_obs", "terminated", "truncated", "mask"],
        )
        for episode, t in self.all_steps():
            first, complete = (
                max(0, t - burn_in),
                t + length <= len(episode.steps) or (pad and episode.over),
            )
            if t % stride == 0 and complete and self.stored(episode, first):
                columns = zip(
                    *(self.timestep(episode, u) for u in range(t - burn_in, t + length)),
                    strict=True,
                )
                found[episode.steps[t][0]] = dict(
                    zip(names, map(np.array, columns), strict=True), memory=episode.steps[first][1]
                )
        return found

    def pairs(self, gap, same_episode):
        groups = {}
        for episode, t in self.all_steps():
            groups.setdefault(id(episode) if same_episode else episode.writer, []).append(
                (episode, t)
            )
        return {
            e.steps[t][0]: later.steps[u][0]
            for steps in groups.values()
            for (e, t), (later, u) in zip(steps, steps[gap:], strict=False)
            if self.stored(e, t)
        }


def assert_windows(batch, expected):
    assert sorted(batch.ids) == sorted(expected)
    for row_id, row in zip(batch.ids, batch.rows(), strict=True):
        assert_same(row._asdict(), expected[row_id])


def compare(buffer, model, n, burn_in, stride, flag):
    everything = {"replace": False, "partial": True}
    buffer.check()
    assert len(buffer) == sum(
        e.steps[t][0] >= model.rows - model.capacity for e, t in model.all_steps()
    )
    expected = model.transitions(n, 0.5)
    assert_windows(buffer.sample(EVERYTHING, n_step=n, gamma=0.5, **everything), expected)
    assert_windows(buffer.get(range(model.rows), n_step=n, gamma=0.5, partial=True), expected)
    if expected:
        assert set(buffer.sample(50, n_step=n).ids) <= set(expected)
    else:
        with pytest.raises(EmptyError):
            buffer.sample(1, n_step=n)
    batch = buffer.sample_sequences(
        EVERYTHING, n, burn_in=burn_in, stride=stride, pad=flag, first_only=["memory"], **everything
    )
    assert_windows(batch, model.sequences(n, burn_in, stride, flag))
    first, second = buffer.sample_pairs(
        EVERYTHING, n - 1, n - 1, same_episode=flag, gamma=0.5, **everything
    )
    assert dict(zip(first.ids, second.ids, strict=True)) == model.pairs(n - 1, flag)
    single = model.transitions(1, 0.5)
    for batch in first, second:
        assert_windows(batch, {i: single[i] for i in batch.ids})
    whole = [e for e in model.episodes if e.over and e.steps and model.stored(e, 0)]
    for found, e in zip(buffer.episodes(), sorted(whole, key=lambda e: e.steps[0][0]), strict=True):
        assert found["obs"].tolist() == [model.obs(e, t) for t in range(len(e.steps) + 1)]
        assert found["truncated"].tolist() == [model.timestep(e, t)[5] for t in range(len(e.steps))]
        assert found.ids.tolist() == [step[0] for step in e.steps]


def play(model, writer, key, event):
    """`writer` is None when only the model is to follow."""
    if event == "reset" or key not in model.open:
        obs = model.reset(key)
        return writer and writer.reset(obs)
    (row_id, action, *outcome), obs = model.step(key, event == "terminate", event == "truncate")
    assert not writer or writer.step(action, obs, *outcome, memory=action) == row_id


EVENTS = ["step"] * 12 + ["terminate", "truncate", "reset", "close", "visitor", "look"]


@settings(max_examples=200)
@given(
    capacity=st.sampled_from([1, 5, 8, 23, 200]),
    stack=st.sampled_from([1, 3]),
    alpha=st.sampled_from([None, 0.6]),
    seed=st.integers(0, 2**32),
    events=st.integers(0, 70),
)
def test_every_window_agrees_with_lists_of_episodes(capacity, stack, alpha, seed, events):
    rng, model, keys = np.random.default_rng(seed), Model(capacity, stack), itertools.count()
    number = Field((), "int64")
    observation = Field((stack,), "int64") if stack > 1 else number
    with TrajectoryBuffer.create(
        observation, number, capacity, extras={"memory": number}, frame_stack=stack, alpha=alpha
    ) as buffer:

        def visit(writer, key):
            for _ in range(4):
                play(model, writer, key, "step")
            return die() if writer else model.end(key)

        writers = [(next(keys), buffer.writer()) for _ in range(rng.integers(1, 4))]
        for event in [*rng.choice(EVENTS, events).tolist(), "look"]:
            key, writer = writers[which := rng.integers(len(writers))]
            if event == "look":
                compare(
                    buffer, model, *rng.integers([1, 0, 1], [6, 4, 4]).tolist(), rng.random() < 0.5
                )
            elif event == "close":
                writer.close()
                model.end(key)
                writers[which] = next(keys), buffer.writer()
            elif event == "visitor":  # another process, which is killed in mid-episode
                key = next(keys)
                process = multiprocessing.get_context("fork").Process(
                    target=lambda k=key: visit(buffer.writer(), k)
                )
                process.start()
                dead(process)
                visit(None, key)
            else:
                play(model, writer, key, event)
