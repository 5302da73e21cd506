"""One collector and one learner, each on a core: how much of its rate with no buffer each keeps.

A machine's speed drifts, so both switch between the buffer and none, by the clock, many times.
"""

import math
import mmap
import multiprocessing
import os
import time
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from shmreplay import Field

from . import transports
from .measure import OURS, Row
from .workloads import IMAGE, Workload, transition

CARTPOLE = Workload("CartPole", transition(Field(4), Field((), "int64")), 1_000_000)
PEERS = {
    "cpprb": transports.Cpprb,
    "multiprocessing.Queue": transports.Queue,
    "TorchRL, uniform": transports.TorchRl,
}


class Turns(NamedTuple):
    """Even ones are without the buffer, as is the last, so that nobody ends in mid-call."""

    count: int
    seconds: float


def _cartpoles():
    return gym.make_vec("CartPole-v1", 1024, vectorization_mode="vector_entry_point")


def _pongs():
    import ale_py

    return ale_py.AtariVectorEnv("pong", 8, num_threads=1)


def _collector(make_envs, transport):
    """Each `next` takes a step, and gives its size."""
    envs, rng = make_envs(), np.random.default_rng(0)
    obs, _ = envs.reset(seed=0)
    store = transport.collector(envs, obs)
    while True:
        action = rng.integers(2, size=envs.num_envs)
        result = envs.step(action)
        dropped = store(obs, action, result) is transports.DROPPED
        obs = result[0]
        yield 0 if dropped else envs.num_envs


def make_network(inputs=4):
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )


def _learner(inputs, transport):
    network = nn.Sequential(nn.Flatten(), *make_network(inputs))
    optimizer = torch.optim.Adam(network.parameters(), lr=0, fused=True)  # the same work each time
    while True:
        ids, weights, obs, action, reward, next_obs, done = transport.sample()
        with torch.no_grad():
            goal = reward + 0.99 * ~done * network(next_obs.float()).amax(1)
        error = goal - network(obs.float()).gather(1, action[:, None])[:, 0]
        optimizer.zero_grad()
        (weights * error.square()).mean().backward()
        optimizer.step()
        transport.update(ids, error.detach().abs())
        yield 1


def _take_turns(core, loops, turns, start, tally):
    """Adds the work and the seconds of each turn to `tally`, but for a step that outlasts it."""
    os.sched_setaffinity(0, {core})
    while (turn := int(((before := time.monotonic()) - start) // turns.seconds)) < turns.count:
        work = next(loops[turn % 2])
        after = time.monotonic()
        if turn >= 0 and after < start + (turn + 1) * turns.seconds:
            tally[turn, 0] += work
            tally[turn, 1] += after - before


def _rates(workload, make_envs, transport, turns):
    """For the collector and the learner: the rate in each turn."""
    both = transports.Nothing(workload), transport
    inputs = math.prod(workload.fields["obs"].shape)
    sides = [_collector(make_envs, t) for t in both], [_learner(inputs, t) for t in both]
    tallies = np.frombuffer(mmap.mmap(-1, 32 * turns.count)).reshape(2, turns.count, 2)
    cores, start = sorted(os.sched_getaffinity(0)), time.monotonic() + 1 + 2 * turns.seconds
    processes = [
        multiprocessing.get_context("fork").Process(
            target=_take_turns, args=(core, loops, turns, start, tally)
        )
        for core, loops, tally in zip((cores[0], cores[-1]), sides, tallies, strict=True)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("the collector or the learner failed")
    return tallies[..., 0] / np.maximum(tallies[..., 1], 1e-9)


def _shares(workload, make_envs, ours, turns):
    torch.set_num_threads(1)
    torch.optim.Adam([torch.ones(1)])  # its imports take a second, and children inherit them
    for name, kind in (ours | PEERS).items():
        rates = _rates(workload, make_envs, kind(workload), turns)
        without, with_it = rates[:, :-1:2], rates[:, 1::2]
        steps, updates = np.median(with_it, axis=1)
        collector, learner = np.median(100 * with_it / np.maximum(without, 1e-9), axis=1)
        values = {"steps a second": steps, "updates a second": updates}
        yield Row(name, values | {"collector keeps (%)": collector, "learner keeps (%)": learner})


def end_to_end():
    """End to end, on 1,024 lanes of CartPole"""
    ours = {f"{OURS}, rows": transports.Rows, f"{OURS}, episodes": transports.Episodes}
    yield from _shares(CARTPOLE, _cartpoles, ours, Turns(61, 0.15))


def pong():
    """End to end, on 8 lanes of Pong"""
    yield from _shares(IMAGE, _pongs, {f"{OURS}, episodes": transports.Episodes}, Turns(25, 1))
