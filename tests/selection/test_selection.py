"""What `select` takes, what its functions are given, and what it refuses."""

import collections
import os
import pickle
import threading

import numpy as np
import pytest
import torch
from support import PATIENCE, assert_distributed, blocked, finish, in_thread, numbers

from shmreplay import (
    ClosedError,
    EmptyError,
    Field,
    Mixture,
    RateLimiter,
    ReplayBuffer,
    TrajectoryBuffer,
)

FIELDS = {
    "x": Field((), "int64"),
    "info": {"name": Field((), str), "won": Field((), "bool")},
    "goal": Field(2, "int8"),
    "score": Field(store_as="float16"),
    "tokens": Field((None,), "int32"),
}


@pytest.fixture
def rows(closing):
    buffer, x = closing(ReplayBuffer.create(FIELDS, 16, alpha=1, eps=0, seed=0)), np.arange(12)
    info = {"name": [("a", "b", "é")[i % 3] for i in x], "won": x % 2 == 1}
    buffer.extend(x, info, np.stack([x % 2, x // 6], 1), x / 10, [range(i) for i in x], priority=1)
    return buffer


@pytest.fixture
def steps(closing):
    """Episodes of 2, 3 and 5 steps with rewards of 1, and one that is under way."""
    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 32, alpha=1, eps=0, seed=0))
    for length in 2, 3, 5:
        buffer.add_episode(range(length + 1), range(length), np.ones(length), terminated=True)
    (writer := closing(buffer.writer())).reset(0)
    writer.step(0, 1, 1, False, False)
    return buffer, writer


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, range(12)),
        ({"x": 3}, [3]),
        ({"x": []}, []),
        ({"x": {4, 2}}, [2, 4]),
        ({"x": range(2, 90)}, range(2, 12)),
        ({"x": torch.tensor([1, 5]), "info.won": True}, [1, 5]),
        ({"info": {"name": "é", "won": False}}, [2, 8]),
        ({("info", "name"): ["a", "nobody"]}, [0, 3, 6, 9]),
        ({"goal": [1, 0]}, [1, 3, 5]),
        ({"goal": [[1, 0], [0, 1]]}, [1, 3, 5, 6, 8, 10]),
        ({"score": 0.3}, [3]),
        (lambda rows: rows["tokens"].lengths > 9, [10, 11]),
        (lambda rows: rows["info"]["name"] == "b", [1, 4, 7, 10]),
        (lambda rows: torch.as_tensor(rows["x"])[:, None] < 2, [0, 1]),
        (lambda rows: [int(i == 7) for i in rows.ids], [7]),
    ],
)
def test_where_takes_any_ordinary_spelling(rows, where, expected):
    selection = rows.select(where)
    assert selection.ids().tolist() == list(expected) and len(selection) == len(expected)
    assert set(selection.sample(300, partial=True)["x"]) == set(expected)


def test_ids_keep_only_those_rows_and_functions_see_no_others(rows):
    seen = []

    def weight(rows):
        seen.extend(rows.ids)
        return rows["x"]

    selection = rows.select({"info.won": True}, ids=[[5, 3], [4, -1]], weight=weight)
    rows.extend(**rows.get([1, 3]))
    assert selection.ids().tolist() == [3, 5] == seen
    assert rows.select(ids=rows.get([2]), weight=1).ids().tolist() == [2]
    assert len(rows.select(ids=[])) == 0


@pytest.mark.parametrize("key", ["info.name", "goal", "info.won"])
def test_each_value_of_a_field_is_equally_likely(rows, key):
    rows.remove([0, 1, 3])
    values = rows.get(ids := rows.ids(), fields=[key])
    values = list(map(str, values["goal"] if key == "goal" else values["info"][key[5:]]))
    counts = collections.Counter(values)
    odds = np.zeros(12)
    odds[ids] = [1 / counts[value] / len(counts) for value in values]
    batch = rows.select(balance=key).sample(5000, fields=["x"])
    assert np.allclose(batch.probabilities, odds[batch.ids]) and (batch.weights == 1).all()
    assert_distributed(batch.ids, odds)


def test_without_replacement_groups_stay_balanced_until_they_run_out(steps):
    selection = steps[0].select(balance="episode")
    batches = selection.sample(2, replace=False, batches=3000, n_step=2).ids
    assert (batches[:, 0] != batches[:, 1]).all()
    assert_distributed(np.searchsorted([3, 7], batches), [1, 1, 1])
    with pytest.raises(EmptyError, match="only 10 can be drawn: a step needs 2 steps"):
        selection.sample(11, replace=False, n_step=2)


