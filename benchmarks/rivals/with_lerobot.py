"""LeRobot's loader, on a dataset that it writes the first time. It is given one core."""

import os
import shutil

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from .robot import ACT, BATCH, CAMERAS, CHUNK, DATASET, EPISODES, FPS, SHAPE, STEPS, filmed
from .serving import serve


def write(root):
    camera = {"dtype": "video", "shape": SHAPE, "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (6,)}
    features = {**dict.fromkeys(CAMERAS, camera), "observation.state": vector, "action": vector}
    shutil.rmtree(root, ignore_errors=True)
    dataset = LeRobotDataset.create("local/robot", FPS, features, root)
    for episode in range(EPISODES):
        for images in zip(*filmed(episode, STEPS).values(), strict=True):
            numbers = dict.fromkeys(("observation.state", "action"), np.zeros(6, np.float32))
            dataset.add_frame(dict(zip(CAMERAS, images, strict=True)) | numbers | {"task": "look"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


if not DATASET.exists():
    write(draft := DATASET.with_suffix(".draft"))
    draft.rename(DATASET)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # as root, SVT-AV1 has raised it
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.set_num_threads(1)
times = {"action": [step / FPS for step in range(CHUNK)]}
dataset = LeRobotDataset("local/robot", DATASET, delta_timestamps=times, return_uint8=True)
sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=2**40)
batches = iter(torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler))
serve("lerobot", {ACT: lambda: next(batches)})
