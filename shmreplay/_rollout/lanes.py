"""A rollout's shared block, and the words that say who fills which lane.

The body has a `round` word, raised by `reset`; for each lane an `owner` token and a `finished`
word; then one contiguous [num_steps, num_envs, ...] array for each field. Only a lane's owner
writes its data, and it sets `finished` to the round, plus one, last. So a writer that dies, or is
overtaken by a reset, leaves a lane that is simply not finished.
"""

import collections
from collections.abc import Iterable
from typing import cast

import numpy as np

from .. import _core
from .._arguments import brief
from .._shm.owners import VACANT, Owners
from .._shm.seats import read_seats
from .._shm.segment import Segment
from .._values.types import Array
from .layout import RolloutLayout

_MOST_NAMED = 8  # writers, in a message


class Lanes:
    def __init__(self, segment: Segment) -> None:
        self.segment, self.core = segment, segment.core
        self.layout = cast(RolloutLayout, segment.blueprint)
        self._round = segment.header.body_at
        self.owners = Owners(self.core, self._round + 8)
        self._finished = self._round + 8 + 8 * self.layout.num_envs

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

    def is_finished(self, lane: int, round_: int) -> bool:
        return self.core.load(self._finished + 8 * lane) == round_ + 1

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

    def claim(self, lanes: list[int], token: int) -> None:
        """All the lanes or none."""
        if taken := set(lanes) - set(self.owners.claim(lanes, len(lanes), token)):
            raise ValueError(
                f"lane {min(taken)} has a living writer; close it, or take other lanes"
            )

    def unfinished(self) -> tuple[str, set[int]]:
        """For a timeout's message: the lanes that are missing, and their writers' pids."""
        seats, lanes = read_seats(self.core), collections.defaultdict(list)
        for lane in np.flatnonzero(~self.finished(self.round())).tolist():
            has_writer = self.owners.is_living(owner := self.owners.of(lane))
            lanes[_core.token_seat(owner) if has_writer else -1].append(lane)
        pids = {seat: seats[seat].pid for seat in lanes if 0 <= seat < len(seats)}
        parts = [
            f"{brief(some)}, " + (f"which pid {pids[seat]} writes" if seat in pids else "unclaimed")
            for seat, some in list(lanes.items())[:_MOST_NAMED]
        ]
        more = "; and more" * (len(lanes) > _MOST_NAMED)
        return f"lanes to be finished: {'; '.join(parts)}{more}", set(pids.values())

    def take_deserted(self, round_: int) -> list[int]:
        """Unfinished lanes whose writer has gone. Each is returned once, and is vacant after."""
        deserted, gone = [], {}
        for lane in np.flatnonzero(~self.finished(round_)).tolist():
            if (owner := self.owners.of(lane)) not in gone:
                gone[owner] = self.owners.is_gone(owner)
            # It may have finished between our first look and its going.
            unfinished = gone[owner] and not self.is_finished(lane, round_)
            if unfinished and self.owners.swap(lane, owner, VACANT):
                deserted.append(lane)
        return deserted
