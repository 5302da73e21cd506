"""What may be run, what a worker starts with, and what it reports."""

import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time

import jobs
import numpy as np
import pytest
from support import (
    PATIENCE,
    START_METHODS,
    each_start_method,
    eventually,
    finish,
    numbers,
    path_of,
    python,
    slow,
)

from shmreplay import ClosedError, CollectorError, Collectors, ReplayBuffer

pytestmark = pytest.mark.usefixtures("company")


def reports_of(function, count=1, **options):
    with Collectors(function, count, restarts=0, **options) as collectors:
        collectors.join(PATIENCE)
    return sorted(collectors.reports(), key=lambda report: report["worker"])


def generator(worker):
    yield


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"function": "collect"}, TypeError, "function: expected a function"),
        ({"function": generator}, TypeError, "function: .* generator"),
        ({"function": lambda: 0}, TypeError, "args: .* a worker and 0 more"),
        ({"function": lambda worker: LOCK}, TypeError, "function: .* pickle '_thread.lock'"),
        ({"args": np.ones(2)}, TypeError, r"args: expected a tuple.*args=\(value,\)"),
        ({"args": (1, {"a": LOCK})}, TypeError, r"args\[1\]: .* cannot be pickled"),
        ({"count": 0}, ValueError, "count: expected 1 to 1,024"),
        ({"count": "2"}, TypeError, "count"),
        ({"restarts": -1}, ValueError, "restarts"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"seed": ()}, ValueError, "seed: expected 1 to 64"),
        ({"seed": (1, -1)}, ValueError, "seed"),
        ({"stall_seconds": 0}, ValueError, "stall_seconds"),
        ({"threads": 0}, ValueError, "threads"),
        ({"start_method": "thread"}, ValueError, "start_method: expected 'forkserver'"),
    ],
)
def test_a_wrong_argument_is_named_before_any_process_starts(
    arguments, error, message, monkeypatch
):
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("it began"))
    with pytest.raises(error, match=message):
        Collectors(**{"function": lambda worker, *args: 0, "count": 1, **arguments})


def test_a_closed_buffer_and_a_lock_of_another_start_method_are_refused():
    children = set(multiprocessing.active_children())
    with numbers(9) as buffer:
        pass
    with pytest.raises(TypeError, match=r"args\[0\]: .*closed"):
        Collectors(jobs.count_up, 1, args=(buffer,))
    with pytest.raises(RuntimeError) as caught:
        Collectors(jobs.count_up, 1, args=(multiprocessing.get_context("fork").Lock(),))
    assert "get_context('forkserver')" in caught.value.__notes__[-1]
    assert set(multiprocessing.active_children()) == children


def test_seeds_differ_and_repeat_and_seed_numpy():
    first, again, other = (
        reports_of(jobs.draw, 3, seed=seed, start_method="fork") for seed in (1, 1, None)
    )
    other += reports_of(jobs.draw, 3, seed=(1, 500), start_method="fork")  # as after a resume
    assert first == again and [(r["worker"], r["count"]) for r in first] == [(0, 3), (1, 3), (2, 3)]
    for key in ("seed", "drawn"):
        assert len({report[key] for report in first + other}) == 9


@each_start_method
def test_closures_large_arguments_and_multiprocessings_objects_arrive(method, monkeypatch):
    context, large = multiprocessing.get_context(method), np.arange(10**6)
    value, event, (ours, theirs) = context.RawValue("d"), context.Event(), context.Pipe()
    monkeypatch.setenv("SET_AFTER_THE_FORK_SERVER_BEGAN", method)

    def use_all(worker, shared):
        value.value = large.sum()
        shared["event"].set()
        theirs.send(os.environ["SET_AFTER_THE_FORK_SERVER_BEGAN"])

    reports_of(use_all, args=({"event": event},), start_method=method)
    assert value.value == large.sum() and event.is_set() and ours.poll() and ours.recv() == method


