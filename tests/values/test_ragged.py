"""`Ragged` against lists of arrays, and what fields of any length take and refuse."""

import pickle

import numpy as np
import pytest
import torch
from support import (
    ANY_LENGTH,
    assert_of_any_length,
    assert_same,
    of_any_length,
    of_any_lengths,
    slow,
)

from shmreplay import Batch, Field, Ragged, ReplayBuffer, RolloutBuffer, TrajectoryBuffer

PARTS = [np.arange(3), np.arange(0), np.arange(200) + 10, np.arange(1) + 7]


def ragged(device=None, leading=(4,), dtype=np.int32):
    made = np.concatenate(PARTS).astype(dtype), np.reshape(list(map(len, PARTS)), leading)
    values, lengths = map(torch.from_numpy, made) if device else made
    return Ragged(values, lengths=lengths)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_ragged_is_indexed_as_a_list_is(device):
    flat, square = ragged(device), ragged(device, (2, 2))
    assert flat.offsets.tolist() == square.offsets.tolist() == [0, 3, 3, 203, 204]
    assert (len(flat), flat.shape, square.shape) == (4, (4, None), (2, 2, None))
    assert_same((flat[2], flat[-1], square[1, 0], square[1][1]), (*PARTS[2:], *PARTS[2:]))
    for key in slice(1, 3), slice(None, None, -1), [3, 0, 3], [2, 2], np.arange(4) > 1, slice(0):
        assert_same(flat[key], [PARTS[i] for i in np.arange(4)[key]])
    assert_same(square[:, 0], PARTS[::2])
    with pytest.raises(IndexError):
        flat[4]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("dtype", [np.int32, np.uint16])
def test_a_ragged_pads_and_masks_its_values(device, dtype):
    square = ragged(device, (2, 2), dtype)
    expected = [np.pad(part, (0, 201 - len(part)), constant_values=999) for part in PARTS]
    assert_same(square.padded(999, 201), np.reshape(expected, (2, 2, 201)))
    assert_same(square.mask(), np.reshape(expected, (2, 2, 201))[..., :200] != 999)
    assert type(square.padded()) is type(square.mask()) is type(square.values)
    assert square[:0].padded().shape == (0, 2, 0)
    with pytest.raises(ValueError, match="longest value's, 200, got 199"):
        square.padded(length=199)
    with pytest.raises(TypeError, match="padded"):
        np.asarray(square)


def jagged(parts):
    pytest.importorskip("torch", "2.5")
    return parts.nested()


def test_nested_is_a_jagged_tensor_over_the_same_memory():
    nested = jagged(parts := ragged("cpu"))
    assert nested.layout == torch.jagged and nested.values().data_ptr() == parts.values.data_ptr()
    assert_same(nested.unbind(), tuple(PARTS))
    assert nested.to_padded_tensor(0).shape == parts.padded().shape


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_batch_keeps_them_through_everything(device):
    with of_any_lengths(32, 20) as buffer:
        batch = buffer.sample(16, device=device)
        folded = buffer.sample(3, batches=2, device=device)
    assert folded["group"].lengths.shape == (2, 3, 2) and folded["blobs"].shape == (2, 3, 2)
    assert isinstance(batch["points"].offsets, torch.Tensor if device else np.ndarray)
    assert batch["text"].dtype == object and batch["points"].values.itemsize == 4
    for changed in (
        batch.take([3, 3, 0]),
        batch.take(slice(5)),
        batch.to("cpu"),
        batch.to(None),
        Batch.concatenate([batch, batch.take([1])]),
        pickle.loads(pickle.dumps(batch)),
    ):
        assert_of_any_length(changed)
    assert_same(batch.rows()[5].group, batch["group"][5])
    assert not np.shares_memory(batch.take(slice(9))["group"].values, batch["group"].values)


