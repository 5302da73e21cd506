"""A DQN on CartPole that trains only on spread views, beside the same on `sample`."""

import contextlib
import copy
import statistics
import time

import gymnasium as gym
import numpy as np
import torch

from shmreplay import Collectors, RateLimiter, ReplayBuffer, SharedWeights

from .end_to_end import CARTPOLE, make_network
from .measure import Row

SEEDS, LANES, BATCH, SECONDS = 40, 8, 128, 60
SCALE = np.float32([1, 1, 12, 2])
BATCHES = {
    "view(spread=True)": lambda buffer: buffer.view(BATCH, spread=True, device="cpu"),
    "sample": lambda buffer: contextlib.nullcontext(buffer.sample(BATCH, device="cpu")),
}


@torch.no_grad()
def _greedy(network, obs):
    return network(torch.from_numpy(obs * SCALE)).argmax(1).numpy()


def _collect(worker, buffer, weights):
    envs, network = gym.make_vec("CartPole-v1", LANES), make_network()
    rng, obs = np.random.default_rng(worker.seed), envs.reset(seed=worker.seed)[0]
    playing = np.ones(LANES, bool)
    while True:
        weights.pull(network)
        explore = rng.random(LANES) < 0.2
        action = np.where(explore, rng.integers(2, size=LANES), _greedy(network, obs))
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        step = obs * SCALE, action, reward, next_obs * SCALE, terminated
        buffer.extend(*(values[playing] for values in step))
        obs, playing = next_obs, ~(terminated | truncated)


def _is_solved(network, seed):
    envs = gym.make_vec("CartPole-v1", 20)
    obs, returns, playing = envs.reset(seed=seed)[0], 0, np.ones(20, bool)
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(_greedy(network, obs))
        returns += reward * playing
        playing &= ~(terminated | truncated)
    return returns.mean() >= 475


def _learn(next_batch, seed):
    """The seconds and the updates that it took."""
    torch.manual_seed(seed)
    network, limiter = make_network(), RateLimiter(16, min_size=1000, tolerance=4000)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), fused=True)
    with (
        ReplayBuffer.create(CARTPOLE.fields, 100_000, limiter=limiter, seed=seed) as buffer,
        SharedWeights.create(network) as weights,
        Collectors(_collect, 1, args=(buffer, weights), seed=seed, start_method="fork"),
    ):
        buffer.wait_for(1000)
        start, updates = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < SECONDS:
            with next_batch(buffer) as batch:
                obs, action, reward, next_obs, done = batch.values()
                goal = reward + 0.99 * ~done * target(next_obs).amax(1).detach()
                optimizer.zero_grad()
                (goal - network(obs).gather(1, action[:, None])[:, 0]).square().mean().backward()
            optimizer.step()
            updates += 1
            if updates % 50 == 0:
                weights.publish(network)
                target.load_state_dict(network.state_dict())
            if updates % 200 == 0 and _is_solved(network, updates):
                break
    return seconds, updates


def spread_dqn():
    """A one-step DQN on CartPole, until the greedy policy averages 475 (means of 40 seeds)"""
    torch.set_num_threads(1)
    runs = [{key: _learn(call, seed) for key, call in BATCHES.items()} for seed in range(SEEDS)]
    for key in BATCHES:
        seconds, updates = zip(*(run[key] for run in runs), strict=True)
        values = {"seconds": statistics.mean(seconds), "updates": statistics.mean(updates)}
        yield Row(key, values | {f"solved in {SECONDS} s": sum(s < SECONDS for s in seconds)})
