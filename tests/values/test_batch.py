import pickle

import numpy as np
from support import assert_same

from shmreplay import Field, ReplayBuffer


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
