import collections
import contextlib
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import NUMBER, PATIENCE, assert_same, blocked, dead, die, eventually, finish, path_of

from shmreplay import ClosedError, Field, InvariantError, ReplayBuffer, SharedQueue
from shmreplay._cli import main


@pytest.fixture
def queue():
    with SharedQueue.create(NUMBER, 8) as queue:
        yield queue


def is_the_segment(queue, array):
    return np.shares_memory(np.asarray(array), queue._segment.body())


OPERATIONS = st.tuples(st.sampled_from(["add", "extend", "take", "view", "leave"]), st.floats(0, 1))


@settings(max_examples=150)
@given(st.sampled_from([1, 2, 7, 300, 1500]), st.lists(OPERATIONS, min_size=10, max_size=60))
def test_a_queue_agrees_with_a_deque_and_uses_every_slot_that_is_free(capacity, operations):
    model, views, count = collections.deque(), [], 0
    with SharedQueue.create(NUMBER, capacity) as queue:
        for operation, share in operations:
            held = sum(len(rows) for _, batch, rows in views if is_the_segment(queue, batch["x"]))
            room, n = capacity - len(model) - held, round(share * len(model))
            if operation == "add" and not room:
                with pytest.raises(TimeoutError):
                    queue.add(count, timeout=0)
            elif operation == "add":
                assert queue.add(count, timeout=0) == count
                model.append(count)
                count += 1
            elif operation == "extend":
                rows = np.arange(count, count := count + min(room, round(2 * share * room)))
                assert_same(queue.extend(rows, timeout=0), rows)
                model.extend(rows.tolist())
            elif operation == "take" and n:
                batch = queue.take(n, timeout=0)
                assert (
                    batch["x"].tolist() == batch.ids.tolist() == [model.popleft() for _ in range(n)]
                )
            elif operation == "view" and n:
                view = queue.view(n, timeout=0)
                views.append((view, view.__enter__(), [model.popleft() for _ in range(n)]))
            elif operation == "leave" and views:
                views.pop(round(share * (len(views) - 1)))[0].__exit__()
            assert len(queue) == len(model)
            assert all(
                batch["x"].tolist() == batch.ids.tolist() == rows for _, batch, rows in views
            )
            queue.check()


