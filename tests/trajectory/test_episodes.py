import pickle

import numpy as np
import pytest
import torch
from support import assert_distributed, assert_same, dead, die, finish

from shmreplay import ClosedError, EmptyError, Field, RateLimiter, TrajectoryBuffer


def scalars(capacity=100, **options):
    return TrajectoryBuffer.create(Field(), Field((), "int64"), capacity, **options)


def play(writer, steps, first=0):
    """Observations count up from `first`, and the episode stays open."""
    writer.reset(first)
    return [writer.step(t, first + t + 1, 1, False, False) for t in range(steps)]


def add(buffer, steps, **options):
    return buffer.add_episode(
        range(steps + 1), range(steps), np.ones(steps), terminated=True, **options
    )


@pytest.mark.parametrize(("terminated", "discount"), [(False, 0.25), (True, 0)])
def test_a_time_limit_bootstraps_from_the_true_last_observation(terminated, discount):
    with scalars() as buffer, buffer.writer() as writer:
        writer.reset(10)
        first = writer.step(0, 11, 1, False, False)
        writer.step(0, 12, 2, terminated, not terminated, {})
        play(writer, 3, first=50)
        batch = buffer.sample(200, n_step=3, gamma=0.5)
    assert batch.rows()[batch.ids.tolist().index(first)] == (10, 0, 2, 12, discount, terminated)
    assert [batch[key].dtype for key in ("reward", "discount", "terminated")] == [
        np.float32,
        np.float32,
        bool,
    ]


def test_no_window_joins_the_newest_step_to_the_oldest():
    with scalars(8) as buffer, buffer.writer() as writer:
        play(writer, 11)
        batch = buffer.sample(500, n_step=3)
    assert set(batch["obs"]) == {4, 5, 6, 7, 8} and (batch["next_obs"] == batch["obs"] + 3).all()


def test_sequences_are_consecutive_steps_of_one_episode():
    def episodes(writer, base):
        for length in (1, 2, 3, 5):
            yield writer.reset(base + 10 * length)
            for t in range(1, length + 1):
                yield writer.step(0, base + 10 * length + t, 0, t == length, False)

    with scalars() as buffer:
        list(zip(episodes(buffer.writer(), 100), episodes(buffer.writer(), 200), strict=True))
        batch = buffer.sample_sequences(500, 3)
    assert set(batch["obs"][:, 0]) == {130, 150, 151, 152, 230, 250, 251, 252}
    assert (np.diff(batch["obs"]) == 1).all() and batch["mask"].all()


@pytest.mark.parametrize("alpha", [None, 1])
def test_each_kind_of_window_is_drawn_by_the_mass_of_its_first_step(alpha):
    with scalars(alpha=alpha, eps=0, seed=0) as buffer, buffer.writer() as writer:
        ids, t = play(writer, 20), np.arange(20)
        masses = 1.0 + t * (alpha or 0)
        if alpha:
            masses[-1] = 1e30  # and it can never be drawn
            buffer.update_priorities(ids, masses)
        assert_distributed(buffer.sample(20_000, n_step=3)["action"], masses * (t < 18))
        sequences = buffer.sample_sequences(20_000, 4, burn_in=1, stride=3, beta=1)
        assert_distributed(sequences["action"][:, 1], masses * (t < 17) * (t % 3 == 0))
        np.testing.assert_allclose(
            sequences.weights, 1 / masses[sequences["action"][:, 1]], rtol=1e-4
        )
        assert_distributed(buffer.sample_pairs(5000, 5, 5)[0]["action"], masses * (t < 15))


@pytest.mark.parametrize(("steps", "longest"), [(260, 200), (151, 150)])
def test_gaps_are_uniform_over_those_that_an_episode_spans(steps, longest):
    with scalars(1000, seed=0) as buffer:
        add(buffer, steps)
        first, second = buffer.sample_pairs(10_000, 100, 200)
    assert_distributed(
        second["action"] - first["action"], [100 <= g <= longest for g in range(201)]
    )


