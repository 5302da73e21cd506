"""`AllShards`: the source that draws from every shard as if they were one buffer."""

import functools
import math
import pickle
import time
from typing import Any

import numpy as np
from ray import cloudpickle

from .._errors import EmptyError, ShutDownError, StillEmptyError
from .._reading.at_random import Draws
from .._reading.destinations import copy_into, require_device
from .._reading.pooled import draw_as_one, require_one_law
from .._reading.source import Source
from .._reading.windows.window import Window, window_of
from .._shm.supervision import check_collectors
from .._shm.waiting import Deadline
from .._values.batch import SequenceBatch, first_rows, from_halves, halves
from . import shard
from .calls import PATIENCE, Calls


class AllShards(Source[Window]):
    def __init__(self, calls: Calls, has_episodes: bool, seed: int | None) -> None:
        self._calls, self._has_episodes = calls, has_episodes
        self._rng, self._count = np.random.default_rng(seed), len(calls.actors)
        self._shares = np.ones(self._count) / self._count  # as of the last sample
        self.largest_id = 0  # that it has handed out

    def window(self, keywords: dict[str, Any]) -> Window:
        window, (_, local) = window_of(keywords, self._has_episodes), self._calls.here()
        if local is not None:
            local._source.windows.planned(window)  # for its errors
        return window

    def draw(self, window: Window, draws: Draws, device: Any, out: Any, deadline: Deadline) -> Any:
        require_one_law(draws, "a ShardedBuffer")
        require_device(out, device)
        patience = PATIENCE if deadline.forever else max(deadline.timeout, PATIENCE)
        draw_pieces = functools.partial(self._draw_pieces, patience=patience)
        result = draw_as_one(draw_pieces, window, draws, self._rng, in_turn=False)
        largest = (int(half.ids.max(initial=0)) for half in halves(result))
        self.largest_id = max(self.largest_id, *largest)
        if out is not None:
            return copy_into(out, result, draws.missing_from(result))
        return result if device is None else from_halves([h.to(device) for h in halves(result)])

    def draw_patiently(
        self, window: Window, draws: Draws, device: Any, out: Any, deadline: Deadline
    ) -> Any:
        while True:
            try:
                return self.draw(window, draws, device, out, deadline)
            except EmptyError as error:
                self._pause(deadline, error)

    def _pause(self, deadline: Deadline, error: EmptyError) -> None:
        if any(self._calls.ask_all("is_shut_down")):
            raise ShutDownError("the buffer has been shut down")
        if deadline.left() <= 0:
            expired, stats = deadline.expired("something to draw"), self._calls.stats()
            counts = {key: stats.get(key, 0) for key in ("size", "added", "capacity")}
            raise StillEmptyError.of(str(error), expired, **counts) from None
        check_collectors()
        time.sleep(0.02)

    def _draw_pieces(self, window: Window, n: int, partial: bool, patience: float) -> list[Any]:
        """Usually one round trip: each shard sends its mass with a few more rows than it owed last
        time. The counts are then drawn from these fresh masses, and any shortfall is fetched."""
        while True:  # again if a shard fails between the two calls
            wanted = {
                i: min(n, math.ceil(n * self._shares[i] + 3 * math.sqrt(n * self._shares[i]) + 1))
                for i in self._calls.reachable()
            }
            drawn, masses = self._fetch(window, wanted, partial, patience), np.zeros(self._count)
            for number, each in drawn.items():
                masses[number] = each.mass * each.drawable
            if not masses.any():
                return [_nothing([each.result for each in drawn.values()])]
            total, self._shares = sum(each.mass for each in drawn.values()), masses / masses.sum()
            counts = self._rng.multinomial(n, masses / masses.sum()).tolist()
            short = {i: count for i, count in enumerate(counts) if count > wanted.get(i, 0)}
            more = self._fetch(window, short, False, patience) if short else {}
            if more.keys() == short.keys() and all(each.mass for each in more.values()):
                drawn |= more
                return [self._piece(i, drawn[i], k, total) for i, k in enumerate(counts) if k]

    def _piece(self, number: int, drawn: shard.Drawn, count: int, total: float) -> Any:
        """The first rows that a shard sent, under ids that name the shard too."""
        pieces = [first_rows(half, count) for half in halves(drawn.result)]
        for piece in pieces:
            piece.ids = piece.ids * self._count + number
            if isinstance(piece, SequenceBatch):
                steps = piece.step_ids
                piece.step_ids = np.where(steps < 0, -1, steps * self._count + number)
            shares = piece.probabilities * np.float32(drawn.mass / total)
            piece.probabilities = np.maximum(shares, np.float32(1e-37))
        return from_halves(pieces)

    def _fetch(
        self, window: Window, counts: dict[int, int], partial: bool, patience: float
    ) -> dict[int, shard.Drawn]:
        """From each shard that answers in time."""
        (here, local), deadline = self._calls.here(), Deadline(patience)
        calls = {
            i: self._calls.actors[i].sample.remote(cloudpickle.dumps((window, n, partial)))
            for i, n in counts.items()
            if i != here
        }
        drawn = {here: shard.draw(local, window, counts[here], partial)} if here in counts else {}
        for number, call in calls.items():
            if reply := self._calls.answer(number, call, deadline):
                drawn[number] = pickle.loads(reply)
        return drawn


def _nothing(results: list[Any]) -> Any:
    """A shard's empty batch, if the call is partial; or else its reason."""
    if not results:
        raise EmptyError("nothing can be drawn: no shard answers")
    if isinstance(results[0], EmptyError):
        raise EmptyError(f"{results[0]}; nor can anything be drawn from another shard")
    return results[0]
