import numpy as np
import pytest
from support import assert_recorded, assert_same, atari, finish, record_singly

from shmreplay import Field, ReplayBuffer, TrajectoryBuffer

NOISE = np.random.default_rng(0).integers(0, 256, (500, 1000), np.uint8)
FIELDS = {"i": Field((), "int64"), "image": Field((1000,), "uint8", compress="lz4")}


def test_store_as_keeps_narrow_and_returns_wide():
    fields = {"a": Field((2,), store_as="float16"), "b": Field(store_as="uint8", compress="lz4")}
    with ReplayBuffer.create(fields, 4) as buffer:
        buffer.add([0.1, 2], 255.0)
        for bad in ([1e5, 0], 1), ([0, 0], 0.5):
            with pytest.raises(ValueError, match="cannot hold"):
                buffer.add(*bad)
        a, b = buffer.sample(1).values()
        assert (a.dtype, b.dtype, buffer.arrays()["a"].dtype) == (
            np.float32,
            np.float32,
            np.float16,
        )
        assert_same((a[0], b[0]), (np.float16([0.1, 2]), 255))
    with pytest.raises(ValueError, match="narrower"):
        Field((), "int32", store_as="float16")


def test_pong_frames_take_at_most_a_tenth_of_their_size():
    env, steps = atari("Pong"), 700
    observation = Field((4, 84, 84), "uint8", compress="lz4", ratio=16)
    with TrajectoryBuffer.create(
        observation, env.action_space, steps + 20, frame_stack=4
    ) as buffer:
        assert_recorded(buffer, record_singly(buffer, env, steps))
        assert buffer._layout.body_bytes < steps * 84 * 84 * 0.1


@pytest.mark.parametrize("alpha", [None, 0.6])
def test_incompressible_rows_come_back_right_and_are_evicted_sooner(alpha):
    with ReplayBuffer.create(FIELDS, 200, alpha=alpha) as buffer:
        buffer.extend(range(300), NOISE[:300])
        for i in range(300, 500):
            buffer.add(i, NOISE[i])
        assert_same(buffer[:], {"i": np.arange(450, 500), "image": NOISE[450:]})
        batch = buffer.sample(2000)
        assert (
            len(buffer) == len(set(batch.ids)) == 50 and (batch["image"] == NOISE[batch["i"]]).all()
        )
        assert (
            buffer.sample(2000, out=batch) is batch and (batch["image"] == NOISE[batch["i"]]).all()
        )
        buffer.extend(range(200), np.zeros((200, 1000)))
        assert len(buffer) == 200 and list(buffer.arrays()) == ["i"]
        buffer.check()


def test_update_rewrites_a_compressed_field(start):
    with ReplayBuffer.create(FIELDS, 200) as buffer:
        buffer.extend(range(3), NOISE[:3])
        finish(start(lambda: buffer.update([1, 77], image=NOISE[8:10])))
        buffer.update([1], i=[8])
        assert_same(buffer[:], {"i": [0, 8, 2], "image": NOISE[[0, 8, 2]]})


def test_a_row_whose_bytes_were_overwritten_is_dropped():
    with ReplayBuffer.create(FIELDS, 200, alpha=1) as buffer:
        buffer.extend(range(3), NOISE[:3], priority=[1, 1e9, 1])
        buffer._ring.heap._bytes()[1500] ^= 1  # as a stopped writer might, on waking
        assert set(buffer.sample(50)["i"]) == {0, 2} and len(buffer) == 2


def test_windows_over_compressed_frames_equal_those_over_plain_ones(closing):
    batches = []
    for compress in (None, "lz4"):
        observation, extras = (
            Field((2, 1000), "uint8", compress=compress, ratio=1),
            {"h": Field((3,), compress=compress, ratio=1)},
        )
        buffer = closing(
            TrajectoryBuffer.create(observation, Field(), 99, extras=extras, frame_stack=2, seed=0)
        )
        for _ in range(2):
            buffer.add_episode(
                NOISE[[[t, t + 1] for t in range(6)]],
                range(5),
                range(5),
                terminated=True,
                h=NOISE[:5, :3],
            )
        batches.append(
            (
                buffer.sample(9, n_step=2),
                buffer.sample_sequences(9, 3, burn_in=2, pad=True),
                *buffer.sample_pairs(9, 1, 3),
                *buffer.episodes(),
            )
        )
    assert_same(*batches)
