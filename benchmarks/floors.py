"""Calls beside their floors: the least that the same work could cost."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import lz4.block
import numpy as np
import torch
from torch import nn

from shmreplay import SharedWeights

from .measure import FLOOR, OURS, Row, race
from .workloads import KEYWORDS, VECTOR, PlainCopy, atari_episodes, breakout, vector_episodes

ATARI_STEPS, FRAME_BYTES = 150_000, 84 * 84


def _beside(name, other, ours, floor, /, **names):
    return Row(name, race({OURS: ours, FLOOR: floor}, **names)).compared_with(other)


def _writer(buffer, obs, mode="NextStep"):
    writer = buffer.vector_writer(len(obs), autoreset_mode=mode)
    writer.reset(obs)
    return writer


def writing():
    """Writes beside their floors (µs a call)"""
    rows, step = VECTOR.rows(4096), "writer.step(action, obs, reward, never, never)"
    names = {"numpy": VECTOR.numpy(), "never": np.zeros(4096, bool), **rows}
    numpy = f"numpy.extend({KEYWORDS})"
    name, other = "Vector extend of 4,096", "Private NumPy arrays"
    yield _beside(name, other, f"ours.extend({KEYWORDS})", numpy, ours=VECTOR.ours(), **names)
    episodes = vector_episodes(VECTOR.capacity, 500)
    name = "Vector step of 4,096 environments"
    yield _beside(name, other, step, numpy, writer=_writer(episodes, rows["obs"]), **names)

    rows, final = VECTOR.rows(16), np.full(16, None)
    final[3] = rows["obs"][0]
    yield _beside(
        "Vector step of 16 environments, with a SameStep ending",
        "A step without an ending",
        "writer.step(action, obs, reward, one, never, info)",
        step,
        writer=_writer(episodes, rows["obs"], "SameStep"),
        never=np.zeros(16, bool),
        one=np.arange(16) == 3,
        info={"final_obs": final, "_final_obs": np.arange(16) == 3},
        **rows,
    )

    frames = breakout(100)
    obs = frames[10:90:10].copy()
    names = {"obs": obs, "action": np.zeros(8, int), "reward": np.zeros(8, np.float32)}
    names |= {"never": np.zeros(8, bool), "compress": lz4.block.compress}
    names["copy"] = PlainCopy(8 * FRAME_BYTES, ATARI_STEPS * FRAME_BYTES)
    for name, other, compress, floor in [
        ("Atari step of 8 environments", "A plain copy", None, "copy.write()"),
        (
            "The same with LZ4",
            "The codec alone",
            "lz4",
            "[compress(frame) for frame in obs[:, -1]]",
        ),
    ]:
        writer = _writer(atari_episodes(frames, ATARI_STEPS, compress), frames[9:89:10])
        yield _beside(name, other, step, floor, writer=writer, **names)


def reading():
    """Reads beside their floors (µs a call)"""
    torch.set_num_threads(1)
    names = {"rows": (rows := VECTOR.ours()), "out": rows.sample(32, device="cpu")}
    name, other = "Vector sample(32) as tensors", "The same as arrays"
    yield _beside(name, other, "rows.sample(32, device='cpu')", "rows.sample(32)", **names)
    name = "The same with out="
    yield _beside(name, other, "rows.sample(32, out=out)", "rows.sample(32)", **names)

    names["episodes"] = episodes = vector_episodes(VECTOR.capacity, 500)
    # Far more rows than the cache holds, or reading by id would have an easier job than drawing.
    names["ids"] = itertools.cycle([episodes.sample(256).ids for _ in range(4000)])
    names["rewards"], names["short"] = (
        np.ones(256, np.float32),
        vector_episodes(VECTOR.capacity, 20),
    )
    other, drawn = "`sample` of as many", "episodes.sample(256, n_step=3)"
    name = "Vector get of 256 transitions of 3 steps"
    yield _beside(name, other, "episodes.get(next(ids), n_step=3)", drawn, **names)
    name = "An update of one number in 256 steps"
    yield _beside(name, other, "episodes.update(next(ids), reward=rewards)", drawn, **names)
    far, near = (f"short.sample(256, offsets={{'obs': [{back}, 0]}})" for back in (-10_000, -50))
    yield _beside("An offset of -10,000, in episodes of 20", "One of -50", far, near, **names)
    for name, arguments, steps in [
        ("Vector sequences, 256 of 4 steps", "256, 4", 256 * 4),
        (
            "64 of 80 steps, with a burn-in and a stride of 40",
            "64, 80, burn_in=40, stride=40",
            64 * 120,
        ),
    ]:
        ours = f"episodes.sample_sequences({arguments})"
        yield _beside(name, "As many rows", ours, f"rows.sample({steps})", **names)

    atari = atari_episodes(breakout(100), ATARI_STEPS)
    yield _beside(
        "Atari sequences, 16 of 64 steps, without next_obs",
        "A plain copy",
        "atari.sample_sequences(16, 64, fields=fields)",
        "copy.read()",
        atari=atari,
        fields=["obs", "action", "reward", "terminated", "truncated", "mask"],
        copy=PlainCopy(16 * 64 * 4 * FRAME_BYTES, ATARI_STEPS * FRAME_BYTES),
    )

    yield _beside(
        "The same with joined=True, which has every observation",
        "With next_obs",
        "atari.sample(16, length=64, joined=True)",
        "atari.sample(16, length=64)",
        atari=atari,
    )

    with atari.loader(512, workers=2) as two, atari.loader(512) as one:
        take = "for _ in islice({}, 40): pass"  # far more than a loader has ready
        calls = {OURS: take.format("two"), FLOOR: take.format("one")}
        times = race(calls, two=two, one=one, islice=itertools.islice)
    each = {key: time / 40 for key, time in times.items()}
    row = Row("Atari loader(512, workers=2)", each)
    yield row.compared_with("One worker")

    copies = [PlainCopy(512 * 8 * FRAME_BYTES, ATARI_STEPS * FRAME_BYTES // 2) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        calls = {OURS: "list(pool.map(write, copies))", FLOOR: "list(map(write, copies))"}
        times = race(calls, pool=pool, copies=copies, write=PlainCopy.write)
    yield Row(
        "For scale: a plain copy of as much, by two threads",
        {k: time / 2 for k, time in times.items()},
    ).compared_with("By one")


def weights():
    """The weights of a 70,000-parameter MLP, beside a plain copy (µs a call)"""
    torch.set_num_threads(1)
    layers = nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4)
    model = nn.Sequential(*layers)
    size = 4 * sum(parameter.numel() for parameter in model.parameters())
    names = {"shared": SharedWeights.create(model), "model": model}
    times = race(
        {
            "publish": "shared.publish(model)",
            "both": "shared.publish(model); shared.pull(model)",
            "a plain copy": "far.write()",
            "one within the cache": "near.write()",
        },
        far=PlainCopy(size, 1 << 30),
        near=PlainCopy(size, 3 * size),
        **names,
    )
    publish, both = times.pop("publish"), times.pop("both")
    for name, time in ("publish", publish), ("pull", both - publish):
        yield Row(name, {OURS: time} | times).within("a plain copy")
