"""Hindsight experience replay on bit flipping: turn one random string of bits into another.

Only the goal itself is rewarded, and a random policy all but never meets it. Relabelling makes each
failure a lesson in how to reach wherever it went. Exits 0 once the greedy policy solves 95% of new
problems, and 1 if time runs out first, as it does with `--share 0`.
"""

import argparse
import copy
import sys
import time

import numpy as np
import torch
from torch import nn

from shmreplay import Collectors, Field, Hindsight, RateLimiter, SharedWeights, TrajectoryBuffer

LANES, BATCH_SIZE, GAMMA, EPSILON, GOAL = 16, 256, 0.9, 0.2, 0.95


def is_reached(achieved, desired, infos):
    return (achieved == desired).all(-1)


def compute_reward(achieved, desired, infos):
    return np.where(is_reached(achieved, desired, infos), 0.0, -1.0)


class BitFlip:
    """Many problems at once. An action flips one bit, and an episode has a step for each bit."""

    def __init__(self, count, bits, rng):
        self.count, self.bits, self.rng = count, bits, rng
        self.state, self.goal = np.zeros((2, count, bits), bool)
        self.steps = np.zeros(count, int)

    def observe(self):
        return {"achieved_goal": self.state, "desired_goal": self.goal}

    def reset(self, mask):
        self.state[mask], self.goal[mask] = self.rng.random((2, mask.sum(), self.bits)) < 0.5
        self.steps[mask] = 0
        return self.observe()

    def step(self, action):
        self.state[np.arange(self.count), action] ^= True
        self.steps += 1
        reward = compute_reward(self.state, self.goal, None)
        return self.observe(), reward, reward == 0, self.steps == self.bits


def make_network(bits):
    return nn.Sequential(nn.Linear(2 * bits, 256), nn.ReLU(), nn.Linear(256, bits))


def q_values(network, obs):
    both = [torch.as_tensor(obs[key]) for key in ("achieved_goal", "desired_goal")]
    return network(torch.cat(both, 1).float() - 0.5)


@torch.no_grad()
def greedy(network, obs):
    return q_values(network, obs).argmax(1).numpy()


def collect(worker, buffer, weights, bits):
    rng = np.random.default_rng(worker.seed)
    envs, network = BitFlip(LANES, bits, rng), make_network(bits)
    writer = buffer.vector_writer(LANES, autoreset_mode="Disabled")
    ended = np.ones(LANES, bool)
    while True:
        if ended.any():
            writer.reset(obs := envs.reset(ended), ended)
        weights.pull(network)
        explore = rng.random(LANES) < EPSILON
        action = np.where(explore, rng.integers(bits, size=LANES), greedy(network, obs))
        obs, reward, terminated, truncated = envs.step(action)
        writer.step(action, obs, reward, terminated, truncated)
        ended = terminated | truncated


def evaluate(network, envs):
    """The share of new problems that the greedy policy solves."""
    obs, solved = envs.reset(np.ones(envs.count, bool)), np.zeros(envs.count, bool)
    for _ in range(envs.bits):
        obs, _, terminated, _ = envs.step(greedy(network, obs))
        solved |= terminated
    return solved.mean()


def learn(buffer, weights, network, args):
    target, envs = copy.deepcopy(network), BitFlip(500, args.bits, np.random.default_rng(args.seed))
    optimizer = torch.optim.Adam(network.parameters(), lr=2e-3, fused=True)
    hindsight = Hindsight(compute_reward, terminated=is_reached, share=args.share)
    start, updates = time.monotonic(), 0
    while time.monotonic() - start < args.seconds:
        batch = buffer.sample(BATCH_SIZE, gamma=GAMMA, hindsight=hindsight, device="cpu")
        with torch.no_grad():
            future = q_values(target, batch["next_obs"]).amax(1)
        q = q_values(network, batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        optimizer.zero_grad()
        (batch["reward"] + batch["discount"] * future.clamp(max=0) - q).square().mean().backward()
        optimizer.step()
        updates += 1
        if updates % 50 == 0:
            weights.publish(network)
            target.load_state_dict(network.state_dict())
        if updates % 250 == 0:
            share, seconds = evaluate(network, envs), time.monotonic() - start
            print(
                f"\r{seconds:5.1f} s {updates:6} updates  reached {share:4.0%}", end="", flush=True
            )
            if share >= GOAL:
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=20)
    parser.add_argument("--share", type=float, default=0.8, help="of the rows that are relabelled")
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=120, help="give up after this long")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    network = make_network(args.bits)
    observation = dict.fromkeys(("achieved_goal", "desired_goal"), Field(args.bits, "bool"))
    limiter = RateLimiter(samples_per_insert=8, min_size=5000, tolerance=10_000)
    buffer = TrajectoryBuffer.create(observation, Field((), "int64"), 200_000, limiter=limiter)
    weights = SharedWeights.create(network)
    with Collectors(collect, args.collectors, args=(buffer, weights, args.bits), seed=args.seed):
        solved = learn(buffer, weights, network, args)
    print("\nsolved" if solved else "\nout of time")
    return 0 if solved else 1


if __name__ == "__main__":
    sys.exit(main())
