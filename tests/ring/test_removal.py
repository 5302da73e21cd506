"""`remove` and `discard`: what has gone is gone for every call."""

import numpy as np
import pytest
from support import PATIENCE, blocked, eventually, finish, numbers, of_any_lengths

from shmreplay import Batch, EmptyError, Field, Mixture, RateLimiter, ReplayBuffer, TrajectoryBuffer

NUMBER = Field((), "int64")


def play(writer, episode, steps, ends=True):
    """Each action is its episode's number. Returns the steps' ids."""
    writer.reset(0)
    return [writer.step(episode, t + 1, 1, ends and t == steps - 1, False) for t in range(steps)]


@pytest.fixture
def steps(closing):
    buffer = closing(TrajectoryBuffer.create(NUMBER, NUMBER, 64, alpha=1))
    return buffer, closing(buffer.writer())


@pytest.mark.parametrize("alpha", [None, 1])
def test_removed_rows_are_gone_for_every_call(alpha, closing, tmp_path):
    buffer = closing(numbers(8, 10, alpha=alpha))
    reader, kept = buffer.reader("oldest"), [2, 3, 5, 6, 7, 8]
    assert buffer.remove([[4, 4], [9, -1], [0, 1]]) == 2 and buffer.remove([4]) == 0
    if alpha:
        assert buffer.update_priorities([4], [1e9]) == 0 and np.isnan(buffer.priorities(4))
    assert buffer.update([4], x=[0]) == 0 and len(buffer) == 6
    buffer.save(tmp_path / "saved.h5")
    loaded = closing(ReplayBuffer.load(tmp_path / "saved.h5"))
    for ids in (
        buffer.ids(),
        loaded.ids(),
        buffer[:].ids,
        buffer.get(range(10), partial=True).ids,
        np.unique(buffer.sample(500).ids),
        np.sort(Batch.concatenate(buffer.epoch(4)).ids),
        reader.take(9, partial=True).ids,
    ):
        assert ids.tolist() == kept
    assert set(buffer.sample(200, newest=2).ids) == {7, 8} and reader.missed == 0
    with pytest.raises(KeyError, match="was removed"):
        buffer.get([4])
    for each in buffer, loaded:
        each.check()
        each.extend(np.arange(8))
        assert len(each) == 8
        each.check()


def test_the_room_of_removed_values_is_free_again(closing):
    buffer = closing(of_any_lengths(16, 16))
    before = buffer.stats()["used_bytes"]
    assert buffer.remove(buffer.ids()) == 16 and buffer.stats()["used_bytes"] < before - 10_000
    buffer.check()


@pytest.mark.parametrize(
    ("ids", "error"), [([1, 4], ValueError), ([1, -2], ValueError), ([1.5], TypeError)]
)
def test_a_bad_id_removes_nothing(ids, error, closing):
    with pytest.raises(error, match="ids: "):
        (buffer := closing(numbers(8, 4))).remove(ids)
    assert len(buffer) == 4


def test_a_removal_waits_for_a_view_and_is_refused_beside_a_log(closing, tmp_path):
    buffer = closing(numbers(8, 8))
    with buffer.view(2):
        with pytest.raises(TimeoutError):
            buffer.remove(buffer.ids(), timeout=0)
        assert len(buffer) == 8
        removing = blocked(buffer.remove, buffer.ids(), timeout=PATIENCE)
    assert removing.result(PATIENCE) == 8
    with buffer.record(tmp_path / "run.log"), pytest.raises(ValueError, match="while a log is"):
        buffer.remove([buffer.add(1)])


