"""Selections, and the calls that look at a whole buffer."""

import ctypes
import functools
import itertools
import os
import statistics
import time
from pathlib import Path

import numpy as np

from shmreplay import Field, ReplayBuffer, TrajectoryBuffer

from . import rivals
from .measure import FLOOR, OURS, Row, race
from .workloads import VECTOR

ENVS, LENGTH, TASKS = 50, 200, 50
EXTRAS = {"task": Field((), "int32"), "lot": Field((), "int32"), "curiosity": Field()}
SAMPLE, HALF = "sample(256, n_step=3)", {"task": range(TASKS // 2)}


class Steps:
    """A full buffer. Each environment is a task, and each step draws a lot below 10,000."""

    def __init__(self, capacity, alpha):
        self.buffer = TrajectoryBuffer.create(
            Field(17), Field(6), capacity, extras=EXTRAS, alpha=alpha
        )
        self._writer = self.buffer.vector_writer(ENVS, autoreset_mode="NextStep")
        self._rows, self._random = VECTOR.rows(ENVS), np.random.default_rng(0)
        self._times = itertools.count(1)
        self._writer.reset(self._rows["obs"])
        self.add(capacity + capacity // 10)
        if alpha:
            ids = self.buffer.ids()
            self.buffer.update_priorities(ids, self._random.lognormal(size=len(ids)))

    def add(self, rows):
        obs, action, reward = (self._rows[key] for key in ("obs", "action", "reward"))
        tasks, never = np.arange(TASKS, dtype=np.int32), np.zeros(ENVS, bool)
        for _ in range(rows // ENVS):
            ends = (next(self._times) + 4 * tasks) % (LENGTH + 1) == LENGTH
            lots, curiosity = self._random.integers(10_000, size=ENVS), self._random.random(ENVS)
            self._writer.step(
                action, obs, reward, ends, never, task=tasks, lot=lots, curiosity=curiosity
            )


def _beside(name, ours, other, what, /, **names):
    return Row(name, race({OURS: ours, FLOOR: other}, **names)).compared_with(what)


def _drawing(steps, uniform):
    buffer = steps.buffer
    selections = {
        "Half of the steps match": buffer.select(HALF),
        "1 in 10,000 matches": buffer.select({"lot": 0}),
        "Balanced over 50 tasks": buffer.select(balance="task"),
        f"Over {buffer.episode_table().size:,} episodes": buffer.select(balance="episode"),
        "Over tasks, with a half-life": buffer.select(balance="task", half_life=50_000),
    }
    for name, chosen in selections.items():
        calls = f"chosen.{SAMPLE}", f"buffer.{SAMPLE}"
        yield _beside(name, *calls, "The buffer's own", chosen=chosen, buffer=buffer)
    calls = f"chosen.{SAMPLE}", f"uniform.{SAMPLE}"
    names = {"chosen": buffer.select(weight=1), "uniform": uniform.buffer}
    yield _beside("weight=1", *calls, "A uniform buffer", **names)
    yield _beside(
        "sample and update of a second priority",
        f"buffer.update(chosen.{SAMPLE}.ids, curiosity=errors)",
        f"other.update_priorities(other.{SAMPLE}.ids, errors)",
        "sample and update_priorities",
        chosen=uniform.buffer.select(weight=lambda rows: rows["curiosity"] ** 0.7),
        buffer=uniform.buffer,
        other=buffer,
        errors=np.random.default_rng(0).random(256, np.float32),
    )


def _keeping_up(steps):
    """What a sample costs after 1,000 new rows, beyond what the next one does."""

    def seconds(chosen):
        start = time.perf_counter()
        chosen.sample(1, n_step=3)
        return time.perf_counter() - start

    rules = {"a dict": HALF, "a function": lambda rows: rows["lot"] < 5000}
    for name, where in rules.items():
        seconds(chosen := steps.buffer.select(where))
        times = []
        for _ in range(300):
            steps.add(1000)
            times.append(seconds(chosen) - seconds(chosen))
        yield Row(f"Keeping up, for {name} (ns a new row)", {OURS: statistics.median(times) * 1e6})


def _looking(steps):
    buffer, capacity = steps.buffer, steps.buffer.capacity
    stride = buffer._layout.stride
    with ReplayBuffer.create({"x": Field(), "rest": Field(stride - 20, "uint8")}, capacity) as same:
        calls = {
            "A selection's first sample": f"buffer.select(half).{SAMPLE}",
            'statistics("reward")': "buffer.statistics('reward')",
            "ids()": "buffer.ids()",
            "episode_table()": "buffer.episode_table()",
        }
        names = {"buffer": buffer, "column": same.arrays()["x"], "half": HALF, "rounds": 5}
        for name, call in calls.items():
            yield _beside(name, call, "column.copy()", "A strided copy of a column", **names)


def _private_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _memory(steps):
    rules = {
        "a weight for each": {"weight": "curiosity"},
        "balanced over tasks": {"balance": "task"},
        "balanced over episodes": {"balance": "episode"},
    }
    for name, rule in rules.items():
        before, chosen = _private_bytes(), steps.buffer.select(**rule)
        chosen.sample(256, n_step=3)
        each = (_private_bytes() - before) / steps.buffer.capacity
        del chosen
        yield Row(f"Private memory, {name} (bytes a slot)", {OURS: each})


def _all(capacity):
    steps, uniform = Steps(capacity, 0.6), Steps(capacity, None)
    yield from _drawing(steps, uniform)
    uniform.buffer.close()
    for part in _keeping_up, _looking, _memory:
        yield from part(steps)


def choosing():
    """Selections of a million prioritized Vector steps, as `sample(256, n_step=3)` (µs a call)"""
    return _all(VECTOR.capacity)


def choosing_large():
    """The same with ten million steps"""
    return _all(10 * VECTOR.capacity)


def choosing_rivals():
    """Other ways to choose 256 of a million steps (µs a call)"""
    import torch
    from tensordict import TensorDict
    from torchrl import data

    torch.set_num_threads(1)
    buffer, size = Steps(VECTOR.capacity, 0.6).buffer, VECTOR.capacity
    sampler = data.SliceSampler(num_slices=256, traj_key="episode", cache_values=True)
    slices = data.ReplayBuffer(
        storage=data.LazyTensorStorage(size), sampler=sampler, batch_size=256 * 4
    )
    rows = {key: VECTOR.rows(size)[key] for key in ("obs", "action", "reward")}
    slices.extend(TensorDict(rows | {"episode": np.arange(size) // LENGTH}, [size]))
    odds = np.random.default_rng(0).dirichlet(np.ones(size))
    names = {
        "episodes": buffer.select(balance="episode", weight=1),
        "curious": buffer.select(weight="curiosity"),
        "alike": buffer.select(weight=1),
        "slices": slices,
        "choose": functools.partial(np.random.default_rng(0).choice, size, 256, p=odds),
    }
    with rivals.running({"DreamerV3": "dreamer"}) as (turns, _):
        races = {
            "An episode, and then 3 steps of it": {
                OURS: "episodes.sample(256, length=3, joined=True, device='cpu')",
                "TorchRL's slices": "slices.sample()",
            },
            "By a weight for each step": {
                OURS: f"curious.{SAMPLE}",
                "NumPy's choice": "choose()",
                **turns.get("weights", {}),
            },
            "Each step alike": {OURS: f"alike.{SAMPLE}", **turns.get("uniform", {})},
        }
        for name, calls in races.items():
            row = Row(name, race(calls, **names))
            yield row.beside_the_fastest() if len(calls) > 1 else row
