import contextlib

import h5py
import numpy as np
import pytest
from lz4 import block
from support import (
    PATIENCE,
    assert_recorded,
    assert_same,
    atari,
    blocked,
    finish,
    record_singly,
    slow,
)

from shmreplay import Field, ReplayBuffer, TrajectoryBuffer

NOISE = np.random.default_rng(0).integers(0, 256, (500, 1000), np.uint8)
FIELDS = {"i": Field((), "int64"), "image": Field((1000,), "uint8", compress="lz4", ratio=4)}
pytestmark = pytest.mark.filterwarnings("ignore:.* evicts rows before it is full")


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
def test_rows_that_miss_their_ratio_come_back_right_and_are_evicted_sooner(alpha):
    with ReplayBuffer.create(FIELDS, 200, alpha=alpha) as buffer:
        nbytes = buffer.stats()["nbytes"]
        with pytest.warns(RuntimeWarning, match="compress worse than their ratio") as caught:
            buffer.extend(range(300), NOISE[:300])
            for i in range(300, 500):
                buffer.add(i, NOISE[i])
        assert [warning.filename for warning in caught] == [__file__]
        kept, stats = len(buffer), buffer.stats()  # a quarter of the rows, and the store's slack
        assert 50 <= kept <= 70 and (stats["evicted_early"], stats["nbytes"]) == (
            500 - kept,
            nbytes,
        )
        assert_same(buffer[:], {"i": np.arange(500 - kept, 500), "image": NOISE[-kept:]})
        batch = buffer.sample(2000)
        assert len(buffer) == len(set(batch.ids)) == kept
        assert (batch["image"] == NOISE[batch["i"]]).all()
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


def test_windows_over_compressed_frames_equal_those_over_plain_ones(closing):
    batches = []
    for compress in (None, "lz4"):
        observation, extras = (
            Field((2, 1000), "uint8", compress=compress, ratio=compress and 1),
            {"h": Field((3,), compress=compress, ratio=compress and 1)},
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


def with_noise(length, row=0, width=256):
    """Bytes that compress to a little more than `length`."""
    return np.where(np.arange(width) < length, NOISE[row % 500, :width], 0).astype(np.uint8)


def test_updates_that_fit_the_ratio_cost_no_row():
    with ReplayBuffer.create({"x": Field(256, "uint8", compress="lz4", ratio=4)}, 1000) as buffer:
        ids = buffer.extend(np.zeros((1000, 256)))
        for turn in range(6):
            rows = np.array([with_noise(54 - (i + turn) % 7, i + turn) for i in ids])
            assert (
                62
                < np.mean([len(block.compress(r.tobytes(), store_size=False)) for r in rows])
                <= 64
            )
            assert buffer.update(ids, x=rows) == len(buffer) == 1000
        for turn in range(3000):
            buffer.update([7], x=[with_noise(turn % 50, turn)])
        rows[7] = with_noise(2999 % 50, 2999)
        assert_same(buffer[:]["x"], rows)
        buffer.check()


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 5))])
def test_a_budget_agrees_with_a_dict_and_evicts_only_the_oldest_when_it_must(seed):
    rng, model, capacity = np.random.default_rng(seed), {}, 40
    field = Field(256, "uint8", compress="lz4", ratio=2)

    def value():
        return with_noise(rng.integers(257 if seed % 2 else 100), rng.integers(500))

    with ReplayBuffer.create({"a": field, "n": Field(), "b": field}, capacity) as buffer:
        for step in range(1500):
            if rng.random() < 0.005:
                buffer.clear()
                model = {}
            elif not model or rng.random() < 0.4:
                row = {"a": value(), "n": step, "b": value()}
                model[row_id := buffer.add(**row)] = row
                model.pop(row_id - capacity, None)
            else:
                row_id, key = rng.choice(list(model)), rng.choice(["a", "b"])
                model[row_id][key] = value()
                assert buffer.update([row_id], **{key: [model[row_id][key]]}) == 1
            stored = buffer[:]
            evicted = model.keys() - set(stored.ids)
            assert not evicted or (seed % 2 and len(stored.ids) >= capacity / 2)
            assert evicted == set(sorted(evicted | set(stored.ids) - {row_id})[: len(evicted)])
            model = {i: model[i] for i in stored.ids.tolist()}
            for key in stored if model else ():
                assert_same(stored[key], np.array([row[key] for row in model.values()]))
        buffer.check()


