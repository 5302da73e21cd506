import gymnasium as gym
import numpy as np
import pytest
import torch
from support import assert_same, python

from shmreplay import Field, RateLimiter, ReplayBuffer


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype(">f2"), torch.half, "f2"])
def test_a_dtype_may_be_spelled_as_numpy_or_torch_would(dtype):
    assert Field(3, dtype) == Field((3,), "float16") == Field([3], "half")


@pytest.mark.parametrize(
    "dtype", [None, "complex64", object, "U3", "f4,f4", torch.bfloat16, 7, "x"]
)
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(TypeError, match="dtype: expected one of bool"):
        Field((), dtype)


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ((-1,), ValueError),
        ((1.5,), TypeError),
        ("int64", TypeError),
        ((None, 2, None), ValueError),
        ((1,) * 17, ValueError),
        ((2**30, 2**30), ValueError),
    ],
)
def test_bad_shapes_are_refused(shape, error):
    with pytest.raises(error, match="shape"):
        Field(shape)


def test_like_takes_shape_and_dtype_from_an_example():
    example = {"a": np.zeros((2, 3), "u1"), "b": {"c": torch.ones(4).double(), "d": 1.5}, "e": True}
    assert Field.like(example) == {
        "a": Field((2, 3), "uint8"),
        "b": {"c": Field((4,), "float64"), "d": Field()},
        "e": Field((), "bool"),
    }


def test_every_kind_of_space_round_trips():
    spaces = gym.spaces
    space = spaces.Dict(
        box=spaces.Box(0, 255, (2, 3), np.uint8),
        pair=spaces.Tuple((spaces.Discrete(5, start=-2), spaces.MultiBinary(3))),
        inner=spaces.Dict(many=spaces.MultiDiscrete([3, 4])),
        seed=0,
    )
    with (
        ReplayBuffer.create({"obs": space}, 4) as buffer,
        ReplayBuffer.attach(buffer.name) as guest,
    ):
        buffer.add(obs=(value := space.sample()))
        assert_same(guest[0]["obs"], value)
        assert guest.fields == buffer.fields
        assert guest.sample(7)["obs"]["pair"][1].shape == (7, 3)
    with pytest.raises(TypeError, match="a space of numbers or of text"):
        ReplayBuffer.create({"obs": spaces.OneOf([spaces.Discrete(2)])}, 4)


@pytest.mark.parametrize("name", ["priority", "timeout", "ids", "_x"])
def test_reserved_names_are_refused(name):
    with pytest.raises(ValueError, match="choose another name"):
        ReplayBuffer.create({name: Field()}, 4)


@pytest.mark.parametrize("name", ["self", "values", "named", "size", "class", "a b/c.d", "", "é"])
def test_every_other_name_works_everywhere(name):
    with ReplayBuffer.create({name: Field()}, 4) as buffer:
        buffer.add(**{name: 1.0})
        buffer.add(**{name: [2]})
        buffer.extend(**{name: [3]})
        assert buffer.update([0], **{name: [4]}) == 1
        assert [row[0] for row in buffer[:].rows()] == [4, 2, 3]


def test_limits_are_generous_and_refused_quickly_beyond():
    with ReplayBuffer.create({f"f{i}": Field() for i in range(1024)}, 2) as buffer:
        buffer.add(*range(1024))
        assert list(buffer[0].values()) == list(range(1024))
    endless = {}
    endless["again"] = endless
    for fields, message in [
        ({f"f{i}": Field() for i in range(1025)}, "at most 1024 fields"),
        (endless, "levels of nesting"),
        ({"x" * 256: Field()}, "at most 255 characters"),
        ({}, "at least one field"),
    ]:
        with pytest.raises(ValueError, match=message):
            ReplayBuffer.create(fields, 2)


def test_a_field_of_no_elements_is_stored():
    with ReplayBuffer.create({"none": Field((0, 3)), "x": Field()}, 2) as buffer:
        buffer.add(np.zeros((0, 3)), 1)
        assert buffer.sample(5)["none"].shape == (5, 0, 3)
        assert buffer.arrays()["none"].shape == (2, 0, 3)


def test_a_misspelled_option_is_a_type_error():
    with pytest.raises(TypeError, match="alhpa"):
        ReplayBuffer.create({"x": Field()}, 4, alhpa=0.6)


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"capacity": 0}, ValueError),
        ({"capacity": 2**31}, ValueError),
        ({"capacity": 1.5}, TypeError),
        ({"capacity": True}, TypeError),
        ({"alpha": -1}, ValueError),
        ({"alpha": float("nan")}, ValueError),
        ({"eps": -1}, ValueError),
        ({"batch_size": 0}, ValueError),
        ({"limiter": (1, 2, 3)}, TypeError),
        ({"limiter": RateLimiter(1, 5, 10)}, ValueError),
        ({"seed": -1}, ValueError),
        ({"persist": "no"}, TypeError),
        ({"fields": [Field()]}, TypeError),
    ],
)
def test_a_bad_option_is_named(option, error):
    with pytest.raises(error, match=next(iter(option))):
        ReplayBuffer.create(**{"fields": {"x": Field()}, "capacity": 4, **option})


def test_a_shape_given_for_a_field_gets_the_remedy():
    with pytest.raises(TypeError, match=r"field 'obs'.*write Field\(shape, dtype\)"):
        ReplayBuffer.create({"obs": (4,)}, 4)


def test_a_collector_loads_no_heavy_library():
    python("""
        import sys, shmreplay
        buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field()}, 4, alpha=0.6)
        buffer.add([1.0])
        buffer.sample(2)
        heavy = {"torch", "gymnasium", "rich", "h5py", "yaml", "lz4", "ray"} & set(sys.modules)
        assert not heavy, heavy
    """)


@pytest.mark.parametrize("code", ["?", "|?", "b1", "B", "H", "<I", "Q", "e", "d"])
def test_numpys_one_letter_codes_are_dtypes_too(code):
    assert Field((), code).dtype == np.dtype(code)
