import os
import signal
import time

import pytest
from support import PATIENCE, blocked, eventually, finish, numbers

from shmreplay import ClosedError, RateLimiter


def test_wait_for_ends_when_another_process_has_added_enough(start):
    with numbers(8, 1) as buffer:
        with pytest.raises(TimeoutError, match="3 rows"):
            buffer.wait_for(3, timeout=0.01)
        with pytest.raises(ValueError, match="size"):
            buffer.wait_for(9)
        waiting = blocked(buffer.wait_for, 3)
        finish(start(buffer.extend, [1, 2]))
        waiting.result(PATIENCE)


def test_a_wait_sleeps_rather_than_spins():
    with numbers(8) as buffer:
        before = time.thread_time()
        with pytest.raises(TimeoutError):
            buffer.wait_for(1, timeout=0.5)
        assert time.thread_time() - before < 0.1


@pytest.mark.parametrize("call", ["wait_for", "sample", "add"])
def test_a_wait_answers_ctrl_c(call, start):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            while True:
                getattr(buffer, call)(7 if call == "wait_for" else 1)

    with numbers(8, limiter=RateLimiter(1, 2, 2)) as buffer:
        child = start(interrupted)
        eventually(lambda: buffer.stats()["processes"] == 2)
        time.sleep(0.1)
        os.kill(child.pid, signal.SIGINT)
        finish(child)


def test_shutdown_ends_waits_and_writes_everywhere_but_not_reads(start):
    with numbers(8, 4, alpha=1) as buffer:
        waiting = blocked(buffer.wait_for, 8)
        finish(start(buffer.shutdown))
        assert isinstance(waiting.exception(PATIENCE), ClosedError)
        for write in (
            lambda: buffer.add(1),
            lambda: buffer.extend([1]),
            lambda: buffer.update([0], x=[1]),
            lambda: buffer.update_priorities([0], [1]),
            buffer.clear,
        ):
            with pytest.raises(ClosedError, match="shut down"):
                write()
        assert buffer.sample(2).size == buffer[:2].size == 2


def test_close_ends_this_handles_waits():
    buffer = numbers(8)
    waiting = blocked(buffer.wait_for, 1)
    buffer.close()
    assert isinstance(waiting.exception(PATIENCE), ClosedError)
