import numpy as np
import pytest
from support import assert_same, numbers

from shmreplay import Field, ReplayBuffer


@pytest.mark.parametrize("key", ["x", 1.5, (0, 1), [[0]], [True], None])
def test_other_kinds_of_index_are_refused(key):
    with numbers(4, 4) as buffer, pytest.raises(TypeError):
        buffer[key]


def test_update_rewrites_only_the_named_fields():
    fields = {"a": Field(), "inner": {"b": Field(), "c": Field()}}
    with ReplayBuffer.create(fields, 4) as buffer:
        buffer.extend([1, 1], {"b": [2, 2], "c": [3, 3]})
        assert buffer.update(ids=[1, 9], inner={"c": [7, 8]}) == 1
        for bad, error in [({"a": [1, 2]}, ValueError), ({"z": [1]}, TypeError), ({}, TypeError)]:
            with pytest.raises(error):
                buffer.update([0], **bad)
        assert_same(buffer[:], {"a": [1, 1], "inner": {"b": [2, 2], "c": [3, 7]}})


@pytest.mark.parametrize("hole", ["skipped ids", "evicted rows"])
@pytest.mark.filterwarnings("ignore:.* evicts rows before it is full")
def test_either_end_is_indexed_without_a_pass_over_the_ring(hole, monkeypatch):
    field = Field(128, "uint8", **{"compress": "lz4", "ratio": 8} if hole == "evicted rows" else {})
    noise = np.random.default_rng(0).integers(256, size=(5000, 128))
    with ReplayBuffer.create({"x": field}, 5000) as buffer:
        buffer.extend(noise)
        if hole == "skipped ids":
            with buffer.view(100):
                buffer.extend(noise)
        stored = buffer[:].ids
        assert stored[-1] - stored[0] + 1 != 5000
        for key in (0, 3, slice(7), slice(2, 9, 3), slice(-4, 5), slice(None, None, -1), [0, -1]):
            np.testing.assert_array_equal(buffer[key].ids, stored[key])
        monkeypatch.setattr(buffer._ring, "stored_ids", None)
        for key in (-1, -9, [-2, -1], slice(-10, None), slice(-150, -3, 2)):
            np.testing.assert_array_equal(buffer[key].ids, stored[key])