def test_each_of_several_batches_has_weights_of_its_own(rows):
    batch = rows.select(weight=lambda rows: rows["x"] + 1).sample(3, batches=50, beta=1)
    masses = batch["x"] + 1
    assert np.allclose(batch.weights, masses.min(1, keepdims=True) / masses)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"where": {"scor": 1}}, ValueError, "where: there is no 'scor'; did you mean 'score'"),
        ({"where": {"won": 1}}, ValueError, "did you mean 'info.won'"),
        ({"where": {"info": 1}}, TypeError, "has several fields"),
        ({"where": {"tokens": [1]}}, TypeError, "has any length"),
        ({"where": {"x": "3"}}, TypeError, "where: .*x.*expected real numbers"),
        ({"where": {"x": 1.5}}, ValueError, "where: .*x"),
        ({"where": {"x": np.isnan}}, TypeError, "in place of the whole dict"),
        ({"where": {"info.name": 3}}, TypeError, "expected str"),
        ({"where": {"goal": [1, 2, 3]}}, ValueError, "shape"),
        ({"where": {"score": np.nan}}, ValueError, "nothing equals NaN"),
        ({"where": [1, 2]}, TypeError, "pass ids as ids="),
        ({"ids": [12]}, ValueError, "no row has had the id 12 yet"),
        ({"ids": [-2]}, ValueError, "expected ids or -1"),
        ({"ids": [True, False]}, TypeError, "expected integers"),
        ({"weight": -1}, ValueError, "weight: expected 0 to"),
        ({"weight": np.ones(12)}, TypeError, "a number, a path or a function"),
        ({"weight": "goal"}, TypeError, "one number for each row"),
        ({"weight": "z"}, ValueError, "weight: there is no 'z'"),
        ({"balance": "score"}, TypeError, "holds floats"),
        ({"balance": "episode"}, TypeError, "needs episodes"),
        ({"balance": True}, TypeError, "'episode' or a path"),
        ({"half_life": 0}, ValueError, "above 0"),
        ({"half_life": np.nan}, ValueError, "half_life: expected"),
    ],
)
def test_a_bad_argument_is_refused_at_once(rows, keywords, error, words):
    with pytest.raises(error, match=words):
        rows.select(**keywords)


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("keyword", "function", "error", "words"),
    [
        ("where", lambda rows: 1 / 0, ZeroDivisionError, "by zero"),
        ("where", lambda rows: throw(KeyboardInterrupt), KeyboardInterrupt, None),
        ("where", lambda rows: throw(StopIteration), RuntimeError, "raised StopIteration"),
        ("where", lambda rows: None, TypeError, "returned None"),
        ("where", lambda rows: True, ValueError, r"expected shape \(12,\), got \(\)"),
        ("where", lambda rows: rows["goal"] > 0, ValueError, r"got \(12, 2\)"),
        ("where", lambda rows: rows["x"], ValueError, "got 2 for id 2; expected a bool"),
        ("where", lambda rows: rows["y"], ValueError, "there is no 'y'"),
        ("where", lambda rows: rows.step, TypeError, "needs episodes"),
        ("where", lambda rows: rows.ids.fill(0), ValueError, "read-only"),
        ("weight", lambda rows: rows["x"][1:], ValueError, r"got \(11,\)"),
        ("weight", lambda rows: rows["x"] - 1, ValueError, "got -1.0 for id 0"),
        ("weight", lambda rows: np.where(rows.ids == 5, np.nan, 1), ValueError, "nan for id 5"),
        ("weight", lambda rows: rows["x"] * 1e39, ValueError, "for id 1; expected 0 to"),
        ("weight", lambda rows: rows["info.name"], TypeError, "real numbers"),
    ],
)
def test_a_function_that_misbehaves_changes_nothing(rows, keyword, function, error, words):
    functions = [function]
    selection = rows.select(**{keyword: lambda block: functions[0](block)})
    out = rows.sample(4, fields=["x"])
    ids = out.ids.copy()
    for _ in range(2):
        with pytest.raises(error, match=words):
            selection.sample(4, fields=["x"], out=out)
    assert rows.stats()["sampled"] == 4 and np.array_equal(out.ids, ids)
    functions[0] = lambda block: block["x"] > 9
    assert set(selection.sample(99)["x"]) == {10, 11}


