"""A buffer that changes at random, and what its selections should give, worked out the slow way.

Which steps have a window is asked of `get`, which other tests compare with the episode model.
"""

import collections
import math
from dataclasses import dataclass

import numpy as np
from support import assert_distributed

from shmreplay import EmptyError, Field, TrajectoryBuffer

NUMBER = Field((), "int64")
WINDOWS = [
    {},
    {"n_step": 3},
    {"future": "uniform"},
    {"future": 0.5, "n_step": 2},
    {"offsets": {"obs": [-2, 0], "action": range(3)}},
    {"length": 3, "burn_in": 2, "stride": 2},
    {"length": 4, "pad": True},
    {"length": 3, "pad": "terminated"},
    {"length": 4, "burn_in": 3, "same_episode": False},
    {"min_gap": 2, "max_gap": 5},
    {"min_gap": 3, "max_gap": 4, "same_episode": False},
]


@dataclass
class Episode:
    steps: list
    over: bool = False


@dataclass
class Step:
    id: int
    episode: Episode
    index: int
    task: int
    score: float
    reward: float
    priority: float | None  # None while it is deferred


@dataclass
class Law:
    keywords: dict
    takes: object = lambda step: True
    weight: object = None
    group: object = lambda step: 0


def total(step):
    return sum(each.reward for each in step.episode.steps)


def by_task(step):
    return step.task


def by_episode(step):
    return id(step.episode)


LAWS = {
    "all": Law({}),
    "a dict": Law({"where": {"task": [0, 2]}}, lambda s: s.task in (0, 2)),
    "a function": Law(
        {"where": lambda rows: (rows["score"] > 1) | (rows.step == 0)},
        lambda s: s.score > 1 or not s.index,
    ),
    "uniform": Law({"weight": 1}, weight=lambda s: 1),
    "a path": Law({"weight": "score"}, weight=lambda s: s.score),
    "episodes": Law({"balance": "episode"}, group=by_episode),
    "tasks": Law({"balance": "task", "half_life": 7}, group=by_task),
    "lengths": Law(
        {"where": lambda rows: rows.step < rows.episode_length - 1, "balance": "task"},
        lambda s: s.episode.over and s.index < len(s.episode.steps) - 1,
        group=by_task,
    ),
    "everything": Law(
        {
            "where": {"task": [1, 2]},
            "weight": lambda rows: rows["score"] ** 2,
            "balance": "episode",
            "half_life": 3.5,
        },
        lambda s: s.task in (1, 2),
        lambda s: s.score**2,
        by_episode,
    ),
}


