"""Stressing a `ReplayBuffer` or a `TrajectoryBuffer`. Each role yields after a round of work."""

import contextlib
import functools
import os
import random
import time
from collections.abc import Iterator

import numpy as np

from ..._errors import EmptyError, FormatError, InvariantError, OverrunError
from ..._values.types import Array
from .ledger import Ledger, Updates
from .trial import Actor, Settings, Trial, memory_limit
from .workloads import ROUND, RowWorkload, StepWorkload

MAX_SAVED_BYTES = 128 << 20  # a larger buffer gets no checkpoints, which might fill the disk
_ENOUGH = 0.8  # of a buffer's rows, for its checkpoint: rows differ in size, so their number varies


def write(workload: RowWorkload, ledger: Ledger, life: int, rng: random.Random) -> Iterator[None]:
    for written in workload.write(life << 40, rng):
        ledger.acknowledge(written.ids, written.tags)
        ledger.time(written.nanoseconds)
        audit_new(workload, ledger)
        yield


def audit_new(workload: RowWorkload, ledger: Ledger) -> None:
    """After a kill in here, the successor looks at these rows again."""
    workload.audit(ledger.since(ledger.audited), ledger)
    ledger.audited = ledger.acknowledged


def learn(
    updates: Updates, workload: RowWorkload, ledger: Ledger, life: int, rng: random.Random
) -> Iterator[None]:
    buffer, priorities = workload.buffer, np.random.default_rng(rng.getrandbits(64))
    selection = workload.select()
    while True:
        with contextlib.suppress(EmptyError, TimeoutError):
            start = time.perf_counter_ns()
            batch = workload.sample(buffer)
            ledger.time([time.perf_counter_ns() - start])
            ledger.sampled += batch.size
            ledger.torn += workload.torn_in(batch)
            if buffer._access.prioritized:
                buffer.update_priorities(batch.ids, priorities.lognormal(0, 2, batch.size))
            if rng.random() < 0.5:
                ledger.updated += workload.update(batch, updates, rng)
            yield
            if rng.random() < 0.25:
                read, torn = workload.read_otherwise()
                ledger.sampled += read
                ledger.torn += torn
            if rng.random() < 0.1:
                removed, stayed = workload.remove(batch, selection)
                ledger.removed += removed
                ledger.undead += stayed
                ledger.torn += workload.torn_in(batch := workload.sample(selection))
                ledger.misjudged += workload.misjudged_in(batch)


def save(
    path: str,
    largest_file: int | None,
    workload: RowWorkload,
    ledger: Ledger,
    life: int,
    rng: random.Random,
) -> Iterator[None]:
    """Looks at the file first, since that is what a predecessor's death must not have spoiled."""
    buffer = workload.buffer
    while True:
        if os.path.exists(path):
            ledger.torn += workload.torn_in_file(path)
        with contextlib.suppress(OverrunError):
            before = len(buffer)
            buffer.save(path, compression=rng.choice([None, "lzf"]))
            due = _ENOUGH * min(before, len(buffer))
            ledger.checkpoints += 1
            if largest_file:
                with memory_limit(largest_file), type(buffer).load(path) as loaded:
                    ledger.short_checkpoints += len(loaded) < due - ROUND
                ledger.loaded += 1
        yield
        time.sleep(0.01)


class BufferTrial(Trial):
    def __init__(self, settings: Settings, directory: str) -> None:
        """Checkpoints go to `directory`."""
        kind = StepWorkload if settings.trajectories else RowWorkload
        self._workload = workload = kind(settings)
        self.shared = workload.buffer
        writers = [
            Actor(
                "writer", functools.partial(write, workload), Ledger(settings.capacity + 2 * ROUND)
            )
            for _ in range(settings.writers)
        ]
        learners = [
            Actor("learner", functools.partial(learn, updates, workload), Ledger(1))
            for updates in workload.updates
        ]
        self._checkpoint, savers = os.path.join(directory, "buffer.h5"), []
        self._saves = settings.capacity * (8 * workload.words + 64) <= MAX_SAVED_BYTES
        if self._saves:
            self.shared.save(self._checkpoint)  # and so imports once what savers need
            limit = settings.memory and self.shared.stats()["nbytes"] + settings.memory
            role = functools.partial(save, self._checkpoint, limit, workload)
            savers = [Actor("saver", role, Ledger(1))]
        super().__init__(writers, learners, savers)  # a saver waits a second for a stopped writer
        self._second_look = Ledger(1)

    def review(self, dead: Actor) -> None:
        """Recovery must have left the dead worker's acknowledged rows alone."""
        len(self.shared)  # recovers it, if nobody has yet
        rows = self._last_lap(dead)
        recent = np.flatnonzero(rows[0] >= self.shared._ring.span().first)
        for part in np.array_split(recent, 1 + len(recent) * self._workload.words // 2**21):
            self._workload.audit(rows[:, part], self._second_look)

    def _last_lap(self, worker: Actor) -> Array:
        return worker.ledger.since(worker.ledger.acknowledged - self.shared.capacity)

    def settle(self) -> list[str]:
        violations = []
        for writer in self.writers:
            audit_new(self._workload, writer.ledger)
            self.review(writer)
        ids = np.concatenate([self._last_lap(writer)[0] for writer in self.writers])
        if len(np.unique(ids)) < len(ids):
            violations.append("one id was given to two rows")
        try:
            self.shared.check()
            if self._saves:
                self._second_look.torn += self._workload.torn_in_file(self._checkpoint)
                if changed := self._workload.differences_after_reload(self._checkpoint):
                    violations.append(f"{changed} rows did not come back from a checkpoint")
        except (InvariantError, FormatError) as error:
            violations.append(str(error))
        if short := self.total("short_checkpoints"):
            violations.append(f"{short} checkpoints loaded with far fewer rows than were stored")
        return violations

    def counts(self) -> dict[str, int]:
        return {name: self.total(name) for name in ("updated", "removed", "checkpoints", "loaded")}

    def faulty_rows(self) -> dict[str, int]:
        return {
            name: self.total(name) + getattr(self._second_look, name)
            for name in ("torn", "lost", "undead", "misjudged")
        }
