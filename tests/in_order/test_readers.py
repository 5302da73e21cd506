import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    PATIENCE,
    assert_distributed,
    assert_of_any_length,
    assert_same,
    blocked,
    dead,
    die,
    finish,
    numbers,
    of_any_lengths,
)

from shmreplay import ClosedError, Field, Hindsight, RateLimiter, ReplayBuffer, TrajectoryBuffer
from shmreplay._ring.follower import Follower
from shmreplay._ring.layout import STAMP


def rest(reader, key="x", **options):
    return reader.take(10**6, partial=True, **options)[key].tolist()


def test_a_reader_starts_at_the_next_or_the_oldest_and_removes_nothing():
    with numbers(8, 11) as buffer:
        fresh, old = buffer.reader(), buffer.reader("oldest")
        assert old.take(2)["x"].tolist() == [3, 4]
        buffer.extend([11, 12])
        assert rest(fresh) == [11, 12] and rest(old) == list(range(5, 13))
        assert rest(fresh) == [] and fresh.missed == old.missed == 0 and len(buffer) == 8


def test_missed_counts_what_was_evicted_or_cleared_first():
    with numbers(8) as buffer:
        reader = buffer.reader()
        buffer.extend(range(20))
        assert reader.take(2)["x"].tolist() == [12, 13] and reader.missed == 12
        buffer.extend(range(20, 24))  # over two that it had seen arrive
        assert reader.take(1)["x"].tolist() == [16] and reader.missed == 14
        buffer.clear()
        buffer.add(24)
        assert rest(reader) == [24] and reader.missed == 21


def test_a_reader_steps_over_ids_that_never_come():
    with numbers(16, 16) as buffer, buffer.view(4) as held:
        reader, seen = buffer.reader(), []
        for x in range(100):
            buffer.add(x)
            seen += reader.take(1, timeout=0)["x"].tolist()
        assert seen == list(range(100)) and reader.missed == 0
        assert rest(buffer.reader("oldest")) == [*held["x"], *range(88, 100)]


def test_a_late_row_that_came_and_went_between_two_takes_is_missed():
    with numbers(8) as buffer:
        reader, stamps = buffer.reader(), buffer._layout.view(buffer._segment.body(), STAMP)
        buffer.extend(range(4))
        committed = stamps[2]
        stamps[2] = 0  # as while its writer has the id, and not yet the slot
        assert rest(reader) == [0, 1, 3]
        stamps[2] = committed
        buffer._core.note_gap()  # as when any writer skips a later id
        buffer.extend(range(4, 20))
        assert rest(reader) == list(range(12, 20)) and reader.missed == 20 - 3 - 8


def test_a_take_may_be_larger_than_the_buffer_and_a_timeout_loses_nothing():
    with numbers(4) as buffer:
        reader = buffer.reader()
        for first in 0, 4:
            buffer.extend(range(first, first + 4))
            with pytest.raises(TimeoutError, match="9 new rows"):
                reader.take(9, timeout=0)
        assert reader.take(1, timeout=0)["x"].tolist() == [0]
        taking = blocked(reader.take, 8, timeout=PATIENCE)
        buffer.add(8)
        assert taking.result(PATIENCE)["x"].tolist() == list(range(1, 9))


def test_after_a_shutdown_it_drains_and_then_is_closed():
    with numbers(8, 5) as buffer:
        reader = buffer.reader("oldest")
        buffer.shutdown()
        assert [reader.take(3).size, reader.take(3).size] == [3, 2]
        for partial in False, True:
            with pytest.raises(ClosedError):
                reader.take(3, partial=partial)


def test_a_limiter_neither_counts_nor_stops_it():
    with numbers(8, 2, limiter=RateLimiter(1, 8, 10)) as buffer:
        assert buffer.reader("oldest").take(2, timeout=0).size == 2
        assert buffer.stats()["sampled"] == 0


