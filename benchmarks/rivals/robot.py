"""The robot's workload, for both sides: two cameras that pan over a photograph."""

from pathlib import Path

import numpy as np
from matplotlib import cbook
from PIL import Image

DATASET = Path(__file__).parent.parent.parent / "build" / "rivals" / "lerobot-dataset"
CAMERAS, SHAPE = ("observation.images.top", "observation.images.wrist"), (224, 224, 3)
EPISODES, STEPS, FPS, BATCH, CHUNK = 8, 150, 30, 32, 100
ACT = "ACT's batch"


def filmed(episode, frames):
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photograph = np.array(Image.open(file))
    rng, films = np.random.default_rng(episode), {}
    for camera in CAMERAS:
        angles = np.arange(frames)[:, None] * rng.uniform(0.01, 0.03, 2) + rng.uniform(0, 6, 2)
        corners = ((1 + np.sin(angles)) / 2 * np.subtract(photograph.shape[:2], 224)).astype(int)
        films[camera] = np.array([photograph[y : y + 224, x : x + 224] for y, x in corners])
    return films
