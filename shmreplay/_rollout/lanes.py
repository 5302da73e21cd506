"""A rollout's shared block, and the words that say who fills which lane.

The body has a `round` word, raised by `reset`; for each lane an `owner` token and a `finished`
word; then one contiguous [num_steps, num_envs, ...] array for each field. Only a lane's owner
writes its data, and it sets `finished` to the round, plus one, last. So a writer that dies, or is
overtaken by a reset, leaves a lane that is simply not finished.
"""

from collections.abc import Iterable
from typing import cast

import numpy as np

from .. import _core
from .._shm.segment import Segment
from .._values.types import Array
from .layout import RolloutLayout

VACANT, LEFT = 0, -1  # owners that are no token: none yet, and one that closed


class Lanes:
    def __init__(self, segment: Segment) -> None:
        self.segment, self.core = segment, segment.core
        self.layout = cast(RolloutLayout, segment.blueprint)
        self._round = segment.header.body_at
        self._owners = self._round + 8
        self._finished = self._owners + 8 * self.layout.num_envs

    def round(self) -> int:
        return self.core.load(self._round)

    def next_round(self) -> None:
        while not self.core.compare_swap(self._round, current := self.round(), current + 1):
            pass

    def finished(self, round_: int) -> Array:
        """Which lanes are finished. Their data may be read once this has returned."""
        words = np.ndarray(
            self.layout.num_envs, np.int64, self.segment.body(), self._finished - self._round
        )
        finished: Array = words == round_ + 1
        _core.fence()
        return finished

    def valid_steps(self) -> int:
        """In finished lanes. Needs no seat."""
        body = self.segment.body()
        finished = self.finished(body[:8].view(np.int64).item())
        valid = self.layout.schema.nest(self.layout.columns(body))["valid"]
        return int(np.count_nonzero(valid if finished.all() else valid & finished))

    def mark(self, lanes: Iterable[int], finished_round: int) -> None:
        """Round -1 marks them unfinished."""
        for lane in lanes:
            word = self._finished + 8 * lane
            self.core.compare_swap(word, self.core.load(word), finished_round + 1)

    def _is_gone(self, owner: int) -> bool:
        return owner == LEFT or (owner != VACANT and not self.core.is_alive(owner))

    def claim(self, lanes: list[int], token: int) -> None:
        """All the lanes or none; see `release`."""
        claimed = []
        try:
            for lane in lanes:
                word = self._owners + 8 * lane
                while True:
                    owner = self.core.load(word)
                    if owner != VACANT and not self._is_gone(owner):
                        raise ValueError(
                            f"lane {lane} has a living writer; close it, or take other lanes"
                        )
                    if self.core.compare_swap(word, owner, token):
                        break
                claimed.append((word, owner))
        except BaseException:
            for word, owner in claimed:
                self.core.compare_swap(word, token, owner)
            raise

    def release(self, lanes: list[int], token: int) -> None:
        for lane in lanes:
            self.core.compare_swap(self._owners + 8 * lane, token, LEFT)

    def take_orphans(self, round_: int) -> list[int]:
        """Unfinished lanes whose writer has gone. Each is returned once, and is vacant after."""
        orphans, gone = [], {}
        for lane in np.flatnonzero(~self.finished(round_)).tolist():
            owner = self.core.load(word := self._owners + 8 * lane)
            if owner not in gone:
                gone[owner] = self._is_gone(owner)
            # It may have finished between our first look and its going.
            unfinished = gone[owner] and self.core.load(self._finished + 8 * lane) != round_ + 1
            if unfinished and self.core.compare_swap(word, owner, VACANT):
                orphans.append(lane)
        return orphans
