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
