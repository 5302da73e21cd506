"""IMPALA on CartPole: collectors queue unrolls, and V-trace learns from each once, where it lies.

Collectors never wait for new weights, so an unroll comes from an older policy. The lag is how many
updates older. Exits 0 once the greedy policy averages 475 over 20 episodes, and 1 if time runs out.
"""

import argparse
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from shmreplay import Collectors, Field, SharedQueue, SharedWeights

LANES, STEPS, BATCH_SIZE, GAMMA, GOAL = 16, 20, 16, 0.98, 475
SCALE = torch.tensor([1, 1, 12, 2])  # the pole's angle matters most, and is by far the smallest
UNROLL = {
    "obs": Field((STEPS + 1, 4)),  # with the observation that the last step led to
    "action": Field(STEPS, "int64"),
    "log_prob": Field(STEPS),
    "reward": Field(STEPS),
    "terminated": Field(STEPS, "bool"),
    "resetting": Field(STEPS, "bool"),  # the step after an ending, whose action is ignored
    "version": Field((), "int64"),
}


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, n)
            )
            for n in (2, 1)
        )

    def policy(self, obs):
        return Categorical(logits=self.actor(torch.as_tensor(obs) * SCALE), validate_args=False)

    def value(self, obs):
        return 10 * self.critic(obs * SCALE)[..., 0]  # returns reach 1 / (1 - GAMMA)


@torch.no_grad()
def collect(worker, queue, weights):
    envs, agent = gym.make_vec("CartPole-v1", LANES), Agent()
    unroll = {key: np.zeros((LANES, *field.shape), field.dtype) for key, field in UNROLL.items()}
    obs, ended = envs.reset(seed=worker.seed)[0], np.zeros(LANES, bool)
    while True:
        weights.pull(agent)
        unroll["version"][:] = weights.pulled_version
        for t in range(STEPS):
            policy = agent.policy(obs)
            action = policy.sample()
            unroll["obs"][:, t], unroll["resetting"][:, t] = obs, ended
            unroll["action"][:, t], unroll["log_prob"][:, t] = action, policy.log_prob(action)
            obs, reward, terminated, truncated, _ = envs.step(action.numpy())
            unroll["reward"][:, t], unroll["terminated"][:, t] = reward, terminated
            ended = terminated | truncated
        unroll["obs"][:, STEPS] = obs
        queue.extend(**unroll)  # waits while the learner is behind, which bounds the lag


@torch.no_grad()
def v_trace(batch, log_prob, value):
    """The critic's targets and the actor's advantages, corrected for the older policy."""
    # A weight of 0 on a resetting step ends the trace, so a time limit bootstraps from its value.
    weight = (log_prob - batch["log_prob"]).exp().clamp(max=1) * ~batch["resetting"]
    discount = GAMMA * ~batch["terminated"]
    target, advantage = value.clone(), torch.empty_like(weight)
    for t in reversed(range(STEPS)):
        outcome = batch["reward"][:, t] + discount[:, t] * target[:, t + 1]
        advantage[:, t] = weight[:, t] * (outcome - value[:, t])
        target[:, t] += advantage[:, t]
    return target, advantage


def train(agent, optimizer, batch):
    policy, value = agent.policy(batch["obs"][:, :-1]), agent.value(batch["obs"])
    log_prob = policy.log_prob(batch["action"])
    target, advantage = v_trace(batch, log_prob, value)
    gain = log_prob * advantage + 0.01 * policy.entropy()
    optimizer.zero_grad()
    (0.5 * (target - value).square().mean() - gain.mean()).backward()
    optimizer.step()


@torch.no_grad()
def evaluate(agent, seed):
    """The greedy policy's mean return over 20 episodes."""
    envs = gym.make_vec("CartPole-v1", 20)
    obs, returns, playing = envs.reset(seed=seed)[0], 0, np.ones(20, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(agent.policy(obs).mode.numpy())
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def learn(queue, weights, agent, limit):
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-3, fused=True)
    start, lags = time.monotonic(), []
    while (seconds := time.monotonic() - start) < limit:
        with queue.view(BATCH_SIZE, device="cpu") as batch:
            lags.append(weights.version - batch["version"].float().mean().item())
            train(agent, optimizer, batch)
        if (version := weights.publish(agent)) % 100 == 0:
            score, steps = evaluate(agent, seed=version), len(lags) * BATCH_SIZE * STEPS
            lag = np.mean(lags[-100:])
            print(
                f"\r{seconds:5.1f} s {steps:7} steps  lag {lag:3.1f}  return {score:3.0f}", end=""
            )
            if score >= GOAL:
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=120, help="give up after this long")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    agent = Agent()
    queue, weights = SharedQueue.create(UNROLL, 4 * BATCH_SIZE), SharedWeights.create(agent)
    with Collectors(collect, args.collectors, args=(queue, weights), seed=args.seed):
        solved = learn(queue, weights, agent, args.seconds)
    print("\nsolved" if solved else "\nout of time")
    return 0 if solved else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("\ninterrupted")
        sys.exit(130)
