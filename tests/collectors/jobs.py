"""What workers run. It imports little, so that they start quickly."""

import ctypes
import faulthandler
import itertools
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def count_up(worker, buffer):
    worker.report(pid=os.getpid(), seed=worker.seed)
    for number in itertools.count():
        buffer.add(number)
        time.sleep(0.001)


def fail_in_turn(worker, buffer):
    """Each life fails in another way, and the last one returns."""
    life = buffer.add(worker.seed)
    worker.report(life=life)
    if life == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    if life == 1:
        faulthandler.disable()  # pytest's, in a fork
        ctypes.string_at(0)
    if life == 2:
        raise ZeroDivisionError("the third life")


def break_a_leg(worker, *shared):
    raise RuntimeError("the environment broke")


def break_with_lanes(worker, rollout):
    with rollout.writer(worker.index, "Disabled"):
        time.sleep(0.1)
        break_a_leg(worker)


def fill_a_lane(worker, rollout, gate):
    """Steps carry the pid. Lane 1 pauses halfway until the gate has a row."""
    writer = rollout.writer(worker.index, "Disabled")
    while True:
        writer.wait_reset()
        for step in range(rollout.num_steps):
            if step == 2 and worker.index == 1:
                worker.report(halfway=os.getpid())
                gate.wait_for(1)
            writer.add(os.getpid(), 0, 1, False, False, value=0, log_prob=0)
        writer.finish(0)


def tidy(worker, buffer, folder):
    """Has a child and a grandchild, which would sleep on."""
    shell = subprocess.Popen(["sh", "-c", "sleep 100 & echo $!; wait"], stdout=subprocess.PIPE)
    try:
        worker.report(pids=[os.getpid(), shell.pid, int(shell.stdout.readline())])
        while True:
            buffer.add(worker.index)
            time.sleep(0.001)
    finally:
        Path(folder, str(worker.index)).write_text(f"child alive: {shell.poll() is None}")


def stubborn(worker, buffer):
    """It ignores SIGTERM, and sleeps with the GIL."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker.report(pids=[os.getpid()])
    seconds = 100
    while seconds:
        seconds = ctypes.PyDLL(None).sleep(seconds)  # what is left, if a signal broke it


def tidy_or_stubborn(worker, buffer, folder):
    stubborn(worker, buffer) if worker.index == 2 else tidy(worker, buffer, folder)


def draw(worker):
    worker.report(seed=worker.seed, drawn=np.random.random(), count=worker.count)  # noqa: NPY002
