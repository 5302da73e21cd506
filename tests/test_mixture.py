import numpy as np
import pytest
from support import assert_distributed, assert_same, numbers

from shmreplay import (
    Batch,
    Field,
    Mixture,
    ReplayBuffer,
    TrajectoryBuffer,
)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mixture_draws_fixed_counts_and_routes_priorities_back(device, tmp_path):
    with (
        numbers(4, 4, alpha=1, seed=0) as online,
        numbers(9, path=tmp_path / "history", seed=0) as history,
    ):
        history.extend(range(100, 109))
        mixture = Mixture([(online, 3), (history, 1), (history, 0)])
        assert next(mixture.loader(5, device=device)).source.tolist() == [0, 0, 0, 0, 1]
        batch = mixture.sample(400, device=device)
        assert (batch["x"] == batch.ids + 100 * batch.source).all() and batch.source.sum() == 100
        np.testing.assert_allclose(batch.probabilities[[0, -1]], [0.75 / 4, 0.25 / 9], rtol=1e-5)
        with pytest.raises(ValueError, match="priority"):
            mixture.update_priorities(batch, [1] * 399 + [np.nan])
        assert mixture.update_priorities(batch, batch["x"] + 1) == 300
        drawn = np.asarray(mixture.sample(20_000, device=device)["x"])
        assert_distributed(drawn[:15_000], [1, 2, 3, 4])


def test_a_mixtures_fields_must_agree_though_not_in_order():
    a, b = Field(), Field((2,))
    with (
        ReplayBuffer.create({"a": a, "b": b}, 2) as one,
        ReplayBuffer.create({"b": b, "a": a}, 2) as other,
        numbers(2) as third,
    ):
        one.add(a=1, b=[2, 2])
        other.add(a=3, b=[4, 4])
        assert Mixture([(one, 1), (other, 1)]).sample(2)["a"].tolist() == [1, 3]
        with pytest.raises(ValueError, match="field 'a'"):
            Mixture([(one, 1), (third, 1)])
        for parts, error in [
            ([], TypeError),
            ([one], TypeError),
            ([(one, -1)], ValueError),
            ([(one, 0)], ValueError),
        ]:
            with pytest.raises(error, match="share"):
                Mixture(parts)


@pytest.fixture
def episodes(closing):
    """A mixture of two buffers, whose observations count up from 0 and from 100."""
    buffers = []
    for start, alpha in (0, 1), (100, None):
        buffers.append(closing(TrajectoryBuffer.create(Field(), Field(), 20, alpha=alpha, seed=0)))
        buffers[-1].add_episode(np.arange(10) + start, range(9), np.ones(9), terminated=True)
    return Mixture(zip(buffers, (3, 1), strict=True))


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mixture_samples_sequences(episodes, device):
    batch = episodes.sample_sequences(4000, 3, burn_in=1, stride=2, device=device)
    assert batch.source.tolist() == [0] * 3000 + [1] * 1000
    first = np.asarray(batch["obs"][:, 1] - 100 * batch.source, int)
    assert_same(batch["action"][:, 1:], first[:, None] + np.arange(3))
    assert_same(batch["mask"][:, 0], first > 0)
    assert_distributed(first, [1, 0, 1, 0, 1, 0, 1])
    assert episodes.update_priorities(batch, 2) == 3000


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_mixture_samples_pairs(episodes, device):
    first, second = episodes.sample_pairs(4000, 1, 3, device=device)
    assert first.source.tolist() == second.source.tolist() == [0] * 3000 + [1] * 1000
    assert_distributed(np.asarray(second["obs"] - first["obs"], int), [0, 1, 1, 1])
    assert_same(second.ids - first.ids, second["obs"] - first["obs"])
    for batch in first, second:
        np.testing.assert_allclose(batch.probabilities[[0, -1]], [0.75 / 9, 0.25 / 9], rtol=1e-5)


def test_a_mixtures_loader_takes_each_kind_of_window(episodes):
    assert next(episodes.loader(4, n_step=2))["obs"].shape == (4,)
    assert next(episodes.loader(4, length=5))["obs"].shape == (4, 5)
    first, second = next(episodes.loader(4, min_gap=2, max_gap=2))
    assert (second["obs"] == first["obs"] + 2).all()


def test_a_mixed_batch_keeps_its_sources(episodes):
    batch = episodes.sample(8)
    again = Batch.concatenate([batch.take(batch.source == 1), batch.take([0])]).to("cpu")
    assert again.source.tolist() == [1, 1, 0]
    assert episodes.update_priorities(again, [1, 2, 3]) == 1


def test_a_mixture_of_rows_has_no_windows():
    with numbers(2, 2) as rows, pytest.raises(TypeError, match="needs episodes"):
        Mixture([(rows, 1)]).sample_sequences(2, 2)
