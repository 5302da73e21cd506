"""What writers write and learners verify. Every word of a row spells the tag of its one write."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._replay.buffer import ReplayBuffer
from ..._ring.heap import Heap
from ..._ring.plan import Plan
from ..._storage.playback import read_log
from ..._trajectory.buffer import TrajectoryBuffer
from ..._values.field import Field
from ..._values.types import Array
from .ledger import Ledger, Updates

ROUND = 64  # the most rows that a writer writes between audits
_BATCH = 64
_VARIED_WORDS = 8
_BETWEEN_EPISODES = 1000  # tags, so that a window across two episodes shows


@dataclass
class Written:
    ids: list[int]
    tags: list[int]
    nanoseconds: list[int]


def _mixed(payload: Array, tags: Array) -> Array:
    mixed: Array = (payload != tags[..., None]).any(-1)
    return mixed


def _spelled(tags: Array, revisions: Array, words: int) -> Array:
    """A payload. An update changes its first few words, and so its compressed size."""
    places = np.arange(words)
    varied = places < revisions[:, None] % _VARIED_WORDS
    payloads: Array = tags[:, None] + np.where(varied, revisions[:, None] * (places + 1), 0)
    return payloads


class Rows:
    payload, tag = "payload", "tag"

    def __init__(
        self, capacity: int, words: int, ratio: float | None, learners: int, **options: Any
    ) -> None:
        """With a `ratio`, the payload is compressed."""
        self.words = words
        payload = Field((words,), "int64", compress="lz4" if ratio else None, ratio=ratio or 1)
        self.buffer: Any = self._create(payload, capacity, options)
        self.rows = Plan.of_rows(self.buffer._layout)
        self.updates = [Updates(capacity) for _ in range(learners)]
        # LZ4 needs no more than this for a payload: its varied words, and then one repeated.
        largest = min(8 * words, 8 * _VARIED_WORDS + 48 + words // 25)
        self._fits = ratio is None or largest <= 8 * words / ratio
        store = self.buffer._ring.compressed
        self._heap = store if isinstance(store, Heap) else None

    def _create(self, payload: Field, capacity: int, options: dict[str, Any]) -> Any:
        number = Field((), "int64")
        fields = {"tag": number, "revision": number, "payload": payload}
        return ReplayBuffer.create(fields, capacity, **options)

    def write(self, tag: int, rng: random.Random) -> Iterator[Written]:
        """Rounds of writes, with tags from `tag` up."""
        while True:
            tags = np.arange(tag, tag := tag + rng.randint(1, ROUND))
            payloads = tags[:, None].repeat(self.words, axis=1)
            written = Written([], tags.tolist(), [])
            if rng.random() < 0.25:
                written.ids += self.buffer.extend(tags, 0 * tags, payloads).tolist()
            else:
                for row_tag, payload in zip(written.tags, payloads, strict=True):
                    start = time.perf_counter_ns()
                    written.ids.append(self.buffer.add(row_tag, 0, payload))
                    written.nanoseconds.append(time.perf_counter_ns() - start)
            yield written

    def sample(self) -> Any:
        return self.buffer.sample(_BATCH)

    def torn_in(self, batch: Any) -> int:
        return int(self._is_torn(batch).sum())

    def _is_torn(self, rows: Any) -> Array:
        """For rows as they are stored."""
        torn: Array = (rows["payload"] != _spelled(rows["tag"], rows["revision"], self.words)).any(
            -1
        )
        return torn

    def update(self, batch: Any, updates: Updates, rng: random.Random) -> int:
        """Rewrites a few rows of a batch, and returns how many."""
        ids, tags = batch.ids[:8], batch["tag"][:8]
        revisions = np.array([rng.randrange(1, 1000) for _ in ids])
        updates.mark(ids, True)
        payloads = _spelled(tags, revisions, self.words)
        changed: int = self.buffer.update(ids, revision=revisions, payload=payloads)
        updates.mark(ids, False)
        return changed

    def torn_in_file(self, path: str) -> int:
        return sum(map(self.torn_in, read_log(path, 1 + 2**18 // self.words)))

    def read_otherwise(self) -> tuple[int, int]:
        """Rows read, and torn, through the other ways to read."""
        if self.buffer._ring.compressed:
            batch = self.buffer[-8:]
            return batch.size, self.torn_in(batch)
        with self.buffer.view(max(1, min(8, self.buffer.capacity // 8)), timeout=0) as view:
            before = view["tag"].copy()
            return view.size, self.torn_in(view) + int((view["tag"] != before).sum())

    def heap_position(self) -> int:
        return self._heap.position() if self._heap else 0

    def heap_has_lapped(self, position: Any) -> Any:
        return self._heap is not None and self._heap.position() - position > self._heap.size

    def audit(self, rows: Array, ledger: Ledger) -> None:
        """An acknowledged row is there, whole, unless something explains its absence."""
        ids, tags, positions = map(np.ascontiguousarray, rows)
        arrays = self.buffer._reader.read(self.rows, ids)
        stored, found = self.rows.nest(arrays.outputs), arrays.ids >= 0
        ledger.torn += int((found & ((stored[self.tag] != tags) | self._is_torn(stored))).sum())
        evicted = ~found & self._may_be_absent(ids, positions)
        ledger.found += int(found.sum())
        ledger.evicted += int(evicted.sum())
        ledger.lost += int((~found & ~evicted).sum())

    def _may_be_absent(self, ids: Array, positions: Array) -> Array:
        in_update = np.any([updates.has(ids) for updates in self.updates], axis=0)
        # A row that is stored, and could not be read, was in a stopped learner's update.
        in_update = in_update | (self.buffer._core.stamps(ids) != 0)
        span = self.buffer._ring.span()
        if self._heap:
            out_of_room = self.heap_has_lapped(positions)
        else:
            out_of_room = (ids < span.evicted) & (not self._fits)
        explained: Array = (span.end > ids + self.buffer.capacity) | out_of_room | in_update
        return explained

    def differences_after_reload(self, path: str) -> int:
        """With everyone gone: the rows that a checkpoint gives back otherwise, or not at all."""
        self.buffer.save(path)
        differences, ids = 0, self.buffer._ring.stored_ids()
        with type(self.buffer).load(path) as loaded:
            loaded.check()
            plan = Plan.of_rows(loaded._layout)
            for part in np.array_split(ids, 1 + len(ids) * self.words // 2**21):
                ours, theirs = (
                    self.buffer._reader.read(self.rows, part),
                    loaded._reader.read(plan, part),
                )
                payloads = (plan.nest(rows.outputs)[self.payload] for rows in (ours, theirs))
                differ = (theirs.ids != ours.ids) | np.not_equal(*payloads).any(-1)
                differences += int((differ & (ours.ids >= 0)).sum())
        return differences


class Trajectories(Rows):
    """A step's action and observation spell its tag, which is one more than the last row's."""

    payload, tag = "obs", "action"

    def _create(self, payload: Field, capacity: int, options: dict[str, Any]) -> Any:
        return TrajectoryBuffer.create(payload, Field((), "int64"), capacity, **options)

    def write(self, tag: int, rng: random.Random) -> Iterator[Written]:
        writer = self.buffer.writer()
        while True:
            tag += _BETWEEN_EPISODES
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

    def _is_torn(self, rows: Any) -> Array:
        return _mixed(rows["obs"], rows["action"])

    def update(self, batch: Any, updates: Updates, rng: random.Random) -> int:
        """Windows check every value, so it writes the same ones. Links must survive that."""
        ids = batch.ids[:8]
        updates.mark(ids, True)
        changed: int = self.buffer.update(ids, action=batch["action"][:8], reward=np.ones(len(ids)))
        updates.mark(ids, False)
        return changed

    def read_otherwise(self) -> tuple[int, int]:
        read, torn = zip(
            self._read_sequences(), self._read_across_resets(), self._read_futures(), strict=True
        )
        return sum(read), sum(torn)

    def _read_across_resets(self) -> tuple[int, int]:
        batch = self.buffer.sample_sequences(8, 4, burn_in=2, same_episode=False, partial=True)
        tags = batch["action"]
        wrong = _mixed(batch["next_obs"], tags) | _mixed(batch["obs"], tags - 1)
        wrong[:, 1:] |= np.diff(tags) != np.where(
            batch["is_first"][:, 1:], 1 + _BETWEEN_EPISODES, 1
        )
        return batch.size, int(wrong.any(-1).sum())

    def _read_futures(self) -> tuple[int, int]:
        batch = self.buffer.sample(8, future=0.9)
        return batch.size, int(
            _mixed(batch["future_obs"], batch["action"] - 1 + batch["gap"]).sum()
        )

    def _read_sequences(self) -> tuple[int, int]:
        batch = self.buffer.sample_sequences(8, 4, burn_in=2, pad=True)
        tags = (batch["action"][:, 2:3] + np.arange(-2, 4)) * batch["mask"]
        wrong = (batch["action"] != tags) | _mixed(batch["next_obs"], tags)
        return batch.size, int((wrong | _mixed(batch["obs"], tags - batch["mask"])).any(-1).sum())