@pytest.mark.parametrize("width", [1, 5000], ids=["copied first", "kept first"])
def test_many_producers_and_consumers_deliver_each_row_once_and_in_order(width, start, closing):
    queue, rows = closing(SharedQueue.create({"x": Field(width, "int64")}, 100)), 6000
    seen = closing(ReplayBuffer.create(NUMBER, 3 * rows))

    def produce(producer):
        for first in range(producer * rows, (producer + 1) * rows, 20):
            values = np.arange(first, first + 20)[:, None].repeat(width, 1)
            queue.extend(values[:12], timeout=PATIENCE)
            for value in values[12:]:
                queue.add(value, timeout=PATIENCE)

    def consume(viewing):
        mine = []

        def note(batch):
            assert (batch["x"] == batch["x"][:, :1]).all()
            mine.extend(batch["x"][:, 0].tolist())

        with pytest.raises(ClosedError):
            while True:
                if viewing:
                    with queue.view(7, timeout=PATIENCE) as batch:
                        note(batch)
                else:
                    note(queue.take(13, timeout=PATIENCE))
        for producer in range(3):
            assert (np.diff([x for x in mine if x // rows == producer]) > 0).all()
        seen.extend(mine)

    consumers = [start(consume, viewing) for viewing in (False, False, True)]
    finish(*[start(produce, producer) for producer in range(3)])
    queue.shutdown()
    finish(*consumers)
    assert sorted(seen[:]["x"]) == list(range(3 * rows)) and seen.stats()["added"] == 3 * rows
    assert queue.stats()["added"] == queue.stats()["sampled"] == 3 * rows


def test_threads_may_share_a_handle(closing):
    queue = closing(SharedQueue.create({"x": Field(20_000, "int64")}, 16))

    def produce(first):
        for x in range(first, first + 300):
            queue.add(np.full(20_000, x), timeout=PATIENCE)

    def consume():
        return np.concatenate([queue.take(3, timeout=PATIENCE)["x"][:, ::9999] for _ in range(100)])

    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(consume),
            pool.submit(consume),
            *map(pool.submit, [produce] * 2, [0, 300]),
        ]
    rows = np.concatenate([job.result() for job in jobs[:2]])
    assert (rows == rows[:, :1]).all() and sorted(rows[:, 0]) == list(range(600))
    queue.check()


def test_a_producer_waits_for_room_and_a_consumer_for_all_its_rows(queue):
    adding = blocked(queue.extend, range(10), timeout=PATIENCE)
    assert queue.take(3)["x"].tolist() == [0, 1, 2]
    assert adding.result(PATIENCE).tolist() == list(range(10))
    taking = blocked(queue.take, 8, timeout=PATIENCE)
    assert len(queue) == 7, "a consumer that waits has taken nothing"
    queue.add(10)
    assert taking.result(PATIENCE)["x"].tolist() == list(range(3, 11))


def test_a_timeout_loses_nothing_and_leaves_out_alone(queue):
    queue.extend(range(5))
    out = queue.take(3)
    with pytest.raises(TimeoutError, match="3 rows"):
        queue.take(3, out=out, timeout=0.01)
    assert out.ids.tolist() == out["x"].tolist() == [0, 1, 2]
    assert queue.take(99, partial=True)["x"].tolist() == [3, 4]
    assert queue.take(99, partial=True).size == 0


@pytest.mark.parametrize("way", ["take", "partial", "view"])
def test_after_a_shutdown_it_drains_and_then_is_closed(queue, way):
    def take():
        if way != "view":
            return queue.take(3, partial=way == "partial")["x"].tolist()
        with queue.view(3) as batch:
            return batch["x"].tolist()

    queue.extend(range(5))
    queue.shutdown()
    assert [take(), take()] == [[0, 1, 2], [3, 4]]
    for call in take, lambda: queue.add(5):
        with pytest.raises(ClosedError):
            call()


def test_a_shutdown_wakes_both_sides(queue, closing):
    queue.add(0)
    taking = blocked(queue.take, 2)
    full = closing(SharedQueue.create(NUMBER, 1))
    adding = blocked(full.extend, [0, 1])
    queue.shutdown()
    full.shutdown()
    assert taking.result(PATIENCE).size == 1
    assert isinstance(adding.exception(PATIENCE), ClosedError)


def test_a_row_that_races_a_shutdown_is_delivered_if_it_is_acknowledged():
    """Its copy lets go of the GIL, so the shutdown often lands in the middle."""
    row = np.ones(2**19)
    for _ in range(30):
        with SharedQueue.create({"x": Field(2**19, "float64")}, 4) as queue:
            acknowledged = []

            def produce(queue=queue, acknowledged=acknowledged):
                with pytest.raises(ClosedError):
                    while True:
                        acknowledged.append(queue.add(row, timeout=PATIENCE))

            (producer := threading.Thread(target=produce)).start()
            queue.shutdown()
            delivered = []
            with pytest.raises(ClosedError):
                while True:
                    delivered += queue.take(4, partial=True).ids.tolist()
            producer.join(PATIENCE)
            assert set(acknowledged) <= set(delivered)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_view_is_the_segment_for_neighbours_and_otherwise_an_equal_copy(device, closing):
    fields = {"a": {"b": Field(2, store_as="float16")}, "c": Field()}
    queue, seen = closing(SharedQueue.create(fields, 8)), []
    for _ in range(2):  # the second wraps round
        queue.extend({"b": np.arange(10).reshape(5, 2)}, range(5))
        with queue.view(5, device=device, fields=["a"]) as batch:
            array = batch["a"]["b"]
            assert list(batch) == ["a"] and array.tolist() == np.arange(10).reshape(5, 2).tolist()
            assert device or not array.flags.writeable
            seen.append((is_the_segment(queue, array), array.dtype))
    assert seen == [(True, seen[0][1]), (False, seen[0][1])]


def test_a_killed_viewer_loses_its_batch_and_gives_back_its_slots(queue, start):
    def view_and_die():
        with queue.view(4):
            die()

    queue.extend(range(8))
    dead(start(view_and_die))
    queue.extend(range(8, 12), timeout=0)
    assert queue.take(8)["x"].tolist() == list(range(4, 12)) and queue.stats()["recovered"] == 4


def test_a_forked_child_does_not_release_its_parents_view(queue, start):
    queue.extend(range(8))
    with (view := queue.view(4)):
        finish(start(view.__exit__))
        with pytest.raises(TimeoutError):
            queue.add(8, timeout=0)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_take_has_fields_devices_and_out(device, closing):
    queue = closing(SharedQueue.create({"a": Field(), "b": Field(2, store_as="float16")}, 8))
    queue.extend(range(5), np.ones((5, 2)))
    batch = queue.take(2, fields=["b", "a"], device=device)
    assert list(batch) == ["b", "a"] and torch.is_tensor(batch.ids) == bool(device)
    assert "float32" in str(batch["b"].dtype) and batch.weights.tolist() == [1, 1]
    assert queue.take(2, fields=["b", "a"], out=batch) is batch and batch["a"].tolist() == [2, 3]
    assert queue.take(2, fields=["b", "a"], out=batch, partial=True)["a"].tolist() == [4]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda q: q.take(9), ValueError, "at most the capacity"),
        (lambda q: q.view(9).__enter__(), ValueError, "at most the capacity"),
        (lambda q: q.take(0), ValueError, "n: expected"),
        (lambda q: q.take(1, fields=["y"]), ValueError, "no 'y'"),
        (lambda q: q.take(1, device="cuda:99"), (RuntimeError, AssertionError), "CUDA|NVIDIA"),
        (lambda q: q.take(1, out=3), TypeError, "out:"),
        (lambda q: q.take(1, timeout=-1), ValueError, "timeout"),
        (lambda q: q.add([1, 2]), ValueError, "use extend"),
        (lambda q: q.add(1, priority=2), TypeError, "priority"),
        (lambda q: ReplayBuffer.attach(q.name), ValueError, "is a 'SharedQueue'"),
    ],
)
def test_a_refused_call_changes_nothing(queue, call, error, words):
    queue.extend(range(3))
    with pytest.raises(error, match=words):
        call(queue)
    assert queue.take(8, partial=True)["x"].tolist() == [0, 1, 2]


