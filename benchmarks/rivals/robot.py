"""The robot's workload, for both sides: two cameras that pan over a photograph."""

from pathlib import Path

import numpy as np
from matplotlib import cbook
from PIL import Image

CAMERAS = "observation.images.top", "observation.images.wrist"
SMALL, VGA = (224, 224), (480, 640)
EPISODES, STEPS, FPS, BATCH, CHUNK = 8, 150, 30, 32, 100


def dataset_at(size):
    return Path(__file__).parent.parent.parent / "build" / "rivals" / f"lerobot-dataset-{size[0]}"


def filmed(episode, frames, size=SMALL):
    """For VGA, the photograph is enlarged, and gets a sensor's noise."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photograph = np.array(Image.open(file).resize((1024, 1200) if size == VGA else (512, 600)))
    rng, films = np.random.default_rng(episode), {}
    for camera in CAMERAS:
        angles = np.arange(frames)[:, None] * rng.uniform(0.01, 0.03, 2) + rng.uniform(0, 6, 2)
        corners = ((1 + np.sin(angles)) / 2 * np.subtract(photograph.shape[:2], size)).astype(int)
        film = np.array([photograph[y : y + size[0], x : x + size[1]] for y, x in corners])
        noise = rng.integers(5, size=film.shape, dtype=np.uint8) if size == VGA else 0
        films[camera] = np.minimum(film, 255 - noise) + noise
    return films
