"""What writers write and learners verify. Every word of a row spells the tag of its one write."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._loading.playback import read_log
from ..._replay.buffer import ReplayBuffer
from ..._ring.plan import Plan
from ..._selection.selection import Selection
from ..._trajectory.buffer import TrajectoryBuffer
from ..._values.field import Field
from ..._values.types import Array
from .ledger import Ledger, Updates
from .trial import VARIED_WORDS, Settings, Spelling, unequal

ROUND = 64  # the most rows that a writer writes between audits
_BATCH = 64
_SERIES = 1000  # tags. Each episode starts a new series, so that a window across two shows.


def _is_doomed(tags: Array) -> Array:
    """Only these rows may be removed."""
    return np.asarray(tags // _SERIES % 16 == 0)


def _next_series(tags: Any) -> Any:
    return (tags // _SERIES + 1) * _SERIES


@dataclass
class Written:
    ids: list[int]
    tags: list[int]
    nanoseconds: list[int]


class RowWorkload:
    payload, tag = "payload", "tag"

    def __init__(self, settings: Settings) -> None:
        self.spell, capacity, ratio = Spelling(settings), settings.capacity, settings.ratio
        self.words, words = self.spell.mean_words, self.spell.words
        options = {"alpha": None if settings.uniform else 0.6}
        self.buffer: Any = self._create(self.spell.field, capacity, options)
        self.rows = Plan.of_rows(self.buffer._layout)
        self.updates = [Updates(capacity) for _ in range(settings.learners)]
        # LZ4 needs no more than this for a payload: its varied words, and then one repeated.
        largest = min(8 * words, 8 * VARIED_WORDS + 48 + words // 25)
        self._fits = largest <= 8 * words / ratio if ratio else not settings.memory

    def _create(self, payload: Field, capacity: int, options: dict[str, Any]) -> Any:
        number = Field((), "int64")
        fields = {"tag": number, "revision": number, "payload": payload}
        return ReplayBuffer.create(fields, capacity, **options)

    def write(self, tag: int, rng: random.Random) -> Iterator[Written]:
        """Rounds of writes, with tags from `tag` up."""
        while True:
            tags = np.arange(tag, tag := tag + rng.randint(1, ROUND))
            payloads = self.spell(tags)
            written = Written([], tags.tolist(), [])
            if rng.random() < 0.25:
                written.ids += self.buffer.extend(tags, 0 * tags, payloads).tolist()
            else:
                for row_tag, payload in zip(written.tags, payloads, strict=True):
                    start = time.perf_counter_ns()
                    written.ids.append(self.buffer.add(row_tag, 0, payload))
                    written.nanoseconds.append(time.perf_counter_ns() - start)
            yield written

    def sample(self, source: Any) -> Any:
        return source.sample(_BATCH)

    def torn_in(self, batch: Any) -> int:
        return int(self._is_torn(batch).sum())

    def _is_torn(self, rows: Any) -> Array:
        """For rows as they are stored."""
        return self.spell.differ(rows["payload"], rows["tag"], rows["revision"])

    def update(self, batch: Any, updates: Updates, rng: random.Random) -> int:
        """Rewrites a few rows of a batch, and returns how many."""
        ids, tags = batch.ids[:8], batch["tag"][:8]
        revisions = np.array([rng.randrange(1, 1000) for _ in ids])
        payloads = self.spell(tags, revisions)
        return self._rewrite(ids, updates, revision=revisions, payload=payloads)

    def _rewrite(self, ids: Array, updates: Updates, **values: Array) -> int:
        """It does not wait, since a stopped learner may be holding one of these rows."""
        updates.mark(ids, True)
        try:
            return int(self.buffer.update(ids, timeout=0, **values))
        except TimeoutError:
            return 0
        finally:
            updates.mark(ids, False)

    def remove(self, batch: Any, selection: Selection) -> tuple[int, int]:
        """Removes a row of the batch, if it has a doomed one. Returns how many went, and stayed."""
        if not len(ids := batch.ids[_is_doomed(batch[self.tag])][:1]):
            return 0, 0
        due = self._going_with(ids)
        removed = self.buffer.remove(ids, timeout=0)
        if not self.buffer._ring.were_removed(ids).all():  # it was evicted first
            return removed, 0
        stayed = self.buffer.get(due, partial=True, fields=[self.tag]).size
        return removed, stayed + int(np.isin(due, selection.ids()).sum())

    def _going_with(self, ids: Array) -> Array:
        return ids

    def select(self) -> Selection:
        selection: Selection = self.buffer.select(lambda rows: rows[self.tag] % 3 == 0, weight=1)
        return selection

    def misjudged_in(self, batch: Any) -> int:
        return int(np.count_nonzero(batch[self.tag] % 3))

    def torn_in_file(self, path: str) -> int:
        return sum(map(self.torn_in, read_log(path, 1 + 2**18 // self.words)))

    def read_otherwise(self) -> tuple[int, int]:
        """Rows read, and torn, through the other ways to read."""
        if self.rows.reads_a_store:
            batch = self.buffer[-8:]
            return batch.size, self.torn_in(batch)
        with self.buffer.view(max(1, min(8, self.buffer.capacity // 8)), timeout=0) as view:
            before = view["tag"].copy()
            return view.size, self.torn_in(view) + int((view["tag"] != before).sum())

    def audit(self, rows: Array, ledger: Ledger) -> None:
        """An acknowledged row is there, whole, unless something explains its absence."""
        ids, tags = map(np.ascontiguousarray, rows)
        arrays = self.buffer._ring.read(self.rows, ids)
        stored, found = self.rows.nest(arrays.outputs), arrays.ids >= 0
        ledger.torn += int((found & ((stored[self.tag] != tags) | self._is_torn(stored))).sum())
        evicted = ~found & (self._may_be_absent(ids) | _is_doomed(tags))
        ledger.found += int(found.sum())
        ledger.evicted += int(evicted.sum())
        ledger.lost += int((~found & ~evicted).sum())

    def _may_be_absent(self, ids: Array) -> Array:
        in_update = np.any([updates.has(ids) for updates in self.updates], axis=0)
        # A row that is stored, and could not be read, was in a stopped learner's update.
        in_update = in_update | (self.buffer._core.stamps(ids) != 0)
        span = self.buffer._ring.span()
        out_of_room = (ids < span.evicted) & (not self._fits)
        explained: Array = (span.end > ids + self.buffer.capacity) | out_of_room | in_update
        return explained

    def differences_after_reload(self, path: str) -> int:
        """With everyone gone: the rows that a checkpoint gives back otherwise, or not at all."""
        self.buffer.save(path)
        differences, ids = 0, self.buffer._ring.stored_ids()
        # Into a file, since shared memory may have no room for a second buffer.
        with type(self.buffer).load(path, path=f"{path}.ring") as loaded:
            loaded.check()
            plan = Plan.of_rows(loaded._layout)
            for part in np.array_split(ids, 1 + len(ids) * self.words // 2**21):
                ours, theirs = (
                    self.buffer._ring.read(self.rows, part),
                    loaded._ring.read(plan, part),
                )
                payloads = (plan.nest(rows.outputs)[self.payload] for rows in (ours, theirs))
                differ = (theirs.ids != ours.ids) | unequal(*payloads)
                differences += int((differ & (ours.ids >= 0)).sum())
        return differences


class StepWorkload(RowWorkload):
    """A step's action and observation spell its tag, which is one more than the last row's."""

    payload, tag = "obs", "action"

    def _create(self, payload: Field, capacity: int, options: dict[str, Any]) -> Any:
        return TrajectoryBuffer.create(payload, Field((), "int64"), capacity, **options)

    def write(self, tag: int, rng: random.Random) -> Iterator[Written]:
        writer = self.buffer.writer()
        while True:
            tag = _next_series(tag)
            writer.reset(self.spell(tag))
            written, steps, ending = Written([], [], []), rng.randint(1, ROUND), rng.randrange(3)
            for step in range(1, steps + 1):
                obs, last = self.spell(tag := tag + 1), step == steps
                start = time.perf_counter_ns()
                written.ids.append(
                    writer.step(tag, obs, 1.0, last and ending == 1, last and ending == 2)
                )
                written.nanoseconds.append(time.perf_counter_ns() - start)
                written.tags.append(tag)
            yield written

    def sample(self, source: Any) -> Any:
        return source.sample(_BATCH, n_step=3, gamma=1.0)

    def _going_with(self, ids: Array) -> Array:
        """Those of its episode's steps that it can reach."""
        window = {"length": ROUND, "pad": True, "fields": ["action"], "partial": True}
        steps: Array = self.buffer.get(ids, **window).step_ids.ravel()
        return steps[steps >= 0]

    def torn_in(self, batch: Any) -> int:
        before, steps = batch["action"] - 1, batch["reward"].astype(np.int64)
        wrong = self.spell.differ(batch["obs"], before) | self.spell.differ(
            batch["next_obs"], before + steps
        )
        return int((wrong | (steps < 1) | (steps > 3)).sum())

    def _is_torn(self, rows: Any) -> Array:
        return self.spell.differ(rows["obs"], rows["action"])

    def update(self, batch: Any, updates: Updates, rng: random.Random) -> int:
        """Windows check every value, so it writes the same ones. Links must survive that."""
        ids = batch.ids[:8]
        return self._rewrite(ids, updates, action=batch["action"][:8], reward=np.ones(len(ids)))

    def read_otherwise(self) -> tuple[int, int]:
        read, torn = zip(
            self._read_sequences(), self._read_across_resets(), self._read_futures(), strict=True
        )
        return sum(read), sum(torn)

    def _read_across_resets(self) -> tuple[int, int]:
        batch = self.buffer.sample_sequences(8, 4, burn_in=2, same_episode=False, partial=True)
        tags = batch["action"]
        wrong = self.spell.differ(batch["next_obs"], tags) | self.spell.differ(
            batch["obs"], tags - 1
        )
        before = np.where(batch["is_first"][:, 1:], _next_series(tags[:, :-1]), tags[:, :-1])
        wrong[:, 1:] |= tags[:, 1:] != before + 1
        return batch.size, int(wrong.any(-1).sum())

    def _read_futures(self) -> tuple[int, int]:
        batch = self.buffer.sample(8, future=0.9)
        return batch.size, int(
            self.spell.differ(batch["future_obs"], batch["action"] - 1 + batch["gap"]).sum()
        )

    def _read_sequences(self) -> tuple[int, int]:
        batch = self.buffer.sample_sequences(8, 4, burn_in=2, pad=True)
        tags = (batch["action"][:, 2:3] + np.arange(-2, 4)) * batch["mask"]
        wrong = (batch["action"] != tags) | self.spell.differ(batch["next_obs"], tags)
        return batch.size, int(
            (wrong | self.spell.differ(batch["obs"], tags - batch["mask"])).any(-1).sum()
        )
