"""`sample(timeout=)` and loaders wait for something to draw."""

import time

import numpy as np
import pytest
from support import PATIENCE, blocked, numbers

from shmreplay import ClosedError, EmptyError, Field, Mixture, RateLimiter, TrajectoryBuffer


def steps(buffer, count):
    buffer.add_episode(np.zeros(count + 1), np.zeros(count), np.ones(count), terminated=True)


@pytest.mark.parametrize("way", ["sample", "draw", "loader", "mixture", "by priority"])
def test_a_patient_read_waits_for_the_first_row(way):
    with numbers(8, alpha=1) as buffer, numbers(8, 8 * (way == "mixture"), alpha=1) as other:
        mixture = Mixture([(other, 1), (buffer, 1)])
        call = {
            "sample": lambda: buffer.sample(2, timeout=PATIENCE),
            "draw": lambda: buffer.draw(2, timeout=PATIENCE),
            "loader": lambda: next(buffer.loader(2, workers=2)),
            "mixture": lambda: mixture.sample(2, timeout=PATIENCE),
            "by priority": lambda: next(Mixture([other, buffer], by="priority").loader(2)),
        }[way]
        result = blocked(call)
        buffer.add(5)
        assert len(result.result(PATIENCE).ids) == 2
        assert other.stats()["sampled"] == (way == "mixture")  # none for the tries that failed


def test_a_patient_read_waits_for_a_whole_window_and_for_enough_distinct_rows():
    with TrajectoryBuffer.create(Field(), Field(), 100) as buffer:
        steps(buffer, 3)
        sequences = blocked(buffer.sample_sequences, 2, 5, timeout=PATIENCE)
        distinct = blocked(buffer.sample, 8, replace=False, timeout=PATIENCE)
        steps(buffer, 5)
        assert sequences.result(PATIENCE)["mask"].all()
        assert len(set(distinct.result(PATIENCE).ids)) == 8


def test_after_a_timeout_the_error_is_both_kinds_and_says_what_was_missing():
    with TrajectoryBuffer.create(Field(), Field(), 100) as buffer:
        with pytest.raises(EmptyError, match="0.1 s for a batch"):
            next(buffer.loader(2, timeout=0.1))
        steps(buffer, 3)
        start = time.monotonic()
        with pytest.raises(
            TimeoutError, match="longest episode has 3 steps.*waited 0.2 s"
        ) as caught:
            buffer.sample_sequences(2, 5, timeout=0.2)
        assert isinstance(caught.value, EmptyError) and time.monotonic() - start >= 0.2
        assert buffer.sample_sequences(2, 5, partial=True, timeout=PATIENCE).size == 0
        waiting = blocked(buffer.sample_sequences, 2, 5, timeout=PATIENCE)
        buffer.shutdown()
        assert isinstance(waiting.exception(PATIENCE), ClosedError)
        assert buffer.sample(2, timeout=1).size == 2


def test_a_limiters_timeout_is_no_empty_error():
    with numbers(8, 4, limiter=RateLimiter(1, 6, 4)) as buffer:
        for source in buffer, Mixture([(buffer, 1)]):
            with pytest.raises(TimeoutError, match="rate limiter") as caught:
                source.sample(2, timeout=0.01)
            assert not isinstance(caught.value, EmptyError)


def test_a_loader_gives_up_once_every_row_has_been_replaced_in_vain():
    with TrajectoryBuffer.create(Field(), Field(), 12) as buffer:
        result = blocked(next, buffer.loader(2, length=5))
        for _ in range(4):
            steps(buffer, 3)
        assert "longest episode has 3" in str(result.exception(PATIENCE))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_loader_gives_up_once_writers_are_quiet_unless_it_has_a_timeout(mixed, monkeypatch):
    monkeypatch.setattr("shmreplay._reading.patience._QUIET", 0.01)
    with (
        TrajectoryBuffer.create(Field(), Field(), 12) as buffer,
        TrajectoryBuffer.create(Field(), Field(), 100) as other,
    ):
        source = Mixture([(other, 1), (buffer, 1)]) if mixed else buffer
        steps(other, 9)
        first = blocked(next, source.loader(2, length=5))  # for as long as the buffer is empty
        for _ in range(3):
            steps(buffer, 3)
        assert "longest episode has 3" in str(first.exception(PATIENCE))
        patient, unasked = source.loader(2, length=5, timeout=PATIENCE), source.loader(2, length=5)
        result = blocked(next, patient)
        steps(buffer, 5)
        assert result.result(PATIENCE).size == next(unasked).size == 2
        patient.close(), unasked.close()


def test_a_mixtures_waits_end_when_any_of_its_buffers_is_shut_down():
    with numbers(8, 1) as demos, numbers(8, 2) as online:
        mixture = Mixture([(demos, 1), (online, 1)])
        waits = [blocked(mixture.wait_for, 9, PATIENCE)]
        online.clear()
        waits.append(blocked(mixture.sample, 2, timeout=PATIENCE))
        online.shutdown()
        assert all(isinstance(wait.exception(PATIENCE), ClosedError) for wait in waits)


def test_a_mixture_has_a_length_and_waits_for_each_part():
    with numbers(8, 8) as demos, numbers(8) as online, numbers(8) as unused:
        mixture = Mixture([(demos, 1), (online, 1), (unused, 0)])
        waiting = blocked(mixture.wait_for, 4, PATIENCE)
        online.add(1)
        waiting.result(PATIENCE)
        assert len(mixture) == 9 and repr(demos) in repr(mixture)
        with pytest.raises(TimeoutError, match="10 rows"):
            mixture.wait_for(10, 0.01)
        with pytest.raises(ValueError, match="size"):
            mixture.wait_for(25)