def test_a_write_waits_while_views_hold_all_the_room():
    fields = {"image": Field(1000, "uint8", compress="lz4", ratio=1000)}
    with ReplayBuffer.create(fields, 40) as buffer:
        buffer.extend(NOISE[:20])
        small = buffer.add(np.zeros(1000))
        with contextlib.ExitStack() as views:
            views.enter_context(buffer.view(len(buffer)))
            with pytest.raises(TimeoutError):
                buffer.add(NOISE[0], timeout=0.01)
            adding = blocked(buffer.add, NOISE[1])
        assert_same(buffer.get([adding.result(PATIENCE)])["image"][0], NOISE[1])
        assert small in buffer[:].ids
        buffer.check()


def test_an_opening_frame_leaves_no_stale_extra_to_spoil_a_checkpoint(tmp_path):
    extras = {"h": Field(1000, "uint8", compress="lz4", ratio=1)}
    with TrajectoryBuffer.create(Field(), Field(), 10, extras=extras) as buffer:
        for steps in (3, 4, 2, 3, 1, 2, 4, 3):
            zeros = np.zeros(steps)
            buffer.add_episode(range(steps + 1), zeros, zeros, terminated=True, h=NOISE[:steps])
        buffer.save(tmp_path / "a.h5")
        with TrajectoryBuffer.load(tmp_path / "a.h5") as loaded:
            assert_same(tuple(loaded.episodes()), tuple(buffer.episodes()))
            assert [episode.size for episode in loaded.episodes()] == [4, 3]
        buffer.check()


@pytest.mark.parametrize("mean", [60, 400, slow(3000)])
def test_however_updates_scatter_a_budget_it_holds_what_fits_its_ratio(mean):
    rng, width = np.random.default_rng(0), 5 * mean
    lengths = rng.exponential(mean, 64)[:, None]
    kinds = np.where(np.arange(width) < lengths, rng.integers(1, 256, width), 0).astype(np.uint8)
    sizes = np.array(
        [min(width, len(block.compress(k.tobytes(), store_size=False))) for k in kinds]
    )
    kind_of = rng.integers(64, size=1000)
    field = Field(width, "uint8", compress="lz4", ratio=width / sizes[kind_of].mean())
    with ReplayBuffer.create({"x": field}, 1000) as buffer:
        buffer.extend(kinds[kind_of])
        for ids in (rng.choice(1000, 20, replace=False) for _ in range(1000)):
            kind_of[ids] = kind_of[rng.permutation(ids)]
            buffer.update(ids, x=kinds[kind_of[ids]])
        assert_same(buffer[:]["x"], kinds[kind_of])
        buffer.check()


def test_a_default_checkpoint_is_no_larger_than_the_buffer_and_plain_h5py_reads_it(tmp_path):
    frames = np.array([with_noise(i % 200, i, 1000) for i in range(500)]).repeat(8, 1)
    with ReplayBuffer.create({"x": Field(8000, "uint8", compress="lz4")}, 500) as buffer:
        buffer.extend(frames)
        buffer.save(tmp_path / "a.h5")
        assert (tmp_path / "a.h5").stat().st_size < buffer.stats()["nbytes"] < frames.nbytes / 4
    with h5py.File(tmp_path / "a.h5") as file:
        assert_same(file["x"][:], frames)


def test_a_frame_that_a_failed_window_had_decoded_is_not_reused():
    """Without replacement a repeated row is dropped, and its place in the batch used again."""
    with ReplayBuffer.create(
        {"i": Field((), "int64"), "x": FIELDS["image"]}, 200, alpha=1
    ) as buffer:
        buffer.extend(range(12), NOISE[:12], priority=2.0 ** np.arange(12))
        for _ in range(200):
            batch = buffer.sample(12, replace=False)
            assert_same(batch["x"], NOISE[batch["i"]])
