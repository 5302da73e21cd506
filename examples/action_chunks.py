"""Imitation from a camera, with chunks of actions: drive gymnasium's mountain car up its hill.

Collectors record a scripted expert, which knows the car's speed, and store what a camera sees as
JPEGs. The policy sees only two such frames, and plans the next eight actions. It learns in epochs
over all the steps. Exits 0 once it reaches the flag from 9 of 10 starts, and 1 if time runs out.
"""

import argparse
import os
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from shmreplay import Collectors, Field, TrajectoryBuffer

CAMERA = Field((50, 150, 3), "uint8", compress="jpeg")
OFFSETS = {"obs": [-4, 0], "action": range(8)}  # two frames show which way the car rolls
STEPS, TRIALS, GOAL = 6000, 10, 9


def make_env():
    os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")  # it needs no screen
    return gym.make("MountainCarContinuous-v0", render_mode="rgb_array", max_episode_steps=250)


def look(env):
    return env.render()[::8, ::4]


def collect(worker, buffer):
    env, writer, rng = make_env(), buffer.writer(), np.random.default_rng(worker.seed)
    while True:
        state, _ = env.reset(seed=int(rng.integers(2**31)), options={"low": -1.0, "high": 0.0})
        writer.reset(look(env))
        is_over = False
        while not is_over:
            action = np.float32([1 if state[1] >= 0 else -1])  # push the way that it rolls
            state, reward, terminated, truncated, _ = env.step(action)
            writer.step(action, look(env), reward, terminated, truncated)
            is_over = terminated or truncated


class Policy(nn.Module):
    def __init__(self, background):
        super().__init__()
        self.register_buffer("background", background.float().mean(0))
        self.layers = nn.Sequential(
            *(nn.Conv2d(6, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 16, 5, 3), nn.ReLU(), nn.Flatten()),
            *(nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, len(OFFSETS["action"]))),
        )

    def forward(self, frames):
        """From `[batch, time, height, width, channels]` to `[batch, time, 1]`."""
        images = ((frames - self.background) / 64).movedim(-1, 2).flatten(1, 2)
        return self.layers(images)[..., None]


@torch.no_grad()
def reaches_the_flag(policy, env, seed):
    env.reset(seed=seed)
    frames = [look(env)] * 2  # before an episode's start, offsets repeat its first frame too
    while True:
        chunk = policy(torch.from_numpy(np.stack(frames[-2:]))[None])[0].clamp(-1, 1).numpy()
        for action in chunk[:4]:  # and then it looks again
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                return terminated
        frames.append(look(env))


def learn(buffer, args, start):
    policy, env = Policy(buffer.sample(256, device="cpu")["obs"]), make_env()
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
    options = {"offsets": OFFSETS, "fields": ["obs", "action", "mask"], "device": "cpu"}
    epoch = 0
    while time.monotonic() - start < args.seconds:
        for batch in buffer.epoch(64, seed=1000 * args.seed + epoch, **options):
            errors = (policy(batch["obs"]) - batch["action"]).square()
            optimizer.zero_grad()
            (loss := errors[batch["mask"]["action"]].mean()).backward()
            optimizer.step()
        epoch += 1
        reached = sum(reaches_the_flag(policy, env, TRIALS * epoch + i) for i in range(TRIALS))
        seconds = time.monotonic() - start
        print(f"{seconds:5.1f} s  epoch {epoch}  loss {loss:.3f}  reached {reached} of {TRIALS}")
        if reached >= GOAL:
            return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=280, help="give up after this long")
    args, start = parser.parse_args(), time.monotonic()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    buffer = TrajectoryBuffer.create(CAMERA, Field(1), 2 * STEPS)
    with Collectors(collect, args.collectors, args=(buffer,), seed=args.seed):
        buffer.wait_for(STEPS)
    stored, raw = buffer.stats()["used_bytes"], len(buffer) * np.prod(CAMERA.shape)
    print(f"{len(buffer):,} steps take {stored / 1e6:.0f} MB, and would take {raw / 1e6:.0f} raw")
    solved = learn(buffer, args, start)
    print("solved" if solved else "out of time")
    return 0 if solved else 1


if __name__ == "__main__":
    sys.exit(main())