def test_removing_or_mending_a_row_that_a_function_fails_on_is_enough(rows):
    selection = rows.select(weight="score")
    selection.sample(1)
    rows.update([3, 4], score=[np.nan, -1])
    with pytest.raises(ValueError, match="for id 3"):
        selection.sample(1)
    rows.remove([3])
    rows.update([4], score=[0])
    assert set(selection.sample(999).ids) == set(range(12)) - {0, 3, 4}


def test_a_function_cannot_use_its_own_selection(rows):
    selection = rows.select(lambda block: np.isin(block.ids, selection.ids()))
    with pytest.raises(RuntimeError, match="cannot use that selection"):
        len(selection)


@pytest.mark.parametrize("changed", [2, 40], ids=["within the log", "beyond it"])
def test_a_function_runs_once_for_each_row_and_again_when_that_changes(changed, closing):
    buffer, seen, least = closing(numbers(64, 50, alpha=1)), [], 0

    def where(rows):
        seen.extend(rows.ids)
        return rows["x"] >= least

    selection = buffer.select(where)
    selection.sample(1), len(selection), selection.sample(1)
    assert seen == list(range(50))
    seen.clear()
    buffer.update_priorities(np.arange(changed), 2)
    buffer.update(np.arange(changed), x=np.full(changed, -1))
    buffer.add(7)
    assert len(selection) == 51 - changed and sorted(seen) == [*range(changed), 50]
    least = 45
    assert len(selection) == 51 - changed
    selection.refresh()
    assert selection.ids().tolist() == list(range(45, 50))


@pytest.mark.parametrize("changed", [2, 40], ids=["within the log", "beyond it"])
def test_a_function_that_reads_priorities_runs_again_for_new_ones(changed, closing):
    buffer = closing(numbers(64, 50, alpha=0.5))
    selection = buffer.select(lambda rows: buffer.priorities(rows.ids) > 5)
    assert not len(selection)
    buffer.update_priorities(np.arange(changed), 6)
    assert len(selection) == changed


def test_a_large_key_is_read_in_smaller_blocks(closing, monkeypatch):
    monkeypatch.setattr("shmreplay._selection.rows._MOST_BYTES", 10_000)
    buffer, sizes = closing(ReplayBuffer.create({"image": Field(984, "uint8")}, 64)), []
    buffer.extend(np.arange(64)[:, None].repeat(984, 1))

    def where(rows):
        sizes.append(len(rows["image"]))
        return rows["image"][:, 0] % 2 == 0

    assert len(buffer.select(where)) == 32 and max(sizes) == 10 and sum(sizes) == 64


def test_rows_of_steps_have_the_keys_of_a_transition(steps):
    buffer, keys, seen = steps[0], ("obs", "action", "reward", "next_obs", "terminated"), {}

    def where(rows):
        seen.update({key: rows[key] for key in keys}, ids=rows.ids, step=rows.step)
        return np.ones(len(rows), bool)

    assert len(buffer.select(where)) == 11
    expected = buffer.get(seen["ids"])
    assert all(np.array_equal(seen[key], expected[key]) for key in keys)
    assert np.array_equal(seen["step"], expected["obs"])


def test_an_episode_is_seen_once_it_has_finished_and_again_when_its_return_changes(steps):
    buffer, writer = steps
    selection = buffer.select(lambda rows: rows.episode_return >= 3)
    assert selection.episode_table()["length"].tolist() == [3, 5]
    writer.step(1, 2, 5, False, False)
    assert len(selection) == 8
    writer.close()
    assert selection.episode_table()["return"].tolist() == [3, 5, 6]
    buffer.update([1, 4], reward=[9, 0])
    assert selection.episode_table()["return"].tolist() == [10, 5, 6]
    assert [len(episode["action"]) for episode in selection.episodes()] == [2, 5, 2]
    assert [len(episode["action"]) for episode in selection.episodes(newest=2)] == [5, 2]


def test_a_return_is_kept_through_eviction_and_is_nan_if_it_came_too_late(closing):
    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 8, reward=Field(2)))
    early, late = (buffer.select(lambda rows: ~np.isnan(rows.episode_return[:, 1])) for _ in "ab")
    buffer.add_episode(range(6), range(5), np.ones((5, 2)), terminated=True)
    assert len(early) == 5
    buffer.add_episode(range(4), range(3), np.ones((3, 2)), terminated=True)
    assert early.ids().tolist() == [3, 4, 5, 7, 8, 9] and late.ids().tolist() == [7, 8, 9]


