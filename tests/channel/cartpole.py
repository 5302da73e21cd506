"""Ape-X's learner, with collectors that act through a channel. Every 2 s, the server and a client
are killed. Exits 0 once CartPole is solved, after at least three such rounds."""

import os
import signal
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from apex_cartpole import GOAL, LANES, Network, evaluate, new_learner, update

from shmreplay import (
    Collectors,
    Field,
    InferenceChannel,
    RateLimiter,
    SharedWeights,
    TrajectoryBuffer,
)


@torch.no_grad()
def serve(worker, channel, weights):
    worker.report(pid=os.getpid())
    network = Network()
    for request in channel.requests(device="cpu"):
        weights.pull(network)
        request.reply(action=network(request["obs"]).argmax(1), seen=request["obs"])


def collect(worker, channel, buffer):
    worker.report(pid=os.getpid())
    envs, rng = gym.make_vec("CartPole-v1", LANES), np.random.default_rng(worker.seed)
    client, writer = channel.client(LANES), buffer.vector_writer(envs)
    writer.reset(obs := envs.reset(seed=worker.seed)[0])
    while True:
        action, seen = client(obs=obs).values()
        if (seen != obs).any():
            worker.report(wrong=True)
        explore = rng.random(LANES) < (0.4, 0.05)[worker.index]
        action = np.where(explore, rng.integers(2, size=LANES), action)
        writer.step(action, *(result := envs.step(action)))
        obs = result[0]


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    learner, action, pids, rounds = new_learner(), Field((), "int64"), {}, 0
    limiter = RateLimiter(samples_per_insert=16, min_size=1000, tolerance=4000)
    buffer = TrajectoryBuffer.create(Field(4), action, 10**5, alpha=0.6, limiter=limiter)
    channel = InferenceChannel.create(
        {"obs": Field(4)}, {"action": action, "seen": Field(4)}, 2 * LANES
    )
    weights = SharedWeights.create(network := learner["network"])
    with (
        Collectors(serve, 1, args=(channel, weights), restarts=1000) as servers,
        Collectors(collect, 2, args=(channel, buffer), restarts=1000) as clients,
    ):
        buffer.wait_for(1000)
        start = time.monotonic()
        while (seconds := time.monotonic() - start) < 300:
            update(learner, buffer, weights)
            for kind, group in ("server", servers), ("client", clients):
                for report in group.reports():
                    assert "wrong" not in report
                    pids[kind, report["worker"]] = report["pid"]
            victims = ("server", 0), ("client", rounds % 2)
            if seconds > 2 * (rounds + 1) and pids.keys() >= set(victims):
                for victim in victims:
                    os.kill(pids.pop(victim), signal.SIGKILL)
                rounds += 1
            if learner["updates"] % 200 == 0 and rounds >= 3 and evaluate(network, 0) >= GOAL:
                print(f"solved in {seconds:.0f} s, through {rounds} rounds of kills")
                return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
