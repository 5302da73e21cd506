"""`get`, and the list of ids that an epoch goes through."""

import contextlib
import itertools
import threading

import numpy as np
import pytest
from support import PATIENCE, blocked, finish, in_thread, numbers

from shmreplay import Batch, Field, RateLimiter, TrajectoryBuffer


def test_a_learner_that_picks_its_own_ids_keeps_its_collector_going_with_count(start):
    def collect():
        for x in range(20, 200):
            buffer.add(x, timeout=PATIENCE)

    with numbers(1000, 0, limiter=RateLimiter(4, 20, 16)) as buffer:
        waiting = blocked(buffer.get, range(8), count=True)
        buffer.extend(np.arange(20))
        assert waiting.result(PATIENCE).size == 8
        collector = start(collect)
        for _ in range(89):
            buffer.get(range(8), count=True, timeout=PATIENCE)
            stats = buffer.stats()
            assert abs((stats["added"] - 20) * 4 - stats["sampled"]) <= 16 + 8
        finish(collector)
        buffer.get(range(16), count=True, timeout=PATIENCE)
        with pytest.raises(TimeoutError, match="rate limiter"):
            buffer.get(range(8), count=True, timeout=0.01)
        assert buffer.get(range(8)).size == 8 and buffer.stats()["sampled"] == 90 * 8 + 16


def test_only_the_rows_that_get_gives_are_counted():
    with numbers(8, 4) as buffer:
        with pytest.raises(KeyError):
            buffer.get([0, 7], count=True)
        assert buffer.get([0, 7], count=True, partial=True).size == buffer.stats()["sampled"] == 1


@pytest.mark.parametrize("partial", [False, True])
def test_writers_pass_while_a_counted_get_lacks_its_steps(partial):
    with TrajectoryBuffer.create(Field(), Field(), 99, limiter=RateLimiter(1, 1, 1)) as buffer:
        (writer := buffer.writer()).reset(0)
        first, _ = (writer.step(0, 0, 0, False, False) for _ in range(2))
        waiting = blocked(lambda: [writer.step(0, 0, 0, False, False) for _ in range(9)])
        try:
            assert not buffer.get([first], length=9, count=True, partial=partial).size
        except KeyError:
            assert not partial
        waiting.result(PATIENCE)
        assert buffer.get([first], length=9, count=True).size == 1


@pytest.mark.parametrize("partial", [False, True])
def test_writers_still_wait_after_a_counted_get_of_an_id_that_is_gone(partial):
    with numbers(4, 0, limiter=RateLimiter(1, 2, 2)) as buffer:
        buffer.extend(range(4))
        with contextlib.suppress(KeyError):
            buffer.get([-1], count=True, partial=partial)
        with pytest.raises(TimeoutError):
            buffer.add(4, timeout=0)


def test_get_takes_a_batch_for_its_ids():
    with numbers(9, 9) as buffer:
        batch = buffer.sample(4, batches=2, device="cpu")
        assert buffer.get(batch)["x"].tolist() == batch["x"].tolist()


def test_get_says_why_an_id_has_no_window_and_leaves_out_alone():
    with TrajectoryBuffer.create(Field(), Field(), 99) as buffer:
        buffer.add_episode(range(5), range(4), [0] * 4, terminated=False)
        (out := buffer.get([1, 1], length=2))["obs"][:] = -1
        for bad, options, reason in [
            (50, {}, "never added"),
            (0, {}, "opens an episode"),
            (4, {}, "needs 2 stored steps of one episode"),
            (4, {"pad": "terminated"}, "or a termination"),
            (2, {"stride": 2}, "multiple of 2"),
        ]:
            with pytest.raises(KeyError, match=f"id {bad} .*{reason}"):
                buffer.get([1, bad], length=2, out=out, **options)
        assert (out["obs"] == -1).all()


def test_an_epoch_lists_rows_that_writers_have_stepped_over():
    with numbers(16, 16) as buffer:
        with buffer.view(3) as held:
            buffer.extend(np.arange(16, 40))
        listed = Batch.concatenate(buffer.epoch(4))
        assert sorted(listed.ids) == sorted(buffer[:].ids) and listed.size == 16
        assert set(held.ids) & set(listed.ids)


def test_a_small_epoch_has_no_thread_and_gives_each_batch_to_one_of_its_users():
    with numbers(20_000, 20_000) as buffer:
        before, epoch = threading.active_count(), buffer.epoch(2)
        assert threading.active_count() <= before and not buffer.stats()["sampled"]
        users = [in_thread(lambda: [batch.ids for batch in epoch]) for _ in range(3)]
        ids = np.concatenate(list(itertools.chain(*(user.result(PATIENCE) for user in users))))
        assert sorted(ids) == list(range(20_000)) and buffer.stats()["sampled"] == 20_000
        (epoch := buffer.epoch(2)).close()
        assert list(epoch) == []