def test_an_empty_selection_says_why(steps):
    buffer = steps[0]
    for selection, window, words in (
        (buffer.select({"action": 9}), {}, "no stored row is selected by where={'action': 9}"),
        (buffer.select(weight=0), {}, "a weight or priority of 0"),
        (buffer.select(balance="episode"), {"length": 6}, "a window needs 6 stored steps"),
    ):
        with pytest.raises(EmptyError, match=words):
            selection.sample(1, **window)
        assert selection.sample(1, partial=True, **window).size == 0


def test_new_rows_get_the_top_priority_when_only_a_selection_is_sampled(closing):
    selection = (buffer := closing(numbers(8, 4, alpha=1, eps=0))).select(half_life=9)
    buffer.update_priorities([1], [50])
    selection.sample(1)
    assert buffer.priorities(buffer.add(4)) == 50


def test_calls_wait_for_rows_that_are_selected(closing):
    selection = (buffer := closing(numbers(8, 3))).select({"x": 9})
    waits = [in_thread(selection.sample, 2, timeout=PATIENCE), blocked(selection.wait_for, 1)]
    buffer.add(9)
    assert waits[0].result(PATIENCE)["x"].tolist() == [9, 9] and not waits[1].result(PATIENCE)
    with pytest.raises(TimeoutError, match="2 selected rows"):
        selection.wait_for(2, timeout=0)


def test_a_selections_samples_count_for_a_limiter_which_never_keeps_its_rows_out(closing):
    buffer = closing(numbers(64, 2, limiter=RateLimiter(1, 2, 12)))
    selection = buffer.select({"x": 30})
    waiting = in_thread(selection.wait_for, 1, PATIENCE)
    for x in range(2, 31):
        buffer.add(x, timeout=PATIENCE)
    waiting.result(PATIENCE)
    mixture = Mixture([(selection, 1), (buffer, 1), (buffer.select(ids=[]), 1)], skip_empty=True)
    selection.sample(15), selection.sample(15)
    with pytest.raises(TimeoutError):  # although each part's rows alone are due
        mixture.sample(16, timeout=0)
    assert buffer.stats()["sampled"] == 30


def test_an_empty_parts_share_goes_to_the_others(closing):
    buffer, other = closing(numbers(8, 4, alpha=1)), closing(numbers(8, alpha=1))
    parts = [(buffer.select({"x": 9}), 0.5), (buffer, 0.25), (other, 0.25)]
    mixture = Mixture(parts, skip_empty=True)
    mixture.wait_for(4, timeout=0)
    batch = mixture.sample(12)
    assert batch.source.tolist() == [1] * 12 and np.allclose(batch.probabilities, 0.25)
    with pytest.raises(EmptyError, match="no stored row is selected"):
        Mixture(parts).sample(12)
    buffer.add(9)
    batch = mixture.sample(12)
    assert batch.source.tolist() == [0] * 8 + [1] * 4 and mixture.update_priorities(batch, 2) == 12
    buffer.clear()
    with pytest.raises(EmptyError, match="the buffer is empty"):
        mixture.sample(1)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_parts_of_one_buffer_give_no_row_twice_without_replacement(device, closing):
    buffer = closing(numbers(8, 8, seed=0))
    mixture = Mixture([(buffer.select({"x": [0, 1, 2]}), 0.5), (buffer, 0.5)])
    ids = np.array(
        [mixture.sample(6, replace=False, device=device).ids.tolist() for _ in range(300)]
    )
    assert (np.diff(np.sort(ids)) > 0).all() and buffer.stats()["sampled"] == ids.size
    assert_distributed(ids[:, 3:], [0, 0, 0, 1, 1, 1, 1, 1])
    assert mixture.sample(20, replace=False, partial=True, device=device).size == 8
    with pytest.raises(EmptyError, match="3 of its 5 rows"):
        Mixture([(buffer.select(), 0.5), (buffer, 0.5)]).sample(10, replace=False)
    with pytest.raises(ValueError, match="takes no batches="):
        mixture.sample(2, replace=False, batches=2)


def test_a_mixture_by_priority_takes_selections_that_only_choose_rows(closing):
    one, other = (closing(numbers(4, 4, alpha=1, eps=0, seed=0)) for _ in "ab")
    one.update_priorities([2, 3], [2, 4])
    batch = Mixture([one.select({"x": [2, 3]}), other], by="priority").sample(3000)
    masses = np.array([0, 0, 2, 4, 1, 1, 1, 1])
    assert_distributed(drawn := 4 * batch.source + batch.ids, masses)
    assert np.allclose(batch.probabilities, masses[drawn] / 10)
    with pytest.raises(ValueError, match="whose masses are not priorities"):
        Mixture([one.select(weight=1), other], by="priority")


