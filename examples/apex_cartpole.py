"""Ape-X on CartPole: collector processes fill one shared buffer while a double DQN learns from it.

Exits 0 once the greedy policy averages 475 over 20 episodes, and 1 if time runs out first.
"""

import argparse
import contextlib
import copy
import multiprocessing
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from shmreplay import ClosedError, Field, RateLimiter, SharedWeights, TrajectoryBuffer

N_STEP, BATCH_SIZE, CHUNK = 3, 128, 32
GOAL, EPISODES, BEST_RETURN = 475, 20, 500


def make_env():
    scale = np.float32([1, 1, 12, 2])  # the pole's angle matters most, and is by far the smallest
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs * scale, None)


def make_network():
    layers = nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    return nn.Sequential(*layers)


@torch.no_grad()
def greedy(network, obs):
    return network(torch.from_numpy(obs)).argmax().item()


def td_error(network, target, batch):
    """Double DQN: the online network picks the next action, and the target network values it."""
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        future = target(batch["next_obs"]).gather(1, best)[:, 0]
    q = network(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
    return batch["reward"] + batch["discount"] * future - q


def collect(buffer, weights, epsilon, seed):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the learner stops us, through shutdown()
    torch.set_num_threads(1)
    env, network, rng = make_env(), make_network(), np.random.default_rng(seed)
    writer, ids = buffer.writer(defer_priority=True), []
    with contextlib.suppress(ClosedError):
        writer.reset(obs := env.reset(seed=seed)[0])
        while True:
            weights.pull(network)
            while len(ids) < CHUNK + N_STEP:
                action = rng.integers(2) if rng.random() < epsilon else greedy(network, obs)
                obs, reward, terminated, truncated, _ = env.step(action)
                ids.append(writer.step(action, obs, reward, terminated, truncated, timeout=60))
                if terminated or truncated:
                    writer.reset(obs := env.reset()[0])
            # These steps have their n successors now. They can be drawn once they have a priority.
            chunk = buffer.get(ids[:CHUNK], n_step=N_STEP, partial=True, device="cpu")
            buffer.update_priorities(chunk.ids, td_error(network, network, chunk).abs())
            del ids[:CHUNK]


def evaluate(network, env):
    """The greedy policy's mean return. Stops early once the goal is out of reach."""
    returns = []
    while len(returns) < EPISODES:
        obs, total, done = env.reset()[0], 0.0, False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(greedy(network, obs))
            total, done = total + reward, terminated or truncated
        returns.append(total)
        if sum(returns) + BEST_RETURN * (EPISODES - len(returns)) < GOAL * EPISODES:
            break
    return np.mean(returns)


def learn(buffer, weights, network, args, curve):
    target, env = copy.deepcopy(network), make_env()
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
    env.reset(seed=args.seed + 999)
    buffer.wait_for(1000, timeout=60)
    start, updates, added = time.monotonic(), 0, buffer.stats()["added"]
    while time.monotonic() - start < args.seconds:
        batch = buffer.sample(BATCH_SIZE, n_step=N_STEP, beta=0.4, device="cpu", timeout=60)
        error = td_error(network, target, batch)
        optimizer.zero_grad()
        (batch.weights * error.square()).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimizer.step()
        buffer.update_priorities(batch.ids, error.abs())
        updates += 1
        if updates % 10 == 0:
            weights.publish(network)
        if updates % 50 == 0:
            target.load_state_dict(network.state_dict())
        if updates % 200 == 0:
            score, seconds = evaluate(network, env), time.monotonic() - start
            steps = buffer.stats()["added"] - added
            curve.append((seconds, score))
            rates = f"{steps / seconds:6.0f} steps/s {updates / seconds:5.0f} updates/s"
            print(f"\r{seconds:5.1f} s {rates}  return {score:5.1f}", end="", flush=True)
            if score >= GOAL:
                return True
    return False


def plot(curve, path):
    from matplotlib.figure import Figure

    axes = Figure().subplots(subplot_kw={"xlabel": "seconds", "ylabel": "greedy return"})
    axes.plot(*zip(*curve, strict=True))
    axes.figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=300, help="give up after this long")
    parser.add_argument("--plot", metavar="PNG", help="draw the learning curve in this file")
    parser.add_argument("--resume", type=Path, metavar="DIR", help="start from, and save to, DIR")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    spaces, network, curve = (Field(4), Field((), "int64")), make_network(), []
    limiter = RateLimiter(samples_per_insert=16, min_size=1000, tolerance=4000)
    if args.resume and (args.resume / "network.pt").exists():
        buffer = TrajectoryBuffer.load(args.resume / "buffer.h5", seed=args.seed)
        network.load_state_dict(torch.load(args.resume / "network.pt", weights_only=True))
        print(f"resumed with {len(buffer)} steps")
    else:
        buffer = TrajectoryBuffer.create(*spaces, 10**5, alpha=0.6, limiter=limiter, seed=args.seed)
    weights = SharedWeights.create(network)
    context = multiprocessing.get_context("fork")
    for i, epsilon in enumerate(np.geomspace(0.4, 0.05, args.collectors)):
        arguments = (buffer, weights, epsilon, 1000 * args.seed + i)
        context.Process(target=collect, args=arguments, daemon=True).start()
    try:
        solved = learn(buffer, weights, network, args, curve)
        print("\nsolved" if solved else "\nout of time")
        return 0 if solved else 1
    except KeyboardInterrupt:
        print("\ninterrupted")
        return 130
    finally:
        buffer.shutdown()
        if args.resume:
            args.resume.mkdir(parents=True, exist_ok=True)
            buffer.save(args.resume / "buffer.h5")
            torch.save(network.state_dict(), args.resume / "network.pt")
        if args.plot:
            plot(curve, args.plot)


if __name__ == "__main__":
    sys.exit(main())
