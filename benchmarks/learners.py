"""What stands between a buffer and a training step: rollouts, prefetching, the GPU, and files."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from shmreplay import ReplayBuffer, RolloutBuffer

from .measure import OURS, Row, race
from .workloads import IMAGE, VECTOR


def rollouts():
    """A rollout of 64 lanes and 256 steps: add, GAE and an epoch of minibatches (µs)"""
    from gymnasium.spaces import Box
    from stable_baselines3.common import buffers

    spaces, rows, values = (Box(0, 1, (17,)), Box(0, 1, (6,))), VECTOR.rows(64), torch.rand(64)
    obs, action, reward, done = rows["obs"], rows["action"], rows["reward"], np.arange(64) == 0
    ours, peer = (
        RolloutBuffer.create(*spaces, 64, 256),
        buffers.RolloutBuffer(256, *spaces, "cpu", n_envs=64),
    )
    writer, never = ours.writer(range(64), "SameStep"), np.zeros(64, bool)

    def our_cycle(batch_size):
        for _ in range(256):
            writer.add(obs, action, reward, done, never, value=values, log_prob=values)
        writer.finish(values)
        ours.wait_full()
        list(ours.minibatches(batch_size, device="cpu"))
        ours.reset()
        writer.wait_reset()

    def their_cycle(batch_size):
        for _ in range(256):
            peer.add(obs, action, reward, done, values, values)
        peer.compute_returns_and_advantage(values, done)
        list(peer.get(batch_size))
        peer.reset()

    for n in (64, 256, 4096):
        times = race(
            {OURS: f"ours({n})", "SB3": f"theirs({n})"}, ours=our_cycle, theirs=their_cycle
        )
        yield Row(f"minibatches of {n}", times).faster("SB3")


def loader():
    """Image batches and a training step as long as a sample (µs a step)"""
    torch.set_num_threads(1)
    buffer = IMAGE.ours()
    for n in (32, 256):
        # A training step that leaves the GIL and the memory bus free, as one on a GPU does.
        seconds = race({"": f"buffer.sample({n})"}, buffer=buffer)[""] / 1e6
        with buffer.loader(n) as batches:
            calls = {
                "with loader": "next(batches); sleep(seconds)",
                "without": f"buffer.sample({n}); sleep(seconds)",
                "the step alone": "sleep(seconds)",
            }
            times = race(calls, batches=batches, buffer=buffer, sleep=time.sleep, seconds=seconds)
        hidden = (times["without"] - times["with loader"]) / (
            times["without"] - times["the step alone"]
        )
        yield Row(f"batches of {n}", times).note(f"{hidden:.0%} hidden")


def gpu():
    """A random batch onto the GPU (µs until it is there)"""
    if not torch.cuda.is_available():
        return
    for workload, cases in (IMAGE, (512, 32)), (VECTOR, (256, 8192)):
        names = {
            "ours": workload.ours(),
            "numpy": workload.numpy(),
            "torch": torch,
            "wait": torch.cuda.synchronize,
        }
        for n in cases:
            pinned = torch.empty(
                sum(a.nbytes for a in workload.rows(n).values()), dtype=torch.uint8, pin_memory=True
            )
            calls = {
                OURS: f"ours.sample({n}, device='cuda'); wait()",
                "NumPy": f"[torch.from_numpy(array).cuda() for array in numpy.sample({n})]; wait()",
                "the bus": "pinned.cuda(non_blocking=True); wait()",
            }
            row = Row(f"{workload.name}, {n}", race(calls, **names, pinned=pinned)).faster("NumPy")
            yield row.within("the bus") if n == 512 else row


def files():
    """A full buffer to and from a file (ms)"""

    def write(path, data):
        with open(path, "wb") as file:
            file.write(data)
            os.fsync(file.fileno())

    for workload in (VECTOR, IMAGE):
        with tempfile.TemporaryDirectory() as directory, workload.ours(alpha=0.6) as buffer:
            checkpoint, plain = Path(directory, "checkpoint"), Path(directory, "plain")
            buffer.save(checkpoint)
            data = checkpoint.read_bytes()
            names = {
                "buffer": buffer,
                "checkpoint": checkpoint,
                "plain": plain,
                "data": data,
                "write": write,
                "load": ReplayBuffer.load,
            }
            for name, calls in {
                "save": {OURS: "buffer.save(checkpoint)", "plain I/O": "write(plain, data)"},
                "load": {OURS: "load(checkpoint)", "plain I/O": "plain.read_bytes()"},
            }.items():
                times = {key: us / 1000 for key, us in race(calls, rounds=3, **names).items()}
                yield Row(f"{workload.name} {name}, {len(data) / 1e6:,.0f} MB", times).within(
                    "plain I/O"
                )