def test_ranks_share_out_the_epochs_of_several_selections_at_once(closing):
    buffer = closing(numbers(32, 30))
    handles = [closing(ReplayBuffer.attach(buffer.name)) for _ in range(2)]
    rules = lambda rows: rows["x"] < 20, lambda rows: rows["x"] >= 20
    epochs = [
        [handle.select(rule).epoch(5, seed=0, rank=rank, world_size=2) for rule in rules]
        for rank, handle in enumerate(handles)
    ]
    found = [sorted(x for own in epochs for batch in own[i] for x in batch["x"]) for i in (0, 1)]
    assert found == [list(range(20)), list(range(20, 30))]


def test_a_forked_child_goes_on_although_a_thread_was_judging(start, closing):
    buffer, parent = closing(numbers(8, 4)), os.getpid()
    is_judging, may_go_on = threading.Event(), threading.Event()

    def where(rows):
        is_judging.set()
        assert os.getpid() != parent or may_go_on.wait(PATIENCE)
        return rows["x"] == 2

    selection = buffer.select(where)
    judging = in_thread(len, selection)
    assert is_judging.wait(PATIENCE)
    finish(start(lambda: selection.sample(1)["x"] == 2 or os._exit(1)))
    may_go_on.set()
    assert judging.result(PATIENCE) == 1


def test_a_selection_stays_in_its_process_and_ends_with_its_buffer():
    with numbers(4, 4) as buffer:
        selection = buffer.select({"x": 1}, half_life=2)
        assert repr(selection).startswith("<Selection(where={'x': 1}, half_life=2) of <Replay")
        with pytest.raises(TypeError, match="pass the buffer"):
            pickle.dumps(selection)
        with pytest.raises(TypeError, match="needs episodes"):
            selection.episode_table()
    for call in len, lambda chosen: chosen.sample(1), lambda _: buffer.select():
        with pytest.raises(ClosedError):
            call(selection)


@pytest.mark.parametrize("unused", [1, 5])
def test_a_first_call_sees_all_although_the_oldest_rows_lie_in_the_newest_slots(unused, closing):
    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 16))
    with buffer.writer() as writer:
        writer.reset(0)
        for t in range(40):
            writer.step(0, t, 1, False, False)
    buffer._core.seek(41 + unused)  # as after a writer has taken ids and died
    for where in None, {"reward": 1}:
        assert buffer.select(where).ids().tolist() == list(range(26, 41))


def test_an_episode_that_was_cut_short_reads_as_truncated(closing):
    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 16))
    chosen, cut = buffer.select({"truncated": True}), []
    with buffer.writer() as writer:
        for _ in range(2):
            writer.reset(0)
            last = [writer.step(0, 0, 0, False, False) for _ in range(2)][-1]
            assert chosen.ids().tolist() == cut
            cut.append(last)
    assert chosen.ids().tolist() == cut and buffer.statistics("truncated")["mean"] == 0.5


def test_weights_too_small_to_tell_apart_are_refused_only_where_they_decide(closing):
    buffer = closing(numbers(4, 4))
    chosen = buffer.select(weight=lambda rows: 1e-50 ** rows["x"])
    assert set(chosen.sample(64).ids) == {0}
    buffer.remove([0])
    with pytest.raises(ValueError, match="too small to tell apart"):
        chosen.sample(64)
    assert set(buffer.select(weight=1e-50).sample(200).ids) == {1, 2, 3}


def test_a_function_that_changes_its_rows_misleads_no_other(closing):
    def where(rows):
        rows["x"].fill(1)
        return rows.ids >= 0

    batch = closing(numbers(4, 4)).select(where, weight="x").sample(32)
    assert np.allclose(batch.probabilities, batch["x"] / 6)


def test_a_selection_that_cannot_keep_up_says_so(closing):
    buffer = closing(numbers(4, 4))
    with pytest.raises(EmptyError, match="replace the rows faster"):
        buffer.select(lambda rows: buffer.extend(rows.ids) < 0).sample(1)


def test_a_part_is_skipped_until_it_has_its_limiters_min_size(closing):
    online = closing(numbers(8, 1, limiter=RateLimiter(1, 3, 100)))
    mixture = Mixture([(online, 1), (closing(numbers(8, 8)), 1)], skip_empty=True)
    assert mixture.sample(4, timeout=0).source.tolist() == [1] * 4
    online.extend([1, 2])
    assert mixture.sample(4, timeout=0).source.tolist() == [0, 0, 1, 1]