@pytest.mark.parametrize("method", [slow("forkserver"), "fork"])
def test_a_model_in_shared_memory_stays_shared_through_a_restart(method):
    torch = pytest.importorskip("torch")

    def read_bias(worker, model, private, lives):
        if not lives.add(0):
            os.kill(os.getpid(), signal.SIGKILL)
        lives.wait_for(3)
        worker.report(bias=model.bias.item(), private=private.item())

    model, private = torch.nn.Linear(1, 1).share_memory(), torch.zeros(1)
    with (
        numbers(9) as lives,
        Collectors(read_bias, 1, args=(model, private, lives), start_method=method) as collectors,
    ):
        lives.wait_for(2, PATIENCE)
        model.bias.data.fill_(7), private.fill_(7), lives.add(0)
        collectors.join(PATIENCE)
    assert collectors.reports() == [{"worker": 0, "bias": 7, "private": 0}]


def test_generators_that_are_copied_give_each_worker_its_own_repeatable_numbers():
    torch = pytest.importorskip("torch", "2.5", "an older one's generators cannot be pickled")

    def draw(worker, rng, legacy, plain, of_torch):
        drawn = [rng.random(), rng.spawn(1)[0].random(), legacy.rand(), plain.random()]
        worker.report(drawn=[*drawn, torch.rand(1, generator=of_torch).item()])

    def run():
        seeded = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        args = (*seeded, torch.Generator().manual_seed(0))
        return [report["drawn"] for report in reports_of(draw, 3, args=args, start_method="fork")]

    assert len(np.unique(first := run())) == 15 and run() == first


@pytest.mark.parametrize("method", ["forkserver", "fork"])
@pytest.mark.parametrize("by_name", [False, True])
def test_workers_reach_a_buffer_that_has_lost_its_name(by_name, method, name):
    def add(worker, buffer):
        (ReplayBuffer.attach(buffer) if by_name else buffer).add(7)

    with numbers(9, name=name) as buffer:
        path_of(name).unlink()
        reports_of(add, args=(name if by_name else buffer,), start_method=method)
        assert buffer[:]["x"].tolist() == [7]


def test_a_buffer_that_only_the_arguments_hold_stays_open():
    report = reports_of(lambda worker, buffer: worker.report(n=len(buffer)), args=(numbers(9, 3),))
    assert report == [{"worker": 0, "n": 3}]


@pytest.mark.parametrize("method", [slow("forkserver"), "fork"])
def test_threads_are_capped_without_importing_torch(method):
    pytest.importorskip("torch")
    code = """
        import sys, shmreplay
        def count(worker):
            import threadpoolctl
            had_torch = "torch" in sys.modules
            pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
            import torch
            worker.report(had_torch=had_torch, counts=pools | {torch.get_num_threads()})
        if sys.argv[1] == "fork":
            import torch
            torch.ones(1000, 1000).square().sum()
        with shmreplay.Collectors(count, 1, start_method=sys.argv[1]) as collectors:
            collectors.join(60)
        print(*collectors.reports()[0].values())
    """
    output = python(code, method, env={**os.environ, "OMP_NUM_THREADS": "2"}).stdout
    assert output == f"0 {method == 'fork'} {{1}}\n"


@each_start_method
def test_a_worker_may_run_asynchronous_environments(method):
    def play(worker):
        import gymnasium as gym

        envs = gym.vector.AsyncVectorEnv(
            [lambda: gym.make("CartPole-v1", max_episode_steps=9 + worker.index)] * 2
        )
        try:
            envs.reset(seed=worker.seed)
            worker.report(reward=envs.step([0, 1])[1], pids=[p.pid for p in envs.processes])
            time.sleep(100)
        finally:
            envs.close()
            worker.report(statuses=[process.exitcode for process in envs.processes])

    with Collectors(play, 1, start_method=method) as collectors:
        reports = []
        eventually(lambda: collectors.check() or reports.extend(collectors.reports()) or reports)
    assert reports[0]["reward"].tolist() == [1, 1]
    assert collectors.reports() == [{"worker": 0, "statuses": [0, 0]}]


