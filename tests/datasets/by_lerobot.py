"""Run by LeRobot's own Python. Writes datasets into a folder, each with what its loader gives."""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
from lerobot.configs import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset

FPS, CAMERAS = 30, ("observation.images.top", "observation.images.wrist")
OFFSETS = {CAMERAS[0]: [-2, 0], "observation.state": [-1, 0, 3], "action": range(10)}


def write(root, codec, rewards):
    rng, kind = np.random.default_rng(0), "video" if codec else "image"
    names = ["height", "width", "channels"]
    features = {camera: {"dtype": kind, "shape": (64, 96, 3), "names": names} for camera in CAMERAS}
    shapes = {"observation.state": (6,), "observation.grid": (2, 3), "action": (4,)}
    shapes |= {"next.reward": (1,)} if rewards else {}
    features |= {name: {"dtype": "float32", "shape": shape} for name, shape in shapes.items()}
    features |= {"next.done": {"dtype": "bool", "shape": (1,)}} if rewards else {}
    dataset = LeRobotDataset.create(
        "local/test",
        FPS,
        features,
        root,
        rgb_encoder=RGBEncoderConfig(vcodec=codec) if codec else None,
        video_files_size_in_mb=0.1 if codec == "libsvtav1" else 0.05,
        data_files_size_in_mb=0.002,
    )
    for episode, length in enumerate([20, 7, 33, 2, 25, 18]):
        for t in range(length):
            frame = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
            for camera in CAMERAS:
                frame[camera] = (
                    rng.integers(256, size=(16, 24, 3), dtype="u1").repeat(4, 0).repeat(4, 1)
                )
            if rewards:
                frame["next.done"] = np.array([t == length - 1 and episode % 2 == 0])
            dataset.add_frame(frame | {"task": f"tâche {episode % 3}"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def read(root):
    times = {name: [step / FPS for step in steps] for name, steps in OFFSETS.items()}
    dataset = LeRobotDataset("local/test", root, delta_timestamps=times, video_backend="pyav")
    items = [dataset[i] for i in range(len(dataset))]
    arrays = {name: np.array([item[name] for item in items]) for name in items[0]}
    for camera in CAMERAS:
        arrays[camera] = np.moveaxis(np.uint8((arrays[camera] * 255).round()), -3, -1)
    np.savez(root.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    for codec, rewards in ("libsvtav1", True), ("libsvtav1", False), ("h264", True), (None, False):
        write(root := Path(sys.argv[1]) / f"{codec}-{rewards}", codec, rewards)
        read(root)