SPELLINGS = {
    "lists": lambda: [part.tolist() for part in PARTS],
    "a tuple of other dtypes": lambda: tuple(part.astype(">f8") for part in PARTS),
    "strided arrays": lambda: [part.repeat(2)[::2] for part in PARTS],
    "tensors": lambda: [torch.tensor(p, dtype=torch.float32, requires_grad=True) for p in PARTS],
    "an array of objects": lambda: np.array(PARTS, object),
    "a Ragged": ragged,
    "a Ragged of tensors": lambda: ragged("cpu"),
    "a Ragged of lists": lambda: Ragged(np.concatenate(PARTS).tolist(), [0, 3, 3, 203, 204]),
    "a jagged tensor": lambda: jagged(ragged("cpu")),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_stores_the_same(spelling):
    with ReplayBuffer.create({"a": Field((None,), "int32")}, 8) as rows:
        rows.extend(SPELLINGS[spelling]())
        rows.extend(np.ones((2, 5)))
        assert_same(rows[:]["a"], [*PARTS, np.ones(5), np.ones(5)])
    with ReplayBuffer.create({"a": Field((4, None), "int32")}, 8) as groups:
        groups.add(SPELLINGS[spelling]())
        assert_same(groups[0]["a"], PARTS)


def test_a_batch_goes_back_in_and_like_knows_text():
    with of_any_lengths(32, 20) as buffer:
        buffer.extend(**buffer.sample(6, device="cpu"))
        buffer.add(**buffer[4])
        buffer.update(buffer[:3].ids, **buffer[10:13])
        buffer.update(5, **{name: column[0] for name, column in of_any_length([13]).items()})
        assert buffer[:6]["x"].tolist() == [10, 11, 12, 3, 4, 13] and len(buffer) == 27
        assert_of_any_length(buffer[:])
    assert Field.like({"a": "go", "b": b""}) == {"a": Field((), "str"), "b": Field((), bytes)}


HUGE = np.broadcast_to(np.float32(0), (2**28, 3))
MISTAKES = [
    ("points", [np.zeros((2, 4))], r"\(n, None, 3\), got a value of shape \(2, 4\)"),
    ("points", [np.zeros(3)], "got a value of shape"),
    ("points", [5.0], "got 5.0"),
    ("points", [[[1, 2, 3], [1, 2]]], "regular|shape"),
    ("points", [HUGE], "at most 1 GiB"),
    ("points", HUGE[None], "at most 1 GiB"),
    ("points", Ragged(np.zeros((4, 3)), [0, 5]), "offsets"),
    ("points", Ragged(np.zeros((4, 3)), [1, 4]), "offsets"),
    ("points", Ragged(np.zeros((4, 3)), [0, 4], [3]), "offsets"),
    ("points", [[], []], "rows"),
    ("group", Ragged(np.zeros(4), [0, 6, 4], np.array([[6, -2]])), "offsets"),
    ("group", [[[1], [2], [3]]], "an axis of 3 in place of 2"),
    ("group", [[[1.5], []]], "1.5"),
    ("group", [["text", []]], "'text'"),
    ("text", ["lone \ud800"], "valid Unicode.* at 5"),
    ("text", [b"bytes"], "expected str"),
    ("text", [None], "expected str"),
    ("text", "one", "in place of an axis"),
    ("blobs", [["text", b""]], "expected bytes"),
]


@pytest.mark.parametrize(("name", "value", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_names_its_field_and_changes_nothing(name, value, message):
    with of_any_lengths(4, 4) as buffer:
        before = buffer.stats()
        for call in buffer.extend, lambda **values: buffer.update([1], **values):
            with pytest.raises((ValueError, TypeError), match=f"'{name}'.*({message})"):
                call(**of_any_length([9]) | {name: value})
        assert buffer.stats() == before and buffer[:]["x"].tolist() == [0, 1, 2, 3]
        assert_of_any_length(buffer[:])


@pytest.mark.parametrize("size", [5 << 20, slow(2**30)])
def test_a_value_may_be_long_but_not_above_a_gibibyte(size):
    data = np.random.default_rng(0).bytes(2**20) * (size >> 20)
    with ReplayBuffer.create({"data": Field((), bytes)}, 2) as buffer:
        buffer.add(data)
        assert buffer[0]["data"] == data
        with pytest.raises(ValueError, match="'data': expected at most 1 GiB"):
            buffer.add(bytes(2**30 + 1))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: Field((None,), str), "its own length already"),
        (lambda: Field((None, 0)), "no empty axis"),
        (lambda: Field((None,), compress="lz4", ratio=2), "no size"),
        (lambda: Field((), str, store_as="uint8"), "no narrower"),
        (lambda: RolloutBuffer.create(Field((None,)), Field(), 4, 2), "one block"),
        (lambda: TrajectoryBuffer.create(Field((4, None)), Field(), 9, frame_stack=4), "stacked"),
        (lambda: TrajectoryBuffer.create(Field(), Field(), 9, reward=Field((None,))), "summed"),
    ],
)
def test_what_cannot_be_is_refused_with_the_reason(call, reason):
    with pytest.raises(ValueError, match=reason):
        call()


def test_values_of_any_length_are_not_read_in_place_or_into_old_memory():
    with of_any_lengths(32, 20) as buffer:
        for call in buffer.arrays, lambda: buffer.view(4).__enter__():
            with pytest.raises(ValueError, match="'points' is of any length.*fields="):
                call()
        with pytest.raises(ValueError, match="out: values of any length"):
            buffer.sample(4, out=buffer.sample(4))
        with buffer.view(4, fields=["x"]) as view:
            assert_same(view["x"], view.ids)
        assert buffer.fields == ANY_LENGTH