WINDOWS = [
    {"n_step": 3},
    {"future": "uniform"},
    {"length": 3, "burn_in": 2, "pad": True},
    {"length": 4, "burn_in": 1, "same_episode": False},
    {"min_gap": 1, "max_gap": 9, "same_episode": False},
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_step_takes_its_episode_and_no_window_crosses_the_gap(
    steps, window, is_loaded, closing, tmp_path
):
    buffer, writer = steps
    episodes = [play(writer, episode, 6) for episode in (1, 2, 3)]
    assert buffer.remove([episodes[1][3]]) == 6
    if is_loaded:
        buffer.save(tmp_path / "saved.h5")
        buffer = closing(TrajectoryBuffer.load(tmp_path / "saved.h5"))
    assert buffer.ids().tolist() == episodes[0] + episodes[2] and len(buffer) == 12
    assert [episode["action"][0] for episode in buffer.episodes()] == [1, 3]

    def episodes_in(result):
        halves = result if isinstance(result, tuple) else [result]
        actions = np.column_stack([half["action"] for half in halves])
        return {tuple(set(row) - {0}) for row in actions.tolist()}

    for result in buffer.sample(300, **window), *buffer.epoch(99, **window):
        assert episodes_in(result) == {(1,), (3,)}
    assert episodes_in(buffer.reader("oldest").take(99, partial=True, **window)) <= {(1,), (3,)}
    buffer.check()


def test_a_readers_pieces_start_again_after_a_gap(steps):
    buffer, writer = steps
    reader = buffer.reader()
    episodes = [play(writer, episode, 5) for episode in (1, 2, 3)]
    with pytest.raises(TimeoutError):  # which has read them all
        reader.take(9, length=3, timeout=0)
    buffer.remove(episodes[1][:1])
    pieces = reader.take(9, length=3, partial=True).step_ids
    assert pieces.tolist() == [episodes[0][:3], episodes[2][:3]] and reader.missed == 0


@pytest.mark.parametrize("kind", ["loader", "epoch", "mixture"])
def test_batches_that_were_read_ahead_lose_them_too(kind, steps):
    buffer, writer = steps
    episodes = [play(writer, episode, 20) for episode in (1, 2)]
    source = Mixture([(buffer, 1), (buffer.select(), 1)]) if kind == "mixture" else buffer
    make = source.epoch if kind == "epoch" else source.loader
    with make(10, prefetch=4, workers=2, device="cpu") as batches:
        eventually(lambda: buffer.stats()["sampled"] == 40)
        buffer.remove(episodes[0][:1])
        batch = Batch.concatenate([next(batches) for _ in range(4)])
    assert (batch["action"] == 2).all() and batch.size == (20 if kind == "epoch" else 40)


@pytest.mark.parametrize("how", ["remove", "discard"])
def test_the_rest_of_an_episode_is_dropped_as_it_comes(how, steps, start):
    buffer, writer = steps
    ids = play(writer, 1, 3, ends=False)
    if how == "remove":
        finish(start(buffer.remove, ids[:1]))
    else:
        assert writer.discard() == 3
    with buffer.writer() as other:
        for _ in range(30):  # more than a lap, while its writer stands still
            play(other, 2, 3)
    for t in range(5):
        writer.step(1, 4 + t, 1, t == 4, False)
    assert buffer.statistics("action")["min"] == 2 and writer.discard() == 0
    assert set(play(writer, 3, 2)) < set(buffer.ids())
    buffer.check()


def test_discarding_before_the_first_step_or_after_eviction_drops_the_rest(steps):
    buffer, writer = steps
    for others in 0, 30:
        writer.reset(0)
        with buffer.writer() as other:
            for _ in range(others):
                play(other, 2, 3)
        assert writer.discard() == 0
        writer.step(1, 1, 1, False, False), writer.step(1, 2, 1, True, False)
        assert not len(buffer.select({"action": 1}))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_writer_discards_by_a_mask(mode, closing):
    buffer = closing(TrajectoryBuffer.create(NUMBER, NUMBER, 64))
    (writer := closing(buffer.vector_writer(2, autoreset_mode=mode))).reset([0, 0])

    def step(actions, ends=False):
        info = {"final_obs": np.array([np.int64(0)] * 2, object)} if ends else {}
        writer.step(actions, [0, 0], [1, 1], [ends] * 2, [False] * 2, info)

    step([1, 2])
    assert writer.discard([True, False]) == 1
    step([1, 2], ends=True)
    step([3, 4]), step([3, 4])
    assert set(buffer.get(buffer.ids())["action"]) == {2, 3, 4}
    writer.discard()
    assert buffer.get(buffer.ids())["action"].tolist() == [2, 2]
    buffer.remove(buffer.ids())
    with pytest.raises(EmptyError, match="empty|removed"):
        buffer.sample(1)


@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_mask_must_say_whether_it_means_an_episode_that_has_just_ended(mode, stack, closing):
    buffer = closing(TrajectoryBuffer.create(Field(3), NUMBER, 64, frame_stack=stack))
    writer, obs = closing(buffer.vector_writer(3, autoreset_mode=mode)), np.zeros((3, 3))
    writer.reset(obs)
    assert writer.discard([False, False, True]) == 0
    writer.reset(obs)

    def step(actions, ends=(False,) * 3):
        writer.step(actions, obs, np.ones(3), ends, [False] * 3, {"final_obs": list(obs)})

    step([1, 2, 3]), step([1, 2, 3], [True, True, False])
    with pytest.raises(ValueError, match=r"environments \[0\]; pass ended=True"):
        writer.discard([True, False, True])
    assert len(buffer) == 6 and writer.discard([True, False, True], ended=True) == 4
    if mode == "Disabled":
        writer.reset(obs, [True, True, False])
    step([4, 5, 3]), step([4, 5, 3], [True, True, False])
    assert writer.discard([True, False, False], ended=False) == 0
    assert set(buffer.get(buffer.ids())["action"]) == {2, 4, 5}
    buffer.check()


def test_an_episode_that_has_ended_is_discarded_only_on_request(steps):
    buffer, writer = steps
    assert writer.discard(ended=True) == 0
    play(writer, 1, 3), play(writer, 2, 4)
    assert writer.discard() == 0 and writer.discard(ended=True) == 4
    writer.reset(0)
    assert writer.discard(ended=True) == 0 and len(buffer) == 3


@pytest.mark.parametrize("added", [8, 11, 20])
def test_rows_that_have_gone_round_are_full_although_some_were_removed(added, closing):
    buffer = closing(numbers(8, added))
    buffer.limiter = RateLimiter(1, 8, 100)
    buffer.remove([added - 1, added - 3])
    buffer.wait_for(8, timeout=0)
    assert buffer.sample(4, timeout=0).size == 4


def test_what_is_no_ids_is_told_how_to_get_them(steps):
    for given in steps[0].select(), {"action": 1}, len:
        with pytest.raises(TypeError, match=r"select\(...\).ids\(\)"):
            steps[0].remove(given)


@pytest.mark.parametrize("added", [5, 12])
@pytest.mark.parametrize("removed", [2, 8])
def test_a_loaded_buffer_does_not_use_removed_ids_again(added, removed, closing, tmp_path):
    buffer = closing(numbers(8, added))
    buffer.remove(buffer.ids()[-removed:])
    kept = buffer.ids().tolist()
    for _ in range(2):
        buffer.save(tmp_path / "rows.h5")
        buffer = closing(ReplayBuffer.load(tmp_path / "rows.h5"))
    assert buffer.ids().tolist() == kept and buffer.add(0) == added
    buffer.check()


def test_an_ended_episode_is_discarded_after_the_one_that_followed_it_at_once(closing):
    buffer = closing(TrajectoryBuffer.create(Field(), Field(), 100))
    writer = buffer.vector_writer(1, autoreset_mode="SameStep")
    writer.reset([0])
    writer.step([0], [9], [1], [True], [False], {"final_obs": [1]})
    assert [writer.discard([True], ended=ended) for ended in (False, True)] == [0, 1]
    assert len(buffer) == 0