def test_a_queue_lives_and_shows_as_a_buffer_does(name, capsys):
    with SharedQueue.create(NUMBER, 4, name=name, persist=True) as queue:
        with pickle.loads(pickle.dumps(queue)) as guest:
            guest.extend([5, 6])
        with pytest.raises(ValueError, match="capacity"):
            SharedQueue.create(NUMBER, 5, name=name, persist=True, exist_ok=True)
        queue.shutdown()
    assert not main(["info", name, "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert (facts["kind"], facts["size"], facts["capacity"]) == ("SharedQueue", 2, 4)
    with SharedQueue.create(NUMBER, 4, name=name, persist=True, exist_ok=True) as again:
        assert again.add(7) == 2 and again.take(3)["x"].tolist() == [5, 6, 7]
        again.unlink()
    assert not path_of(name).exists()


def test_closing_ends_a_wait_in_another_thread(queue):
    taking = blocked(queue.take, 1)
    queue.close()
    eventually(taking.done)
    assert isinstance(taking.exception(), ClosedError)


@pytest.mark.parametrize("seed", range(5))
def test_scribbled_memory_gives_no_crash_or_hang_and_fails_the_check(seed):
    rng, noticed = np.random.default_rng(seed), 0
    for _ in range(20):
        with SharedQueue.create(NUMBER, 8) as queue:
            queue.extend(range(5))
            words = queue._segment.body().view(np.int64)
            rows_and_order = queue._layout.rows_at // 8, queue._layout.stores_at // 8 + 40
            words[rng.integers(*rows_and_order, 12)] = rng.choice(
                [-1, 1, 7, 2**32, 2**32 + 9, 2**62], 12
            )
            try:
                queue.check()
            except InvariantError:
                noticed += 1
            for call in (
                lambda q: q.add(1, timeout=0),
                lambda q: q.take(2, timeout=0),
                lambda q: q.view(2, timeout=0).__enter__(),
            ) * 4:
                with contextlib.suppress(TimeoutError):
                    call(queue)
                assert len(queue) <= 8
    assert noticed
