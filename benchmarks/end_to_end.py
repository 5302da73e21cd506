"""The same one-step Ape-X on CartPole, with only the way from collectors to learner changed."""

import contextlib
import multiprocessing
import queue
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from shmreplay import Field, ReplayBuffer, SharedWeights

from .measure import Row
from .workloads import Workload

SECONDS, BATCH = 8, 128
_FIELDS = {
    "obs": Field(4),
    "action": Field((), "int64"),
    "reward": Field(),
    "next_obs": Field(4),
    "done": Field((), "bool"),
}
CARTPOLE = Workload("CartPole", _FIELDS, 1_000_000)


class Ours:
    def __init__(self):
        self.buffer = ReplayBuffer.create(_FIELDS, CARTPOLE.capacity, alpha=0.6)
        self.add, self.update = self.buffer.add, self.buffer.update_priorities

    def size(self):
        return len(self.buffer)

    def sample(self):
        batch = self.buffer.sample(BATCH, device="cpu")
        return batch.ids, batch.weights, *batch.values()


class Cpprb:
    def __init__(self, kind="MPPrioritizedReplayBuffer"):
        self.buffer = CARTPOLE.cpprb(kind, full=False)
        self.add, self.update, self.size = (
            self.buffer.add,
            self.buffer.update_priorities,
            self.buffer.get_stored_size,
        )

    def sample(self):
        batch = self.buffer.sample(BATCH)
        return batch["indexes"], *(
            torch.from_numpy(batch[key]).squeeze(-1) for key in ("weights", *_FIELDS)
        )


class Queue(Cpprb):
    """Collectors send chunks of 32 rows, which the learner moves into a private buffer."""

    def __init__(self):
        super().__init__("PrioritizedReplayBuffer")
        self.queue, self.chunk = multiprocessing.get_context("fork").Queue(64), []
        self.add, self.size = self.send, self.receive

    def send(self, **row):
        self.chunk.append(row)
        if len(self.chunk) == 32:
            self.queue.put({key: np.array([row[key] for row in self.chunk]) for key in _FIELDS})
            self.chunk = []

    def receive(self):
        with contextlib.suppress(queue.Empty):
            for _ in range(64):
                self.buffer.add(**self.queue.get_nowait())
        return self.buffer.get_stored_size()


def make_network():
    return nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )


@torch.no_grad()
def _collect(transport, weights):
    env, network, rng = gym.make("CartPole-v1"), make_network(), np.random.default_rng()
    obs, _ = env.reset()
    while True:
        weights.pull(network)
        for _ in range(100):
            action = (
                rng.integers(2)
                if rng.random() < 0.2
                else network(torch.from_numpy(obs)).argmax().item()
            )
            next_obs, reward, terminated, truncated, _ = env.step(action)
            transport.add(obs=obs, action=action, reward=reward, next_obs=next_obs, done=terminated)
            obs = env.reset()[0] if terminated or truncated else next_obs


def _learn(transport, network, weights):
    optimizer, updates = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True), 0
    while transport.size() < 1000:
        time.sleep(0.01)
    start, before = time.perf_counter(), transport.size()
    while (seconds := time.perf_counter() - start) < SECONDS:
        steps = transport.size() - before
        ids, importance, obs, action, reward, next_obs, done = transport.sample()
        goal = reward + 0.99 * ~done * network(next_obs).amax(1).detach()
        error = goal - network(obs).gather(1, action[:, None])[:, 0]
        optimizer.zero_grad()
        (importance * error.square()).mean().backward()
        optimizer.step()
        transport.update(ids, error.abs().detach().numpy())
        updates += 1
        if updates % 10 == 0:
            weights.publish(network)
    return {"steps": steps / seconds, "updates": updates / seconds}


def end_to_end():
    """Ape-X on CartPole, with a collector on each core but the learner's (a second)"""
    torch.set_num_threads(1)
    for name, kind in (("shmreplay", Ours), ("cpprb", Cpprb), ("multiprocessing.Queue", Queue)):
        transport, network, context = kind(), make_network(), multiprocessing.get_context("fork")
        with SharedWeights.create(network) as weights:
            collectors = [
                context.Process(target=_collect, args=(transport, weights))
                for _ in range(max(1, context.cpu_count() - 1))
            ]
            try:
                for collector in collectors:
                    collector.start()
                rates = _learn(transport, network, weights)
            finally:
                for collector in collectors:
                    collector.kill()
                    collector.join()
        yield Row(name, rates)
