"""Ape-X on Atari: each frame is stored once, and one server acts for all the collectors.

The learner and the server use the GPU if there is one. Collectors only step their games, and never
import torch, which is why this file imports it inside functions. Learning a game takes millions of
steps and many cores; --steps bounds the run.
"""

import argparse
import contextlib
import copy
import os
import time

import ale_py
import numpy as np

from shmreplay import (
    Collectors,
    Field,
    InferenceChannel,
    RateLimiter,
    SharedWeights,
    TrajectoryBuffer,
)

N_STEP, CHUNK = 3, 16


def make_envs(game, count):
    """Grey 84 x 84 frames in stacks of 4, frame skip 4, no-op starts and clipped rewards."""
    return ale_py.AtariVectorEnv(game, count, num_threads=1)


def make_network(actions):
    """The Nature DQN torso with a dueling head, and the device that it is on."""
    import torch
    from torch import nn

    class Network(nn.Sequential):
        def forward(self, frames):
            out = super().forward(frames / 255)
            return out[:, :1] + out[:, 1:] - out[:, 1:].mean(1, keepdim=True)

    network = Network(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 1 + actions)),
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return network.to(device), device


def serve(worker, channel, weights):
    network, device = make_network(channel.outputs["q"].shape[0])
    network.requires_grad_(False)
    for request in channel.requests(device=device):
        weights.pull(network)
        request.reply(q=network(request["obs"]))


def collect(worker, buffer, channel, game, lanes):
    envs, rng = make_envs(game, lanes), np.random.default_rng(worker.seed)
    epsilons = 0.4 ** np.linspace(1, 8, worker.count * lanes)[worker.index :: worker.count]
    client, recent = channel.client(lanes), []
    writer = buffer.vector_writer(envs, defer_priority=True)
    writer.reset(obs := envs.reset(seed=worker.seed)[0])
    while True:
        while len(recent) < CHUNK + N_STEP:
            q = client(obs=obs)["q"]
            explore = rng.random(lanes) < epsilons
            action = np.where(explore, rng.integers(q.shape[1], size=lanes), q.argmax(1))
            obs, *_ = result = envs.step(action)
            recent.append((writer.step(action, *result), q[np.arange(lanes), action], q.max(1)))
        # The values that were acted on give each step its first priority.
        ids, taken, best = map(np.array, zip(*recent, strict=True))
        fields = ["reward", "discount"]
        chunk = buffer.get(ids[:CHUNK].ravel(), n_step=N_STEP, partial=True, fields=fields)
        found = np.isin(ids[:CHUNK], chunk.ids)
        goal = chunk["reward"] + chunk["discount"] * best[N_STEP:][found]
        buffer.update_priorities(chunk.ids, abs(goal - taken[:CHUNK][found]))
        del recent[:CHUNK]


def learn(network, batches, buffer, weights):
    """Yields the number of updates, after each."""
    import torch

    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4, eps=1.5e-4)
    for updates, batch in enumerate(batches, 1):
        with torch.no_grad():
            best = network(batch["next_obs"]).argmax(1, keepdim=True)
            future = target(batch["next_obs"]).gather(1, best)[:, 0]
        q = network(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        goal = batch["reward"] + batch["discount"] * future
        losses = torch.nn.functional.huber_loss(q, goal, reduction="none")
        optimizer.zero_grad()
        (batch.weights * losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 40)
        optimizer.step()
        buffer.update_priorities(batch.ids, (goal - q).abs())
        if updates % 50 == 0:
            weights.publish(network)
        if updates % 2500 == 0:
            target.load_state_dict(network.state_dict())
        yield updates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="pong")
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--collectors", type=int, default=max(1, os.cpu_count() - 2))
    parser.add_argument("--envs", type=int, default=4, help="for each collector")
    parser.add_argument("--capacity", type=int, default=500_000, help="at 7.2 kB a step")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--warm-up", type=int, default=20_000, help="steps before learning")
    args = parser.parse_args()

    envs, lanes = make_envs(args.game, 1), args.collectors * args.envs
    observation, action = envs.single_observation_space, envs.single_action_space
    network, device = make_network(action.n)
    # The learner must not start before every collector could have given its first priorities.
    warm_up = max(args.warm_up, 2 * lanes * (CHUNK + N_STEP))
    limiter = RateLimiter(
        samples_per_insert=4, min_size=warm_up, tolerance=4 * (args.batch_size + lanes * CHUNK)
    )
    buffer = TrajectoryBuffer.create(
        observation, action, args.capacity, frame_stack=4, alpha=0.6, limiter=limiter
    )
    channel = InferenceChannel.create({"obs": observation}, {"q": Field(action.n)}, lanes)
    weights, start, score = SharedWeights.create(network), time.monotonic(), np.nan
    shared = buffer, channel, args.game, args.envs
    with (
        contextlib.suppress(KeyboardInterrupt),
        Collectors(serve, 1, args=(channel, weights)),
        Collectors(collect, args.collectors, args=shared),
        buffer.loader(args.batch_size, n_step=N_STEP, device=device) as batches,
    ):
        for updates in learn(network, batches, buffer, weights):
            score = buffer.metrics().get("episode_return", score)
            steps, seconds = buffer.collected, time.monotonic() - start
            rates = f"{steps / seconds:.0f} steps/s, {updates / seconds:.1f} updates/s"
            print(f"\r{steps} steps, {rates}, last return {score:4.0f}", end="", flush=True)
            if steps >= args.steps:
                break
    print()


if __name__ == "__main__":
    main()
