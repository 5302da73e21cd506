"""What the supervisor runs: some workers around one shared object, and their accounts."""

import contextlib
import math
import multiprocessing
import os
import random
import resource
import signal
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._values.field import Field
from ..._values.ragged import Ragged, running_sum
from ..._values.types import Array
from .ledger import Ledger

VARIED_WORDS = 8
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
    channel: bool
    trajectories: bool
    uniform: bool
    ragged: bool
    compress: bool
    ratio: float | None
    memory: int | None  # that a store may grow by
    seed: int


class Spelling:
    """Payloads whose every word tells their tag, so that a mix of two writes shows.

    For a compressed store that grows, each starts with noise, of any length from none to all of it.
    A revision changes the first few words, and so the compressed size; and a ragged one's length.
    """

    def __init__(self, settings: Settings) -> None:
        self.words = words = -(-settings.row_bytes // 8)
        self._is_ragged, compress = settings.ragged, "lz4" if settings.compress else None
        shape = (None if settings.ragged else words,)
        self.field = Field(shape, "int64", compress=compress, ratio=settings.ratio)
        self.mean_words = round(words / math.log(words + 2)) if settings.ragged else words
        self._noise = None
        if settings.compress and not settings.ratio:
            self._noise = np.append(0, np.random.default_rng(0).integers(2**61, size=words - 1))

    def __call__(self, tags: Any, revisions: Any = None) -> Any:
        if not self._is_ragged:
            revisions = None if revisions is None else revisions[..., None]
            return self._words(np.asarray(tags)[..., None], revisions, np.arange(self.words))
        # Every order of magnitude is as likely, and tag 0, which is padding's, has no words.
        spread = _scattered(np.add(tags, 0 if revisions is None else revisions))
        lengths = np.asarray((self.words + 2) ** spread - 1).astype(np.int64)
        offsets, flat = running_sum(lengths), lengths.reshape(-1)
        values = self._words(
            np.repeat(tags, flat),
            None if revisions is None else np.repeat(revisions, flat),
            np.arange(offsets[-1]) - offsets[:-1].repeat(flat),
        )
        return Ragged(values, offsets, lengths) if lengths.ndim else values

    def _words(self, tags: Array, revisions: Array | None, places: Array) -> Array:
        words: Array = tags + np.zeros_like(places)
        if self._noise is not None:
            words += self._noise[places] * (places < np.rint(_scattered(tags) * self.words))
        if revisions is not None:
            words += np.where(places < revisions % VARIED_WORDS, revisions * (places + 1), 0)
        return words

    def differ(self, payloads: Any, tags: Array, revisions: Array | None = None) -> Array:
        return unequal(payloads, self(tags, revisions))


def _scattered(tags: Any) -> Any:
    """From 0 to 1. Any run of tags covers that evenly, so a full buffer has a steady length."""
    return tags % 1009 * 624 % 1009 / 1009


def unequal(ours: Any, theirs: Any) -> Array:
    """For each payload."""
    if not isinstance(ours, Ragged):
        return np.asarray((ours != theirs).any(-1))
    pairs = zip(ours.reshape(-1), theirs.reshape(-1), strict=True)
    return np.array([not np.array_equal(*pair) for pair in pairs], bool).reshape(ours.lengths.shape)


@contextlib.contextmanager
def memory_limit(largest_file: int | None) -> Iterator[None]:
    """Makes a store's growth fail beyond this, as it does on a full /dev/shm."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file or soft, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


class Actor:
    def __init__(self, title: str, role: Role, ledger: Ledger) -> None:
        self.title, self.role, self.ledger = title, role, ledger
        self.process: Any = None

    def start(self, life: int, seed: int, largest_file: int | None) -> None:
        self.process = multiprocessing.get_context("fork").Process(
            target=self._run, args=(life, seed, largest_file, os.getpid()), daemon=True
        )
        self.process.start()

    def _run(self, life: int, seed: int, largest_file: int | None, parent: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        warnings.filterwarnings("ignore", ".* evicts rows before it is full")
        with memory_limit(None if self.title == "saver" else largest_file):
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

    def __init__(self, writers: list[Actor], learners: list[Actor], others: list[Actor]) -> None:
        """`others` need to make progress only once the faults are over."""
        self.writers, self.learners, self.workers = writers, learners, writers + learners + others

    def total(self, name: str) -> int:
        return sum(getattr(worker.ledger, name) for worker in self.workers)

    @abstractmethod
    def review(self, dead: Actor) -> None:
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
