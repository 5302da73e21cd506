"""Rows that outlive a failure are destroyed only by someone who asks for that."""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import time

import numpy as np
import pytest
import torch
from support import NUMBER, PATIENCE, abandon, dead, die, finish, numbers, path_of, python

from shmreplay import Field, ReplayBuffer, SharedQueue, SharedWeights, TrajectoryBuffer
from shmreplay._cli import main


def assert_still_there(name):
    with numbers(8, name=name, exist_ok=True) as rejoined:
        assert rejoined[:]["x"].tolist() == [0, 1, 2]
    assert not path_of(name).exists()


def test_a_guest_may_look_at_abandoned_rows_and_leaves_them(name, start):
    with ReplayBuffer.attach(abandon(start, name=name)) as guest:
        assert len(guest) == 3
    assert_still_there(name)


@pytest.mark.parametrize("recovered", [False, True])
def test_rows_wait_for_a_killed_learner_though_its_guests_leave_cleanly(recovered, name, start):
    learner = start(lambda: (numbers(8, 3, name=name), time.sleep(100)))
    with ReplayBuffer.attach(name, timeout=PATIENCE) as guest:
        guest.wait_for(3, PATIENCE)
        learner.kill()
        dead(learner)
        if recovered:
            guest.stats()
    assert_still_there(name)


def test_rows_wait_for_a_killed_learner_if_another_rank_of_it_leaves_cleanly(name, start):
    with numbers(8, 3, name=name):
        dead(start(lambda: (numbers(8, name=name, exist_ok=True), die())))
    assert_still_there(name)


def test_a_guests_death_keeps_nothing_once_the_learner_has_finished(name, start):
    with numbers(8, 3, name=name) as buffer:
        dead(start(lambda: (buffer.add(1), die())))
    assert not path_of(name).exists()


def fill_episodes(**options):
    buffer = TrajectoryBuffer.create(Field(), Field(), 8, **options)
    buffer.add_episode([0, 1], [0], [0], terminated=True)
    return buffer


def fill_queue(**options):
    (queue := SharedQueue.create(NUMBER, 8, **options)).add(1)
    return queue


@pytest.mark.parametrize("fill", [lambda **o: numbers(8, 1, **o), fill_episodes, fill_queue])
def test_create_replaces_abandoned_rows_only_with_overwrite(fill, name, start):
    dead(start(lambda: (fill(name=name), die())))
    for create in fill, lambda **options: SharedWeights.create({"w": np.ones(1)}, **options):
        with pytest.raises(FileExistsError, match="1 rows.*exist_ok=True.*overwrite=True.*rm"):
            create(name=name)
    with fill(name=name, overwrite=True) as replaced:
        assert len(replaced) == 1
        with pytest.raises(FileExistsError, match="in use"):
            fill(name=name, overwrite=True)


def test_what_holds_no_rows_is_replaced(name, start):
    dead(start(lambda: ((queue := fill_queue(name=name)), queue.take(1), die())))
    dead(start(lambda: (SharedWeights.create({"w": np.ones(1)}, name=name), die())))
    numbers(4, name=name).close()


def test_overwrite_replaces_a_persistent_buffer_and_a_file(name, tmp_path):
    for place in {"path": tmp_path / "ring"}, {"name": name, "persist": True}:
        numbers(8, 3, **place).close()
        with numbers(4, overwrite=True, **place) as replaced:
            assert len(replaced) == 0
            replaced.unlink()
    (tmp_path / "ring").write_text("my thesis")
    with pytest.raises(FileExistsError, match="not a shmreplay segment"):
        numbers(4, path=tmp_path / "ring", overwrite=True)


def test_with_both_options_it_joins_if_it_can(name, start):
    with numbers(8, name=abandon(start, name=name), exist_ok=True, overwrite=True) as joined:
        assert len(joined) == 3
        with pytest.raises(ValueError, match="capacity"):
            numbers(9, name=name, exist_ok=True, overwrite=True)
    with numbers(9, name=abandon(start, name=name), exist_ok=True, overwrite=True) as replaced:
        assert len(replaced) == 0


def test_a_refused_call_changes_nothing(name, start, tmp_path):
    with numbers(8, 8) as other:
        other.save(file := tmp_path / "a.h5")
    file.write_bytes(file.read_bytes().replace(np.arange(8).tobytes(), bytes(64), 1))
    abandon(start, name=name)
    for refused in (
        lambda: ReplayBuffer.create({"x": Field(2**20)}, 2**30, name=name, overwrite=True),
        lambda: ReplayBuffer.load(file, name=name, overwrite=True),
        lambda: numbers(9, name=name, exist_ok=True),
        lambda: numbers(8, name=name, overwrite="yes"),
    ):
        with pytest.raises((OSError, ValueError, TypeError)):
            refused()
    assert_still_there(name)


@pytest.mark.parametrize("ending", ["with buffer: raise KeyError", "raise KeyError"])
def test_a_restart_that_crashes_leaves_them_for_the_next(ending, name, start):
    code = f"""
        from shmreplay import *
        buffer = ReplayBuffer.create({{"x": Field((), "int64")}}, 8, name={name!r}, exist_ok=True)
        {ending}
    """
    abandon(start, name=name)
    assert "KeyError" in python(code, check=False).stderr
    assert_still_there(name)


