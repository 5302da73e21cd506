"""`ids`, `priorities`, `episode_table` and `statistics`."""

import numpy as np
import pytest
from episode_model import Model, Numbers, play
from support import numbers, picture

from shmreplay import EmptyError, Field, ReplayBuffer, TrajectoryBuffer


def test_ids_are_oldest_first_although_writers_stepped_over_some(closing):
    buffer = closing(numbers(8, 8))
    with buffer.view(2) as held:
        buffer.extend(np.arange(20))
        ids = buffer.ids()
        assert ids.tolist() == buffer[:].ids.tolist() and ids[:2].tolist() == held.ids.tolist()
    buffer.clear()
    assert buffer.ids().shape == (0,)


@pytest.mark.parametrize(("alpha", "eps"), [(1, 0), (0.6, 1e-6), (0.2, 0.01), (2, 1e-3)])
def test_priorities_come_back_as_they_were_given(alpha, eps, closing):
    buffer, given = closing(numbers(4, 6, alpha=alpha, eps=eps)), [0, 0.5, 3, 1e9]
    buffer.update_priorities(buffer.ids(), given)
    found = buffer.priorities([[2, 3, -1], [4, 5, 0]])
    assert (
        np.allclose(found[:, :2].ravel(), given, rtol=2e-6, atol=0) and np.isnan(found[:, 2]).all()
    )
    assert buffer.priorities(buffer.get([3])).shape == (1,) and buffer.priorities(3).shape == ()
    with pytest.raises(ValueError, match="no row has had the id 6"):
        buffer.priorities([6])
    buffer.clear()
    assert np.isnan(buffer.priorities([5])).all()


@pytest.mark.parametrize("alpha", [1, 0.7, 0.6, 0.2])
def test_round_priorities_come_back_exactly(alpha, closing):
    buffer = closing(numbers(300, 300, alpha=alpha))
    assert (buffer.priorities(buffer.ids()) == 1).all()
    given = [float(f"{digits}e{power}") for digits in range(1, 31) for power in range(-3, 7)]
    buffer.update_priorities(buffer.ids(), given)
    assert buffer.priorities(buffer.ids()).tolist() == given


@pytest.mark.parametrize("alpha", [None, 0])
def test_a_buffer_that_keeps_no_priorities_says_so(alpha, closing):
    with pytest.raises(ValueError, match="keeps no priorities"):
        closing(numbers(4, 1, alpha=alpha)).priorities([0])


@pytest.mark.parametrize(("stack", "rewards"), [(1, ()), (3, (2,))])
def test_the_episode_table_is_the_models(stack, rewards, closing):
    obs, extras = Field(stack if stack > 1 else (), "int64"), {"memory": Numbers.field}
    options = {"extras": extras, "frame_stack": stack, "reward": Field(rewards)}
    buffer = closing(TrajectoryBuffer.create(obs, Numbers.field, 50, **options))
    model, random = Model(50, stack, rewards), np.random.default_rng(0)
    writers = [closing(buffer.writer()) for _ in range(3)]
    assert buffer.episode_table().size == 0
    for _ in range(200):
        event = random.choice(["step", "terminate", "truncate", "reset"], p=[0.85, *[0.05] * 3])
        play(model, writers[key := random.integers(3)], key, event)
        expected = []
        for episode in model.episodes:
            if steps := [s for t, s in enumerate(episode.steps) if model.stored(episode, t)]:
                total, is_whole = (
                    np.sum([s[2] for s in steps], 0).tolist(),
                    model.stored(episode, 0),
                )
                expected.append(
                    (steps[0][0], len(steps), total, episode.over, steps[-1][3], is_whole)
                )
        table = buffer.episode_table()
        assert list(table) == ["first", "length", "return", "finished", "terminated", "whole"]
        assert list(zip(*(a.tolist() for a in table.values()), strict=True)) == sorted(expected)
        assert table["length"].sum() == len(buffer) == len(buffer.ids())


def assert_figures(found, values, count, quantiles=(0.1, 0.5)):
    values = np.asarray(values, np.float64)
    assert list(found) == ["count", "mean", "std", "min", "max", "quantiles"]
    assert found["count"] == count
    for name in "mean", "std", "min", "max":
        expected = getattr(values, name)(0).astype(found["mean"].dtype)
        assert np.shape(found[name]) == expected.shape
        assert np.allclose(found[name], expected, rtol=1e-9, equal_nan=True), name
    assert np.allclose(found["quantiles"], np.quantile(values, quantiles, 0), equal_nan=True)


