"""Run by LeRobot's own Python, with one of these and a folder:

write: fills it with datasets, each beside an .npz file of what its loader gives.
read: leaves such a file beside that dataset.
train: also trains ACT on it, and writes "shorter" beside it, which lacks episode 1.
"""

import copy
import os
import sys
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
from lerobot.configs import RGBEncoderConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset

FPS, CAMERAS = 30, ("observation.images.top", "observation.images.wrist")
DEPTH = "observation.images.depth"
OFFSETS = {CAMERAS[0]: [-2, 0], "observation.state": [-1, 0, 3], "action": range(10)}


def write(root, codec, rewards):
    rng, kind = np.random.default_rng(0), "video" if codec else "image"
    names = ["height", "width", "channels"]
    features = {camera: {"dtype": kind, "shape": (64, 96, 3), "names": names} for camera in CAMERAS}
    depth = {"dtype": kind, "shape": (64, 96, 1), "names": names, "info": {"is_depth_map": True}}
    features |= {DEPTH: depth, f"{DEPTH}_in_metres": copy.deepcopy(depth)}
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
            frame[DEPTH] = rng.integers(11_000, size=(64, 96, 1), dtype="u2")
            frame[f"{DEPTH}_in_metres"] = 11 * rng.random((64, 96, 1), np.float32)
            if rewards:
                frame["next.done"] = np.array([t == length - 1 and episode % 2 == 0])
            dataset.add_frame(frame | {"task": f"tâche {episode % 3}"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def read(root, offsets):
    times = {name: [step / FPS for step in steps] for name, steps in offsets.items()}
    dataset = LeRobotDataset("local/test", root, delta_timestamps=times, video_backend="pyav")
    items = [dataset[i] for i in range(len(dataset))]
    arrays = {name: np.array([item[name] for item in items]) for name in items[0]}
    for name in dataset.meta.camera_keys:
        if name not in dataset.meta.depth_keys:
            arrays[name] = np.uint8((arrays[name] * 255).round())
        arrays[name] = np.moveaxis(arrays[name], -3, -1)
    np.savez(root.with_suffix(".npz"), **arrays)


def train(root):
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.factory import make_policy, make_pre_post_processors

    dataset = LeRobotDataset("local/test", root, delta_timestamps={"action": [0, 1 / FPS]})
    sizes = {"dim_model": 32, "dim_feedforward": 64, "chunk_size": 2, "n_action_steps": 2}
    config = ACTConfig(device="cpu", pretrained_backbone_weights=None, **sizes)
    torch.manual_seed(0)
    policy = make_policy(config, dataset.meta)
    prepare, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    optimizer, losses = torch.optim.Adam(policy.parameters(), 1e-3), []
    for _ in range(5):
        for batch in torch.utils.data.DataLoader(dataset, 13):
            optimizer.zero_grad()
            (loss := policy(prepare(batch))[0]).backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < losses[0] / 2, losses
    delete_episodes(dataset, [1], root.with_name("shorter"), "local/shorter")


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    if job == "write":
        kinds = ("libsvtav1", True), ("libsvtav1", False), ("h264", True), (None, False)
        for codec, rewards in kinds:
            write(root := folder / f"{codec}-{rewards}", codec, rewards)
            read(root, OFFSETS)
    else:
        read(folder, {})
    if job == "train":
        train(folder)
