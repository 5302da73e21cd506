"""`RowBacking`: a `ReplayBuffer` by position.

Rows fill the positions in the order of their ids, `n_envs` at a time, whoever added them. The first
has the id `_origin`, which is 0 until the buffer is cleared, since ids are not reused. Positions
have no holes, so while removed rows leave some, the others are closed up, oldest first.
"""

import functools
from typing import Any

import numpy as np
import torch

from .._replay.buffer import ReplayBuffer
from .._values.nesting import map_tree
from .._values.types import Array, Ids
from .steps import Step, with_odds

_FIELD_OF = {
    "observations": "obs",
    "next_observations": "next_obs",
    "actions": "action",
    "rewards": "reward",
}


class RowBacking:
    def __init__(self, shared: ReplayBuffer, n_envs: int) -> None:
        self.shared, self._n_envs = shared, n_envs
        self.buffer_size = shared.capacity // n_envs
        self._origin = 0
        self._survey()

    def _survey(self) -> range:
        """The oldest row's id to the newest's. Also moves `_origin` after any process's `clear`."""
        if not len(self.shared):
            return range(self._origin, self._origin)
        oldest, newest = self.shared[[0, -1]].ids.tolist()
        ids = range(oldest, newest + 1)
        if len(ids) < self.shared.capacity and not self.shared._access.is_full():
            self._origin = oldest
        return ids

    def _added(self) -> int:
        """Rows since the last `clear`, overwritten ones too."""
        if self.shared._access.has_removed_rows():
            return len(self.shared)
        return self._survey().stop - self._origin

    @property
    def pos(self) -> int:
        return self._added() % self.shared.capacity // self._n_envs % self.buffer_size

    @property
    def full(self) -> bool:
        return self._added() >= self.buffer_size * self._n_envs

    def add(self, step: Step) -> None:
        self.shared.extend(*step)

    def clear(self) -> None:
        self._origin = self._survey().stop
        self.shared.clear()

    def array(self, name: str) -> Any:
        """One of Stable-Baselines3's arrays, read-only; for dict observations, a dict of them."""
        self._survey()
        capacity, slots = self.shared.capacity, None
        if self.shared._access.has_removed_rows():
            slots = self.shared.ids() % capacity
        by_position = functools.partial(self._by_position, slots)
        return map_tree(by_position, _by_slot(self.shared.arrays(), name))

    def _by_position(self, slots: Ids | None, by_slot: Array) -> Array:
        """A view if it can be one: if position 0 is in the first slot, and no row is left out."""
        if slots is None:
            first_slot = self._origin % self.shared.capacity
            rows = np.roll(by_slot, -first_slot, axis=0) if first_slot else by_slot
        else:
            rows = np.zeros_like(by_slot)
            rows[: len(slots)] = by_slot[slots]
        shape = (self.buffer_size, self._n_envs, *rows.shape[1:])
        array = rows[: self.buffer_size * self._n_envs].reshape(shape)
        array.flags.writeable = False  # a write to a copy would be lost without a word
        return array

    def sample(self, batch_size: int, beta: float, device: torch.device | None) -> dict[str, Any]:
        return with_odds(self.shared.sample(batch_size, beta=beta, device=device))

    def get(self, positions: Array, envs: Array) -> dict[str, Any]:
        if self.shared._access.has_removed_rows():
            return with_odds(self.shared[positions * self._n_envs + envs])
        ids = self._survey()
        ages = (self._origin + positions * self._n_envs + envs - ids.start) % self.shared.capacity
        if self.shared._access.is_full():  # writers may be replacing rows that `ids` left out
            ages = np.minimum(ages, len(ids) - 1)
        for position in positions[ages >= len(ids)]:
            raise IndexError(f"position {position} holds no step yet; expected one below size()")
        # From the nearer end, so that an age stays in range while some slots are being written.
        return with_odds(self.shared[np.where(ages > len(ids) // 2, ages - len(ids), ages)])


def _by_slot(fields: dict[str, Any], name: str) -> Any:
    if name == "dones":
        return (fields["terminated"] | fields["truncated"]).astype(np.float32)
    if name == "timeouts":  # a collector may set both flags, and then the episode has terminated
        return (fields["truncated"] & ~fields["terminated"]).astype(np.float32)
    return fields[_FIELD_OF[name]]
