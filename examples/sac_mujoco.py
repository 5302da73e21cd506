"""SAC on MuJoCo as a whole run: collectors, an evaluator, TensorBoard, and a checkpoint.

The hyperparameters are CleanRL's. Stop or kill it at any time: the same command goes on from its
last checkpoint. `tensorboard --logdir runs` shows the curves. Needs the `mujoco` extra.
"""

import argparse
import copy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from shmreplay import Collectors, Field, RateLimiter, SharedWeights, TrajectoryBuffer, load_state

CAPACITY, BATCH_SIZE, RANDOM_STEPS, GAMMA, TAU = 10**6, 256, 5000, 0.99, 0.005


def network(inputs, outputs):
    hidden = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(256, outputs))


class Actor(nn.Module):
    """A squashed Gaussian. MuJoCo's actions lie between -high and high."""

    def __init__(self, env):
        super().__init__()
        self.body = network(*env.observation_space.shape, 2 * env.action_space.shape[0])
        self.high = torch.as_tensor(env.action_space.high)

    def forward(self, obs):
        """An action, and the logarithm of its density."""
        mean, spread = self.body(obs).chunk(2, -1)
        log_std, noise = 3.5 * spread.tanh() - 1.5, torch.randn_like(mean)
        squashed = (mean + log_std.exp() * noise).tanh()
        slope = self.high * (1 - squashed.square()) + 1e-6
        log_density = -noise.square() / 2 - log_std - np.log(2 * np.pi) / 2 - slope.log()
        return self.high * squashed, log_density.sum(-1)

    @torch.no_grad()
    def act(self, obs):
        return self(torch.as_tensor(obs, dtype=torch.float32))[0].numpy()


def new_learner(env):
    """All that an update changes, and so all that a checkpoint needs."""
    inputs = env.observation_space.shape[0] + env.action_space.shape[0]
    actor, critics = Actor(env), nn.ModuleList(network(inputs, 1) for _ in range(2))
    log_alpha = torch.zeros((), requires_grad=True)
    rates = (actor.parameters(), 3e-4), (critics.parameters(), 1e-3), ([log_alpha], 1e-3)
    return {
        "actor": actor,
        "critics": critics,
        "targets": copy.deepcopy(critics),
        "log_alpha": log_alpha,
        "optimizers": [torch.optim.Adam(group, lr, fused=True) for group, lr in rates],
        "updates": 0,
    }


def values(critics, obs, action):
    return torch.stack([critic(torch.cat([obs, action], 1))[:, 0] for critic in critics])


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def update(learner, batch):
    actor, critics, targets, log_alpha, (for_actor, for_critics, for_alpha), _ = learner.values()
    obs, next_obs = batch["obs"], batch["next_obs"]
    with torch.no_grad():
        action, log_density = actor(next_obs)
        future = values(targets, next_obs, action).amin(0) - log_alpha.exp() * log_density
        wanted = batch["reward"] + batch["discount"] * future
    descend(for_critics, (values(critics, obs, batch["action"]) - wanted).square().mean(1).sum())
    learner["updates"] += 1
    for _ in range(2 if learner["updates"] % 2 == 0 else 0):  # twice, at every other update
        action, log_density = actor(obs)
        worth = values(critics, obs, action).amin(0)
        descend(for_actor, (log_alpha.exp() * log_density - worth).mean())
        descend(for_alpha, -log_alpha.exp() * (log_density.mean().item() - action.shape[1]))
    for target, critic in zip(targets.parameters(), critics.parameters(), strict=True):
        target.data.lerp_(critic.data, TAU)


def score(actor, env, episodes=10):
    """The mean return. It samples its actions, as the policy in CleanRL's published scores does."""
    total = 0
    for _ in range(episodes):
        obs, ended = env.reset()[0], False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(actor.act(obs))
            total, ended = total + reward, terminated or truncated
    return total / episodes


def collect(worker, args, buffer, weights):
    actor, writer = Actor(env := gym.make(args.env)), buffer.writer()
    env.reset(seed=worker.seed), env.action_space.seed(worker.seed)
    while True:
        obs, ended = env.reset()[0], False
        writer.reset(obs)
        while not ended:
            weights.pull(actor)
            is_early = buffer.collected < RANDOM_STEPS
            action = env.action_space.sample() if is_early else actor.act(obs)
            obs, _, terminated, truncated, _ = result = env.step(action)
            writer.step(action, *result)
            ended = terminated or truncated


def evaluate(worker, args, candidates):
    """Scores each policy that it is given, and returns after the last."""
    policy = {"actor": Actor(env := gym.make(args.env)), "step": 0}
    env.reset(seed=worker.seed)
    with SummaryWriter(args.folder / "evaluator") as board:
        while policy["step"] < args.steps:
            candidates.wait(), candidates.pull(policy)
            board.add_scalar("score", mean := score(policy["actor"], env), policy["step"])
            print(f"step {policy['step']}: score {mean:.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="InvertedPendulum-v5")
    parser.add_argument("--steps", type=int, default=30_000, help="of all collectors together")
    parser.add_argument("--every", type=int, default=1000, help="updates between checkpoints")
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="default: runs/ENV-SEED")
    args = parser.parse_args()
    args.folder = args.folder or Path("runs", f"{args.env}-{args.seed}")

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    learner = new_learner(env := gym.make(args.env))
    fields = Field(env.observation_space.shape), env.action_space
    if (file := args.folder / "checkpoint.h5").exists():
        buffer, learner = TrajectoryBuffer.load(file, seed=args.seed), load_state(file, learner)
    else:
        limiter = RateLimiter(BATCH_SIZE, min_size=RANDOM_STEPS, tolerance=20 * BATCH_SIZE)
        buffer = TrajectoryBuffer.create(*fields, CAPACITY, limiter=limiter, seed=args.seed)
    weights = SharedWeights.create(actor := learner["actor"])
    candidates = SharedWeights.create({"actor": actor, "step": (step := buffer.collected)})
    with (
        SummaryWriter(args.folder) as board,
        Collectors(collect, args.collectors, args=(args, buffer, weights), seed=(args.seed, step)),
        Collectors(evaluate, 1, args=(args, candidates), seed=(args.seed, step, 1)) as evaluator,
    ):
        while step < args.steps:
            update(learner, buffer.sample(BATCH_SIZE, gamma=GAMMA, device="cpu"))
            weights.publish(actor)
            if (step := buffer.collected) >= args.steps or learner["updates"] % args.every == 0:
                buffer.save(file, state=learner)  # first, so that no curve gets ahead of it
                candidates.publish({"actor": actor, "step": step})
                for name, value in buffer.metrics().items():
                    board.add_scalar(name, value, step)
        evaluator.join()


if __name__ == "__main__":
    main()
