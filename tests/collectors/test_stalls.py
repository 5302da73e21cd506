"""Workers that hang or stay stopped, and what a waiting learner is told."""

import os
import signal
import time

import jobs
import pytest
from support import PATIENCE, eventually, numbers

from shmreplay import (
    CollectorError,
    Collectors,
    Field,
    RolloutBuffer,
)

pytestmark = pytest.mark.usefixtures("company")


def test_a_worker_that_stays_stopped_is_replaced(monkeypatch, caplog):
    monkeypatch.setattr("shmreplay._collectors.local_crew.STOPPED_FOR", 0.7)
    with numbers(99) as buffer, Collectors(jobs.count_up, 2, args=(buffer,)) as collectors:
        buffer.wait_for(1, PATIENCE)
        for_good, briefly = collectors.pids
        for pid, number in (briefly, "STOP"), (for_good, "STOP"), (briefly, "CONT"):
            os.kill(pid, signal.Signals[f"SIG{number}"])
            time.sleep(0.06)
        eventually(lambda: collectors.restarted)
        assert collectors.pids[1] == briefly and not jobs.is_running(for_good)
    (message,) = caplog.messages
    assert "collector 0" in message and "stayed stopped" in message


def test_a_stalled_worker_is_replaced_and_its_stack_is_logged(monkeypatch):
    monkeypatch.setattr("shmreplay._collectors.nursery.GRACE", 0.1)
    with (
        numbers(9) as buffer,
        pytest.raises(CollectorError, match=r"(?s)2 times.*for 0\.2 s.*line \d+ in stubborn"),
        Collectors(jobs.stubborn, 1, args=(buffer,), restarts=1, stall_seconds=0.2) as collectors,
    ):
        collectors.join(PATIENCE)


def test_calling_or_waiting_in_the_library_is_no_stall():
    def work(worker, buffer, gate):
        calls = [lambda: buffer.add(1), lambda: worker.report(), lambda: gate.wait_for(1)]
        while True:
            calls[worker.index]()
            time.sleep(0.01)

    with (
        numbers(9) as buffer,
        numbers(9) as gate,
        Collectors(work, 3, args=(buffer, gate), stall_seconds=0.7) as collectors,
    ):
        time.sleep(2)
        assert collectors.restarted == 0


def test_a_timeout_names_the_lanes_and_shows_their_worker():
    def fill(worker, rollout):
        writer = rollout.writer(worker.index, "Disabled")
        worker.report()
        if worker.index:
            jobs.stubborn(worker, None)
        writer.finish(0)
        writer.wait_reset()

    with (
        RolloutBuffer.create(Field(), Field(), 3, 1) as rollout,
        Collectors(fill, 2, args=(rollout,), start_method="fork") as collectors,
    ):
        seen = []
        eventually(lambda: seen.extend(collectors.reports()) or len(seen) == 3)
        with pytest.raises(TimeoutError) as caught:
            rollout.wait_full(1)
        hung, message = collectors.pids[1], str(caught.value)
        collectors.stop(0)
    assert f"[1], which pid {hung} writes; [2], unclaimed" in message
    assert f"collector 1 (pid {hung})" in message and "in stubborn" in message
    assert "collector 0" not in message
