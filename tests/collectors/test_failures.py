"""Restarts, and failures that reach the learner."""

import os
import signal
import subprocess
import sys
import time

import jobs
import pytest
from support import NUMBER, PATIENCE, blocked, each_start_method, eventually, numbers, slow

from shmreplay import (
    CollectorError,
    Collectors,
    Field,
    Mixture,
    RateLimiter,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    WriterDiedError,
)

pytestmark = pytest.mark.usefixtures("company")


def make_rollout(lanes):
    return RolloutBuffer.create(Field((), "int64"), Field(), lanes, 4)


@each_start_method
def test_a_restart_follows_a_kill_a_segfault_and_an_exception(method, caplog):
    with (
        numbers(8) as seeds,
        Collectors(jobs.fail_in_turn, 1, args=(seeds,), start_method=method) as collectors,
    ):
        collectors.join(PATIENCE)
        assert collectors.restarted == 3 and collectors.pids == []
        assert collectors.reports() == [{"worker": 0, "life": life} for life in range(4)]
        assert len(set(seeds[:]["x"])) == 4
    killed, crashed, raised = caplog.messages
    assert "SIGKILL" in killed and "SIGSEGV" in crashed
    assert "in fail_in_turn" in raised and "ZeroDivisionError: the third life" in raised


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, slow(signal.SIGTERM), slow(signal.SIGRTMIN + 3)]
)
def test_only_the_worker_that_was_killed_is_replaced(number, caplog):
    with numbers(99) as buffer, Collectors(jobs.count_up, 2, args=(buffer,)) as collectors:
        seen = []
        eventually(lambda: seen.extend(collectors.reports()) or len(seen) == 2)
        first, second = collectors.pids
        os.kill(first, number)
        eventually(lambda: seen.extend(collectors.reports()) or len(seen) == 3)
        assert seen[2]["worker"] == 0 and collectors.pids == [seen[2]["pid"], second]
        assert collectors.restarted == 1 and len({report["seed"] for report in seen}) == 3
    (message,) = caplog.messages
    assert "killed by" in message and getattr(number, "name", str(number)) in message


WAITS = {
    "sample": (lambda: numbers(9, limiter=RateLimiter(1, 1, 9)), lambda b: b.sample(1)),
    "wait_for": (lambda: numbers(9), lambda b: b.wait_for(1)),
    "take": (lambda: SharedQueue.create(NUMBER, 9), lambda q: q.take(1)),
    "wait_full": (lambda: make_rollout(1), lambda r: r.wait_full()),
    "reader": (lambda: numbers(9), lambda b: b.reader().take(1)),
    "loader": (lambda: numbers(9, limiter=RateLimiter(1, 1, 9)), lambda b: next(b.loader(1))),
    "attach": (lambda: numbers(9), lambda b: ReplayBuffer.attach(b.name + "-", timeout=None)),
}


@pytest.mark.timeout(PATIENCE)
@pytest.mark.parametrize(
    ("wait", "method"),
    [(wait, "fork") for wait in WAITS]
    + [
        pytest.param(wait, method, marks=[pytest.mark.slow] * (wait != "sample"))
        for wait in list(WAITS)[:4]
        for method in ("forkserver", "spawn")
    ],
)
def test_a_worker_that_always_fails_reaches_a_waiting_learner(wait, method):
    create, call = WAITS[wait]
    job, start = jobs.break_with_lanes if wait == "wait_full" else jobs.break_a_leg, time.time()
    with create() as shared:
        with (
            pytest.raises(CollectorError, match="failed 4 times") as caught,
            Collectors(job, 1, args=(shared,), start_method=method),
        ):
            call(shared)
            pytest.fail("the wait ended")
        assert "in break_a_leg" in str(caught.value) and "environment broke" in str(caught.value)
        assert caught.value.worker == 0 and time.time() - start < 20


def test_a_failure_is_raised_by_check_join_and_the_blocks_end_and_then_no_more():
    def second_fails(worker):
        assert worker.index == 0, "the second"
        time.sleep(100)

    with numbers(9, 1) as buffer:
        with (
            pytest.raises(CollectorError, match="collector 1 raised"),
            Collectors(second_fails, 2, restarts=0, start_method="fork") as collectors,
        ):
            for call in (collectors.join, collectors.check):
                with pytest.raises(CollectorError, match="the second"):
                    call()
            buffer.wait_for(1)  # which need not wait
            assert buffer[0]["x"] == 0
            assert len(collectors.pids) == 1 and collectors.restarted == 0
        with pytest.raises(TimeoutError):
            buffer.wait_for(2, timeout=0.01)