def test_a_reader_has_fields_devices_priorities_and_compression(closing):
    fields = {"a": Field(), "b": Field(50, compress="lz4", ratio=1)}
    buffer = closing(ReplayBuffer.create(fields, 8, alpha=1, eps=0))
    reader = buffer.reader()
    assert reader.take(1, partial=True)["b"].shape == (0, 50)
    buffer.extend(range(4), np.ones((4, 50)), priority=[1, 1, 3, 3])
    with pytest.raises(TimeoutError):
        reader.take(5, fields=["a"], timeout=0)
    batch = reader.take(3, fields=["b"], device="cpu")
    assert list(batch) == ["b"] and torch.equal(batch["b"], torch.ones(3, 50))
    assert batch.probabilities.tolist() == [1 / 8, 1 / 8, 3 / 8] and rest(reader, "a") == [3]


def test_mistakes_are_refused():
    with TrajectoryBuffer.create(Field(), Field(), 9) as buffer:
        for call, words in [
            (lambda: buffer.reader("newest"), "start"),
            (lambda: buffer.reader().take(0), "n:"),
            (lambda: buffer.reader().take(1, length=2, n_step=2), "n_step"),
            (lambda: buffer.reader().take(1, first_only=["x"]), "length"),
        ]:
            with pytest.raises(ValueError, match=words):
                call()
        with pytest.raises(TypeError, match="stays in its process"):
            pickle.dumps(buffer.reader())


