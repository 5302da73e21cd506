"""Batches in other libraries' hands: as pytrees, as Arrow tables, and as aligned memory."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, assert_same, numbers, of_any_length, of_any_lengths, python
from torch.utils import _pytree

from shmreplay import (
    Batch,
    Field,
    Hindsight,
    InferenceChannel,
    Mixture,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    SharedWeights,
    TrajectoryBuffer,
)
from shmreplay._values.batch import arrays_of


@pytest.mark.slow
def test_with_jax_whose_threads_would_not_survive_the_other_tests_forks():
    command = [sys.executable, "-m", "pytest", ROOT / "tests" / "values" / "jax_cases.py"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=170)


def test_torch_maps_over_a_batch_and_over_a_view(varied):
    batch = varied.sample(4, device="cpu")
    moved = _pytree.tree_map(lambda tensor: tensor.to("meta"), batch)
    assert list(moved) == list(batch) and all(a.is_meta for a in arrays_of(moved))
    stacked = varied.sample(4, batches=2, fields=["reward"], device="cpu")
    assert_same(torch.vmap(lambda b: b["reward"] @ b.weights)(stacked), stacked["reward"].sum(1))
    with numbers(8, 8) as buffer, buffer.view(2) as view:
        assert _pytree.tree_map(np.subtract, view, _pytree.tree_map(np.copy, view))["x"].sum() == 0


@pytest.mark.slow
@pytest.mark.parametrize("first", ["pass", "import jax, torch"])
def test_neither_jax_nor_torch_is_imported_and_either_may_come_before_or_after(first):
    code = f"""
    import importlib.util, sys
    {first}
    before = {{"jax", "torch"}} & sys.modules.keys()
    from shmreplay import Field, ReplayBuffer
    buffer = ReplayBuffer.create({{"x": Field()}}, 2)
    buffer.add(1)
    batch = buffer.sample(2)
    assert importlib.util.find_spec("jax") and {{"jax", "torch"}} & sys.modules.keys() == before
    import jax, torch
    assert len(jax.tree.leaves(batch)) == len(torch.utils._pytree.tree_leaves(batch)) == 4
    """
    assert not python(code).stderr


def reads_of_every_kind(varied, closing):
    goals = Hindsight(lambda achieved, desired, info: (achieved - desired).sum(-1))
    rows, mixture = closing(numbers(50, 50)), Mixture([(varied, 0.3), (varied, 0.7)])
    queue, reader = closing(SharedQueue.create({"x": Field(3)}, 9)), rows.reader("oldest")
    stacks = closing(TrajectoryBuffer.create(Field((5, 5, 2)), Field(), 20, frame_stack=2))
    stacks.add_episode(np.ones((5, 5, 5, 2)), np.ones(4), np.ones(4), terminated=True)
    rollout = closing(RolloutBuffer.create(Field(3), Field((), "uint8"), 1, 11))
    writer = rollout.writer(0, "SameStep")
    for t in range(11):
        writer.add([t] * 3, t, t, False, False, value=0, log_prob=0)
    writer.finish(0)
    channel = closing(InferenceChannel.create({"x": Field(3)}, {"y": Field()}, 2))
    client, requests = channel.client(2), channel.requests(timeout=60)
    for n in 1, 3, 5:
        yield from (varied.sample(n), varied.sample(n, hindsight=goals), mixture.sample(n))
        yield from (varied.sample_sequences(n, 3), *varied.sample_pairs(n, 1, 2))
        yield from (varied.sample(n, offsets={"action": [0, 1]}), mixture.sample(n, batches=3))
        yield from (stacks.sample(n), *varied.episodes(), *stacks.episodes(), *stacks.epoch(n))
        yield from (rows[n:], rows.get([n, 99], partial=True), rows[:].take([n]), reader.take(n))
        yield from (Batch.concatenate([rows[:n]] * 2), rollout.sample(n), *rollout.minibatches(n))
        queue.extend(np.ones((n, 3)))
        client.submit(np.ones((2, 3)))
        yield from (queue.take(n), request := next(requests))
        request.reply(np.ones(2))
        client.result()


def test_every_batchs_arrays_are_aligned(varied, closing):
    batches = list(reads_of_every_kind(varied, closing))
    for batch in batches:
        assert not [a.shape for a in arrays_of(batch) if a.size and a.ctypes.data % 64], batch


def test_a_table_has_each_rows_values():
    with of_any_lengths(20, 20) as buffer:
        table = buffer[:].to("cpu").to_arrow()
        assert buffer[:0].to_arrow().num_rows == 0
    table.validate(full=True)
    expected = of_any_length(range(20))
    assert table.column_names == [*expected, "ids", "weights", "probabilities"]
    for name, values in expected.items():
        assert table[name].to_pylist() == as_lists(values)


def as_lists(value):
    if isinstance(value, list | np.ndarray):
        return [as_lists(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def test_tables_of_episodes_sequences_and_odd_fields(varied):
    episode = next(varied.episodes(fields=["obs.desired_goal", "reward"])).to_arrow().to_pandas()
    assert list(episode)[:3] == ["obs.desired_goal", "next_obs.desired_goal", "reward"]
    assert episode["next_obs.desired_goal"][6].tolist() == [21, 22, 23]
    batch = varied.sample_sequences(2, 3)
    assert batch.to_arrow()["step_ids"].to_pylist() == batch.step_ids.tolist()
    assert batch.to_arrow()["image"].to_pylist() == batch["image"].tolist()
    with ReplayBuffer.create({"weights": Field(), "none": Field((2, 0))}, 2) as buffer:
        buffer.add(7, np.zeros((2, 0)))
        (row,) = buffer[:].to_arrow().to_pylist()
        with pytest.raises(ValueError, match="one row"):
            buffer[0].to_arrow()
    assert (row["weights"], row["batch.weights"], row["none"]) == (7, 1, [[], []])


def test_a_batch_is_not_taken_for_a_list_of_its_names():
    import pandas as pd

    with numbers(4, 4) as buffer:
        for convert in pd.DataFrame, np.array:
            with pytest.raises(TypeError, match="to_arrow"):
                convert(buffer[:])


def test_a_repr_shows_the_fill_or_the_shapes(varied, closing):
    queue = closing(SharedQueue.create({"x": Field()}, 2000))
    queue.extend(np.ones(1500))
    for handle, state in [
        (varied, "21 / 100"),
        (queue, "1,500 / 2,000"),
        (closing(RolloutBuffer.create(Field(), Field(), 2, 5)), "0 / 10"),
        (closing(SharedWeights.create({"w": np.ones(2)}, version=7)), "version 7"),
        (
            closing(InferenceChannel.create({"x": Field()}, {"y": Field()}, 3)),
            "0 / 3 lanes waiting",
        ),
    ]:
        assert repr(handle) == f"<{type(handle).__name__} {handle.name!r}: {state}>"
    queue.close()
    assert repr(queue).endswith(" (closed)>")
    batch = varied.sample(2, fields=["obs.desired_goal", "words"], device="cpu")
    assert repr(batch) == "<Batch of 2: obs.desired_goal float32[2, 3], words int32[2, None]>"
