"""Stacks whose frames are joined along the channels, and stacks of JPEGs."""

import numpy as np
import pytest
import simplejpeg
from support import assert_same, picture

from shmreplay import Batch, Field, TrajectoryBuffer, read_log

FORMS = {
    "an axis of their own": np.stack,
    "grey": lambda frames: np.stack([frame[..., 0] for frame in frames]),
    "channels first": lambda frames: np.concatenate(frames, -1).transpose(2, 0, 1),
    "channels last": lambda frames: np.concatenate(frames, -1),
    "grey, channels last": lambda frames: np.concatenate([f[..., :1] for f in frames], -1),
}


def observed(form, t, first):
    """Step t's, in an episode that began at `first`."""
    return FORMS[form]([picture(max(first, u)) for u in range(t - 2, t + 1)])


def assert_close(found, expected, compress):
    errors = np.abs(found.astype(int) - expected).reshape(len(found), -1).mean(1)
    assert found.shape == np.shape(expected) and errors.max() <= (3 if compress == "jpeg" else 0)


@pytest.fixture
def encodings(monkeypatch):
    calls, encode = [], simplejpeg.encode_jpeg
    monkeypatch.setattr(simplejpeg, "encode_jpeg", lambda *a: calls.append(0) or encode(*a))
    return calls


@pytest.mark.parametrize("compress", [None, "lz4", "jpeg"])
@pytest.mark.parametrize("form", FORMS)
def test_every_way_in_and_out(form, compress, encodings, tmp_path):
    """An action is its step's time, and an episode has four steps."""
    field = Field(observed(form, 0, 0).shape, "uint8", compress=compress)

    def at(times, later=0):
        return np.array([observed(form, t + later, t - t % 4) for t in np.ravel(times)])

    with TrajectoryBuffer.create(field, Field((), "int64"), 200, frame_stack=3) as buffer:
        buffer.add_episode([*at(range(4)), *at(3, 1)], range(4), np.zeros(4), terminated=True)
        (writer := buffer.writer()).reset(at(4)[0])
        for t in range(4, 8):
            writer.step(t, at(t, 1)[0], 0, t == 7, False)
        for mode in "SameStep", "NextStep":
            (lanes := buffer.vector_writer(2, autoreset_mode=mode)).reset(at([8, 20]))
            for times in np.arange(8)[:, None] + [8, 20]:
                ends, zeros, led_to = times % 4 == 3, np.zeros(2), at(times, 1)
                if mode == "SameStep" and ends.all():
                    lanes.step(
                        times, at(times + 1), zeros, ends, zeros, {"final_obs": list(led_to)}
                    )
                    continue
                lanes.step(times, led_to, zeros, ends, zeros)
                if ends.all():
                    lanes.step(times, at(times + 1), zeros, zeros, zeros)
        buffer.save(tmp_path / "a.h5")
        assert len(encodings) == (buffer._ring.span().end if compress == "jpeg" else 0)
        with TrajectoryBuffer.load(tmp_path / "a.h5") as loaded:
            again = loaded.sample(40, replace=False)
        played = Batch.concatenate(read_log(tmp_path / "a.h5", 16))
        refilled = buffer.sample(9, out=buffer.sample(9))
        for batch in buffer.sample(40, replace=False), refilled, again, played:
            assert_close(batch["obs"], at(batch["action"]), compress)
            assert_close(batch["next_obs"], at(batch["action"], 1), compress)
        batch = buffer.sample_sequences(8, 3, pad=True, device="cpu").to(None)
        assert_close(batch["obs"][batch["mask"]], at(batch["action"][batch["mask"]]), compress)
        assert not batch["obs"][~batch["mask"]].any()
        episode = next(buffer.episodes())
        assert_close(episode["obs"], [*at(range(4)), *at(3, 1)], compress)
        assert len(encodings) == (buffer._ring.span().end if compress == "jpeg" else 0)


@pytest.mark.parametrize("form", ["channels first", "channels last"])
def test_what_does_not_move_as_a_stack_is_refused(form):
    field = Field(observed(form, 0, 0).shape, "uint8")
    with TrajectoryBuffer.create(field, Field(), 20, frame_stack=3) as buffer:
        (writer := buffer.writer()).reset(observed(form, 5, 0))
        with pytest.raises(ValueError, match="a stack of 3 frames"):
            writer.step(0, observed(form, 4, 0), 0, False, False)
    with pytest.raises(ValueError, match="channels that are a multiple"):
        TrajectoryBuffer.create(field, Field(), 20, frame_stack=2)


def test_flat_vectors_may_be_stacks_too():
    with TrajectoryBuffer.create(Field(6), Field(), 20, frame_stack=3) as buffer:
        obs = np.arange(6) + np.array([[0], [2], [4]])
        buffer.add_episode(obs, [0, 1], [0, 0], terminated=True)
        assert_same(next(buffer.episodes())["obs"], obs)