class World:
    """Three writers, of which the last defers priorities. With `crowded`, a store evicts early."""

    def __init__(self, seed, capacity, stack=1, alpha=1, crowded=False):
        self.random, self.stack, self.crowded = np.random.default_rng(seed), stack, crowded
        extras = {"task": NUMBER, "score": Field()}
        if crowded:
            extras["noise"] = Field(4000, "uint8", compress="lz4", ratio=8)
        obs = Field(stack if stack > 1 else (), "int64")
        self.buffer = TrajectoryBuffer.create(
            obs, NUMBER, capacity, extras=extras, frame_stack=stack, alpha=alpha, eps=0, seed=seed
        )
        self.alpha, self.steps, self.writers, self.open, self.deferred = alpha, {}, {}, {}, []

    def _end(self, key):
        if episode := self.open.pop(key, None):
            episode.over = True

    def close(self, key):
        self._end(key)
        if writer := self.writers.pop(key, None):
            writer.close()
        for step in self.deferred if key == 2 else ():
            if step.priority is None:
                step.priority = float(self.buffer.priorities(step.id))

    def step(self, key, chance_of_ending=0.15):
        defers, draw = key == 2 and self.alpha is not None, self.random.integers
        if key not in self.writers:
            self.writers[key] = self.buffer.writer(defer_priority=defers)
        writer, obs = self.writers[key], np.zeros(self.stack if self.stack > 1 else (), int)
        if key not in self.open:
            writer.reset(obs)
            self.open[key] = Episode([])
        episode, ends = self.open[key], self.random.random() < chance_of_ending
        task, score, reward, priority, terminated = (int(draw(n)) for n in (3, 4, 3, 5, 2))
        values = {"task": task, "score": score}
        if self.crowded:
            values["noise"] = draw(256, size=4000, dtype=np.uint8)
        if self.alpha is not None and not defers:
            values["priority"] = priority
        flags = ends and bool(terminated), ends and not terminated
        row = writer.step(0, obs, reward, *flags, **values)
        given = None if defers else priority
        step = self.steps[row] = Step(row, episode, len(episode.steps), task, score, reward, given)
        episode.steps.append(step)
        self.deferred += [step] * defers
        if ends:
            self._end(key)

    def change(self):
        draw, ids = self.random.integers, self.buffer.ids()
        key, some = int(draw(3)), self.random.permutation(ids)[: draw(1, 30) if draw(4) else 3]
        kind = self.random.choice(
            ["step", "run", "lap", "reset", "close", "update", "priority", "remove", "clear"],
            p=[0.42, 0.2, 0.01, 0.05, 0.05, 0.1, 0.1, 0.06, 0.01],
        )
        if kind in ("step", "run", "lap"):
            for _ in range({"step": 1, "run": draw(25), "lap": self.buffer.capacity + 5}[kind]):
                self.step(int(draw(3)) if draw(2) else key)
        elif kind == "reset" and key in self.open:
            self._end(key)
            self.step(key)
        elif kind == "close":
            self.close(key)
        elif kind == "update":
            tasks, scores = draw(3, size=len(some)), draw(4, size=len(some))
            self.buffer.update(some, task=tasks, score=scores)
            for row, task, score in zip(some, tasks, scores, strict=True):
                self.steps[row].task, self.steps[row].score = task, score
        elif kind == "priority" and self.alpha is not None:
            self.buffer.update_priorities(some, priorities := draw(5, size=len(some)))
            for row, priority in zip(some, priorities, strict=True):
                self.steps[row].priority = priority
        elif kind == "remove" and len(some):
            self.buffer.remove(some[:1])
            gone = [step.id for step in self.steps[some[0]].episode.steps]
            assert not np.isin(gone, self.buffer.ids()).any()
        elif kind == "clear":
            self.buffer.clear()

    def with_window(self, window):
        ids = self.buffer.ids()
        assert len(ids) == len(self.buffer)
        batch = self.buffer.get(
            list(self.steps)[-2 * self.buffer.capacity :], partial=True, **window
        )
        assert window or np.array_equal(batch.ids, ids)
        return [self.steps[row] for row in first_of(batch).ids.tolist()]

    def expected(self, law, window):
        """The steps that it lists; and for those it draws, the odds and the correction."""
        listed = [step for step in self.with_window(window) if law.takes(step)]
        groups = collections.defaultdict(dict)
        for step in listed:
            own = 1 if self.alpha is None else step.priority
            if own is not None and (mass := law.weight(step) if law.weight else own):
                groups[law.group(step)][step.id] = mass
        odds, half_life = {}, law.keywords.get("half_life", math.inf)
        for masses in groups.values():
            left = {row: 0.5 ** ((max(masses) - row) / half_life) for row in masses}
            whole = sum(masses[row] * left[row] for row in masses)
            for row, mass in masses.items():
                mean = whole / sum(left.values())
                odds[row] = mass * left[row] / whole / len(groups), mean / mass
        return [step.id for step in listed], odds

    def check(self, selection, law, window, draws=0):
        listed, odds = self.expected(law, window)
        assert selection._source.ids(selection._source.window(window)).tolist() == listed
        each = first_of(selection.sample(999, replace=False, partial=True, beta=0.5, **window))
        assert sorted(each.ids.tolist()) == sorted(odds)
        if not odds:
            try:
                selection.sample(1, **window)
            except EmptyError:
                return
            raise AssertionError("it drew from nothing")
        probabilities, corrections = np.array([odds[row] for row in each.ids.tolist()]).T
        assert np.allclose(each.probabilities, probabilities, rtol=1e-5, atol=2e-38)
        assert np.allclose(each.weights, (corrections / corrections.max()) ** 0.5, rtol=1e-5)
        if draws and len(odds) > 1:
            drawn = first_of(selection.sample(draws, fields=["action"], **window)).ids
            rows = np.array(sorted(odds))
            expected = np.array([odds[row][0] for row in rows])
            # The rare ones count as one, since the test needs several draws of each.
            bins = np.where(expected * draws < 10, expected.argmax(), np.arange(len(rows)))
            assert np.isin(drawn, rows).all()
            if len(set(bins)) > 1:
                assert_distributed(bins[np.searchsorted(rows, drawn)], np.bincount(bins, expected))


def first_of(result):
    return result[0] if isinstance(result, tuple) else result
