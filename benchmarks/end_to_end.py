"""One collector and one learner, each on a core: how much of its rate with no buffer each keeps."""

import math
import os
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from shmreplay import Field

from . import transports
from .contention import running
from .measure import OURS, Row
from .workloads import IMAGE, Workload, transition

ROUNDS = int(os.environ.get("R", 7))
CARTPOLE = Workload("CartPole", transition(Field(4), Field((), "int64")), 1_000_000)
NOTHING = "no buffer"
PEERS = {
    "cpprb": transports.Cpprb,
    "multiprocessing.Queue": transports.Queue,
    "TorchRL, uniform": transports.TorchRl,
}


def _cartpoles():
    return gym.make_vec("CartPole-v1", 1024, vectorization_mode="vector_entry_point")


def _pongs():
    import ale_py

    return ale_py.AtariVectorEnv("pong", 8, num_threads=1)


def _collect(core, make_envs, transport, tally):
    os.sched_setaffinity(0, {core})
    envs, rng = make_envs(), np.random.default_rng()
    obs, _ = envs.reset(seed=0)
    store = transport.collector(envs, obs)
    while not tally[0]:
        action = rng.integers(2, size=envs.num_envs)
        result = envs.step(action)
        store(obs, action, result)
        obs = result[0]
        tally[1] += envs.num_envs


def _learn(core, inputs, transport, tally):
    os.sched_setaffinity(0, {core})
    layers = nn.Linear(inputs, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    network = nn.Sequential(nn.Flatten(), *layers)
    optimizer = torch.optim.Adam(network.parameters(), lr=0, fused=True)  # the same work each time
    while not tally[0]:
        ids, weights, obs, action, reward, next_obs, done = transport.sample()
        with torch.no_grad():
            goal = reward + 0.99 * ~done * network(next_obs.float()).amax(1)
        error = goal - network(obs.float()).gather(1, action[:, None])[:, 0]
        optimizer.zero_grad()
        (weights * error.square()).mean().backward()
        optimizer.step()
        transport.update(ids, error.detach().abs())
        tally[1] += 1


def _rates(workload, make_envs, transport, seconds):
    """Steps and updates a second. Each is timed from one count to another, however slow it is."""
    first, *_, last = sorted(os.sched_getaffinity(0)) * 2
    inputs = math.prod(workload.fields["obs"].shape)
    getattr(transport, "prepare", lambda: None)()
    jobs = (_collect, first, make_envs, transport), (_learn, last, inputs, transport)
    with running(jobs, patience=2) as tallies:
        _next_counts(tallies)
        before = _next_counts(tallies)
        time.sleep(seconds)
        (counts, times) = (_next_counts(tallies) - before).T
    return counts / times


def _next_counts(tallies):
    found = []
    for tally in tallies:
        count, deadline = tally[1], time.perf_counter() + 30
        while tally[1] == count:
            if time.perf_counter() > deadline:
                raise TimeoutError("a collector or a learner has stopped")
            time.sleep(0.001)
        found.append((tally[1], time.perf_counter()))
    return np.array(found)


def _shares(workload, make_envs, ours, goal, seconds):
    torch.set_num_threads(1)
    torch.optim.Adam([torch.ones(1)])  # its imports take a second, and children inherit them
    kinds = {NOTHING: transports.Nothing} | ours | PEERS
    built = {name: kind(workload) for name, kind in kinds.items()}
    rounds = [
        {name: _rates(workload, make_envs, each, seconds) for name, each in built.items()}
        for _ in range(ROUNDS)
    ]
    for name in built:
        steps, updates = np.median([rates[name] for rates in rounds], axis=0)
        kept = np.median([100 * rates[name] / rates[NOTHING] for rates in rounds], axis=0)
        values = {"steps a second": steps, "updates a second": updates}
        row = Row(name, values | {"collector keeps (%)": kept[0], "learner keeps (%)": kept[1]})
        for side, share in zip(("collector", "learner"), kept, strict=True) if name in ours else ():
            row.judge(f"{side} {share:.0f}%", f"≥ {goal}%", share >= goal)
        yield row


def end_to_end():
    """End to end, on 1,024 lanes of CartPole"""
    ours = {f"{OURS}, rows": transports.Rows, f"{OURS}, episodes": transports.Episodes}
    yield from _shares(CARTPOLE, _cartpoles, ours, goal=85, seconds=0.7)


def pong():
    """End to end, on 8 lanes of Pong"""
    yield from _shares(IMAGE, _pongs, {f"{OURS}, episodes": transports.Episodes}, 95, seconds=1.5)
