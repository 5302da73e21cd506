"""A learner with collectors, a limiter, weights and checkpoints goes through random failures."""

import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import whole_job
from support import PATIENCE, eventually, exhaustive, path_of, processes_with, signal_all

from shmreplay import ReplayBuffer, SharedWeights

FAILURES = ["the owner", "a worker", "everything", "SIGTERM", "SIGUSR1", "the machine"]


class Job:
    def __init__(self, name, folder):
        self.name, self.folder, self.marks, self.automatic_names = name, folder, [], []
        self.due = set()  # the tags that must be stored

    def start(self):
        self.marks.append(f"TEST_JOB={self.name}-{len(self.marks)}")
        command = [
            "env",
            self.marks[-1],
            sys.executable,
            whole_job.__file__,
            self.name,
            self.folder,
        ]
        self.owner = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def await_start(self):
        with self.owner.stdout as output:
            self.automatic_names.append(output.readline().strip())
        assert self.automatic_names[-1]

    def signal(self, number):
        signal_all(processes_with(self.marks[-1]), number)

    def kill_everything(self):
        eventually(lambda: self.signal(signal.SIGKILL) or not processes_with(self.marks[-1]))

    def acknowledged(self):
        return {
            tag for f in self.folder.glob("*.tags") for tag in np.fromfile(f, np.int64).tolist()
        }

    def lose_the_memory(self):
        for name in self.name, f"{self.name}-w":
            path_of(name).unlink(missing_ok=True)
        for notes in self.folder.glob("*.tags"):
            notes.unlink()
        self.due = set()
        if (self.folder / "buffer.h5").exists():
            with ReplayBuffer.load(self.folder / "buffer.h5") as saved:
                self.due = set(saved[:]["tag"].tolist())

    def fail(self, failure, rng):
        if failure == "SIGUSR1":
            return self.signal(signal.SIGUSR1)
        if failure == "a worker":
            workers = [pid for pid in processes_with(self.marks[-1]) if self.notes_of(pid).exists()]
            return signal_all(workers[:1], signal.SIGKILL)
        if failure == "the owner":
            self.owner.kill()
        elif failure == "SIGTERM":
            self.signal(signal.SIGTERM)
        else:
            self.kill_everything()
        assert self.owner.wait(PATIENCE) == (0 if failure == "SIGTERM" else -signal.SIGKILL)
        if failure == "the machine":
            self.lose_the_memory()
        self.start()  # at once, beside whatever is still ending
        if rng.random() < 0.25:  # and the restart is killed too
            time.sleep(rng.uniform(0.1, 0.5))
            self.kill_everything()
            self.owner.communicate(timeout=PATIENCE)
            self.start()
        return self.await_start()

    def notes_of(self, pid):
        return self.folder / f"{pid}.tags"

    def verify(self):
        self.due |= self.acknowledged()
        eventually(lambda: not any(map(processes_with, self.marks[:-1])))
        assert not any(path_of(name).exists() for name in self.automatic_names[:-1])
        with ReplayBuffer.attach(self.name) as buffer, SharedWeights.attach(f"{self.name}-w") as w:
            before, limiter = buffer.stats(), whole_job.LIMITER
            eventually(lambda: buffer.stats()["added"] > before["added"] + 100)
            after, rows = buffer.stats(), buffer[:]
            added, sampled = (after[key] - before[key] for key in ("added", "sampled"))
            assert abs(added * limiter.samples_per_insert - sampled) <= 3 * limiter.tolerance
            assert sampled > 0 and rows["version"].max() <= w.version
            assert len(tags := set(rows["tag"].tolist())) == rows.size and self.due <= tags


@pytest.mark.parametrize("failures", [len(FAILURES), exhaustive(30)])
def test_a_killed_job_comes_back_whole_each_time(failures, name, tmp_path):
    job, rng = Job(name, tmp_path), random.Random(failures)
    try:
        job.start()
        job.await_start()
        job.verify()
        for failure in rng.sample(FAILURES * (failures // len(FAILURES)), failures):
            time.sleep(rng.uniform(0, 0.2))
            job.fail(failure, rng)
            job.verify()
        job.signal(signal.SIGTERM)
        assert job.owner.wait(PATIENCE) == 0
        eventually(lambda: not processes_with(job.marks[-1]))
        assert not any(path_of(n).exists() for n in [name, f"{name}-w", *job.automatic_names])
    finally:
        for mark in job.marks:
            signal_all(processes_with(mark), signal.SIGKILL)
