"""Ape-X on CartPole: collector processes fill one shared buffer while a double DQN learns from it.

Exits 0 once the greedy policy averages 475 over 20 episodes, and 1 if time runs out first.
With --resume it suits a scheduler: it saves now and then and on SIGTERM, and goes on from there.
With --ray its collectors run on any nodes of the Ray cluster that this machine belongs to.
"""

import argparse
import signal
import sys
import time
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from shmreplay import Collectors, Field, RateLimiter, SharedWeights, TrajectoryBuffer, load_state
from shmreplay.ray import Collectors as RayCollectors

LANES, N_STEP, BATCH_SIZE, CHUNK, GOAL = 8, 3, 128, 8, 475
PUBLISH_EVERY, SAVE_EVERY = 10, 1000  # updates
SCALE = torch.tensor([1, 1, 12, 2])  # the pole's angle matters most, and is by far the smallest


class Network(nn.Sequential):
    def __init__(self):
        layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
        super().__init__(*layers)

    def forward(self, obs):
        return super().forward(torch.as_tensor(obs) * SCALE)


def td_error(network, target, batch):
    """Double DQN: the online network picks the next action, and the target network values it."""
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        future = target(batch["next_obs"]).gather(1, best)[:, 0]
    q = network(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
    return batch["reward"] + batch["discount"] * future - q


@torch.no_grad()
def collect(worker, buffer, weights):
    envs, network = gym.make_vec("CartPole-v1", LANES), Network()
    epsilon = np.geomspace(0.4, 0.05, worker.count)[worker.index]
    rng, ids = np.random.default_rng(worker.seed), []
    writer = buffer.vector_writer(envs, defer_priority=True)
    writer.reset(obs := envs.reset(seed=worker.seed)[0])
    while True:
        weights.pull(network)
        while len(ids) < CHUNK + N_STEP:
            explore = rng.random(LANES) < epsilon
            action = np.where(explore, rng.integers(2, size=LANES), network(obs).argmax(1).numpy())
            obs, *_ = result = envs.step(action)
            ids.append(writer.step(action, *result))
        # These steps have their n successors now. They can be drawn once they have a priority.
        chunk = buffer.get(np.ravel(ids[:CHUNK]), n_step=N_STEP, partial=True, device="cpu")
        buffer.update_priorities(chunk.ids, td_error(network, network, chunk).abs())
        del ids[:CHUNK]


@torch.no_grad()
def evaluate(network, seed):
    """The greedy policy's mean return over 20 episodes."""
    envs = gym.make_vec("CartPole-v1", 20)
    obs, returns, playing = envs.reset(seed=seed)[0], 0, np.ones(20, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(network(obs).argmax(1).numpy())
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def new_learner():
    """Everything that a resumed run needs, but for the buffer."""
    optimizer = torch.optim.Adam((network := Network()).parameters(), lr=1e-3, fused=True)
    return {"network": network, "target": deepcopy(network), "optimizer": optimizer, "updates": 0}


def update(learner, buffer, weights):
    network, target, optimizer, _ = learner.values()
    batch = buffer.sample(BATCH_SIZE, n_step=N_STEP, beta=0.4, device="cpu")
    error = td_error(network, target, batch)
    optimizer.zero_grad()
    (batch.weights * error.square()).mean().backward()
    nn.utils.clip_grad_norm_(network.parameters(), 10)
    optimizer.step()
    buffer.update_priorities(batch.ids, error.abs())
    learner["updates"] += 1
    if learner["updates"] % PUBLISH_EVERY == 0:
        weights.publish(network)
    if learner["updates"] % 50 == 0:
        target.load_state_dict(network.state_dict())


def learn(learner, buffer, weights, args, curve):
    """Returns the exit status."""
    signals, start = [], time.monotonic()
    for number in signal.SIGTERM, signal.SIGINT:  # only noted, so that no update is cut short
        signal.signal(number, lambda number, _: signals.append(number))
    while not signals and (seconds := time.monotonic() - start) < args.seconds:
        update(learner, buffer, weights)
        if (updates := learner["updates"]) % 200 == 0:
            played = buffer.metrics().get("episode_return", np.nan)
            curve.append((seconds, played, greedy := evaluate(learner["network"], updates)))
            counts = f"{seconds:5.1f} s {buffer.collected:7} steps {updates:6} updates"
            print(f"\r{counts}  collectors {played:3.0f}  greedy {greedy:3.0f}", end="")
            if greedy >= GOAL:
                return 0
        if args.resume and updates % SAVE_EVERY == 0:
            buffer.save(args.resume / "buffer.h5", state=learner)
    return 128 + signals[0] if signals else 1


def plot(curve, path):
    from matplotlib.figure import Figure

    points = np.reshape(curve, (-1, 3))
    axes = Figure().subplots(subplot_kw={"xlabel": "seconds", "ylabel": "return"})
    axes.legend(axes.plot(points[:, 0], points[:, 1:]), ["collectors", "greedy"])
    axes.figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=300, help="give up after this long")
    parser.add_argument("--plot", metavar="PNG", help="draw the learning curves in this file")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="start from, and save to, DIR")
    parser.add_argument("--ray", action="store_true", help="collect on a running Ray cluster")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    learner, curve = new_learner(), []
    if args.resume:
        args.resume.mkdir(parents=True, exist_ok=True)
    if args.resume and (file := args.resume / "buffer.h5").exists():
        buffer, learner = TrajectoryBuffer.load(file, seed=args.seed), load_state(file, learner)
        print(f"resumed with {len(buffer)} steps, after {learner['updates']} updates")
    else:
        spaces = Field(4), Field((), "int64")
        limiter = RateLimiter(samples_per_insert=16, min_size=1000, tolerance=4000)
        buffer = TrajectoryBuffer.create(*spaces, 10**5, alpha=0.6, limiter=limiter, seed=args.seed)
    weights = SharedWeights.create(learner["network"])
    options = {"args": (buffer, weights), "restarts": 30, "seed": (args.seed, buffer.collected)}
    with (RayCollectors if args.ray else Collectors)(collect, args.collectors, **options):
        status = learn(learner, buffer, weights, args, curve)
        if args.resume:
            buffer.save(args.resume / "buffer.h5", state=learner)
    print("\n" + {0: "solved", 1: "out of time"}.get(status, "interrupted"))
    if args.plot:
        plot(curve, args.plot)
    return status


if __name__ == "__main__":
    sys.exit(main())
