import numpy as np
import pytest
from support import assert_distributed, numbers

from shmreplay import (
    Field,
    Mixture,
    ReplayBuffer,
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
