"""However the owner ends, its workers end too, and so does whatever they started."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jobs
import pytest
from support import (
    PATIENCE,
    die,
    each_start_method,
    eventually,
    numbers,
    path_of,
    processes_with,
    slow,
)

from shmreplay import Collectors

pytestmark = pytest.mark.usefixtures("company")

OWNER = """
import json, sys, time
import jobs
from shmreplay import Collectors, Field, ReplayBuffer

name, folder, method, count, ending = sys.argv[1:]
if __name__ != "__main__" and ending == "during imports":
    print("importing", flush=True)
    time.sleep(100)
if __name__ == "__main__":
    buffer = ReplayBuffer.create({"x": Field((), "int64")}, 99, name=name)
    collectors = Collectors(
        jobs.tidy_or_stubborn, int(count), args=(buffer, folder), start_method=method
    )
    try:
        reports = []
        while len(reports) < int(count):
            reports += collectors.reports()
            time.sleep(0.01)
        print(json.dumps([pid for report in reports for pid in report["pids"]]), flush=True)
        if ending != "forgets":
            with collectors:
                collectors.join()
    except KeyboardInterrupt:
        print("interrupted, with restarts:", collectors.restarted)
"""


@pytest.fixture
def owner(tmp_path, name):
    """Starts an owner as a terminal would. Its output ends only once all its processes have."""
    started = []

    def start(method, count, ending="waits"):
        (script := tmp_path / "owner.py").write_text(OWNER)
        arguments = [script, name, tmp_path, method, str(count), ending]
        path = os.pathsep.join([str(Path(jobs.__file__).parent), *sys.path])
        mark = f"TEST_JOB={name}"
        process = subprocess.Popen(
            ["env", "--default-signal", f"PYTHONPATH={path}", mark, sys.executable, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        process.mark = mark
        started.append(process)
        return process

    yield start
    for process in started:
        for pid in processes_with(process.mark):
            os.kill(pid, signal.SIGKILL)
        process.communicate(timeout=PATIENCE)


def assert_tidied(folder):
    assert [(folder / index).read_text() for index in "01"] == ["child alive: True"] * 2


def pids_of(collectors, count):
    reports = []
    eventually(lambda: reports.extend(collectors.reports()) or len(reports) == count)
    return [pid for report in reports for pid in report["pids"]]


@each_start_method
def test_leaving_the_block_runs_finally_blocks_and_keeps_the_buffer(method, tmp_path, caplog):
    for _ in range(2):  # the first may start multiprocessing's helpers, which stay
        descriptors = len(os.listdir("/proc/self/fd"))
        with numbers(99) as buffer:
            with Collectors(jobs.tidy, 2, args=(buffer, tmp_path), start_method=method) as running:
                pids = pids_of(running, 2)
                os.kill(running.pids[0], signal.SIGSTOP)
            assert_tidied(tmp_path)
            assert buffer.get([buffer.add(7)])["x"] == [7] and running.pids == []
            buffer.check()
        eventually(lambda pids=pids: not any(map(jobs.is_running, pids)))
    assert len(os.listdir("/proc/self/fd")) <= descriptors and not caplog.messages


@each_start_method
def test_a_worker_that_ignores_sigterm_is_killed_after_the_timeout(method):
    with (
        numbers(9) as buffer,
        Collectors(jobs.stubborn, 1, args=(buffer,), start_method=method) as collectors,
    ):
        (pid,), start = pids_of(collectors, 1), time.monotonic()
        collectors.stop(timeout=0.3)
        assert 0.3 <= time.monotonic() - start < 4 and not jobs.is_running(pid)


@pytest.mark.parametrize("ending", ["stops it", "is killed"])
def test_a_worker_that_sleeps_through_sigterm_still_unwinds(ending, start, tmp_path):
    """Another thread takes the signal, which leaves it as one that came just before the sleep."""

    def doze(worker):
        threading.Thread(target=time.sleep, args=(100,), daemon=True).start()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            worker.report(pids=[])
            time.sleep(100)
        finally:
            (tmp_path / "tidied").touch()

    def own():
        with Collectors(doze, 1, start_method="fork") as collectors:
            pids_of(collectors, 1)
            time.sleep(0.1)
            if ending == "is killed":
                die()

    start(own)
    eventually((tmp_path / "tidied").exists)


def test_a_buffer_that_a_killed_worker_made_is_removed():
    def make_one(worker):
        jobs.stubborn(worker, mine := numbers(9))
        mine.close()

    with Collectors(make_one, 1, start_method="fork") as collectors:
        before = set(os.listdir("/dev/shm"))
        pids_of(collectors, 1)
        collectors.stop(0)
    assert set(os.listdir("/dev/shm")) <= before


@each_start_method
def test_stopping_at_once_is_quiet(method, caplog, capfd):
    with numbers(9) as buffer, Collectors(jobs.count_up, 3, args=(buffer,), start_method=method):
        pass
    assert not caplog.messages and not capfd.readouterr().err


def test_an_error_in_a_finally_block_is_logged(caplog):
    def untidy(worker):
        try:
            worker.report(pids=[])
            time.sleep(100)
        finally:
            raise OSError("the simulator would not close")

    with Collectors(untidy, 1, start_method="fork") as collectors:
        pids_of(collectors, 1)
    assert "would not close" in caplog.text and collectors.restarted == 0


@each_start_method
def test_ctrl_c_to_the_process_group_gives_one_clean_exit(method, owner, tmp_path, name):
    process = owner(method, 2)
    process.stdout.readline()
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=PATIENCE) == ("interrupted, with restarts: 0\n", "")
    assert process.returncode == 0 and not path_of(name).exists()
    assert_tidied(tmp_path)
    eventually(lambda: not processes_with(process.mark))


@pytest.mark.parametrize("method", ["forkserver", slow("spawn")])
def test_ctrl_c_while_workers_import_the_script_gives_one_clean_exit(method, owner):
    process = owner(method, 1, "during imports")
    assert process.stdout.readline() == "importing\n"
    time.sleep(0.2)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=PATIENCE) == ("interrupted, with restarts: 0\n", "")


def test_a_second_ctrl_c_kills_stragglers_at_once(owner, tmp_path, name):
    process = owner("fork", 3)
    process.stdout.readline()
    time.sleep(0.1)
    os.killpg(process.pid, signal.SIGINT)
    eventually((tmp_path / "0").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=4)[1] == "" and not path_of(name).exists()


def test_an_owner_that_forgets_them_still_exits(owner, tmp_path, name):
    process = owner("forkserver", 2, "forgets")
    assert process.communicate(timeout=PATIENCE)[1] == "" and not path_of(name).exists()
    assert_tidied(tmp_path)


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow, id="one stubborn")])
@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_a_killed_owner_leaves_its_rows_and_no_process(method, count, owner, tmp_path, name):
    process = owner(method, count)
    pids = json.loads(process.stdout.readline())
    os.killpg(process.pid, signal.SIGKILL)
    assert process.communicate(timeout=PATIENCE)[1] == ""
    eventually(lambda: not processes_with(process.mark) and not any(map(jobs.is_running, pids)))
    assert_tidied(tmp_path)
    with numbers(99, name=name, exist_ok=True) as restarted:
        assert len(restarted) >= 2


@pytest.mark.slow
def test_360_workers_start_and_stop_under_the_usual_limit_on_files():
    code = """
import resource, jobs, shmreplay
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
buffer = shmreplay.ReplayBuffer.create({"x": shmreplay.Field()}, 360)
def add_one(worker, buffer):
    buffer.add(worker.index)
    jobs.time.sleep(1000)
with shmreplay.Collectors(add_one, 360, args=(buffer,)) as collectors:
    buffer.wait_for(360, timeout=160)
    pids = collectors.pids
assert sorted(buffer[:]["x"]) == list(range(360)) and not any(map(jobs.is_running, pids))
"""
    command = [sys.executable, "-c", code]
    subprocess.run(command, cwd=Path(jobs.__file__).parent, check=True, timeout=170)
