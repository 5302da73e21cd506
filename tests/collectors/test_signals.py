"""Supervision survives whatever its owner survives."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import jobs
import pytest
from support import PATIENCE, eventually, numbers, processes_with, signal_all, slow

from shmreplay import Collectors

OWNER = """
import signal, sys, time
from shmreplay import Collectors, Field, ReplayBuffer

def collect(worker, buffer):
    while True:
        buffer.add(worker.index)
        time.sleep(0.001)

for number in signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    signal.signal(number, lambda *_: None)
buffer = ReplayBuffer.create({"x": Field()}, 10**6)
with Collectors(collect, 2, args=(buffer,), start_method=sys.argv[1]) as collectors:
    for line in sys.stdin:
        time.sleep(float(line))
        buffer.clear()
        while len(set(buffer[:]["x"])) < 2:
            time.sleep(0.01)
        print(buffer.name, collectors.restarted, *collectors.pids, flush=True)
"""


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.mark.parametrize("method", ["forkserver", slow("fork")])
def test_signals_to_the_whole_job_change_nothing(method, name):
    mark = f"TEST_JOB={name}"
    command = ["env", mark, sys.executable, "-c", OWNER, method]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as owner:

        def state(after):
            print(after, file=owner.stdin, flush=True)
            return owner.stdout.readline()

        try:
            before = state(0)
            for signal_name in "USR1", "TERM", "HUP", "INT", "QUIT", "STOP", "CONT":
                signal_all(processes_with(mark), signal.Signals[f"SIG{signal_name}"])
            assert state(1.5) == before
            owner.kill()
            eventually(lambda: not processes_with(mark))
            assert not Path(f"/dev/shm/shmreplay.{before.split()[0]}").exists()
        finally:
            signal_all(processes_with(mark), signal.SIGKILL)


@pytest.mark.parametrize("method", ["forkserver", "fork"])
def test_workers_are_replaced_if_their_parent_is_killed(method):
    with (
        numbers(99) as buffer,
        Collectors(jobs.count_up, 2, args=(buffer,), start_method=method) as collectors,
    ):
        buffer.wait_for(1, PATIENCE)
        os.kill(parent_of((first := collectors.pids)[0]), signal.SIGKILL)
        eventually(lambda: collectors.restarted == 2)
        assert not any(map(jobs.is_running, first))
        buffer.clear()
        buffer.wait_for(9, PATIENCE)


def test_stop_keeps_to_its_timeout_while_their_parent_is_stopped():
    with numbers(9) as buffer, Collectors(jobs.stubborn, 1, args=(buffer,)) as collectors:
        eventually(collectors.reports)
        (pid,), began = collectors.pids, time.monotonic()
        os.kill(parent_of(pid), signal.SIGSTOP)
        collectors.stop(timeout=0.2)
        assert time.monotonic() - began < 4 and not jobs.is_running(pid)


def test_stop_does_not_wait_for_imports(tmp_path, monkeypatch):
    slowly = "import os, time\nif os.path.exists(__file__ + '.slow'): time.sleep(100)"
    (tmp_path / "sitecustomize.py").write_text(slowly)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with numbers(9) as buffer, Collectors(jobs.count_up, 1, args=(buffer,)) as collectors:
        (tmp_path / "sitecustomize.py.slow").touch()
        os.kill(parent_of(pid := collectors.pids[0]), signal.SIGKILL)
        eventually(lambda: not jobs.is_running(pid))
        time.sleep(0.2)
        began = time.monotonic()
        collectors.stop(timeout=30)
        assert time.monotonic() - began < 4


def test_a_workers_child_cannot_touch_the_owners_terminal():
    code = """
import fcntl, subprocess, termios, shmreplay
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
def touch(worker):
    subprocess.run("stty -echo; stty -echo </dev/tty; cat", shell=True, capture_output=True)
with shmreplay.Collectors(touch, 1, restarts=0) as collectors:
    collectors.join(30)
assert termios.tcgetattr(0)[3] & termios.ECHO
"""
    ours, terminal = pty.openpty()
    try:
        command = [sys.executable, "-c", code]
        subprocess.run(
            command, stdin=terminal, start_new_session=True, check=True, timeout=PATIENCE
        )
    finally:
        os.close(ours)
        os.close(terminal)
