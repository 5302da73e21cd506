"""Stressing an `InferenceChannel`. A call spells its tag, and its answer the tag after that."""

import itertools
import random
import time
from collections.abc import Iterator

import numpy as np

from ..._channel.channel import InferenceChannel
from ..._values.field import Field
from .ledger import Ledger
from .supervisor import HANG_SECONDS
from .trial import IDLE, Actor, Settings, Spelling, Trial

_MOST_LANES = 4  # of one client
_PATIENCE = 0.02  # seconds


class ChannelTrial(Trial):
    """Its writers are clients, and its learners servers."""

    def __init__(self, settings: Settings) -> None:
        self._spell, self._lanes_lost = Spelling(settings), 0
        fields = {"tag": Field((), "int64"), "payload": self._spell.field}
        self.shared = InferenceChannel.create(
            fields, fields, _MOST_LANES * settings.writers, servers=settings.learners
        )
        clients = [Actor("client", self._ask, Ledger(1)) for _ in range(settings.writers)]
        servers = [Actor("server", self._serve, Ledger(1)) for _ in range(settings.learners)]
        super().__init__(clients, servers, [])

    def _ask(self, ledger: Ledger, life: int, rng: random.Random) -> Iterator[str | None]:
        """It often gives a call up, so that late answers have something to go wrong with."""
        count = rng.randint(1, _MOST_LANES)
        client = self.shared.client(count)
        for first in itertools.count(life << 40, 2 * _MOST_LANES):
            tags, start = first + 2 * np.arange(count), time.perf_counter_ns()
            timeout = rng.random() * 0.001 if rng.random() < 0.1 else 2 * HANG_SECONDS
            try:
                answer = client(tags, self._spell(tags), timeout=timeout)
            except TimeoutError:
                yield IDLE
                continue
            ledger.time([time.perf_counter_ns() - start])
            wrong = (answer["tag"] != tags + 1) | self._spell.differ(answer["payload"], tags + 1)
            ledger.wrong += int(wrong.sum())
            ledger.audited = ledger.acknowledged = ledger.acknowledged + count
            yield None

    def _serve(self, ledger: Ledger, life: int, rng: random.Random) -> Iterator[None]:
        """A rival may take every call, so waiting in vain is progress too."""
        size = rng.randint(1, self.shared.lanes)
        requests = self.shared.requests(size, wait=0.0002, timeout=_PATIENCE)
        while True:
            try:
                request = next(requests)
            except TimeoutError:
                yield
                continue
            tags = request["tag"]
            ledger.torn += int(self._spell.differ(request["payload"], tags).sum())
            if rng.random() < 0.95:
                request.reply(tags + 1, self._spell(tags + 1))
                ledger.sampled += request.size
            yield

    def review(self, dead: Actor) -> None:
        """Its successor shows that its lanes are free, since there are few spare ones."""

    def settle(self) -> list[str]:
        stats = self.shared.stats()
        self._lanes_lost = stats["lanes"] - stats["free_lanes"] + stats["servers"]
        return [f"{self._lanes_lost} lanes were lost"] * bool(self._lanes_lost)

    def counts(self) -> dict[str, int]:
        return {"lanes_lost": self._lanes_lost}

    def faulty_rows(self) -> dict[str, int]:
        return {name: self.total(name) for name in ("torn", "wrong")}
