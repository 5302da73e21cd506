"""LeRobot's loader, on datasets that it writes the first time. It is given one core."""

import os
import shutil

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from .robot import BATCH, CAMERAS, CHUNK, EPISODES, FPS, SMALL, STEPS, VGA, dataset_at, filmed
from .serving import serve


def write(root, size):
    camera = {"dtype": "video", "shape": (*size, 3), "names": ["height", "width", "channels"]}
    vector = {"dtype": "float32", "shape": (6,)}
    features = {**dict.fromkeys(CAMERAS, camera), "observation.state": vector, "action": vector}
    shutil.rmtree(root, ignore_errors=True)
    dataset = LeRobotDataset.create("local/robot", FPS, features, root)
    for episode in range(EPISODES):
        for images in zip(*filmed(episode, STEPS, size).values(), strict=True):
            numbers = dict.fromkeys(("observation.state", "action"), np.zeros(6, np.float32))
            dataset.add_frame(dict(zip(CAMERAS, images, strict=True)) | numbers | {"task": "look"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def next_batch(size):
    times = {"action": [step / FPS for step in range(CHUNK)]}
    dataset = LeRobotDataset(
        "local/robot", dataset_at(size), delta_timestamps=times, return_uint8=True
    )
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=2**40)
    return iter(torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler)).__next__


for size in SMALL, VGA:
    if not dataset_at(size).exists():
        write(draft := dataset_at(size).with_suffix(".draft"), size)
        draft.rename(dataset_at(size))
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # as root, SVT-AV1 raises it
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
torch.set_num_threads(1)
serve("lerobot", {str(size): next_batch(size) for size in (SMALL, VGA)})
