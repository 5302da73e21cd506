"""One process, full buffers: every operation beside its peers."""

import numpy as np

from shmreplay import Field, ReplayBuffer

from .measure import OURS, Row, race
from .workloads import IMAGE, KEYWORDS, VECTOR, PlainCopy, atari_episodes, breakout, vector_episodes


def _torchrl():
    import torch
    from tensordict import TensorDict
    from torchrl import data

    def pack(rows):
        return TensorDict(
            {key: torch.from_numpy(array) for key, array in rows.items()}, [len(rows["obs"])]
        )

    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(VECTOR.capacity))
    VECTOR.fill(lambda **rows: buffer.extend(pack(rows)))
    return buffer.share(True), pack(VECTOR.rows(64))


def _sb3():
    from gymnasium.spaces import Box
    from stable_baselines3.common import buffers

    buffer = buffers.ReplayBuffer(VECTOR.capacity, Box(0, 1, (17,)), Box(0, 1, (6,)), "cpu")
    for array in (
        buffer.observations,
        buffer.next_observations,
        buffer.actions,
        buffer.rewards,
        buffer.dones,
        buffer.timeouts,
    ):
        array[:] = 1
    buffer.full = True
    return buffer


def vector():
    """Uniform Vector rows (µs a call)"""
    (torchrl, packed), row, rows = _torchrl(), VECTOR.row(), VECTOR.rows(64)
    names = {
        "ours": VECTOR.ours(),
        "cpprb": VECTOR.cpprb(),
        "numpy": VECTOR.numpy(),
        "torchrl": torchrl,
        "sb3": _sb3(),
    }
    calls = {
        OURS: f"ours.add({KEYWORDS})",
        "cpprb": f"cpprb.add({KEYWORDS})",
        "TorchRL": "torchrl.add(one)",
    }
    calls |= {
        "SB3": "sb3.add(obs, next_obs, action, reward, done, infos)",
        "NumPy": f"numpy.add({KEYWORDS})",
    }
    yield (
        Row("add", race(calls, **names, **row, one=packed[0], infos=[{}]))
        .faster("cpprb")
        .faster("NumPy")
    )

    calls = {
        OURS: f"ours.extend({KEYWORDS})",
        "cpprb": f"cpprb.add({KEYWORDS})",
        "TorchRL": "torchrl.extend(packed)",
        "NumPy": f"numpy.extend({KEYWORDS})",
    }
    yield Row("extend of 64", race(calls, **names, **rows, packed=packed)).faster("cpprb")

    calls = {
        key: f"{name}.sample(256)"
        for key, name in zip((OURS, "cpprb", "NumPy", "TorchRL", "SB3"), names, strict=True)
    }
    yield Row("sample(256)", race(calls, **names)).faster("cpprb").faster("NumPy")


def image():
    """Image rows (µs a call)"""
    row_bytes = sum(array.nbytes for array in IMAGE.rows(1).values())
    names = {"ours": IMAGE.ours(), "cpprb": IMAGE.cpprb()}
    calls = {
        OURS: f"ours.add({KEYWORDS})",
        "cpprb": f"cpprb.add({KEYWORDS})",
        "a plain copy": "copy.write()",
    }
    copy = PlainCopy(row_bytes, row_bytes * IMAGE.capacity)
    yield Row("add", race(calls, **names, **IMAGE.row(), copy=copy)).within("a plain copy")
    calls = {OURS: "ours.sample(32)", "cpprb": "cpprb.sample(32)", "a plain copy": "copy.read()"}
    copy = PlainCopy(32 * row_bytes, row_bytes * IMAGE.capacity)
    yield Row("sample(32)", race(calls, **names, copy=copy)).within("a plain copy")


def episodes():
    """Episodes (µs a call)"""
    obs, capacity = breakout(100), 150_000
    atari = atari_episodes(obs, capacity)
    size, copy = atari.stats()["nbytes"], PlainCopy(64 * obs[0].nbytes, capacity * 84 * 84)
    times = race(
        {OURS: "atari.sample(32, n_step=3)", "a plain copy": "copy.read()"}, atari=atari, copy=copy
    )
    yield (
        Row("Atari sample(32, n_step=3)", times)
        .within("a plain copy")
        .note(f"{size / capacity:,.0f} B a step")
    )

    names = {"episodes": vector_episodes(VECTOR.capacity, 500), "rows": VECTOR.ours()}
    times = race(
        {OURS: "episodes.sample(256, n_step=3)", "ReplayBuffer": "rows.sample(256)"}, **names
    )
    yield Row("Vector sample(256, n_step=3)", times).within("ReplayBuffer")
    (writer := names["episodes"].writer()).reset((row := VECTOR.row())["obs"])
    calls = {
        OURS: "writer.step(action, obs, reward, False, False)",
        "ReplayBuffer": f"rows.add({KEYWORDS})",
    }
    yield Row("Vector writer.step", race(calls, **names, **row, writer=writer))


def inputs():
    """Vector add, with inputs as users pass them (µs a call)"""
    import torch

    ideal, flat = VECTOR.row(), VECTOR.ours()
    parts = {"position": Field(8), "velocity": Field(9)}
    nested = ReplayBuffer.create(VECTOR.fields | {"obs": parts, "next_obs": parts}, VECTOR.capacity)
    split = {"position": ideal["obs"][:8], "velocity": ideal["obs"][8:]}
    cases = {
        "float64 observations": (
            flat,
            {key: ideal[key].astype(float) for key in ("obs", "next_obs")},
        ),
        "NumPy scalars": (flat, {"reward": np.float64(1), "done": np.False_}),
        "nested fields": (nested, {"obs": split, "next_obs": split}),
        "five torch tensors": (
            flat,
            {key: torch.tensor(value) for key, value in ideal.items()},
        ),
    }
    for name, (buffer, changes) in cases.items():
        calls = {
            OURS: f"buffer.add({KEYWORDS.replace('=', '=my_')})",
            "ideal input": f"flat.add({KEYWORDS})",
        }
        mine = {f"my_{key}": value for key, value in (ideal | changes).items()}
        yield Row(name, race(calls, **ideal, **mine, buffer=buffer, flat=flat)).within(
            "ideal input"
        )
