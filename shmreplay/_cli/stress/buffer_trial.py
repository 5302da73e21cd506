"""Stressing a `ReplayBuffer` or a `TrajectoryBuffer`."""

import functools
import os

import numpy as np

from ..._errors import FormatError, InvariantError
from ..._values.types import Array
from .ledger import Ledger
from .roles import audit_new, learn, save, write
from .trial import Settings, Trial, Worker
from .workloads import ROUND, Rows, Trajectories

MAX_SAVED_BYTES = 128 << 20  # a larger buffer gets no checkpoints, which might fill the disk


class BufferTrial(Trial):
    def __init__(self, settings: Settings, directory: str) -> None:
        """Checkpoints go to `directory`."""
        kind = Trajectories if settings.trajectories else Rows
        self._workload = workload = kind(
            settings.capacity,
            -(-settings.row_bytes // 8),
            settings.ratio,
            settings.learners,
            alpha=None if settings.uniform else 0.6,
        )
        self.shared, self._compressed = workload.buffer, settings.ratio is not None
        writers = [
            Worker(
                "writer", functools.partial(write, workload), Ledger(settings.capacity + 2 * ROUND)
            )
            for _ in range(settings.writers)
        ]
        learners = [
            Worker("learner", functools.partial(learn, updates, workload), Ledger(1))
            for updates in workload.updates
        ]
        self._checkpoint, savers = os.path.join(directory, "buffer.h5"), []
        self._saves = settings.capacity * (settings.row_bytes + 64) <= MAX_SAVED_BYTES
        if self._saves:
            self.shared.save(self._checkpoint)  # and so imports once what savers need
            savers = [
                Worker("saver", functools.partial(save, self._checkpoint, workload), Ledger(1))
            ]
        super().__init__(writers, learners, savers)  # a saver waits a second for a stopped writer
        self._second_look = Ledger(1)

    def review(self, dead: Worker) -> None:
        """Recovery must have left the dead worker's acknowledged rows alone."""
        len(self.shared)  # recovers it, if nobody has yet
        rows = self._last_lap(dead)
        recent = np.flatnonzero(rows[0] >= self.shared._ring.span().first)
        for part in np.array_split(recent, 1 + len(recent) * self._workload.words // 2**21):
            self._workload.audit(rows[:, part], self._second_look)

    def _last_lap(self, worker: Worker) -> Array:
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
        return violations

    def _lost_and_dropped(self) -> tuple[int, int]:
        """A writer that is lapped in the heap may wake over newer rows."""
        absent = self.total("lost") + self._second_look.lost
        dropped = min(absent, self.total("stalls") * 2 * (ROUND + 2))
        return absent - dropped, dropped

    def counts(self) -> dict[str, int]:
        counts = {name: self.total(name) for name in ("updated", "checkpoints")}
        if self._compressed:
            counts |= {"stalls": self.total("stalls"), "dropped": self._lost_and_dropped()[1]}
        return counts

    def faulty_rows(self) -> dict[str, int]:
        torn = self.total("torn") + self._second_look.torn
        return {"torn": torn, "lost": self._lost_and_dropped()[0]}
