"""Policies and observations for every way to act. Environments cost nothing here."""

import numpy as np
import torch
from torch import nn

SHAPES = {"Linear": ((4,), "float32"), "CNN": ((4, 84, 84), "uint8")}
CASES = (
    ("Linear", 1, 1),
    ("Linear", 2, 16),
    ("CNN", 8, 1),
    ("CNN", 2, 16),
)  # workers, and their envs
WARM_UP, SECONDS = 0.5, 1.0


def observations(kind, count):
    shape, dtype = SHAPES[kind]
    return np.random.default_rng(0).integers(255, size=(count, *shape)).astype(dtype)


def make_policy(kind):
    """From a tensor of observations to their actions. The CNN is that of the 2013 DQN."""
    torch.set_num_threads(1)
    if kind == "Linear":
        linear = nn.Linear(4, 2).requires_grad_(False)
        return lambda obs: linear(obs).argmax(1)
    torso = nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()
    cnn = nn.Sequential(*torso, nn.Linear(2592, 256), nn.ReLU(), nn.Linear(256, 2))
    cnn.requires_grad_(False)
    return lambda obs: cnn(obs.float().div_(255)).argmax(1)