def test_rows_in_memory_that_are_older_than_the_checkpoint_are_not_taken_for_it(
    name, start, tmp_path
):
    for rows in 2, 5:
        with numbers(8, rows) as elsewhere:
            elsewhere.save(tmp_path / f"{rows}.h5")
    abandon(start, name=name)
    with pytest.raises(ValueError, match="is newer.*overwrite=True"):
        ReplayBuffer.load(tmp_path / "5.h5", name=name, exist_ok=True)
    options = {"name": name, "exist_ok": True, "overwrite": True}
    with ReplayBuffer.load(tmp_path / "2.h5", **options) as resumed:
        assert len(resumed) == 3
    abandon(start, name=name)
    with ReplayBuffer.load(tmp_path / "5.h5", **options) as resumed:
        assert len(resumed) == 5


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_fatal_signal_removes_an_automatic_name_and_keeps_a_chosen_one(number, name, start):
    def job():
        signal.signal(number, signal.SIG_DFL)
        buffers = [numbers(8, 3), numbers(8, 3, name=name), numbers(8, persist=True)]
        assert signal.getsignal(number) == signal.SIG_DFL
        if not (child := os.fork()):
            buffers[0].add(1)
            os.kill(os.getpid(), number)
        os.waitpid(child, 0)
        sender.send([buffer.name for buffer in buffers if path_of(buffer.name).exists()])
        os.kill(os.getpid(), number)

    receiver, sender = multiprocessing.Pipe()
    (process := start(job)).join(PATIENCE)
    assert process.exitcode == -number
    automatic, _, persistent = receiver.recv()
    assert not path_of(automatic).exists() and main(["rm", persistent]) == 0
    assert_still_there(name)


def test_a_pickle_leads_to_that_very_buffer_or_says_to_save(name):
    with numbers(8, 3, name=name) as buffer:
        pickled = pickle.dumps(buffer)
        with pytest.raises(TypeError, match=r"only the name.*save\(path\)"):
            torch.save({"step": 7, "buffer": buffer}, io.BytesIO())
    with pytest.raises(FileNotFoundError, match=r"has gone.*save\(path\)"):
        pickle.loads(pickled)
    with numbers(8, name=name), pytest.raises(FileNotFoundError, match="has gone"):
        pickle.loads(pickled)


@pytest.mark.filterwarnings("ignore:.*lost its name")
@pytest.mark.parametrize("in_file", [False, True])
def test_the_pickle_of_a_handle_finds_its_buffer_even_if_the_name_has_passed_to_another(
    in_file, name, start, tmp_path
):
    with numbers(8, name=name, path=tmp_path / "ring" if in_file else None) as buffer:
        path_of(name).unlink()
        with numbers(8, name=name) as successor:
            pickled = pickle.dumps(buffer)
            finish(start(lambda: pickle.loads(pickled).add(1)))
            assert (len(buffer), len(successor)) == (1, 0) and path_of(name).exists()


def fail_in(make, error=None):
    with pytest.raises(type(error := error or RuntimeError("out of memory"))), make():
        raise error


@pytest.mark.parametrize("error", [None, KeyboardInterrupt(), SystemExit(1)], ids=repr)
def test_a_resumable_runs_rows_wait_after_an_exception(error, name):
    fail_in(lambda: numbers(8, 3, name=name, exist_ok=True), error)
    assert_still_there(name)


def test_resumable_rows_wait_after_an_exception_that_ends_the_program(name):
    code = """
        import sys, shmreplay as s
        fields = {"x": s.Field((), "int64")}
        rows = s.ReplayBuffer.create(fields, 8, name=sys.argv[1], exist_ok=True)
        rows.extend(range(3)), 1 / 0
    """
    assert "ZeroDivisionError" in python(code, name, check=False).stderr
    assert_still_there(name)


def test_an_exception_keeps_nothing_that_a_restart_would_not_join(name):
    fail_in(lambda: numbers(8, 3, name=name))
    fail_in(lambda: numbers(8, name=name, exist_ok=True))
    fail_in(lambda: numbers(8, 3, name=name, exist_ok=True), SystemExit(0))
    try:
        ReplayBuffer.load("no checkpoint yet.h5")
    except FileNotFoundError:
        with numbers(8, 3, name=name, exist_ok=True):
            pass
    assert not path_of(name).exists()


@pytest.fixture
def saved(tmp_path):
    with numbers(8, 3, alpha=1) as buffer:
        buffer.save(tmp_path / "rows.h5")
    return tmp_path / "rows.h5"


@pytest.mark.parametrize("end", ["exception", "SIGTERM", "SIGKILL"])
@pytest.mark.parametrize(
    "change",
    [
        None,
        lambda buffer: buffer.add(3),
        lambda buffer: buffer.update([0], x=[7]),
        lambda buffer: buffer.update_priorities([0], 7),
    ],
    ids=["unchanged", "add", "update", "priority"],
)
def test_a_copy_of_a_file_is_kept_only_once_it_has_changed(change, end, saved, name, start):
    def run():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with ReplayBuffer.load(saved, name=name, exist_ok=True) as buffer:
            buffer.sample(2), list(buffer.epoch(2)), change and change(buffer)
            os.kill(os.getpid(), signal.Signals[end]) if end != "exception" else sys.exit(1)

    (process := start(run)).join(PATIENCE)
    assert process.exitcode
    if end == "SIGKILL":
        numbers(1).close()
    assert path_of(name).exists() == bool(change)
    path_of(name).unlink(missing_ok=True)


def test_load_joins_a_copy_of_the_same_rows_and_of_no_others(saved, name, tmp_path):
    with ReplayBuffer.load(saved, name=name) as first:
        first.save(tmp_path / "same.h5")
        with ReplayBuffer.load(tmp_path / "same.h5", name=name, exist_ok=True):
            assert first.stats()["handles"] == 2
        with numbers(8, alpha=1) as other:
            other.extend([0, 1, 5]), other.save(tmp_path / "other.h5")
        with pytest.raises(ValueError, match="loaded from another file"):
            ReplayBuffer.load(tmp_path / "other.h5", name=name, exist_ok=True)
