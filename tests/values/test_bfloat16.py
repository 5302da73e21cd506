import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same

from shmreplay import Field, ReplayBuffer, SharedQueue, TrajectoryBuffer, read_log

HALVED = Field(3, store_as="bfloat16")
VALUES = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32) * 1e20


def rounded(values):
    return torch.as_tensor(values).bfloat16().float().numpy()


@pytest.mark.parametrize("spelling", [torch.bfloat16, ml_dtypes.bfloat16, np.dtype("bfloat16")])
def test_bfloat16_is_spelled_as_any_library_does(spelling):
    assert Field(3, store_as=spelling) == HALVED
    assert repr(HALVED) == "Field((3,), 'float32', store_as='bfloat16')"
    with pytest.raises(TypeError, match="store_as='bfloat16'"):
        Field(3, spelling)
    for dtype in ("float16", "int32"):
        with pytest.raises(ValueError, match="narrower"):
            Field(3, dtype, store_as=spelling)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_number_rounds_as_in_torch(dtype):
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    values = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).ravel()
    values = values[np.isinf(values) | ~np.isinf(rounded(values))]
    with (
        ReplayBuffer.create({"x": Field(len(values), dtype, store_as="bfloat16")}, 1) as buffer,
        np.errstate(invalid="ignore"),  # NumPy's word on signalling NaNs
    ):
        buffer.add(values.astype(dtype))
        np.testing.assert_array_equal(buffer[0]["x"], rounded(values))


@pytest.mark.parametrize("value", [np.float32(3.4e38), -3.4e38, float.fromhex("0x1.feffffp127")])
def test_a_finite_number_never_becomes_infinite(value):
    with ReplayBuffer.create({"x": Field(store_as="bfloat16")}, 1) as buffer:
        with pytest.raises(ValueError, match="'x': bfloat16 cannot hold"):
            buffer.add(value)
        assert len(buffer) == 0


@pytest.mark.parametrize("field", [HALVED, Field(3), Field(3, "float64")], ids=repr)
@pytest.mark.parametrize(
    "convert",
    [
        lambda a: torch.as_tensor(a).bfloat16(),
        lambda a: torch.as_tensor(a).bfloat16().requires_grad_(),
        lambda a: a.astype(ml_dtypes.bfloat16),
        lambda a: list(a.astype(ml_dtypes.bfloat16)),
    ],
    ids=["torch", "with a gradient", "ml_dtypes", "a list"],
)
def test_bfloat16_is_taken_as_values_and_as_priorities(field, convert):
    with ReplayBuffer.create({"x": field}, 16, alpha=1, eps=0) as buffer:
        ids = buffer.extend(convert(VALUES[1:]), priority=convert(np.arange(1.0, 8)))
        buffer.add(convert(VALUES[0]), priority=convert(np.array([8.0]))[0])
        buffer.update_priorities(ids[:2], convert(np.array([2.0, 1.0])))
        np.testing.assert_array_equal(buffer[:]["x"], rounded(np.roll(VALUES, -1, axis=0)))
        np.testing.assert_allclose(buffer[:].probabilities * 36, [2, 1, 3, 4, 5, 6, 7, 8], 1e-6)


def test_smaller_floats_are_taken_too_and_an_integer_field_stays_exact():
    with ReplayBuffer.create({"x": Field(2, "int8")}, 4) as buffer:
        buffer.add(np.array([1, -2], ml_dtypes.float8_e5m2))
        with pytest.raises(ValueError, match="int8 cannot hold 0.5"):
            buffer.add(np.array([1, 0.5], ml_dtypes.bfloat16))
        assert buffer[:]["x"].tolist() == [[1, -2]]


def test_reads_without_a_copy_give_bfloat16():
    with ReplayBuffer.create({"x": HALVED}, 8) as buffer, SharedQueue.create({"x": HALVED}, 8) as q:
        buffer.extend(VALUES)
        q.extend(VALUES)
        assert buffer.arrays()["x"].dtype == ml_dtypes.bfloat16
        assert torch.equal(buffer.tensors()["x"], torch.as_tensor(VALUES).bfloat16())
        for source in buffer, q:
            with source.view(4, device="cpu") as view:
                assert torch.equal(view["x"], buffer.tensors()["x"][view.ids])
                assert_same(view.to(None)["x"], buffer.arrays()["x"][view.ids])
            with source.view(4) as view:
                assert torch.equal(view.to("cpu")["x"], buffer.tensors()["x"][view.ids])


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_bfloat16_survives_updates_checkpoints_and_logs(compress, tmp_path):
    field = Field(3, store_as="bfloat16", compress=compress, ratio=compress and 1)
    with ReplayBuffer.create({"x": field}, 8) as buffer:
        with buffer.record(tmp_path / "log"):
            buffer.extend(VALUES)
        buffer.update([0], x=VALUES[:1])
        buffer.save(tmp_path / "plain")
        buffer.save(tmp_path / "packed", compression="lzf")
    for file in ("log", "plain", "packed"):
        with ReplayBuffer.load(tmp_path / file) as loaded:
            assert loaded.fields == {"x": field}
            assert_same(loaded[:], {"x": rounded(VALUES)})
        assert next(read_log(tmp_path / file, 8))["x"].dtype == np.float32


def test_episodes_may_stack_it():
    frames = np.append(VALUES, np.full((1, 3), np.nan, np.float32), axis=0)[::-1]
    obs = np.stack([frames[:-1], frames[1:]], axis=1)
    obs[0, 1, 0] = obs[1, 0, 0] = np.nan
    stack = Field((2, 3), store_as="bfloat16")
    with TrajectoryBuffer.create(stack, HALVED, 20, frame_stack=2) as buffer:
        buffer.add_episode(obs, VALUES[:7], np.ones(7), terminated=True)
        (episode,) = buffer.episodes()
    assert_same((episode["obs"], episode["action"]), (rounded(obs), rounded(VALUES[:7])))
