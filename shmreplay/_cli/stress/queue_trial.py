"""Stressing a `SharedQueue`. Every word of a row spells its producer and its number there."""

import functools
import random
import time
from collections.abc import Iterator

import numpy as np

from ..._errors import InvariantError
from ..._queue.queue import SharedQueue
from ..._values.batch import Batch
from ..._values.field import Field
from ..._values.types import Array
from .ledger import Ledger, shared_array
from .trial import IDLE, Actor, Settings, Spelling, Trial
from .workloads import ROUND

_NUMBER_BITS = 40
_PATIENCE = 1  # seconds, after which a worker looks whether the supervisor is still there


class QueueTrial(Trial):
    def __init__(self, settings: Settings) -> None:
        self._spell = Spelling(settings)
        fields = {"tag": Field((), "int64"), "payload": self._spell.field}
        self.shared = SharedQueue.create(fields, settings.capacity)
        self._largest_batch = min(ROUND, settings.capacity // 4)
        # For each producer, a circle of its latest rows: long enough that any is delivered by then.
        self._circle = max(2**22, 8 * settings.capacity)
        self._acknowledged, self._deliveries = shared_array(
            2, settings.writers, self._circle, dtype=np.uint8
        )
        self._own = Ledger(1)
        self._in_hand_at_kills = self._excused = 0
        writers = [
            Actor("writer", functools.partial(self._produce, producer), Ledger(1))
            for producer in range(settings.writers)
        ]
        learners = [Actor("learner", self._consume, Ledger(1)) for _ in range(settings.learners)]
        super().__init__(writers, learners, [])

    def _produce(
        self, producer: int, ledger: Ledger, life: int, rng: random.Random
    ) -> Iterator[str | None]:
        while True:
            if ledger.begun - ledger.settled > self._circle // 2:
                self._audit(producer, ledger, self._circle // 8)
            numbers = ledger.begun + np.arange(rng.randint(1, ROUND))
            ledger.begun += len(numbers)
            payloads = self._spell(tags := producer << _NUMBER_BITS | numbers)
            places, acknowledged = numbers % self._circle, self._acknowledged[producer]
            try:
                if rng.random() < 0.25:
                    self.shared.extend(tags, payloads, timeout=_PATIENCE)
                    acknowledged[places] = 1
                else:
                    nanoseconds = []
                    for place, tag, payload in zip(places, tags, payloads, strict=True):
                        start = time.perf_counter_ns()
                        self.shared.add(tag, payload, timeout=_PATIENCE)
                        acknowledged[place] = 1
                        nanoseconds.append(time.perf_counter_ns() - start)
                    ledger.time(nanoseconds)
                yield None
            except TimeoutError:
                yield IDLE

    def _audit(self, producer: int, ledger: Ledger, count: int) -> None:
        """Settles a producer's oldest rows, and frees their places in the circle."""
        places = (ledger.settled + np.arange(count)) % self._circle
        acknowledged = self._acknowledged[producer, places] > 0
        deliveries = self._deliveries[producer, places]
        self._acknowledged[producer, places] = 0  # first, so that a successor may start over
        self._deliveries[producer, places] = 0
        ledger.acknowledged += int(acknowledged.sum())
        ledger.audited = ledger.acknowledged
        ledger.lost += int((acknowledged & (deliveries == 0)).sum())
        ledger.repeated += int((deliveries > 1).sum())
        ledger.settled += count

    def _consume(self, ledger: Ledger, life: int, rng: random.Random) -> Iterator[str | None]:
        latest = np.full(len(self.writers), -1)
        while True:
            ledger.in_hand = n = rng.randint(1, self._largest_batch)
            start, way = time.perf_counter_ns(), rng.randrange(3)
            try:
                if way:
                    batch = self.shared.take(n, partial=way == 1, timeout=_PATIENCE)
                    ledger.time([time.perf_counter_ns() - start])
                    self._receive(batch, ledger, latest)
                elif self._spell.field.is_variable:  # which cannot be viewed
                    budget = {"payload": n * self._spell.mean_words // 2}
                    batch = self.shared.take(n, at_least=1, budget=budget, timeout=_PATIENCE)
                    self._receive(batch, ledger, latest)
                else:
                    with self.shared.view(n, timeout=_PATIENCE) as batch:
                        tags = self._receive(batch, ledger, latest)
                        time.sleep(0)  # producers get their chance to overwrite it
                        ledger.torn += int(self._spell.differ(batch["payload"], tags).sum())
                yield None if batch.size else IDLE
            except TimeoutError:
                yield IDLE

    def _receive(self, batch: Batch, ledger: Ledger, latest: Array) -> Array:
        """Returns the tags. `latest` is each producer's last number that this consumer saw."""
        tags: Array = batch["tag"].copy()
        producers, numbers = np.divmod(tags, 1 << _NUMBER_BITS)
        whole = ~self._spell.differ(batch["payload"], tags) & np.isin(producers, range(len(latest)))
        ledger.torn += int((~whole).sum())
        for producer in np.unique(producers[whole]):
            own = numbers[whole & (producers == producer)]
            np.add.at(self._deliveries[producer], own % self._circle, 1)
            ledger.misordered += int((np.diff(own, prepend=latest[producer]) < 0).sum())
            latest[producer] = own[-1]
        ledger.sampled += batch.size
        ledger.in_hand = 0
        return tags

    def review(self, dead: Actor) -> None:
        self._in_hand_at_kills += dead.ledger.in_hand
        dead.ledger.in_hand = 0

    def settle(self) -> list[str]:
        for learner in self.learners:
            self.review(learner)
        try:
            self.shared.check()
            latest = np.full(len(self.writers), -1)
            while (batch := self.shared.take(ROUND, partial=True)).size:
                self._receive(batch, self._own, latest)
            removed = self.shared.add(0, self._spell(0), timeout=0)  # ids count the rows
        except (InvariantError, TimeoutError) as error:
            return [str(error)]
        self._excused = min(self._in_hand_at_kills, removed - self._total("sampled"))
        for producer, writer in enumerate(self.writers):
            self._audit(producer, writer.ledger, writer.ledger.begun - writer.ledger.settled)
        return []

    def _total(self, name: str) -> int:
        return self.total(name) + int(getattr(self._own, name))

    def counts(self) -> dict[str, int]:
        """Rows may go only with a killed consumer, and only those that it had removed."""
        return {"dropped": max(0, min(self.total("lost"), self._excused))}

    def faulty_rows(self) -> dict[str, int]:
        faulty = {name: self._total(name) for name in ("torn", "lost", "repeated", "misordered")}
        return faulty | {"lost": faulty["lost"] - self.counts()["dropped"]}
