"""Runs the workers, injects the faults, and settles the accounts."""

import functools
import itertools
import multiprocessing
import os
import random
import signal
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._errors import FormatError, InvariantError
from ..._shm.names import Name
from .ledger import Ledger
from .roles import audit_new, learn, save, write
from .workloads import ROUND, Rows, Trajectories

HANG_SECONDS = 20.0
MAX_SAVED_BYTES = 128 << 20  # a larger buffer gets no checkpoints, which might fill the disk


@dataclass(frozen=True)
class Settings:
    writers: int
    learners: int
    row_bytes: int
    capacity: int
    seconds: float
    kills: float  # a second
    stops: float
    faults: int | None  # run until this many, instead of for `seconds`
    trajectories: bool
    uniform: bool
    ratio: float | None  # None for no compression
    seed: int


class _Worker:
    def __init__(self, title: str, role: Any, ledger: Ledger) -> None:
        self.title, self.role, self.ledger = title, role, ledger
        self.process: Any = None

    def start(self, workload: Rows, life: int, seed: int) -> None:
        arguments = workload, life, seed, os.getpid()
        self.process = multiprocessing.get_context("fork").Process(
            target=self._run, args=arguments, daemon=True
        )
        self.process.start()

    def _run(self, workload: Rows, life: int, seed: int, parent: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for _ in self.role(workload, self.ledger, life, random.Random(seed)):
            self.ledger.beats += 1
            if os.getppid() != parent:
                return

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()


class _Violation(Exception):
    pass


class Run:
    def __init__(self, settings: Settings, directory: str) -> None:
        """Checkpoints go to `directory`."""
        self.settings, self._rng, self._lives = (
            settings,
            random.Random(settings.seed),
            itertools.count(1),
        )
        kind = Trajectories if settings.trajectories else Rows
        self.workload = kind(
            settings.capacity,
            -(-settings.row_bytes // 8),
            settings.ratio,
            settings.learners,
            alpha=None if settings.uniform else 0.6,
        )
        self.writers = [
            _Worker("writer", write, Ledger(settings.capacity + 2 * ROUND))
            for _ in range(settings.writers)
        ]
        self.learners = [
            _Worker("learner", functools.partial(learn, updates), Ledger(1))
            for updates in self.workload.updates
        ]
        self.checkpoint, self.savers = os.path.join(directory, "buffer.h5"), []
        if settings.capacity * (settings.row_bytes + 64) <= MAX_SAVED_BYTES:
            self.workload.buffer.save(self.checkpoint)  # and so imports once what savers need
            self.savers = [_Worker("saver", functools.partial(save, self.checkpoint), Ledger(1))]
        self.workers = self.writers + self.learners + self.savers
        self.review = Ledger(1)  # the supervisor's own, second look at rows
        self.faults = {"kills": 0, "stops": 0}
        self.violations: list[str] = []
        self.hangs = 0

    def run(self) -> dict[str, Any]:
        start = time.monotonic()
        with self.workload.buffer as buffer:
            try:
                for worker in self.workers:
                    self._start(worker)
                self._await_progress(self.workers)
                self._inject_faults(start)
                self._await_progress(self.workers)
            except _Violation as violation:
                self.violations.append(str(violation))
            finally:
                seconds = time.monotonic() - start
                for worker in self.workers:
                    worker.kill()
            recovered = self._settle()
        leaked = int(os.path.exists(Name.of(buffer.name).path))
        return self._results(seconds, recovered, leaked)

    def _start(self, worker: _Worker) -> None:
        worker.start(self.workload, next(self._lives), self._rng.getrandbits(64))

    def _await_progress(self, workers: list[_Worker]) -> None:
        """Two beats, because the first may have been on its way before the fault."""
        goals = [(worker, worker.ledger.beats + 2) for worker in workers]
        deadline = time.monotonic() + HANG_SECONDS
        for worker, goal in goals:
            while worker.ledger.beats < goal:
                if not worker.process.is_alive():
                    raise _Violation(
                        f"a {worker.title} ended by itself, with code {worker.process.exitcode}"
                    )
                if time.monotonic() > deadline:
                    self.hangs += 1
                    raise _Violation(f"a {worker.title} made no progress for {HANG_SECONDS:g} s")
                time.sleep(0.0005)

    def _inject_faults(self, start: float) -> None:
        settings, rate = self.settings, self.settings.kills + self.settings.stops
        end = start + settings.seconds if settings.faults is None else float("inf")
        while sum(self.faults.values()) != settings.faults:
            pause = self._rng.expovariate(rate) if rate else float("inf")
            time.sleep(max(0, min(pause, end - time.monotonic())))
            if time.monotonic() >= end:
                return
            victim = self._rng.choice(self.workers)
            # A saver waits a second for each stopped writer, so it is judged only at the end.
            others = [worker for worker in self.writers + self.learners if worker is not victim]
            if not victim.process.is_alive():
                self._await_progress([victim])  # which reports it
            if self._rng.random() * rate < settings.kills:
                victim.kill()
                self._await_progress(others)
                self._review([victim])
                self._start(victim)
                self.faults["kills"] += 1
            else:  # it stays stopped until everyone else has shown that they do not need it
                os.kill(victim.process.pid, signal.SIGSTOP)
                self._await_progress(others)
                os.kill(victim.process.pid, signal.SIGCONT)
                self.faults["stops"] += 1

    def _review(self, dead: list[_Worker]) -> None:
        """Recovery must have left the dead workers' acknowledged rows alone."""
        buffer = self.workload.buffer
        len(buffer)  # recovers them, if nobody has yet
        for worker in dead:
            rows = worker.ledger.since(worker.ledger.acknowledged - buffer.capacity)
            recent = np.flatnonzero(rows[0] >= buffer._ring.span().first)
            for part in np.array_split(recent, 1 + len(recent) * self.workload.words // 2**21):
                self.workload.audit(rows[:, part], self.review)

    def _settle(self) -> int:
        """With everyone dead: the last audits, and the buffer's own check."""
        for writer in self.writers:
            audit_new(self.workload, writer.ledger)
        self._review(self.writers)
        ids = np.concatenate(
            [
                w.ledger.since(w.ledger.acknowledged - self.settings.capacity)[0]
                for w in self.writers
            ]
        )
        if len(np.unique(ids)) < len(ids):
            self.violations.append("one id was given to two rows")
        try:
            self.workload.buffer.check()
            if self.savers:
                self._check_checkpoints()
        except (InvariantError, FormatError) as error:
            self.violations.append(str(error))
        recovered: int = self.workload.buffer.stats()["recovered"]
        return recovered

    def _check_checkpoints(self) -> None:
        self.review.torn += self.workload.torn_in_file(self.checkpoint)
        if changed := self.workload.differences_after_reload(self.checkpoint):
            self.violations.append(f"{changed} rows did not come back from a checkpoint")

    def _results(self, seconds: float, recovered: int, leaked: int) -> dict[str, Any]:
        def total(name: str) -> int:
            return sum(getattr(worker.ledger, name) for worker in self.workers)

        faults = {
            "torn": total("torn") + self.review.torn,
            "lost": total("lost") + self.review.lost,
            "leaked": leaked,
        }
        # A writer that is lapped in the heap may wake over newer rows.
        dropped = min(faults["lost"], total("stalls") * 2 * (ROUND + 2))
        faults["lost"] -= dropped
        nouns = {"torn": "torn rows", "lost": "lost rows", "leaked": "leaked segments"}
        self.violations += [f"{count} {nouns[name]}" for name, count in faults.items() if count]
        return {
            "ok": not self.violations,
            "violations": self.violations,
            "seconds": round(seconds, 2),
            **{name: total(name) for name in ("acknowledged", "audited", "sampled")},
            **{name: total(name) for name in ("updated", "checkpoints")},
            "rows_written_per_second": round(total("acknowledged") / seconds),
            "rows_sampled_per_second": round(total("sampled") / seconds),
            "write_latency_us": _percentiles(self.writers),
            "sample_latency_us": _percentiles(self.learners),
            **self.faults,
            "recovered": recovered,
            **({"stalls": total("stalls"), "dropped": dropped} if self.settings.ratio else {}),
            "hangs": self.hangs,
            **faults,
        }


def _percentiles(workers: list[_Worker]) -> dict[str, float]:
    times = np.concatenate([np.empty(0), *(worker.ledger.latencies() for worker in workers)])
    if not len(times):
        return {}
    return {f"p{q:g}": round(float(np.percentile(times, q)) / 1000, 2) for q in (50, 99, 99.9)}
