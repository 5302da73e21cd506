"""PPO on CartPole: collector processes fill their lanes of one rollout, and compute its advantages.

Exits 0 once the greedy policy averages 475 over 20 episodes, and 1 if time runs out first.
"""

import argparse
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from shmreplay import Collectors, RolloutBuffer, SharedWeights

ENVS_EACH, STEPS, EPOCHS, BATCH_SIZE, CLIP = 8, 64, 10, 256, 0.2


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (2, 1)
        )

    def forward(self, obs):
        obs = torch.as_tensor(obs)
        return Categorical(logits=self.actor(obs), validate_args=False), self.critic(obs)[:, 0]


@torch.no_grad()
def collect(worker, rollout, weights):
    lanes = range(worker.index * ENVS_EACH, (worker.index + 1) * ENVS_EACH)
    envs, agent = gym.make_vec("CartPole-v1", len(lanes), vectorization_mode="sync"), Agent()
    obs, _ = envs.reset(seed=worker.seed)
    writer = rollout.writer(lanes, envs)
    while True:
        writer.wait_reset()
        weights.pull(agent)
        for _ in range(STEPS):
            policy, value = agent(obs)
            action = policy.sample()
            next_obs, *outcome = envs.step(action.numpy())
            writer.add(obs, action, *outcome, value=value, log_prob=policy.log_prob(action))
            obs = next_obs
        writer.finish(last_value=agent(obs)[1])


def train(agent, optimizer, rollout):
    block = rollout.tensors()  # the shared memory itself: normalise it where it lies
    advantages = block["advantage"][block["valid"]]
    block["advantage"].sub_(advantages.mean()).div_(advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        for batch in rollout.minibatches(BATCH_SIZE, device="cpu"):
            policy, value = agent(batch["obs"])
            ratio = (policy.log_prob(batch["action"]) - batch["log_prob"]).exp()
            clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
            gain = torch.minimum(ratio * batch["advantage"], clipped * batch["advantage"])
            optimizer.zero_grad()
            (0.5 * (value - batch["returns"]).square() - gain).mean().backward()
            optimizer.step()


@torch.no_grad()
def evaluate(agent, envs):
    """The greedy policy's mean return, over one episode in each environment."""
    obs, returns, playing = envs.reset()[0], 0, np.ones(envs.num_envs, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(agent(obs)[0].mode.numpy())
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=300, help="give up after this long")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    agent, envs = Agent(), gym.make_vec("CartPole-v1", 20)
    envs.reset(seed=args.seed + 999)
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3)
    spaces = envs.single_observation_space, envs.single_action_space
    rollout = RolloutBuffer.create(
        *spaces, args.collectors * ENVS_EACH, STEPS, gamma=0.98, seed=args.seed
    )
    weights = SharedWeights.create(agent)
    with Collectors(collect, args.collectors, args=(rollout, weights), seed=args.seed):
        start = time.monotonic()
        while (seconds := time.monotonic() - start) < args.seconds:
            rollout.wait_full()
            train(agent, optimizer, rollout)
            weights.publish(agent)
            rollout.reset()
            score, steps = evaluate(agent, envs), rollout.stats()["added"]
            print(f"\r{seconds:5.1f} s {steps:7} steps  return {score:5.1f}", end="", flush=True)
            if score >= 475:
                print("\nsolved")
                return 0
    print("\nout of time")
    return 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("\ninterrupted")
        sys.exit(130)
