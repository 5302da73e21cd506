import itertools
import threading
import time

import numpy as np
import pytest
from support import PATIENCE, blocked, eventually, numbers, python

from shmreplay import (
    ClosedError,
    EmptyError,
    Field,
    RateLimiter,
    TrajectoryBuffer,
)


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "shmreplay loader"]


def test_a_loader_samples_only_so_far_ahead_and_never_reuses_a_batch():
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


def test_errors_are_passed_on_and_end_the_loader():
    with numbers(10) as buffer:
        loader = buffer.loader(4, timeout=0.01)
        with pytest.raises(EmptyError):
            next(loader)
        assert list(loader) == []
        for mistake in "bta", "out":
            with pytest.raises(TypeError, match=f"takes no '{mistake}'"):
                buffer.loader(4, **{mistake: None})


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


def test_a_loader_loads_each_kind_of_window():
    with TrajectoryBuffer.create(Field(), Field(), 20, batch_size=5) as buffer:
        buffer.add_episode(range(10), range(9), np.ones(9), terminated=False)
        assert next(buffer.loader(n_step=99, gamma=1))["next_obs"].tolist() == [9] * 5
        assert next(buffer.loader(length=3, burn_in=1))["mask"].shape == (5, 4)
        first, second = next(buffer.loader(min_gap=2, max_gap=2))
        assert (second["obs"] == first["obs"] + 2).all()


@pytest.mark.parametrize(("prefetch", "ahead"), [(1, 3), (7, 7)])
def test_several_workers_share_the_prefetch_and_stop_together(prefetch, ahead):
    with numbers(1000, 1000) as buffer:
        with buffer.loader(10, prefetch=prefetch, workers=3) as loader:
            eventually(lambda: buffer.stats()["sampled"] == 10 * ahead)
            time.sleep(0.05)
            assert buffer.stats()["sampled"] == 10 * ahead and len(loader_threads()) == 3
            kept = list(itertools.islice(loader, 60))
        assert all((batch["x"] == batch.ids).all() for batch in kept)
        assert len({tuple(batch.ids) for batch in kept}) == 60 and not loader_threads()
        buffer.clear()
        with pytest.raises(EmptyError):
            next(loader := buffer.loader(4, workers=3, timeout=0.01))
        assert list(loader) == [] and not loader_threads()
        with pytest.raises(ValueError, match="workers: expected 1 to 64"):
            buffer.loader(4, workers=0)
