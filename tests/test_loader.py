import itertools
import threading
import time

import numpy as np
import pytest
from support import PATIENCE, assert_distributed, blocked, eventually, numbers, python

from shmreplay import (
    ClosedError,
    EmptyError,
    Field,
    Mixture,
    RateLimiter,
    ReplayBuffer,
    TrajectoryBuffer,
)


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "shmreplay loader"]


def test_it_samples_only_so_far_ahead_and_never_reuses_a_batch():
    with numbers(1000, 1000) as buffer, buffer.loader(10, prefetch=3, device="cpu") as loader:
        eventually(lambda: buffer.stats()["sampled"] == 30)
        time.sleep(0.05)
        assert buffer.stats()["sampled"] == 30
        kept = [(batch["x"], batch.ids.tolist()) for batch in itertools.islice(loader, 50)]
    assert all(x.tolist() == ids for x, ids in kept)
    assert not loader_threads() and list(loader) == []


def test_leaving_the_loop_stops_the_thread():
    with numbers(10, 10) as buffer:
        for _ in buffer.loader(4):
            break
        eventually(lambda: not loader_threads())


def test_errors_are_passed_on_and_end_it():
    with numbers(10) as buffer:
        for arguments, error in [({}, EmptyError), ({"bta": 1}, TypeError)]:
            loader = buffer.loader(4, **arguments)
            with pytest.raises(error):
                next(loader)
            assert list(loader) == []
        with pytest.raises(TypeError, match="out"):
            buffer.loader(4, out=None)


def test_a_wait_for_the_limiter_ends_with_rows_a_timeout_close_or_shutdown():
    with numbers(10, limiter=RateLimiter(1, 2, 2)) as buffer:
        with pytest.raises(TimeoutError):
            next(buffer.loader(2, timeout=0.12))
        waiting = blocked(list, loader := buffer.loader(2))
        loader.close()
        assert waiting.result(PATIENCE) == []
        waiting = blocked(next, loader := buffer.loader(2))
        buffer.extend([1, 2])
        assert waiting.result(PATIENCE).size == 2
        buffer.shutdown()
        with pytest.raises(ClosedError):
            next(loader)


def test_a_program_may_exit_with_a_loader_running():
    code = """
        import numpy, shmreplay
        buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field(100_000)}, 9)
        buffer.add(numpy.ones(100_000))
        next(loader := buffer.loader(64, prefetch=8))
    """
    assert python(code).stderr == ""


def test_it_loads_each_kind_of_window():
    with TrajectoryBuffer.create(Field(), Field(), 20, batch_size=5) as buffer:
        buffer.add_episode(range(10), range(9), np.ones(9), terminated=False)
        assert next(buffer.loader(n_step=99, gamma=1))["next_obs"].tolist() == [9] * 5
        assert next(buffer.loader(length=3, burn_in=1))["mask"].shape == (5, 4)
        first, second = next(buffer.loader(min_gap=2, max_gap=2))
        assert (second["obs"] == first["obs"] + 2).all()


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
        for parts in ([], [one], [(one, -1)], [(one, 0)]):
            with pytest.raises((TypeError, ValueError), match="share"):
                Mixture(parts)