def test_reports_never_block_and_all_arrive_in_order(start):
    """The owner is stopped while they are made."""

    def flood(worker, marks, owner):
        os.kill(owner, signal.SIGSTOP)
        for number in range(20_000):
            worker.report(number=number, frame=bytes(10**7 if number == 5000 else 1))
        marks.add(1)

    def own(marks):
        reports = reports_of(flood, args=(marks, os.getpid()), start_method="fork")
        assert [report["number"] for report in reports] == list(range(20_000))
        assert len(reports[5000]["frame"]) == 10**7

    with numbers(9) as marks:
        owner = start(own, marks)
        marks.wait_for(1, PATIENCE)
        os.kill(owner.pid, signal.SIGCONT)
        finish(owner)


def test_a_reported_memmap_has_the_values_of_that_moment(tmp_path):
    def count(worker):
        counts = np.memmap(tmp_path / "counts", "int64", "w+", shape=1)
        worker.report(counts=counts)
        counts[0] = 1

    assert reports_of(count, start_method="fork")[0]["counts"].tolist() == [0]


def test_a_report_is_there_as_soon_as_what_followed_it():
    with numbers(9) as buffer, Collectors(jobs.count_up, 1, args=(buffer,)) as collectors:
        buffer.wait_for(1, PATIENCE)
        assert len(collectors.reports()) == 1 and collectors.reports() == []


def test_unread_reports_are_bounded_and_a_bad_one_costs_no_other(monkeypatch, caplog):
    class Unreadable:
        def __reduce__(self):
            return int, ("text",)

    def chatter(worker):
        for number in range(9):
            worker.report(number=Unreadable() if number == 7 else number)

    monkeypatch.setattr("shmreplay._collectors.reports.MAX_UNREAD", 3)
    assert [report["number"] for report in reports_of(chatter, start_method="fork")] == [6, 8]
    assert "6 old reports were dropped" in caplog.text and "cannot be unpickled" in caplog.text


def test_collectors_stay_with_their_owner(start):
    def in_a_fork():
        with pytest.raises(ClosedError):
            collectors.reports()
        with pytest.raises(TimeoutError), numbers(9) as buffer, collectors:
            buffer.wait_for(1, timeout=0)

    def first_fails(worker):
        time.sleep(100 * worker.index or "a wrong type")

    with (
        pytest.raises(CollectorError),
        Collectors(first_fails, 2, restarts=0, start_method="fork") as collectors,
    ):
        eventually(lambda: len(collectors.pids) == 1)
        finish(start(in_a_fork))
        assert jobs.is_running(collectors.pids[0])
        with pytest.raises(TypeError, match="stay in the process"):
            pickle.dumps(collectors)


CELLS = [
    """
import numpy as np, shmreplay
class Policy:
    def act(self, index):
        return SCALE * index
SCALE = 10
def collect(worker, buffer, policy):
    buffer.add(policy.act(worker.index))
    worker.report(policy=policy)
""",
    """
for method in ("forkserver", "spawn", "fork"):
    with shmreplay.ReplayBuffer.create({"x": shmreplay.Field()}, 9) as buffer:
        with shmreplay.Collectors(collect, 2, args=(buffer, Policy()), start_method=method) as c:
            c.join(60)
        assert sorted(buffer[:]["x"]) == [0, 10] and type(c.reports()[0]["policy"]) is Policy
        print(method)
""",
]


def test_a_script_may_come_through_a_pipe():
    result = subprocess.run(
        [sys.executable], input="".join(CELLS), capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.stdout.split() == START_METHODS, result.stderr


@pytest.mark.slow
def test_a_function_may_come_from_a_jupyter_kernel(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    for folder in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(folder, str(tmp_path))
    kernel, output = KernelManager(transport="ipc", ip=str(tmp_path / "k")), []  # no network
    kernel.start_kernel()
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        for cell in CELLS:
            reply = client.execute_interactive(cell, timeout=PATIENCE, output_hook=output.append)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
    printed = [m["content"]["text"] for m in output if m["content"].get("name") == "stdout"]
    assert "".join(printed).split() == START_METHODS
