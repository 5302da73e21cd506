"""What the supervisor runs: some workers around one shared object, and their accounts."""

import multiprocessing
import os
import random
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .ledger import Ledger

IDLE = "idle"  # what a role yields for a round in which it got nothing done
Role = Callable[[Ledger, int, random.Random], Iterator[str | None]]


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
    queue: bool
    trajectories: bool
    uniform: bool
    ratio: float | None  # None for no compression
    seed: int


class Worker:
    def __init__(self, title: str, role: Role, ledger: Ledger) -> None:
        self.title, self.role, self.ledger = title, role, ledger
        self.process: Any = None

    def start(self, life: int, seed: int) -> None:
        self.process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(life, seed, os.getpid()), daemon=True
        )
        self.process.start()

    def _run(self, life: int, seed: int, parent: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for outcome in self.role(self.ledger, life, random.Random(seed)):
            self.ledger.beats += outcome != IDLE
            if os.getppid() != parent:
                return

    def kill(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()


class Trial(ABC):
    shared: Any

    def __init__(self, writers: list[Worker], learners: list[Worker], others: list[Worker]) -> None:
        """`others` need to make progress only once the faults are over."""
        self.writers, self.learners, self.workers = writers, learners, writers + learners + others

    def total(self, name: str) -> int:
        return sum(getattr(worker.ledger, name) for worker in self.workers)

    @abstractmethod
    def review(self, dead: Worker) -> None:
        """Before its successor starts."""

    @abstractmethod
    def settle(self) -> list[str]:
        """With everyone dead: the last checks. Returns the violations that have no count."""

    @abstractmethod
    def counts(self) -> dict[str, int]:
        """What was done, beyond the rows written and read."""

    @abstractmethod
    def faulty_rows(self) -> dict[str, int]:
        """By kind. Each that is above 0 is a violation."""