def test_statistics_have_a_fields_shape_and_agree_with_numpy(closing, monkeypatch):
    monkeypatch.setattr("shmreplay._summary.statistics._BYTES_AT_ONCE", 500)
    random = np.random.default_rng(0)
    values = {
        "arm": {"joints": 1e6 + random.normal(size=(90, 2, 3)), "gripper": random.random(90) < 0.3},
        "bad": np.where(np.arange(180).reshape(90, 2) == 100, np.nan, 1),
        "points": [random.integers(9, size=(i % 4, 2)) for i in range(90)],
    }
    arm = {"joints": Field((2, 3), "float64"), "gripper": Field((), "bool")}
    fields = {"arm": arm, "bad": Field(2), "points": Field((None, 2), "int16")}
    (buffer := closing(ReplayBuffer.create(fields, 90))).extend(**values)
    for name, found in buffer.statistics("arm", quantiles=(0.1, 0.5)).items():
        assert_figures(found, values["arm"][name], 90)
    assert_figures(buffer.statistics("bad", 0.5), values["bad"], 90, 0.5)
    points = np.concatenate(values["points"])
    assert_figures(buffer.statistics("points", [0.1, 0.5]), points, len(points))
    chosen = buffer.select({"arm.gripper": True}).statistics("arm.joints", (0.1, 0.5))
    is_chosen = values["arm"]["gripper"]
    assert_figures(chosen, values["arm"]["joints"][is_chosen], is_chosen.sum())
    assert buffer.statistics("arm.joints")["quantiles"].shape == (0, 2, 3)


@pytest.mark.parametrize("layout", ["last", "first", "grey", "jpeg", "floats"])
def test_an_image_has_figures_for_each_channel(layout, closing):
    images = np.array([picture(i) for i in range(5)])
    images = {"first": images.transpose(0, 3, 1, 2), "grey": images[..., 0]}.get(layout, images)
    dtype, compress = "float32" if layout == "floats" else "uint8", "jpeg" * (layout == "jpeg")
    field = Field(images.shape[1:], dtype, compress=compress or None)
    (buffer := closing(ReplayBuffer.create({"image": field}, 5))).extend(images)
    pixels = buffer[:]["image"].transpose(0, 2, 3, 1) if layout == "first" else buffer[:]["image"]
    pixels = pixels.reshape(5 * 32 * 40, *pixels.shape[3:])
    assert_figures(buffer.statistics("image", (0.1, 0.5)), pixels, 5)


def test_statistics_of_steps_are_those_of_their_transitions(closing):
    buffer = closing(TrajectoryBuffer.create(Field(2), Field(), 12, frame_stack=2))
    for start in 0, 10, 20:
        frames = np.arange(start, start + 5)
        obs = np.stack([frames[:-1], frames[1:]], 1)
        buffer.add_episode(obs, frames[:3] + 1, frames[:3] + 2, terminated=True)
    batch = buffer.get(buffer.ids())
    for key in "obs", "next_obs", "action", "reward", "terminated":
        assert_figures(buffer.statistics(key, (0.1, 0.5)), batch[key], len(buffer))


def test_the_quantiles_of_many_values_are_those_of_a_fair_sample(closing, monkeypatch):
    monkeypatch.setattr("shmreplay._summary.statistics._KEPT_BYTES", 0)
    found = closing(numbers(200_000, 200_000)).statistics("x", levels := [0.01, 0.5, 0.99])
    assert (abs(found["quantiles"] / 200_000 - levels) > 0).all() and found["max"] == 199_999
    assert np.allclose(found["quantiles"] / 200_000, levels, atol=0.015)


def test_statistics_pass_over_text_and_widen_no_batch(closing):
    obs = {"x": Field(), "byte": Field(2, "uint8"), "mission": Field((), str)}
    (buffer := closing(ReplayBuffer.create({"obs": obs}, 4))).add(
        {"x": 2, "byte": [1, 2], "mission": ""}
    )
    found = buffer.statistics("obs", 0.5)
    assert found.pop("mission") is None and found["x"]["quantiles"] == 2
    assert {f[key].dtype.name for f in found.values() for key in ("mean", "std", "quantiles")} == {
        "float32"
    }


def test_statistics_refuse_what_has_none(closing):
    buffer = closing(ReplayBuffer.create({"x": Field(), "text": Field((), str)}, 4))
    for arguments, error, words in (
        (["x"], EmptyError, "no value of"),
        (["y"], ValueError, "there is no 'y'"),
        (["text"], TypeError, "is text"),
        (["x", [50]], ValueError, "from 0 to 1"),
    ):
        with pytest.raises(error, match=words):
            buffer.statistics(*arguments)
