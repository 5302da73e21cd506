"""Selections while other processes add, update and remove."""

import itertools
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from support import PATIENCE, eventually, finish, in_thread

from shmreplay import Field, TrajectoryBuffer

NUMBER = Field((), "int64")
WINDOW = {"length": 3, "burn_in": 1}


def write(buffer, seed, stop):
    """A step's two extras always add up to 10."""
    random = np.random.default_rng(seed)
    with buffer.vector_writer(3, autoreset_mode="NextStep") as writer:
        writer.reset([0] * 3)
        while not stop.is_set():
            ends, task = random.random(3) < 0.1, random.integers(4, size=3)
            writer.step([0] * 3, [0] * 3, [1] * 3, ends, [False] * 3, task=task, rest=10 - task)


def change(buffer, seed, stop):
    random = np.random.default_rng(seed)
    while not stop.is_set():
        ids, task = buffer.sample(8, timeout=PATIENCE).ids, random.integers(4, size=8)
        buffer.update(ids, task=task, rest=10 - task)
        buffer.update_priorities(ids, random.integers(1, 9, size=8))
        if random.random() < 0.05:
            buffer.remove(ids[:1])


def where(rows):
    assert (rows["task"] + rows["rest"] == 10).all()
    return rows["task"] < 2


def odds_of(selection):
    batch = selection.sample(10**5, replace=False, partial=True, fields=["task"], **WINDOW)
    order = np.argsort(batch.ids)
    return batch.ids[order].tolist(), batch.probabilities[order]


@pytest.mark.parametrize("capacity", [300, 20_000])
def test_a_selection_draws_only_what_matches_and_ends_up_as_a_new_one_would(
    capacity, start, closing
):
    extras, stop = {"task": NUMBER, "rest": NUMBER}, multiprocessing.Event()
    buffer = closing(TrajectoryBuffer.create(NUMBER, NUMBER, capacity, extras=extras, alpha=1))
    rules = [{"where": where, "balance": key} for key in ("episode", "task")]
    selections = [buffer.select(**rule) for rule in rules]
    workers = [start(work, buffer, i, stop) for i, work in enumerate([write, write, change])]

    def learn():
        for selection in itertools.cycle(selections):
            assert (selection.sample(600, timeout=PATIENCE, **WINDOW)["task"][:, 1] < 2).all()
            if stop.is_set():
                return

    learners = [in_thread(learn) for _ in range(2)]
    time.sleep(0.6)
    eventually(lambda: buffer.stats()["updated"] > 500 or any(each.done() for each in learners))
    stop.set()
    finish(*workers), [learner.result(PATIENCE) for learner in learners]
    batch = buffer.get(buffer.ids(), partial=True, **WINDOW)
    for selection, rule in zip(selections, rules, strict=True):
        (ids, odds), (_, fresh) = odds_of(selection), odds_of(buffer.select(**rule))
        assert ids == batch.ids[batch["task"][:, 1] < 2].tolist() and np.allclose(odds, fresh)


def test_a_call_sees_what_another_process_has_just_finished(start, closing):
    buffer = closing(TrajectoryBuffer.create(NUMBER, NUMBER, 500, alpha=1))
    selection, (ours, theirs) = buffer.select({"action": 1}), multiprocessing.Pipe()

    def serve():
        while theirs.poll(PATIENCE) and (call := theirs.recv()):
            theirs.send(getattr(buffer, call[0])(*call[1], **call[2]))

    def there(name, *arguments, **keywords):
        ours.send((name, arguments, keywords))
        assert ours.poll(PATIENCE)
        return ours.recv()

    server = start(serve)
    for _ in range(150):
        ids = there("add_episode", range(4), [1, 1, 0], [0] * 3, terminated=True)
        assert np.array_equal(selection.ids(), ids[:2])
        there("update", ids[::2], action=[0, 1])
        there("update_priorities", ids[1:], [1, 3])
        batch = selection.sample(9)
        assert np.allclose(batch.probabilities, np.where(batch.ids == ids[1], 0.25, 0.75))
        there(*(["remove", ids[:1]] if ids[0] % 3 else ["clear"]))
        assert not len(selection)
    ours.send(None)
    finish(server)


def test_an_episode_is_finished_once_its_writer_is_killed(start, closing):
    buffer = closing(TrajectoryBuffer.create(NUMBER, NUMBER, 16))
    selection = buffer.select(lambda rows: rows.episode_length == 2)

    def write_and_stay():
        (writer := buffer.writer()).reset(0)
        writer.step(0, 1, 0, False, False), writer.step(0, 2, 0, False, False)
        time.sleep(PATIENCE)

    writer = start(write_and_stay)
    buffer.wait_for(2, PATIENCE)
    assert not len(selection)
    os.kill(writer.pid, signal.SIGKILL)
    assert set(selection.sample(50, n_step=5, timeout=PATIENCE).ids) == {1, 2}
