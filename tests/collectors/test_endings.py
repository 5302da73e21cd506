"""When a wait could never end, and when someone is left who may end it."""

import os
import queue
import signal
import threading

import pytest
from support import NUMBER, PATIENCE, eventually, finish, in_thread, numbers

from shmreplay import Collectors, Mixture, NoWriterError, RateLimiter, ReplayBuffer, SharedQueue

pytestmark = pytest.mark.usefixtures("company")


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("shmreplay._shm.waiting._PATIENCE", 0.02)
    monkeypatch.setattr("shmreplay._shm.company.FIRST_WRITER_PATIENCE", 0.05)


def add_one(worker, shared):
    shared.add(1)


def returned(function, *args):
    collectors = Collectors(function, 1, args=args, start_method="fork")
    eventually(lambda: not collectors.pids)
    return collectors


def assert_waits_on(call, *args):
    with pytest.raises(TimeoutError, match="waited 0.2 s"):
        call(*args, timeout=0.2)


def assert_ends(call, *args):
    with pytest.raises(NoWriterError, match="every collector has returned"):
        call(*args, timeout=PATIENCE)


def limited():
    return numbers(9, limiter=RateLimiter(1, 5, 9))


WAITS = {
    "sample": (limited, lambda b, timeout: b.sample(1, timeout=timeout)),
    "loader": (limited, lambda b, timeout: next(b.loader(1, timeout=timeout))),
    "take": (lambda: SharedQueue.create(NUMBER, 9), lambda q, timeout: q.take(3, timeout=timeout)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_that_nobody_can_end_raises_though_the_waiter_has_added(wait):
    create, call = WAITS[wait]
    with create() as shared, Collectors(add_one, 1, args=(shared,), start_method="fork"):
        shared.add(0)
        assert_ends(call, shared)
        assert len(shared) == 2


def test_a_wait_for_room_raises_once_the_consumers_have_returned():
    with SharedQueue.create(NUMBER, 1) as shared, returned(lambda worker, shared: 0, shared):
        shared.add(0)
        assert_ends(shared.add, 1)


@pytest.mark.parametrize("own_handle", [False, True])
def test_a_thread_counts_from_its_first_add_until_it_ends(own_handle):
    with numbers(9) as buffer, returned(add_one, buffer), ReplayBuffer.attach(buffer.name) as other:
        its, calls, done = other if own_handle else buffer, queue.SimpleQueue(), threading.Event()

        def serve():
            while call := calls.get(timeout=PATIENCE):
                call(), done.set()

        thread = in_thread(serve)
        calls.put(lambda: its.sample(1))
        assert done.wait(PATIENCE)
        assert_ends(buffer.wait_for, 5)
        calls.put(lambda: its.add(1))
        eventually(lambda: len(buffer) == 2)
        assert_waits_on(buffer.wait_for, 5)
        calls.put(None), thread.result(PATIENCE)
        assert_ends(buffer.wait_for, 5)


def test_a_process_counts_from_its_first_add_until_it_dies(start):
    def learn_and_then_add():
        buffer.update_priorities(buffer.sample(1).ids, 2), marks.add(0), marks.wait_for(2)
        buffer.add(1), os.kill(os.getpid(), signal.SIGSTOP)

    with numbers(9, alpha=1) as buffer, numbers(9) as marks, returned(add_one, buffer):
        process = start(learn_and_then_add)
        marks.wait_for(1, PATIENCE)
        assert_ends(buffer.wait_for, 5)
        marks.add(0), eventually(lambda: len(buffer) == 2)
        assert_waits_on(buffer.wait_for, 5)
        process.kill()
        assert_ends(buffer.wait_for, 5)


def test_another_ranks_collectors_count_before_they_have_added(start):
    def rank():
        def late(worker, buffer, marks):
            marks.add(0), marks.wait_for(2)

        with Collectors(late, 1, args=(buffer, marks), start_method="fork") as collectors:
            collectors.join(PATIENCE)
        marks.wait_for(3)

    with numbers(9) as buffer, numbers(9) as marks, returned(add_one, buffer):
        process = start(rank)
        marks.wait_for(1, PATIENCE)
        assert_waits_on(buffer.wait_for, 5)
        marks.add(0)
        assert_ends(buffer.wait_for, 5)
        marks.add(0), finish(process)


def test_a_wait_with_no_writer_left_raises_in_any_process_and_after_join_but_not_after_stop(start):
    with ReplayBuffer.create(NUMBER, 9) as buffer, returned(add_one, buffer) as collectors:
        collectors.join(PATIENCE)
        finish(start(assert_ends, buffer.wait_for, 5))
        collectors.stop()
        assert_waits_on(buffer.wait_for, 5)


def test_a_mixture_waits_while_any_of_its_buffers_has_a_writer():
    with numbers(9) as first, numbers(9, 2) as second, returned(add_one, first):
        mixture = Mixture([(first, 1), (second, 1)])
        in_thread(assert_waits_on, mixture.wait_for, 9).result(PATIENCE)  # for us, who have added
        assert_ends(mixture.wait_for, 9)


def test_collectors_of_another_buffer_say_nothing_about_this_one():
    with numbers(9) as buffer, numbers(9) as other, returned(add_one, other):
        assert_waits_on(buffer.wait_for, 1)


@pytest.fixture
def checkpoint(tmp_path):
    with numbers(99, limiter=RateLimiter(1, 9, 2)) as run:
        run.extend(range(9)), run.sample(2), run.save(tmp_path / "run.h5")
    return tmp_path / "run.h5"


def test_a_limiter_that_holds_up_a_loaded_file_says_how_to_read_it(checkpoint, name):
    with ReplayBuffer.load(checkpoint) as private:
        with pytest.raises(NoWriterError, match="limiter=None"):
            private.sample(2, timeout=PATIENCE)
        assert private.name  # now a writer may have been told of it
        assert_waits_on(private.sample, 2)
    with ReplayBuffer.load(checkpoint, name=name) as named:
        assert_waits_on(named.sample, 2)
        with pytest.raises(NoWriterError, match="limiter=None"):
            list(named.epoch(2, timeout=PATIENCE))
    with ReplayBuffer.load(checkpoint, limiter=None) as free:
        assert len(list(free.epoch(3))) == 3


def test_an_epoch_waits_for_a_resumed_runs_late_collectors(checkpoint):
    def late(worker, buffer, gate):
        gate.wait_for(1)
        while True:
            buffer.add(0)

    with (
        ReplayBuffer.load(checkpoint) as buffer,
        numbers(9) as gate,
        Collectors(late, 1, args=(buffer, gate), start_method="fork"),
    ):
        assert_waits_on(lambda timeout: list(buffer.epoch(2, timeout=timeout)))
        gate.add(0)
        assert len(list(buffer.epoch(2, timeout=PATIENCE))) >= 5
