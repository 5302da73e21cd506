"""Ape-X across a Ray cluster: collectors write to their node's shard; the learner samples all.

With --address it joins that cluster. Without, it starts two nodes on this machine's loopback.
"""

import argparse
import contextlib
import copy
import os
import sys
import time

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# Read when Ray is imported: without it, local nodes would listen on every interface.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", str(int("--address" in str(sys.argv))))

import apex_cartpole as apex  # the one-machine example's network, loss and evaluation
import gymnasium as gym
import numpy as np
import ray
import torch
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmreplay import Field
from shmreplay.ray import ShardedBuffer


class Collector:
    def __init__(self, sharded, epsilon, seed):
        torch.set_num_threads(1)
        self.env, self.network = gym.make("CartPole-v1"), apex.Network()
        self.epsilon, self.rng = epsilon, np.random.default_rng(seed)
        self.shard = sharded.local()  # an ordinary TrajectoryBuffer, in this node's shared memory
        self.writer, self.ids = self.shard.writer(defer_priority=True), []
        self.obs = self.env.reset(seed=seed)[0]
        self.writer.reset(self.obs)

    def collect(self, weights, steps):
        self.network.load_state_dict(weights)
        for _ in range(steps):
            explore = self.rng.random() < self.epsilon
            action = self.rng.integers(2) if explore else self.network(self.obs).argmax().item()
            self.obs, _, terminated, truncated, _ = result = self.env.step(action)
            self.ids.append(self.writer.step(action, *result))
            if terminated or truncated:
                self.obs = self.env.reset()[0]
                self.writer.reset(self.obs)
        chunk = self.shard.get(
            self.ids[: -apex.N_STEP], n_step=apex.N_STEP, partial=True, device="cpu"
        )
        self.shard.update_priorities(
            chunk.ids, apex.td_error(self.network, self.network, chunk).abs()
        )
        del self.ids[: -apex.N_STEP]


def learn(buffer, collectors, seconds):
    network = apex.Network()
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=1e-3)
    ray.get([collector.collect.remote(network.state_dict(), 500) for collector in collectors])
    start, running = time.monotonic(), {}
    for updates, batch in enumerate(
        buffer.loader(apex.BATCH_SIZE, n_step=apex.N_STEP, device="cpu"), 1
    ):
        error = apex.td_error(network, target, batch)
        optimizer.zero_grad()
        (batch.weights * error.square()).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.ids, error.abs())
        if updates % 50 == 0:
            target.load_state_dict(network.state_dict())
            weights = ray.put(network.state_dict())
            for collector in collectors:
                # One that is slow, or was lost with its node, is passed over.
                if collector not in running or ray.wait([running[collector]], timeout=0)[0]:
                    running[collector] = collector.collect.remote(weights, 200)
        if updates % 200 == 0:
            score, stats = apex.evaluate(network, seed=updates), buffer.stats()
            print(f"{stats['added']} steps on {stats['shards']} shards, return {score:.0f}")
            if score >= apex.GOAL or time.monotonic() - start > seconds:
                return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="of a running cluster, or 'auto'")
    parser.add_argument("--collectors", type=int, default=1, help="on each node")
    parser.add_argument(
        "--seconds", type=float, default=20, help="stop after this long, or once solved"
    )
    args = parser.parse_args()

    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        if args.address is None:
            node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
            cluster = Cluster(
                initialize_head=True, head_node_args={**node, "include_dashboard": False}
            )
            stack.callback(cluster.shutdown)
            cluster.add_node(**node)
        ray.cloudpickle.register_pickle_by_value(apex)  # other nodes need not have these files
        ray.init(args.address or cluster.address)
        stack.callback(ray.shutdown)

        buffer = stack.enter_context(
            ShardedBuffer.create_trajectories(Field(4), Field((), "int64"), 100_000, alpha=0.6)
        )
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]] * args.collectors
        actor = ray.remote(num_cpus=0)(Collector)
        collectors = [
            actor.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote(buffer, epsilon, seed)
            for seed, (node, epsilon) in enumerate(
                zip(nodes, np.geomspace(0.4, 0.05, len(nodes)), strict=True)
            )
        ]
        learn(buffer, collectors, args.seconds)


if __name__ == "__main__":
    main()
