import pickle

import numpy as np
import pytest
import torch
from support import assert_same, numbers

from shmreplay import Batch, Field, ReplayBuffer, TrajectoryBuffer
from shmreplay._values.field import DTYPES
from shmreplay._values.nesting import flatten_tree, map_tree


def test_a_batch_is_a_mapping_that_owns_its_memory():
    fields = {"b": Field((2,)), "a": {"n": Field((), "int64")}}
    with ReplayBuffer.create(fields, 50, batch_size=8) as buffer:
        buffer.extend(np.arange(100).reshape(50, 2), {"n": np.arange(50)})
        batch = buffer.sample()
        copy = pickle.loads(pickle.dumps(batch))
        buffer.sample()
        buffer.extend(np.zeros((50, 2)), {"n": np.zeros(50)})
    assert_same(batch, copy)
    b, a = batch.values()
    assert (list(batch), batch.size, b.shape) == (["b", "a"], 8, (8, 2))
    assert (batch.ids.dtype, batch.weights.dtype) == (np.int64, np.float32)
    assert [row.a["n"] for row in batch.rows()] == a["n"].tolist() == batch.ids.tolist()


FIELDS = {"x": Field((), "int64"), "inner": {"pair": (Field(2), Field((), "bool"))}}


@pytest.fixture
def buffer():
    with ReplayBuffer.create(FIELDS, 12, alpha=1, seed=0) as buffer:
        x = np.arange(6)
        buffer.extend(x, {"pair": (np.c_[x, -x], x % 2)}, priority=x + 1)
        yield buffer


def everything(batch):
    return {**batch, "ids": batch.ids, "weights": batch.weights, "shares": batch.probabilities}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (slice(1, 3), [1, 2]),
        (slice(None, None, -2), [3, 1]),
        ([True, False, False, True], [0, 3]),
        (torch.tensor([False, True, False, False]), [1]),
        (np.array([2, 2, -1], "int8"), [2, 2, 3]),
        (torch.tensor([1], dtype=torch.uint8), [1]),
        ([], []),
    ],
)
def test_take_copies_the_chosen_rows_with_their_ids_and_weights(buffer, index, rows, device):
    batch = buffer.sample(4, replace=False, device=device)
    expected = map_tree(lambda array: np.asarray(array)[rows], everything(batch))
    taken = batch.take(index)
    batch["x"][:] = -1
    assert_same(everything(taken), expected)
    assert type(taken.ids) is type(batch.ids)


@pytest.mark.parametrize(
    ("index", "error"),
    [(0, TypeError), ([0.5], TypeError), ("x", TypeError), ([4], IndexError), ([True], IndexError)],
)
def test_take_refuses_other_indices(buffer, index, error):
    with pytest.raises(error):
        buffer.sample(4).take(index)


def test_every_dtype_can_be_taken_and_joined_as_tensors():
    with ReplayBuffer.create({dtype: Field((), dtype) for dtype in DTYPES}, 2) as buffer:
        buffer.extend(*[[0, 1]] * len(DTYPES))
        batch = buffer.get([0, 1], device="cpu")
    assert_same(Batch.concatenate([batch.take([1]), batch]), {dtype: [1, 0, 1] for dtype in DTYPES})


def test_to_goes_both_ways_without_copying(buffer):
    batch = buffer.sample(4)
    tensors = batch.to("cpu")
    assert all(isinstance(array, torch.Tensor) for array in flatten_tree(everything(tensors)))
    assert_same(everything(tensors), everything(batch))
    assert np.shares_memory(tensors.to(None)["x"], batch["x"])
    assert batch.to("meta").weights.is_meta and buffer[2].to("cpu")["x"].item() == 2
    with pytest.raises(ValueError, match="device"):
        batch.to("gpu")


@pytest.mark.parametrize("device", [None, "cpu"])
def test_what_is_made_from_a_view_outlasts_it(buffer, device):
    with buffer.view(3, device=device) as view:
        expected = view["x"].tolist()
        made = view.take(slice(None)), view.to("cpu"), view.to(None), Batch.concatenate([view])
    buffer.update(range(6), x=[-1] * 6)
    for batch in made:
        assert batch["x"].tolist() == expected
        assert buffer.sample(3, out=batch.take(slice(None))).size == 3


@pytest.mark.parametrize("device", [None, "cpu"])
def test_concatenate_undoes_take(buffer, device):
    batch = buffer.sample(9, device=device)
    joined = Batch.concatenate(batch.take(rows) for rows in (slice(4), [], slice(4, None)))
    assert_same(everything(joined), everything(batch))


def test_concatenate_refuses_batches_that_differ(buffer):
    batch = buffer.sample(2)
    with numbers(2, 2) as other, TrajectoryBuffer.create(Field(), Field(), 9) as episodes:
        episodes.add_episode(range(3), [0, 0], [0, 0], terminated=True)
        for batches, error, message in [
            ([], ValueError, "at least one"),
            (batch, TypeError, "list of batches"),
            ([batch, dict(batch)], TypeError, "list of batches"),
            ([batch, other.sample(2)], ValueError, "field 'inner.pair.0'"),
            ([batch, batch.to("cpu")], ValueError, "field 'x'"),
            ([batch, buffer[0]], ValueError, "leading axis"),
            (list(episodes.episodes()) * 2, ValueError, "field 'obs': expected 2 rows"),
        ]:
            with pytest.raises(error, match=message):
                Batch.concatenate(batches)