def test_a_rare_window_is_found_among_many_rows():
    with scalars(50_000, alpha=0.6) as buffer:
        for steps in [9] * 2000 + [11] + [9] * 2000:
            add(buffer, steps)
        assert len(set(buffer.sample_sequences(64, 10).ids)) == 2


def test_when_nothing_can_be_drawn_the_error_says_why():
    with scalars(alpha=1) as buffer, buffer.writer(defer_priority=True) as writer:
        with pytest.raises(EmptyError, match="empty"):
            buffer.sample(1)
        play(writer, 4)
        for call, why in [
            (lambda: buffer.sample(1), "deferred"),
            (lambda: buffer.sample(1, n_step=5), "needs 5 steps"),
            (lambda: buffer.sample_sequences(1, 8), "longest episode has 4 steps.*window of 8"),
            (lambda: buffer.sample_pairs(1, 100, 200), "at most 3 apart"),
        ]:
            with pytest.raises(EmptyError, match=why):
                call()


@pytest.mark.parametrize("ending", ["close", "collect", "close the handle", "die"])
def test_deferred_steps_wait_for_a_priority_or_their_writers_end(ending, start):
    def drawable():
        return sorted(buffer.sample(20, replace=False, partial=True).ids)

    def write_and_end():
        writer = buffer.writer(defer_priority=True)
        ids = play(writer, 3) + play(writer, 1)
        assert drawable() == []
        assert buffer.update_priorities([ids[1], ids[0] - 1], [5, 5]) == 1
        assert drawable() == [ids[1]]
        if ending == "collect":
            del writer
        else:
            {"close": writer.close, "close the handle": buffer.close, "die": die}[ending]()
        assert ending == "close the handle" or len(drawable()) == 4

    with scalars(alpha=1) as buffer, buffer.writer(defer_priority=True) as bystander:
        play(bystander, 2)
        (dead if ending == "die" else finish)(start(write_and_end))
        assert drawable() == [4, 5, 6, 8]


def test_nested_observations_and_extras_come_as_tensors_and_refill_out():
    observation = {"image": Field((2, 3), "uint8"), "inner": {"speed": Field((2,))}}
    obs = {
        "image": np.arange(18).reshape(6, 3)[[[t, t + 1] for t in range(5)]],
        "inner": {"speed": [[t, t + 1] for t in range(5)]},
    }
    extras = {"state": {"h": Field((7,))}, "self": Field()}
    with TrajectoryBuffer.create(observation, Field(), 50, extras=extras, frame_stack=2) as buffer:
        buffer.add_episode(
            obs, range(4), range(4), terminated=False, state={"h": np.ones((4, 7))}, self=range(4)
        )
        batch = buffer.sample_sequences(5, 2, first_only="state", device="cpu")
        assert buffer.sample_sequences(5, 2, first_only="state", out=batch) is batch
        assert batch["next_obs"]["image"].shape == (5, 2, 2, 3) and batch["state"]["h"].shape == (
            5,
            7,
        )
        assert torch.equal(batch["obs"]["inner"]["speed"][..., 0], batch["self"])
        pair = buffer.sample_pairs(9, 1, 1, device="cpu")
        assert buffer.sample_pairs(9, 2, 2, out=pair) is pair
        assert (pair[1]["action"] - pair[0]["action"] == 2).all() and (
            pair[1].ids - pair[0].ids == 2
        ).all()
        (episode,) = buffer.episodes()
        assert_same(episode["obs"], obs)
        buffer.add_episode(**episode)
        assert_same(list(buffer.episodes())[1], episode)
        with pytest.raises(ValueError, match="did you mean 'state'"):
            buffer.sample_sequences(1, 2, first_only=["stat"])


def test_observations_that_are_no_stack_are_refused():
    with pytest.raises(ValueError, match="first axis"):
        TrajectoryBuffer.create(Field((84, 84, 3)), Field(), 9, frame_stack=4)
    with (
        TrajectoryBuffer.create(Field((2,)), Field(), 9, frame_stack=2) as buffer,
        buffer.writer() as writer,
    ):
        writer.reset([np.nan, np.nan])
        with pytest.raises(ValueError, match="stack of 2 frames, oldest first"):
            writer.step(0, [1, np.nan], 0, False, False)
        with pytest.raises(ValueError, match="stack of 2 frames"):
            buffer.add_episode([[0, 1], [1, 2], [3, 4]], [0, 0], [0, 0], terminated=True)
        assert writer.step(0, [np.nan, 1], 0, False, False) == 2


