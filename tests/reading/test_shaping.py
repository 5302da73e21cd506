"""`newest=`, `batches=`, `fields=`, and ids of any shape."""

import numpy as np
import pytest
from support import assert_distributed, assert_same, numbers

from shmreplay import EmptyError, Field, Mixture, ReplayBuffer, RolloutBuffer, TrajectoryBuffer


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize(
    ("capacity", "count", "newest"),
    [
        (10, 7, 3),
        (10, 13, 5),
        (10, 13, 99),
        (16, 32, 15),
        (5000, 5700, 1500),
        (70_000, 75_000, 69_000),
    ],
)
def test_newest_draws_by_mass_among_the_newest(capacity, count, newest, alpha):
    masses = np.random.default_rng(0).uniform(1, 3, count) if alpha else np.ones(count)
    chosen = np.arange(count) >= count - min(newest, capacity)
    with numbers(capacity, count, alpha=alpha, eps=0, seed=0) as buffer:
        if alpha:  # the older rows are so heavy that a difference of sums would lose the rest
            buffer.update_priorities(range(count), np.where(chosen, masses, 1e30))
        batch = buffer.sample(20 * min(newest, capacity) + 5000, newest=newest, beta=1)
        everything = buffer.sample(capacity, newest=newest, replace=False, partial=True)
    assert_distributed(batch["x"], masses * chosen)
    assert sorted(everything["x"]) == np.flatnonzero(chosen).tolist()
    for drawn in batch, everything:
        np.testing.assert_allclose(
            drawn.probabilities, masses[drawn.ids] / masses[chosen].sum(), rtol=1e-4
        )
    np.testing.assert_allclose(
        batch.weights, masses[batch.ids].min() / masses[batch.ids], rtol=1e-4
    )


def test_newest_counts_rows_and_not_skipped_ids():
    for seed in range(10):
        with numbers(16, 16, seed=seed) as buffer:
            with buffer.view(5):
                buffer.extend(range(12))
            for newest in (3, 10, 14):
                assert set(buffer.sample(500, newest=newest).ids) == set(buffer[-newest:].ids)


def test_newest_counts_steps_as_they_come():
    with TrajectoryBuffer.create(Field(), Field(), 3000, seed=0) as buffer:
        steps, rng = [], np.random.default_rng(0)
        for length in rng.integers(1, 9, 1500):
            steps += buffer.add_episode(
                np.zeros(length + 1), [0] * length, [0] * length, terminated=True
            ).tolist()
            if length == 8:
                newest = int(rng.integers(1, 2000))
                drawn = buffer.sample(2000, newest=newest, replace=False, partial=True)
                assert sorted(drawn.ids) == steps[-newest:]


def test_too_few_among_the_newest_is_explained():
    with numbers(9, 9) as buffer, pytest.raises(EmptyError, match="only 3 .* the newest 3"):
        buffer.sample(4, newest=3, replace=False)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("compress", [None, "lz4"])
@pytest.mark.parametrize("replace", [True, False])
def test_each_of_several_batches_stands_alone(replace, compress, device):
    with ReplayBuffer.create(
        {"x": Field(compress=compress, ratio=compress and 1)}, 8, alpha=1, eps=0, seed=0
    ) as buffer:
        buffer.extend(range(8), priority=np.arange(1, 9))
        options = {"batches": 600, "replace": replace, "beta": 0.5}
        out = buffer.sample(4, device=device, **options)
        first = out.take(slice(None)).to(None)
        assert buffer.sample(4, out=out, **options) is out
        assert buffer.stats()["sampled"] == 2 * 2400
        assert buffer.update_priorities(out.ids, out["x"] + 1) == 2400
    for batch in first, out.to(None):
        assert batch["x"].shape == (600, 4) and (batch["x"] == batch.ids).all()
        masses = batch["x"] + 1
        np.testing.assert_allclose(
            batch.weights, (masses.min(1, keepdims=True) / masses) ** 0.5, rtol=1e-5
        )
        assert all(len(set(ids)) == 4 for ids in batch.ids) != replace
        assert_distributed(batch.ids if replace else batch.ids[:, 0], np.arange(1, 9))
    assert (first.ids != np.asarray(out.ids)).any()


@pytest.fixture
def episodes(closing):
    def make(start=0, **extras):
        fields = {name: Field.like(value[0]) for name, value in extras.items()}
        buffer = closing(
            TrajectoryBuffer.create(Field(), Field(), 20, extras=fields, alpha=1, seed=0)
        )
        buffer.add_episode(np.arange(10) + start, range(9), np.ones(9), terminated=True, **extras)
        return buffer

    return make


