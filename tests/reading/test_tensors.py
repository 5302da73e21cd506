"""Small tensors, which the core makes by itself, are as good as any others."""

import io
import pickle

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_same, in_thread, numbers

from shmreplay import Field, ReplayBuffer

DTYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]


@pytest.mark.parametrize("size", [0, 1, 33, 5000])
def test_tensors_of_every_dtype_and_size_equal_the_arrays(size):
    fields = {name: Field((2, 3), name) for name in DTYPES} | {
        "half": Field(3, store_as="bfloat16")
    }
    with ReplayBuffer.create(fields, 8) as buffer:
        rng = np.random.default_rng(0)
        buffer.extend(**{k: rng.integers(0, 2, (8, *f.shape)) for k, f in fields.items()})
        ids = np.arange(size) % 8
        tensors, arrays = buffer.get(ids, device="cpu"), buffer.get(ids)
    assert_same(tensors.to(None), arrays)
    for tensor, array in zip(tensors.values(), arrays.values(), strict=True):
        assert tensor.numpy().dtype == array.dtype and tensor.is_contiguous()
        assert tensor.data_ptr() % 64 == 0


def test_a_tensors_memory_lasts_as_long_as_any_view_of_it_in_any_thread():
    def keep():
        batches = (buffer.sample(8, device="cpu") for _ in range(300))
        return [(batch["x"].detach()[2:].numpy(), batch.ids[2:].tolist()) for batch in batches]

    with numbers(100, 100) as buffer:
        kept = in_thread(keep).result(PATIENCE)
    assert all(view.tolist() == ids for view, ids in kept)


def test_a_tensor_can_be_trained_on_saved_alone_and_shared():
    with ReplayBuffer.create({"x": Field(3), "large": Field(900)}, 4) as buffer:
        buffer.add([1, 2, 3], np.zeros(900))
        x = buffer.sample(2, device="cpu")["x"]
    torch.save(x, file := io.BytesIO())
    assert file.tell() < 3000 and pickle.loads(pickle.dumps(x)).tolist() == [[1, 2, 3]] * 2
    assert x.share_memory_().tolist() == [[1, 2, 3]] * 2
    (x.requires_grad_() ** 2).sum().backward()
    assert x.grad.tolist() == [[2, 4, 6]] * 2
