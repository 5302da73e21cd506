"""Ape-X on Atari: each frame is stored once, and batches of stacks are fetched ahead to the GPU.

Learning a game takes millions of steps and many cores; --steps bounds the run.
"""

import argparse
import contextlib
import copy
import os
import time

import ale_py
import numpy as np
import torch
from torch import nn

from shmreplay import Collectors, RateLimiter, SharedWeights, TrajectoryBuffer

N_STEP, CHUNK = 3, 16


def make_envs(game, count):
    """Grey 84 x 84 frames in stacks of 4, frame skip 4, no-op starts and clipped rewards."""
    return ale_py.AtariVectorEnv(game, count, num_threads=1)


class Network(nn.Module):
    """The Nature DQN torso with a dueling head."""

    def __init__(self, actions):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 1 + actions)),
        )

    def forward(self, frames):
        out = self.layers(frames / 255)
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)


def q_and_target(network, target, batch):
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        future = target(batch["next_obs"]).gather(1, best)[:, 0]
    q = network(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
    return q, batch["reward"] + batch["discount"] * future


@torch.no_grad()
def collect(worker, buffer, weights, game, lanes):
    envs, rng = make_envs(game, lanes), np.random.default_rng(worker.seed)
    epsilons = 0.4 ** np.linspace(1, 8, worker.count * lanes)[worker.index :: worker.count]
    network, returns, ids = Network(envs.single_action_space.n), np.zeros(lanes), []
    writer = buffer.vector_writer(envs, defer_priority=True)
    writer.reset(obs := envs.reset(seed=worker.seed)[0])
    while True:
        weights.pull(network)
        while len(ids) < CHUNK + N_STEP:
            action = network(torch.from_numpy(obs)).argmax(1).numpy()
            explore = rng.random(lanes) < epsilons
            action[explore] = rng.integers(envs.single_action_space.n, size=explore.sum())
            obs, reward, terminated, truncated, _ = result = envs.step(action)
            ids.append(writer.step(action, *result))
            returns += reward
            for lane in np.flatnonzero(terminated | truncated):
                worker.report(episode_return=returns[lane])
                returns[lane] = 0
        chunk = buffer.get(np.ravel(ids[:CHUNK]), n_step=N_STEP, partial=True, device="cpu")
        q, goal = q_and_target(network, network, chunk)
        buffer.update_priorities(chunk.ids, (goal - q).abs())
        del ids[:CHUNK]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="pong")
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--collectors", type=int, default=max(1, os.cpu_count() - 1))
    parser.add_argument("--envs", type=int, default=4, help="for each collector")
    parser.add_argument("--capacity", type=int, default=500_000, help="at 7.2 kB a step")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--warm-up", type=int, default=20_000, help="steps before learning")
    args = parser.parse_args()

    envs, device = make_envs(args.game, 1), "cuda" if torch.cuda.is_available() else "cpu"
    network = Network(envs.single_action_space.n).to(device)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, eps=1.5e-4)
    # The learner must not start before every collector could have given its first priorities.
    lanes = args.collectors * args.envs
    warm_up = max(args.warm_up, 2 * lanes * (CHUNK + N_STEP))
    limiter = RateLimiter(
        samples_per_insert=4, min_size=warm_up, tolerance=4 * (args.batch_size + lanes * CHUNK)
    )
    spaces = envs.single_observation_space, envs.single_action_space
    buffer = TrajectoryBuffer.create(
        *spaces, args.capacity, frame_stack=4, alpha=0.6, limiter=limiter
    )
    weights, start, score = SharedWeights.create(network), time.monotonic(), np.nan
    shared = buffer, weights, args.game, args.envs
    with (
        contextlib.suppress(KeyboardInterrupt),
        Collectors(collect, args.collectors, args=shared) as collectors,
        buffer.loader(args.batch_size, n_step=N_STEP, device=device) as batches,
    ):
        for updates, batch in enumerate(batches, 1):
            q, goal = q_and_target(network, target, batch)
            optimizer.zero_grad()
            (batch.weights * nn.functional.huber_loss(q, goal, reduction="none")).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), 40)
            optimizer.step()
            buffer.update_priorities(batch.ids, (goal - q).abs())
            if updates % 50 == 0:
                weights.publish(network)
            if updates % 2500 == 0:
                target.load_state_dict(network.state_dict())
            for report in collectors.reports():
                score = report["episode_return"]
            steps, seconds = buffer.stats()["added"], time.monotonic() - start
            rates = f"{steps / seconds:.0f} steps/s, {updates / seconds:.1f} updates/s"
            print(f"\r{steps} steps, {rates}, last return {score:4.0f}", end="", flush=True)
            if steps >= args.steps:
                break
    print()


if __name__ == "__main__":
    main()
