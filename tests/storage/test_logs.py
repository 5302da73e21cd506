import time

import numpy as np
import pytest
from support import assert_same, dead, die, eventually, finish, numbers

from shmreplay import Field, FormatError, OverrunError, ReplayBuffer, TrajectoryBuffer, read_log


@pytest.fixture
def log(tmp_path):
    return tmp_path / "run.log"


def played(log, key="x"):
    return [value for batch in read_log(log, 1000) for value in batch[key].tolist()]


def test_a_log_holds_every_row_in_order_through_many_laps(log, start):
    def collect(first):
        for x in range(first, first + 15_000):
            buffer.add(x)
            while x % 100 == 0 and buffer.stats()["added"] - 5 - len(played(log)) > 2000:
                time.sleep(0.005)

    with numbers(4000, 5) as buffer:
        with buffer.record(log) as recording:
            finish(start(collect, 0), start(collect, 15_000))
        assert (recording.rows, recording.missed) == (30_000, 0)
        values = np.array(played(log))
        assert values[values < 15_000].tolist() + values[values >= 15_000].tolist() == list(
            range(30_000)
        )
        assert values[-100:].tolist() == buffer[-100:]["x"].tolist()
    assert [batch.size for batch in read_log(log, 13_000, device="cpu")] == [13_000, 13_000, 4000]
    with ReplayBuffer.load(log) as loaded:
        assert loaded[:]["x"].tolist() == values.tolist()


def test_a_limit_ends_the_log(log):
    with numbers(100) as buffer, buffer.record(log, limit=30) as recording:
        buffer.extend(range(50))
        eventually(lambda: recording.rows == 30)
        buffer.extend(range(500))
    assert played(log) == list(range(30))


def test_being_overtaken_raises_with_the_number_missed(log):
    with (
        numbers(10) as buffer,
        pytest.raises(OverrunError, match="missed") as caught,
        buffer.record(log),
    ):
        buffer.extend(range(1000))
    assert len(played(log)) + caught.value.missed == 1000 and played(log)[-10:] == list(
        range(990, 1000)
    )


def test_ids_that_a_view_made_writers_skip_are_not_missed(log):
    with numbers(16, 16) as buffer, buffer.view(4), buffer.record(log):
        buffer.extend(range(11))
    assert played(log) == list(range(11))


def test_a_killed_recorder_leaves_what_it_had_flushed(log, start):
    def record_and_die():
        with buffer.record(log) as recording:
            for x in range(3):
                buffer.add(x)
                eventually(lambda x=x: recording.rows == x + 1)
            die()

    with numbers(10) as buffer:
        dead(start(record_and_die))
        with pytest.raises(FileExistsError), buffer.record(log):
            pass
    whole, frame = log.read_bytes(), 16 + 8 + 8
    for cut in range(2 * frame):
        log.write_bytes(whole[: len(whole) - cut])
        assert played(log) == [0, 1, 2][: 3 - -(-cut // frame)]
    log.write_bytes(whole[:8] + b"\x63" + whole[9:])
    with pytest.raises(FormatError, match="newer"):
        played(log)


def test_a_log_of_episodes_plays_back_steps_even_from_mid_episode(log):
    with TrajectoryBuffer.create(Field((2,)), Field(), 50, frame_stack=2) as buffer:
        one, other = buffer.writer(), buffer.writer()
        one.reset([0, 1])
        one.step(-1, [1, 2], 0, False, False)
        with buffer.record(log):
            other.reset([10, 11])
            ids = [
                one.step(1, [2, 3], 1, False, False),
                other.step(2, [11, 12], 1, True, False),
                one.step(3, [3, 4], 1, False, True),
            ]
        (batch,) = read_log(log, 9)
        assert batch.ids.tolist() == ids and batch["truncated"].tolist() == [False, False, True]
        with TrajectoryBuffer.load(log) as loaded:
            assert_same(loaded.get(ids, n_step=2), buffer.get(ids, n_step=2))
            assert len(loaded) == 3
            loaded.check()
        for key in ("obs", "action", "next_obs"):
            assert_same(batch[key], buffer.get(ids)[key])


def test_every_row_of_a_writer_that_keeps_lapping_it_is_logged_or_counted(log, start):
    with numbers(4000) as buffer, pytest.raises(OverrunError) as caught, buffer.record(log):
        finish(start(lambda: [buffer.extend(np.arange(100_000)) for _ in range(100)]))
    assert sum(batch.size for batch in read_log(log, 10**6)) + caught.value.missed == 10**7


def test_update_is_refused_in_every_process_for_as_long_as_a_log_is_written(start, tmp_path):
    def is_refused():
        with pytest.raises(ValueError, match="while a log is recorded"):
            buffer.update([0], x=[9])

    with numbers(9, 1) as buffer:
        with buffer.record(tmp_path / "a.log"):
            with buffer.record(tmp_path / "b.log"):
                pass
            is_refused()
            finish(start(is_refused))
        dead(start(lambda: (buffer.record(tmp_path / "c.log").__enter__(), die())))
        assert buffer[0]["x"] == 0 and buffer.update([0], x=[9]) == 1