@pytest.mark.parametrize("capacity", [1_000_000, 2000], ids=["keeping up", "overtaken"])
def test_under_running_writers_each_row_comes_once_in_order_or_is_counted(capacity, start, closing):
    buffer, rows = closing(numbers(capacity)), 200_000
    reader = buffer.reader()

    def write(first):
        for x in range(first, first + rows, 100):
            buffer.extend(np.arange(x, x + 50))
            for single in range(x + 50, x + 100):
                buffer.add(single)

    writers, seen = [start(write, i * rows) for i in range(3)], []
    while any(writer.is_alive() for writer in writers):
        seen += reader.take(500, partial=True)["x"].tolist()
    finish(*writers)
    seen = np.array(seen + rest(reader))
    for i in range(3):
        assert (np.diff(seen[seen // rows == i]) > 0).all()
    skipped = buffer._ring.span().end - 3 * rows
    assert abs(len(seen) + reader.missed - 3 * rows) <= skipped
    assert capacity < rows or (len(seen), reader.missed) == (3 * rows, 0)


EVENTS = st.tuples(
    st.sampled_from(["step"] * 5 + ["terminate", "truncate", "reset", "close", "take", "miss"]),
    st.integers(0, 2),
)


@settings(max_examples=120)
@given(
    st.lists(EVENTS, min_size=20, max_size=80), st.integers(1, 4), st.booleans(), st.integers(1, 2)
)
def test_steps_come_once_and_as_soon_as_their_windows_are_whole(events, steps, sequences, stack):
    options = {"length": steps} if sequences else {"n_step": steps, "gamma": 0.5}
    by_id = options | {"same_episode": False} if sequences else options
    observation = Field((2,) if stack > 1 else ())
    with TrajectoryBuffer.create(observation, Field(), 400, frame_stack=stack) as buffer:
        reader, writers, times = buffer.reader(), {}, {}
        chains, chain_of, delivered = [], {}, []  # each writer's steps

        def obs(lane):
            return [times[lane] - 1, times[lane]] if stack > 1 else times[lane]

        def due():
            starts = [i for chain in chains for i in chain[:: steps if sequences else 1]]
            return set(buffer.get(starts, partial=True, **by_id).ids.tolist()) - set(delivered)

        def take(n):
            batch = reader.take(n, partial=True, **options)
            assert batch.size == min(n, len(due())) and set(batch.ids) <= due()
            assert_same(batch, buffer.get(batch.ids, **by_id))
            delivered.extend(batch.ids.tolist())

        for event, lane in events:
            if event == "take":
                take(1 + 2 * lane)
            elif event == "miss":  # another kind of take, which ends with nothing delivered
                all_open = len(writers) == len(chains)  # or sequences would pass over a short end
                other = {"length" if all_open else "n_step": 1 + lane}
                with pytest.raises(TimeoutError):
                    reader.take(500, fields=["obs"], timeout=0, **other)
            elif event == "close" and lane in writers:
                writers.pop(lane).close()
            elif event != "close":
                if lane not in writers:
                    writers[lane], times[lane] = buffer.writer(), None
                    chains.append(chain_of.setdefault(writers[lane], []))
                if event == "reset" or times[lane] is None:
                    times[lane] = 0
                    writers[lane].reset(obs(lane))
                times[lane] += 1
                flags = event == "terminate", event == "truncate"
                chain_of[writers[lane]].append(writers[lane].step(lane, obs(lane), 1, *flags))
                times[lane] = None if any(flags) else times[lane]
        take(1000)
        for chain in chains:
            own = [i for i in delivered if i in chain]
            assert own == sorted(set(own))
        assert not due() and reader.missed == 0


def test_a_dead_writers_last_steps_come_as_truncated(start, closing):
    def play_and_die():
        (writer := buffer.writer()).reset(0)
        for t in range(1, 6):
            writer.step(t, t, 1, False, False)
        die()

    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 20))
    reader = buffer.reader()
    dead(start(play_and_die))
    assert rest(reader, "reward", n_step=3, gamma=1) == [3, 3, 3, 2, 1]


@pytest.mark.parametrize("options", [{"n_step": 3}, {"length": 7}], ids=str)
def test_running_vector_writers_are_each_followed_in_order(options, start, closing):
    buffer = closing(TrajectoryBuffer.create(Field(), Field(2, "int64"), 200_000))
    reader, steps, lanes = buffer.reader(), 2100, 8

    def play(first):
        rng, names, zeros = np.random.default_rng(first), first + np.arange(lanes), np.zeros(lanes)
        with buffer.vector_writer(lanes, autoreset_mode="Disabled") as writer:
            writer.reset(zeros)
            for t in range(steps):
                ended = rng.random(lanes) < 0.1
                writer.step(np.stack([names, 0 * names + t], 1), zeros, zeros, ended, zeros)
                writer.reset(zeros, ended)

    players = [start(play, first) for first in (0, lanes)]
    batches = 2 * lanes * steps // options.get("length", 1) // 100
    actions = [reader.take(100, timeout=PATIENCE, **options)["action"] for _ in range(batches)]
    finish(*players)
    names, times = np.concatenate(actions).reshape(-1, 2).T
    for name in range(2 * lanes):
        assert times[names == name].tolist() == list(range(steps))


@pytest.mark.parametrize("window", [{"length": 16}, {"n_step": 16}])
def test_a_reader_that_writers_keep_overtaking_misses_rows_and_goes_on(window, monkeypatch):
    def arrivals_and_then_steps(*arguments):
        ids = arrivals(*arguments)
        step(8)  # which evicts as many slots as the reader has just looked at, and more
        return ids

    def step(count):
        for _ in range(count):
            time = zeros + next(clock)
            writer.step(time, time, zeros, zeros, zeros)

    zeros, clock, arrivals = np.zeros(256), itertools.count(), Follower.arrivals
    with TrajectoryBuffer.create(Field(), Field(), 50_000) as buffer:
        reader, writer = buffer.reader(), buffer.vector_writer(256, autoreset_mode="NextStep")
        writer.reset(zeros)
        step(400)
        monkeypatch.setattr(Follower, "arrivals", arrivals_and_then_steps)
        batch = reader.take(8, **window, timeout=10)
    assert batch.size == 8 and reader.missed > 50_000
    assert "n_step" in window or (np.diff(batch["action"]) == 1).all()


def test_a_reader_gives_values_of_any_length():
    with of_any_lengths(64, 40) as buffer:
        reader = buffer.reader("oldest")
        assert_of_any_length(batch := reader.take(30, device="cpu"))
        assert_of_any_length(rest := reader.take(30, partial=True))
        assert [*batch["x"].tolist(), *rest["x"]] == list(range(40))
        assert len(reader.take(30, partial=True)["points"]) == 0


def counting(buffer, steps, writer=None, ends=False):
    """Adds so many steps to one episode. A step's action is its index there."""
    if writer is None:
        (writer := buffer.writer()).reset(0)
        writer.index = 0
    for i in range(steps):
        writer.step(writer.index, writer.index + 1, 0, ends and i == steps - 1, False)
        writer.index += 1
    return writer


@pytest.mark.parametrize(
    ("window", "ready", "in_the_end"),
    [
        ({"offsets": {"action": range(-2, 4)}}, range(17), range(21)),
        ({"future": "final"}, [], range(21)),
        ({"future": 0.5}, range(11), range(21)),  # 10 steps have 99.9% of its odds
        ({"min_gap": 2, "max_gap": 5}, range(15), range(19)),
        ({"min_gap": 2, "max_gap": 5, "same_episode": False}, range(15), range(19)),
        ({"length": 6}, [0, 6, 12], [0, 6, 12]),
        ({"length": 6, "burn_in": 2}, [4, 10], [4, 10]),
        ({"length": 6, "stride": 5}, [0, 5, 10], [0, 5, 10, 15]),
        ({"length": 6, "stride": 5, "burn_in": 1}, [4, 9], [4, 9, 14]),
        ({"length": 6, "joined": True}, [0, 6, 12], [0, 6, 12]),
        ({"length": 6, "pad": "terminated"}, [0, 6, 12], [0, 6, 12, 18]),
    ],
    ids=str,
)
def test_each_window_comes_once_it_is_complete_and_none_counts_as_missed(window, ready, in_the_end):
    def take():
        result = reader.take(99, partial=True, **window)
        actions = (result[0] if isinstance(result, tuple) else result)["action"]
        return (actions if actions.ndim == 1 else actions[:, 2 * ("offsets" in window)]).tolist()

    with TrajectoryBuffer.create(Field(), Field(), 64) as buffer:
        reader, writer, taken = buffer.reader(), counting(buffer, 0), []
        for _ in range(20):
            counting(buffer, 1, writer)
            taken += take()
        assert taken == list(ready)
        counting(buffer, 1, writer, ends=True).close()
        assert taken + take() == list(in_the_end)
        counting(buffer, 30).close(), take()
        counting(buffer, 40).close(), take()  # which replaces the steps that had no window
        assert reader.missed == 0


def test_a_reader_that_keeps_up_gets_far_gaps_as_often_as_near_ones():
    with TrajectoryBuffer.create(Field(), Field(), 64, seed=0) as buffer:
        reader, writer, gaps = buffer.reader(), counting(buffer, 4), []
        for _ in range(400):
            counting(buffer, 1, writer)
            first, second = reader.take(1, min_gap=1, max_gap=4, timeout=0)
            gaps += (second["action"] - first["action"]).astype(int).tolist()
    assert_distributed(gaps, [0, 1, 1, 1, 1])


def test_a_relabelling_that_fails_leaves_the_readers_steps_as_they_were():
    goals = {"achieved_goal": Field(), "desired_goal": Field()}
    with TrajectoryBuffer.create(goals, Field(), 9) as buffer:
        reader, obs = buffer.reader(), {"achieved_goal": range(4), "desired_goal": [9] * 4}
        buffer.add_episode(obs, [0] * 3, [0] * 3, terminated=False)
        with pytest.raises(ZeroDivisionError):
            reader.take(3, hindsight=Hindsight(lambda *_: 1 / 0, share=1))
        batch = reader.take(3, hindsight=Hindsight(lambda *_: 1 / 0, share=0), timeout=0)
        assert batch["obs"]["desired_goal"].tolist() == [9] * 3


@pytest.mark.parametrize(
    ("window", "next_step"),
    [
        ({"length": 4}, 4),
        ({"length": 2, "stride": 3}, 2),
        ({"length": 4, "joined": True}, 4),
        ({"length": 4, "burn_in": 1}, 8),
        ({"min_gap": 7, "max_gap": 8}, 1),
    ],
    ids=str,
)
def test_steps_that_one_window_passes_over_are_still_there_for_another(window, next_step):
    with TrajectoryBuffer.create(Field(), Field(), 99) as buffer:
        for first in 0, 10, 20:
            buffer.add_episode(range(11), first + np.arange(10), [0] * 10, terminated=True)
        failed, served = buffer.reader("oldest"), buffer.reader("oldest")
        with pytest.raises(TimeoutError):
            failed.take(50, timeout=0, **window)
        served.take(1, **window)
        assert failed.take(99, partial=True)["action"].tolist() == list(range(30))
        assert served.take(99, partial=True)["action"].tolist() == list(range(next_step, 30))