DRAWS = {
    "sample": lambda b: b.sample(1),
    "draw": lambda b: b.draw(1),
    "view": lambda b: b.view(1).__enter__(),
    "loader": lambda b: next(b.loader(1)),
    "mixture": lambda b: Mixture([(b, 1)]).sample(1),
    "a reader that polls": lambda b: b.reader().take(1, partial=True),
    "a queue that is polled": lambda b: SharedQueue.create(NUMBER, 1).take(1, partial=True),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_learner_that_never_waits_learns_of_a_failed_collector(draw):
    with numbers(9, 9) as buffer:
        collectors = Collectors(jobs.break_a_leg, 1, restarts=0, start_method="fork")
        eventually(lambda: not collectors.pids)
        with pytest.raises(CollectorError, match="environment broke"):
            draw(buffer)
        collectors.stop()
        assert buffer.sample(1).size == 1


def test_a_closed_handle_is_a_failure_where_a_shutdown_is_not():
    def use_after_closing(worker, buffer):
        buffer.close()
        buffer.add(1)

    with (
        numbers(9) as buffer,
        pytest.raises(CollectorError, match="ClosedError"),
        Collectors(use_after_closing, 1, args=(buffer,), restarts=0) as collectors,
    ):
        collectors.join(PATIENCE)


def test_the_blocks_own_exception_is_not_replaced():
    with pytest.raises(KeyError), Collectors(jobs.break_a_leg, 1, restarts=0) as collectors:
        eventually(lambda: not collectors.pids)
        raise KeyError


def test_health_resets_the_count(monkeypatch):
    def fail_late_then_early(worker, lives):
        time.sleep(0.6 if lives.add(0) < 2 else 0)
        raise RuntimeError

    monkeypatch.setattr("shmreplay._collectors.supervisor.HEALTHY_AFTER", 0.5)
    with numbers(9) as lives:
        options = {"args": (lives,), "restarts": 1, "start_method": "fork"}
        with (
            pytest.raises(CollectorError, match="2 times in a row"),
            Collectors(fail_late_then_early, 1, **options) as collectors,
        ):
            collectors.join(PATIENCE)
        assert len(lives) == 3


@pytest.mark.parametrize(
    ("function", "failure"),
    [
        (lambda worker: sys.exit(), None),
        (lambda worker: os._exit(0), None),
        (lambda worker: sys.exit("no licence"), "SystemExit: no licence"),
        (lambda worker: os._exit(3), "exited with status 3"),
        (lambda worker: worker.report(worker=1), "another name"),
        (lambda worker: worker.report(x=(n for n in [])), "cannot pickle 'generator'"),
    ],
)
def test_each_way_that_a_worker_ends_counts_as_a_return_or_a_failure(function, failure):
    collectors = Collectors(function, 1, restarts=0, start_method="fork")
    if failure is None:
        collectors.join(PATIENCE)
        assert collectors.pids == []
    else:
        with pytest.raises(CollectorError, match=failure), collectors:
            collectors.join(PATIENCE)


def test_a_shutdown_makes_workers_done(caplog):
    with numbers(99) as buffer, Collectors(jobs.count_up, 2, args=(buffer,)) as collectors:
        with pytest.raises(TimeoutError):
            collectors.join(0.01)
        buffer.shutdown()
        collectors.join(PATIENCE)
    assert collectors.restarted == 0 and not caplog.messages


@each_start_method
def test_a_death_is_noticed_though_its_forked_child_lives_and_that_child_ends(method):
    def orphan_a_child(worker):
        if not (child := os.fork()):
            time.sleep(100)
            os._exit(0)
        worker.report(child=child)
        os.kill(os.getpid(), signal.SIGKILL)

    with (
        pytest.raises(CollectorError, match="SIGKILL"),
        Collectors(orphan_a_child, 1, restarts=0, start_method=method) as collectors,
    ):
        collectors.join(PATIENCE)
    (report,) = collectors.reports()
    eventually(lambda: not jobs.is_running(report["child"]))


def test_a_failed_worker_that_cannot_exit_is_killed(monkeypatch):
    def fail_with_a_thread(worker):
        import threading

        threading.Thread(target=time.sleep, args=(100,), daemon=False).start()
        raise RuntimeError("but a thread goes on")

    monkeypatch.setattr("shmreplay._collectors.nursery.GRACE", 0.2)
    with (
        pytest.raises(CollectorError, match="a thread goes on"),
        Collectors(fail_with_a_thread, 1, restarts=0, start_method="fork") as collectors,
    ):
        collectors.join(PATIENCE)


@each_start_method
def test_a_restarted_rollout_collector_takes_over_its_lanes(method):
    with (
        make_rollout(2) as rollout,
        numbers(1) as gate,
        Collectors(jobs.fill_a_lane, 2, args=(rollout, gate), start_method=method) as collectors,
    ):
        eventually(collectors.reports)
        full = blocked(rollout.wait_full)
        os.kill(killed := collectors.pids[1], signal.SIGKILL)
        eventually(collectors.reports)
        gate.add(0)
        full.result(PATIENCE)
        for _ in range(2):
            assert (rollout.arrays()["obs"] == collectors.pids).all()
            rollout.reset()
            rollout.wait_full(PATIENCE)
        assert killed not in collectors.pids


@pytest.mark.parametrize("whose", ["a worker that returned", "a stranger", "a longer text"])
def test_lanes_that_nobody_will_take_over_are_still_reported(whose):
    def leave(worker, rollout):
        rollout.writer(0, "Disabled").close()

    with make_rollout(1) as rollout:
        if whose != "a worker that returned":
            leave(None, rollout)
            args = [f"logs/{rollout.name}_run"] * (whose == "a longer text")
            collectors = Collectors(lambda *_: time.sleep(100), 1, args=args, start_method="fork")
        else:
            collectors = Collectors(leave, 1, args=(rollout,), start_method="fork")
        with collectors, pytest.raises(WriterDiedError):
            rollout.wait_full(PATIENCE)


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text("""
import shmreplay
buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field()}, 9)
with shmreplay.Collectors(print, 1, args=(bytes(10**7),), restarts=0):
    buffer.wait_for(1)
""")
    command = [sys.executable, script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    last = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and "CollectorError" in result.stderr
    assert '== "__main__"' in last
