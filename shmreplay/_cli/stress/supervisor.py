"""Runs the workers, injects the faults, and settles the accounts."""

import itertools
import os
import random
import signal
import time
from typing import Any

import numpy as np

from ..._shm.names import Name
from .trial import Actor, Settings, Trial

HANG_SECONDS = 20.0


class _Violation(Exception):
    pass


class Run:
    def __init__(self, settings: Settings, trial: Trial) -> None:
        self.settings, self.trial, self.workers = settings, trial, trial.workers
        self._rng, self._lives = random.Random(settings.seed), itertools.count(1)
        self.faults = {"kills": 0, "stops": 0}
        self.violations: list[str] = []
        self.hangs, self._nbytes = 0, trial.shared.stats()["nbytes"]
        self._largest_file = settings.memory and self._nbytes + settings.memory

    def run(self) -> dict[str, Any]:
        start = time.monotonic()
        with self.trial.shared as shared:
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
            self.violations += self.trial.settle()
            stats = shared.stats()
        leaked = int(os.path.exists(Name.of(shared.name).path))
        results = self._results(seconds, stats["recovered"], leaked)
        if self.settings.compress or self.settings.ragged:
            results.update(
                grown=stats["nbytes"] - self._nbytes, evicted_early=stats["evicted_early"]
            )
        return results

    def _start(self, worker: Actor) -> None:
        worker.start(next(self._lives), self._rng.getrandbits(64), self._largest_file)

    def _await_progress(self, workers: list[Actor]) -> None:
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
            others = [w for w in self.trial.writers + self.trial.learners if w is not victim]
            if not victim.process.is_alive():
                self._await_progress([victim])  # which reports it
            if self._rng.random() * rate < settings.kills:
                victim.kill()
                self._await_progress(others)
                self.trial.review(victim)
                self._start(victim)
                self.faults["kills"] += 1
            else:  # it stays stopped until everyone else has shown that they do not need it
                os.kill(victim.process.pid, signal.SIGSTOP)
                self._await_progress(others)
                os.kill(victim.process.pid, signal.SIGCONT)
                self.faults["stops"] += 1

    def _results(self, seconds: float, recovered: int, leaked: int) -> dict[str, Any]:
        total, faulty = self.trial.total, self.trial.faulty_rows()
        self.violations += [f"{count} {kind} rows" for kind, count in faulty.items() if count]
        self.violations += ["1 leaked segment"] * leaked
        return {
            "ok": not self.violations,
            "violations": self.violations,
            "seconds": round(seconds, 2),
            **{name: total(name) for name in ("acknowledged", "audited", "sampled")},
            **self.trial.counts(),
            "rows_written_per_second": round(total("acknowledged") / seconds),
            "rows_sampled_per_second": round(total("sampled") / seconds),
            "write_latency_us": _percentiles(self.trial.writers),
            "sample_latency_us": _percentiles(self.trial.learners),
            **self.faults,
            "recovered": recovered,
            "hangs": self.hangs,
            **faulty,
            "leaked": leaked,
        }


def _percentiles(workers: list[Actor]) -> dict[str, float]:
    times = np.concatenate([np.empty(0), *(worker.ledger.latencies() for worker in workers)])
    if not len(times):
        return {}
    return {f"p{q:g}": round(float(np.percentile(times, q)) / 1000, 2) for q in (50, 99, 99.9)}
