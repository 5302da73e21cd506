"""What writers write and learners verify. Every word of a row spells the tag of its one write."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._replay.buffer import ReplayBuffer
from ..._ring.plan import Plan
from ..._trajectory.buffer import TrajectoryBuffer
from ..._values.field import Field
from ..._values.types import Array
from .ledger import Ledger

ROUND = 64  # the most rows that a writer writes between audits
_BATCH = 64
_RATIO = 32  # more than small rows reach, so that the heap evicts rows too


@dataclass
class Written:
    ids: list[int]
    tags: list[int]
    nanoseconds: list[int]


def _mixed(payload: Array, tags: Array) -> Array:
    mixed: Array = (payload != tags[..., None]).any(-1)
    return mixed


class Rows:
    payload, tag = "payload", "tag"

    def __init__(self, capacity: int, words: int, compress: bool, **options: Any) -> None:
        self.words = words
        self.buffer: Any = self._create(
            Field((words,), "int64", compress="lz4" if compress else None, ratio=_RATIO),
            capacity,
            options,
        )
        self.rows = Plan.of_rows(self.buffer._layout)

    def _create(self, payload: Field, capacity: int, options: dict[str, Any]) -> Any:
        return ReplayBuffer.create(
            {"tag": Field((), "int64"), "payload": payload}, capacity, **options
        )

    def write(self, tag: int, rng: random.Random) -> Iterator[Written]:
        """Rounds of writes, with tags from `tag` up."""
        while True:
            tags = np.arange(tag, tag := tag + rng.randint(1, ROUND))
            payloads = tags[:, None].repeat(self.words, axis=1)
            written = Written([], tags.tolist(), [])
            if rng.random() < 0.25:
                written.ids += self.buffer.extend(tags, payloads).tolist()
            else:
                for row in zip(written.tags, payloads, strict=True):
                    start = time.perf_counter_ns()
                    written.ids.append(self.buffer.add(*row))
                    written.nanoseconds.append(time.perf_counter_ns() - start)
            yield written

    def sample(self) -> Any:
        return self.buffer.sample(_BATCH)

    def torn_in(self, batch: Any) -> int:
        return int(_mixed(batch["payload"], batch["tag"]).sum())

    def read_otherwise(self) -> tuple[int, int]:
        """Rows read, and torn, through the other ways to read."""
        if self.buffer._ring.heap:
            batch = self.buffer[-8:]
            return batch.size, self.torn_in(batch)
        with self.buffer.view(max(1, min(8, self.buffer.capacity // 8)), timeout=0) as view:
            before = view["tag"].copy()
            return view.size, self.torn_in(view) + int((view["tag"] != before).sum())

    def heap_position(self) -> int:
        return self.buffer._ring.heap.position() if self.buffer._ring.heap else 0

    def heap_has_lapped(self, position: Any) -> Any:
        return (
            bool(self.buffer._ring.heap)
            and self.heap_position() - position > self.buffer._ring.heap.size
        )

    def audit(self, rows: Array, ledger: Ledger) -> None:
        """An acknowledged row is there, whole, unless the cursor or the heap's has come round."""
        ids, tags, positions = rows
        arrays = self.buffer._reader.read(self.rows, np.ascontiguousarray(ids))
        stored, found = self.rows.nest(arrays.outputs), arrays.ids >= 0
        lapped = self.buffer._ring.span().end > ids + self.buffer.capacity
        evicted = ~found & (lapped | self.heap_has_lapped(positions))
        ledger.torn += int(
            (found & ((stored[self.tag] != tags) | _mixed(stored[self.payload], tags))).sum()
        )
        ledger.found += int(found.sum())
        ledger.evicted += int(evicted.sum())
        ledger.lost += int((~found & ~evicted).sum())


class Trajectories(Rows):
    """A step's action and observation spell its tag, which is one more than the last row's."""

    payload, tag = "obs", "action"

    def _create(self, payload: Field, capacity: int, options: dict[str, Any]) -> Any:
        return TrajectoryBuffer.create(payload, Field((), "int64"), capacity, **options)

    def write(self, tag: int, rng: random.Random) -> Iterator[Written]:
        writer = self.buffer.writer()
        while True:
            tag += 1000  # so that a window across two episodes shows
            writer.reset(np.full(self.words, tag))
            written, steps, ending = Written([], [], []), rng.randint(1, ROUND), rng.randrange(3)
            for step in range(1, steps + 1):
                obs, last = np.full(self.words, tag := tag + 1), step == steps
                start = time.perf_counter_ns()
                written.ids.append(
                    writer.step(tag, obs, 1.0, last and ending == 1, last and ending == 2)
                )
                written.nanoseconds.append(time.perf_counter_ns() - start)
                written.tags.append(tag)
            yield written

    def sample(self) -> Any:
        return self.buffer.sample(_BATCH, n_step=3, gamma=1.0)

    def torn_in(self, batch: Any) -> int:
        before, steps = batch["action"] - 1, batch["reward"].astype(np.int64)
        wrong = _mixed(batch["obs"], before) | _mixed(batch["next_obs"], before + steps)
        return int((wrong | (steps < 1) | (steps > 3)).sum())

    def read_otherwise(self) -> tuple[int, int]:
        batch = self.buffer.sample_sequences(8, 4, burn_in=2, pad=True)
        tags = (batch["action"][:, 2:3] + np.arange(-2, 4)) * batch["mask"]
        wrong = (batch["action"] != tags) | _mixed(batch["next_obs"], tags)
        return batch.size, int((wrong | _mixed(batch["obs"], tags - batch["mask"])).any(-1).sum())
