"""A queue's `at_least`, `budget`, `minimum` and `loader`, against a list."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ANY_LENGTH, PATIENCE, assert_of_any_length, blocked, finish, of_any_length

from shmreplay import ClosedError, Field, SharedQueue

FIELDS = {"tokens": Field((2, None), "int32"), "info": {"version": Field((), "int64")}}


def add(queue, length, version=0):
    parts = [np.full(length // 2, length), np.full(length - length // 2, length)]
    return queue.add(parts, {"version": version}, timeout=PATIENCE)


def naive_take(rows, n, budget, minimum):
    """Removes from `rows`, which are (id, length, version). Returns what is taken, and dropped."""
    taken, passed, dropped = [], 0, 0
    while rows and len(taken) < n:
        if rows[passed][2] < minimum:
            passed += 1
        elif taken and sum(row[1] for row in (*taken, rows[passed])) > budget:
            break
        else:
            taken.append(rows[passed])
            del rows[: passed + 1]
            passed, dropped = 0, dropped + passed
        if passed == len(rows):
            dropped += passed
            rows.clear()
    return taken, dropped


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_takes_agree_with_a_list(seed):
    rng, rows, dropped = np.random.default_rng(seed), [], 0
    with SharedQueue.create(FIELDS, 300) as queue:
        for _ in range(12):
            for length, version in rng.integers(0, [40, 30], (rng.integers(25), 2)).tolist():
                rows.append((add(queue, length, version), length, version))
            n, budget, minimum = rng.integers([1, 0, 0], [20, 300, 32]).tolist()
            batch = queue.take(
                n, partial=True, budget={"tokens": budget}, minimum={"info.version": minimum}
            )
            expected, more = naive_take(rows, n, budget, minimum)
            assert batch.ids.tolist() == [row[0] for row in expected]
            assert batch["tokens"].values.tolist() == [r[1] for r in expected for _ in range(r[1])]
            assert (len(queue), queue.stats()["dropped"]) == (len(rows), dropped := dropped + more)
        queue.check()


def test_at_least_waits_for_so_many_and_gives_what_is_there():
    with SharedQueue.create(FIELDS, 8) as queue:
        add(queue, 1)
        waiting = blocked(queue.take, 64, at_least=2)
        queue.extend([[[], []]] * 3, {"version": [0] * 3})
        assert waiting.result(PATIENCE).size + len(queue) == 4 and waiting.result().size >= 2


def test_a_budget_waits_until_the_next_row_would_not_fit():
    with SharedQueue.create(FIELDS, 8) as queue:
        add(queue, 6), add(queue, 4)
        waiting = blocked(queue.take, 64, budget={"tokens": 10})
        add(queue, 50), add(queue, 0)
        assert waiting.result(PATIENCE).ids.tolist() == [0, 1]
        assert queue.take(64, budget={"tokens": 10}, timeout=0).ids.tolist() == [2]
        with pytest.raises(TimeoutError):
            queue.take(2, budget={"tokens": 10}, timeout=0.01)
        queue.shutdown()
        assert queue.take(64, budget={"tokens": 10}).ids.tolist() == [3]
        with pytest.raises(ClosedError):
            queue.take(64, budget={"tokens": 10})


def test_stale_rows_never_block_the_producers():
    with SharedQueue.create(FIELDS, 4) as queue:
        waiting = blocked(queue.take, 2, minimum={"info.version": 5})
        for version in [0] * 200 + [5, 0, 0, 0]:
            add(queue, 3, version)
        for version in [0] * 50 + [5]:
            add(queue, 3, version)
        assert waiting.result(PATIENCE).ids.tolist()[0] == 200 and waiting.result().size == 2
        assert queue.stats()["dropped"] == 253


def test_a_loader_asks_for_the_minimum_each_time_and_ends_at_a_shutdown():
    least = [0]
    with SharedQueue.create(FIELDS, 8) as queue:
        options = {"at_least": 1, "minimum": lambda: {("info", "version"): least[0]}}
        with queue.loader(8, device="cpu", **options) as loader:
            add(queue, 3, 0)
            assert next(loader)["tokens"].lengths.tolist() == [[1, 2]]
            least[0] = 1
            add(queue, 3, 0), add(queue, 4, 1)
            queue.shutdown()
            assert [batch.ids.tolist() for batch in loader] == [[2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": {"token": 5}}, "budget: there is no 'token'; did you mean 'tokens'"),
        ({"budget": {"info.version": 5}}, "has a fixed shape"),
        ({"budget": {"tokens": -1}}, "budget of field 'tokens'"),
        ({"budget": 5}, "expected a dict"),
        ({"minimum": {"tokens": 5}}, "one number"),
        ({"minimum": {"info.version": float("nan")}}, "minimum of"),
        ({"at_least": 3}, "at_least"),
        ({"at_least": 1, "partial": True}, "only one of them"),
    ],
)
def test_bad_options_remove_nothing(options, message):
    with SharedQueue.create(FIELDS, 8) as queue:
        add(queue, 1), add(queue, 1)
        with pytest.raises((ValueError, TypeError), match=message):
            queue.take(2, **options)
        with pytest.raises(ValueError, match="of any length"), queue.view(1):
            pass
        assert len(queue) == 2


def test_rival_consumers_get_each_fresh_row_once(start):
    def produce(first):
        for x in range(first, first + 1500, 5):
            queue.extend(**of_any_length(range(x, x + 5)), timeout=PATIENCE)

    def consume():
        options = {"budget": {"group": 2000}, "minimum": {"x": 0}, "timeout": PATIENCE}
        for batch in queue.loader(16, **options):
            assert_of_any_length(batch)
            results.extend(batch["x"])

    with (
        SharedQueue.create(ANY_LENGTH, 32) as queue,
        SharedQueue.create({"x": ANY_LENGTH["x"]}, 3000) as results,
    ):
        consumers = [start(consume) for _ in range(2)]
        finish(*[start(produce, first) for first in (-1500, 0, 1500)])
        queue.shutdown()
        finish(*consumers)
        assert sorted(results.take(3000, timeout=0)["x"]) == list(range(3000))
        assert queue.stats()["dropped"] == 1500