def test_windows_come_in_batches_and_with_some_fields(episodes):
    buffer, options = episodes(), {"batches": 3, "fields": ["next_obs", "action"]}
    out = buffer.sample_sequences(5, 2, **options)
    batch = buffer.sample_sequences(5, 2, out=out, **options)
    assert list(batch) == ["next_obs", "action"] and batch.step_ids.shape == (3, 5, 2)
    assert (batch["next_obs"] == batch.step_ids).all() and (
        batch["action"] == batch.step_ids - 1
    ).all()
    assert_same(buffer.get(batch.ids, length=2, fields=options["fields"]), batch)
    out = buffer.sample_pairs(5, 2, 2, **options)
    first, second = buffer.sample_pairs(5, 2, 2, out=out, **options)
    assert (second["action"] == first["action"] + 2).all() and second.ids.shape == (3, 5)
    assert_same(second.weights, first.weights)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mixtures_shares_hold_within_each_batch_and_only_chosen_fields_need_agree(
    episodes, device
):
    mixture = Mixture([(episodes(q=np.ones(9)), 1), (episodes(100), 3)])
    batch = mixture.sample_sequences(4, 2, batches=20, newest=5, fields=["obs"], device=device)
    assert batch.source.tolist() == [[0, 1, 1, 1]] * 20
    assert (
        batch["obs"] == batch.step_ids - 1 + 100 * batch.source[..., None]
    ).all() and batch.ids.min() == 5
    assert mixture.update_priorities(batch, batch["obs"][..., 0]) == 80
    for fields in (None, ["obs", "q"]):
        with pytest.raises(ValueError, match="field 'q'.* fields="):
            mixture.sample(4, fields=fields)


def test_fields_are_chosen_and_ordered_everywhere():
    with ReplayBuffer.create({"a": Field(), "b": {"c": Field(2)}, "d": Field()}, 4) as buffer:
        buffer.extend([1, 1], {"c": [[2, 3]] * 2}, [4, 4])
        expected = {"d": [4], "b": {"c": [[2, 3]]}}
        assert_same(buffer.sample(1, fields=("d", "b")), expected)
        assert_same(buffer.get([0], fields=iter("db")), expected)
        with buffer.view(1, fields=["d", "b"]) as view:
            assert_same(view, expected)
        assert list(next(buffer.loader(1, fields="a"))) == ["a"]


def test_a_rollout_takes_batches_and_fields_too():
    with RolloutBuffer.create(Field(), Field(), 3, 1) as rollout:
        writer, lanes = rollout.writer(range(3), "Disabled"), np.arange(3)
        writer.add(lanes, lanes, lanes, 0 * lanes, 0 * lanes, value=lanes, log_prob=lanes)
        writer.finish(lanes)
        batch = rollout.sample(4, batches=2, fields=["action"])
    assert_same(batch, {"action": batch.ids})
    assert batch.ids.shape == (2, 4)


def test_ids_may_have_any_shape_and_minus_one_is_passed_over():
    with ReplayBuffer.create({"x": Field(2, "int64")}, 8, alpha=1, eps=0) as buffer:
        buffer.extend(np.zeros((8, 2)))
        ids = [[0, -1, 5], [7, 2, -1]]
        values = np.arange(12).reshape(2, 3, 2) + 2**60
        assert buffer.update(ids, x=values.tolist()) == buffer.update(ids, x=values) == 4
        assert buffer.update_priorities(ids, [[2, 9, 2], [2, 2, 9]]) == 4
        batch = buffer.get([[0, 5], [7, 1]], device="cpu")
        assert_same(batch["x"], [[values[0, 0], values[0, 2]], [values[1, 0], [0, 0]]])
        np.testing.assert_allclose(batch.probabilities * 12, [[2, 2], [2, 1]], rtol=1e-5)
        assert buffer.update([[3]], x=[[[1, 2]]]) == buffer.update([[3]], x=[[1, 2]]) == 1
        with pytest.raises(ValueError, match="field 'x'"):
            buffer.update(ids, x=values.transpose(1, 0, 2))
        with pytest.raises(ValueError, match="priority"):
            buffer.update_priorities(ids, np.ones((3, 2)))
        with pytest.raises(ValueError, match="vector of ids"):
            buffer.get(ids, partial=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"newest": 0}, ValueError, "newest"),
        ({"batches": 0}, ValueError, "batches"),
        ({"batches": 2**30}, ValueError, "batches"),
        ({"batches": 2, "partial": True}, ValueError, "partial"),
        ({"fields": ["y"]}, ValueError, "no 'y'; expected 'x'"),
        ({"fields": []}, ValueError, "at least one"),
        ({"fields": ["x", "x"]}, ValueError, "each once"),
        ({"fields": 3}, TypeError, "list of names"),
    ],
)
def test_a_bad_keyword_is_named(options, error, message):
    with numbers(8, 8) as buffer:
        with pytest.raises(error, match=message):
            buffer.sample(4, **options)
        assert buffer.stats()["sampled"] == 0


def test_out_must_have_the_same_batches():
    with numbers(8, 8) as buffer:
        for out in buffer.sample(8), buffer.sample(2, batches=4):
            with pytest.raises(ValueError, match="out: expected"):
                buffer.sample(4, batches=2, out=out)
