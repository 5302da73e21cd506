"""A queue's rows go only as their batch reaches the caller, also among rival consumers."""

import contextlib
import itertools
import time

import numpy as np
import pytest
from support import NUMBER, PATIENCE, blocked, dead, die, eventually, finish, numbers

from shmreplay import ClosedError, Field, SharedQueue
from shmreplay._queue.choosing import Chooser
from shmreplay._ring.plan import Plan


def filled(capacity, rows):
    queue = SharedQueue.create(NUMBER, capacity)
    queue.extend(np.arange(rows))
    return queue


def among_rivals(queue):
    for _ in range(4):
        queue._consumer.note_loss()
    return queue


def rest_of(queue):
    batch = queue.take(queue.capacity, partial=True)
    assert (batch.ids == batch["x"]).all()
    return batch["x"].tolist()


@pytest.mark.parametrize("way", ["closed", "dropped", "killed"])
def test_what_a_loader_has_not_handed_over_stays_in_its_place(way, start, closing):
    def take_two():
        batches = queue.loader(8, prefetch=3)
        assert [next(batches)["x"][0] for _ in range(2)] == [0, 8]
        eventually(lambda: len(batches._producers[0].results) == 3)
        return batches

    queue = closing(filled(128, 96))
    if way == "killed":
        dead(start(lambda: (take_two(), die())))
    elif way == "closed":
        take_two().close()
    else:
        take_two()
    assert rest_of(queue) == list(range(16, 96))


@pytest.mark.parametrize("way", ["loader", "handle"])
def test_rows_that_it_has_reserved_among_rivals_go_to_the_end_under_their_ids(way, closing):
    queue = closing(filled(128, 96))
    guest = among_rivals(closing(SharedQueue.attach(queue.name)))
    batches = closing(guest.loader(8))
    next(batches)
    eventually(lambda: len(queue) == 72)
    (batches if way == "loader" else guest).close()
    batches.close()
    queue.check()
    assert rest_of(queue) == [*range(24, 96), *range(8, 24)]


def test_an_idle_loader_leaves_rivals_half_of_the_slots(closing):
    queue = closing(filled(8, 8))
    batches = closing(among_rivals(closing(SharedQueue.attach(queue.name))).loader(4, prefetch=4))
    eventually(lambda: len(batches._producers[0].results) >= 2)
    assert queue.take(4, timeout=0)["x"].tolist() == [4, 5, 6, 7]
    assert next(batches)["x"].tolist() == [0, 1, 2, 3]


def test_a_loader_goes_on_from_where_another_consumer_has_left_the_queue(closing):
    queue = closing(filled(16, 11))
    queue.shutdown()
    batches = closing(queue.loader(4, prefetch=4))
    eventually(lambda: len(batches._producers[0].results) == 3)
    assert queue.take(1)["x"] == 0
    assert [batch["x"].tolist() for batch in batches] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]


def test_a_loaders_timeout_does_not_run_while_its_batch_fills_the_queue(closing):
    queue = closing(filled(4, 4))
    batches = closing(queue.loader(4, timeout=0.1))
    time.sleep(0.3)
    adding = blocked(queue.extend, range(4, 8))
    assert [next(batches)["x"][0] for _ in range(2)] == [0, 4] and adding.result(PATIENCE).size
    with pytest.raises(TimeoutError):
        next(batches)


def test_rival_loaders_that_are_left_again_and_again_deliver_each_row_once(start, closing):
    def consume():
        while True:
            with queue.loader(5, timeout=PATIENCE) as batches:
                got = [seen.extend(batch["x"]) for batch in itertools.islice(batches, 3)]
            if len(got) < 3:
                return

    queue, seen = closing(SharedQueue.create(NUMBER, 64)), closing(numbers(5000))
    consumers = [start(consume) for _ in range(3)]
    queue.extend(np.arange(4000), timeout=PATIENCE)
    queue.shutdown()
    finish(*consumers)
    with contextlib.suppress(ClosedError):  # the last to leave may have put some back
        seen.extend(rest_of(queue))
    assert sorted(seen[:]["x"]) == list(range(4000))


def test_a_partial_take_gives_a_row_that_comes_just_before_the_shutdown(monkeypatch):
    def find_nothing_and_then_shut_down(*arguments):
        monkeypatch.undo()
        queue.add(0), queue.shutdown()

    with SharedQueue.create(NUMBER, 4) as queue:
        monkeypatch.setattr(Chooser, "offer", find_nothing_and_then_shut_down)
        assert not queue.take(4, partial=True, minimum={"x": 0}).size
        assert rest_of(queue) == [0]


def test_a_take_keeps_to_its_timeout_while_stale_rows_keep_coming():
    def minimum():
        queue.extend(np.zeros(5, int))
        assert time.monotonic() < end
        return {"x": 1}

    with SharedQueue.create(NUMBER, 100) as queue, pytest.raises(TimeoutError):
        end = time.monotonic() + PATIENCE / 6
        queue.take(8, minimum=minimum, timeout=0.05)


def test_stale_rows_behind_fresh_ones_make_room_and_the_fresh_keep_their_ids_and_order():
    with SharedQueue.create(NUMBER, 8) as queue:
        ids = queue.extend([10, 0, 0, 11, 0, 0, 0, 0])
        adding = blocked(queue.extend, [12, 0, 13], timeout=PATIENCE)
        batch = queue.take(4, minimum={"x": 10}, timeout=PATIENCE)
        assert batch["x"].tolist() == [10, 11, 12, 13] and queue.stats()["dropped"] == 7
        assert batch.ids.tolist() == [*ids[[0, 3]], *adding.result(PATIENCE)[[0, 2]]]
        queue.check()


def test_a_take_by_budget_looks_at_and_allocates_for_about_the_rows_that_it_gives(monkeypatch):
    sizes, allocate = [], Plan.allocate
    monkeypatch.setattr(Plan, "allocate", lambda plan, n: sizes.append(n) or allocate(plan, n))
    with SharedQueue.create({"x": Field((None,))}, 65_536) as queue:
        queue.extend([np.ones(10, np.float32)] * 60_000)
        assert queue.take(65_536, budget={"x": 80}).size == 8 and max(sizes) <= 256


def test_a_producer_at_a_full_queue_sleeps_rather_than_compress_its_row_again_and_again():
    row = np.random.default_rng(0).integers(4, size=4_000_000, dtype=np.uint8)
    with SharedQueue.create({"x": Field(row.shape, "uint8", compress="lz4")}, 2) as queue:
        began = time.thread_time()
        queue.add(row), queue.add(row)
        two_rows, began = time.thread_time() - began, time.thread_time()
        with pytest.raises(TimeoutError):
            queue.add(row, timeout=0.5)
        assert time.thread_time() - began < 2 * two_rows