@pytest.mark.parametrize("compress", [None, "lz4"])
def test_a_vector_writer_refuses_a_first_step_that_is_no_stack(compress):
    frames, never = np.arange(6, dtype=np.float32).reshape(2, 3), [False, False]
    with (
        TrajectoryBuffer.create(Field(2, compress=compress), Field(), 99, frame_stack=2) as buffer,
        buffer.vector_writer(2, autoreset_mode="NextStep") as writer,
    ):
        writer.reset(frames[:, :2])
        with pytest.raises(ValueError, match="stack of 2 frames, oldest first"):
            writer.step([0, 0], frames[:, :0:-1], [0, 0], never, never)
        assert len(buffer) == 0
        ids = writer.step([0, 0], frames[:, 1:], [0, 0], never, never)
        assert_same(buffer.get(ids)["next_obs"], frames[:, 1:])


def test_misuse_of_a_writer_is_refused_and_changes_nothing(start):
    with scalars(extras={"value": Field()}) as buffer:
        writer = buffer.writer()
        with pytest.raises(ValueError, match="reset"):
            writer.step(0, 1, 0, False, False, value=0)
        writer.reset(0)
        for action, extras, error in [
            (0.5, {"value": 0}, ValueError),
            (0, {}, TypeError),
            (0, {"value": 0, "other": 0}, TypeError),
        ]:
            with pytest.raises(error, match="field"):
                writer.step(action, 1, 0, False, False, **extras)

        def in_child():
            with pytest.raises(ValueError, match="reset"):
                writer.step(0, 1, 0, False, False, value=0)
            writer.close()

        finish(start(in_child))
        assert writer.step(0, 1, 0, True, False, value=0) == 1
        with pytest.raises(ValueError, match="reset"):
            writer.step(0, 1, 0, False, False, value=0)
        with pytest.raises(ValueError, match="expected 2 rows, one fewer than obs"):
            buffer.add_episode([0, 1, 2], [0] * 3, [0] * 3, terminated=True, value=[0] * 3)
        with pytest.raises(TypeError, match="send the buffer"):
            pickle.dumps(writer)
        with pytest.raises(ValueError, match="alpha"):
            buffer.writer(defer_priority=True)
        writer.close()
        with pytest.raises(ClosedError):
            writer.reset(0)
        assert len(buffer) == len(list(buffer.episodes())) == 1
    with pytest.raises(ValueError, match="already uses 'discount'"):
        scalars(extras={"discount": Field()})


def test_the_limiter_counts_steps_and_clear_cuts_no_corner():
    with scalars(limiter=RateLimiter(1, 2, 2)) as buffer, buffer.writer() as writer:
        play(writer, 4)
        with pytest.raises(TimeoutError):
            writer.step(0, 5, 0, False, False, timeout=0)
        buffer.clear()
        writer.step(0, 5, 0, False, False)
        writer.step(0, 6, 0, False, False)
        assert buffer.sample(3)["obs"].tolist() == [5, 5, 5]


def test_a_million_atari_steps_fit_in_7_3_gb():
    with TrajectoryBuffer.create(
        Field((4, 84, 84), "uint8"), Field((), "int64"), 10_000, frame_stack=4, alpha=0.6
    ) as buffer:
        assert buffer.stats()["nbytes"] * 100 <= 7.3e9


@pytest.mark.parametrize("extra", ["second", "first", "second_ids", "source"])
def test_an_extras_name_steers_nothing(extra):
    with TrajectoryBuffer.create(Field(), Field(), 9, extras={extra: Field()}) as buffer:
        buffer.add_episode(range(3), [0, 0], [0, 0], terminated=True, **{extra: [5, 6]})
        with pytest.raises(EmptyError, match="shorter than the window"):
            buffer.sample_sequences(1, 3)
        assert [batch[extra].item() for batch in buffer.sample_pairs(1, 1, 1)] == [5, 6]
