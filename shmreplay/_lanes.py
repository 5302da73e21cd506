"""A rollout's shared block, and the words that say who fills which lane.

The body has a `round` word, raised by `reset`; for each lane an `owner` token and a `finished`
word; then one contiguous [num_steps, num_envs, ...] array for each field. Only a lane's owner
writes its data, and it sets `finished` to the round, plus one, last. So a writer that dies, or is
overtaken by a reset, leaves a lane that is simply not finished.
"""

import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from . import _core
from ._arguments import integer, real
from ._field import Field
from ._header import round_up
from ._layout import MAX_BODY_BYTES
from ._schema import Path, Schema, label, with_extras
from ._segment import Segment
from ._values import Array

MAX_LANES = 2**20
VACANT, LEFT = 0, -1  # owners that are no token: none yet, and one that closed
_FLAG = Field((), "bool")
_SCALARS = {
    "reward": Field(),
    "terminated": _FLAG,
    "truncated": _FLAG,
    "value": Field(),
    "log_prob": Field(),
}
COMPUTED = {"advantage": Field(), "returns": Field(), "reward_to_go": Field(), "valid": _FLAG}


class RolloutLayout:
    def __init__(
        self,
        observation: Any,
        action: Any,
        num_envs: int,
        num_steps: int,
        extras: Any,
        gamma: float,
        gae_lambda: float,
    ) -> None:
        self.num_envs = integer("num_envs", num_envs, 1, MAX_LANES)
        self.num_steps = integer("num_steps", num_steps, 1)
        self.gamma, self.gae_lambda = (
            real("gamma", gamma, 0, 1),
            real("gae_lambda", gae_lambda, 0, 1),
        )
        fixed = {"obs": observation, "action": action, **_SCALARS}
        self.added = with_extras(fixed, extras, (*COMPUTED, "final_value"))
        self.schema = Schema(self.added.tree() | COMPUTED)
        self.capacity = self.num_envs * self.num_steps
        self.offsets: dict[Path, int] = {}
        end = 8 + 16 * self.num_envs
        for path, field in self.schema.leaves.items():
            if field.store_as is not None or field.compress:
                raise ValueError(
                    f"{label(path)}: a rollout is read in place; drop store_as and compress"
                )
            self.offsets[path] = round_up(end, 64)
            end = self.offsets[path] + self.capacity * math.prod(field.shape) * field.dtype.itemsize
        self.body_bytes = end
        if end > MAX_BODY_BYTES:
            raise ValueError(
                f"{self.num_steps:,} steps of {self.num_envs:,} environments are too many"
            )

    def describe(self) -> dict[str, Any]:
        options = {
            name: getattr(self, name) for name in ("num_envs", "num_steps", "gamma", "gae_lambda")
        }
        return {"kind": "RolloutBuffer", "fields": self.added.to_json(), **options}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> "RolloutLayout":
        options = dict(options)
        extras = Schema.from_json(options.pop("fields")).tree()
        observation, action = extras.pop("obs"), extras.pop("action")
        extras = {name: field for name, field in extras.items() if name not in _SCALARS}
        return cls(observation, action, extras=extras, **options)

    def core(
        self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int
    ) -> _core.Seats:
        return _core.Seats(mapping, lock_fd, probe_fd)

    def columns(self, body: Array) -> list[Array]:
        return [
            np.ndarray(
                (self.num_steps, self.num_envs, *field.shape), field.dtype, body, self.offsets[path]
            )
            for path, field in self.schema.leaves.items()
        ]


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
        while not self.core.swap(self._round, current := self.round(), current + 1):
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
        return int(self.layout.columns(body)[-1][:, finished].sum())

    def mark(self, lanes: Iterable[int], finished_round: int) -> None:
        """Round -1 marks them unfinished."""
        for lane in lanes:
            word = self._finished + 8 * lane
            self.core.swap(word, self.core.load(word), finished_round + 1)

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
                    if self.core.swap(word, owner, token):
                        break
                claimed.append((word, owner))
        except BaseException:
            for word, owner in claimed:
                self.core.swap(word, token, owner)
            raise

    def release(self, lanes: list[int], token: int) -> None:
        for lane in lanes:
            self.core.swap(self._owners + 8 * lane, token, LEFT)

    def take_orphans(self, round_: int) -> list[int]:
        """Unfinished lanes whose writer has gone. Each is returned once, and is vacant after."""
        orphans, gone = [], {}
        for lane in np.flatnonzero(~self.finished(round_)).tolist():
            owner = self.core.load(word := self._owners + 8 * lane)
            if owner not in gone:
                gone[owner] = self._is_gone(owner)
            # It may have finished between our first look and its going.
            unfinished = gone[owner] and self.core.load(self._finished + 8 * lane) != round_ + 1
            if unfinished and self.core.swap(word, owner, VACANT):
                orphans.append(lane)
        return orphans
