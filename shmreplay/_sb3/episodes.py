"""`EpisodeBacking`: a `TrajectoryBuffer` by position.

Resets take slots and writers interleave, so a position cannot be worked out from an id. Positions
count only the steps that were added here, and a table keeps their ids.
"""

from typing import Any

import numpy as np

from .._errors import EmptyError
from .._trajectory.buffer import TrajectoryBuffer
from .._trajectory.writers import VectorWriter
from .._values.nesting import flatten_tree, map_tree
from .._values.types import Array
from .returns import Normalize, n_step_transitions
from .steps import Step


class EpisodeBacking:
    def __init__(self, shared: TrajectoryBuffer, n_envs: int, pos: int, full: bool) -> None:
        self.shared, self._n_envs = shared, n_envs
        self.buffer_size = max(shared.capacity // n_envs - 1, 1)
        self.pos, self.full = pos % self.buffer_size, full
        self._ids = np.full((self.buffer_size, n_envs), -1)
        self._writer: VectorWriter | None = None
        # Each environment's next observation, while its episode lasts.
        self._expected: list[Array] = []
        self._open = np.zeros(n_envs, bool)

    def add(self, step: Step) -> None:
        if self._writer is None:
            self._writer = self.shared.vector_writer(self._n_envs, autoreset_mode="Disabled")
        # An environment may have been reset without an ending, as `learn` does.
        for expected, found in zip(self._expected, self._flat(step.obs), strict=False):
            self._open &= (expected == found).all(axis=1)
        if not self._open.all():
            self._writer.reset(step.obs, ~self._open)
        self._ids[self.pos] = self._writer.step(
            step.action, step.next_obs, step.reward, step.terminated, step.truncated
        )
        self._expected = [array.copy() for array in self._flat(step.next_obs)]
        self._open = ~(step.terminated | step.truncated)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def _flat(self, obs: Any) -> list[Array]:
        return [array.reshape(self._n_envs, -1) for array in flatten_tree(obs)]

    def cut(self) -> None:
        """End the open episodes now, as truncated."""
        if self._writer is not None:
            self._writer.close()
        self._writer, self._open[:] = None, False

    def clear(self) -> None:
        self.shared.clear()
        self.pos, self.full, self._open[:] = 0, False, False

    def sample(
        self, batch_size: int, n_steps: int, gamma: float, normalize: Normalize
    ) -> dict[str, Any]:
        try:
            steps = self.shared.sample_sequences(batch_size, n_steps, pad=True)
        except EmptyError:  # no episode is n steps old yet
            steps = self.shared.sample_sequences(batch_size, 1)
        return n_step_transitions(steps, gamma, normalize)

    def get(
        self, positions: Array, envs: Array, n_steps: int, gamma: float, normalize: Normalize
    ) -> dict[str, Any]:
        """An open episode's newest steps get as many successors as they have."""
        ids, left = self._ids[positions, envs], np.arange(len(positions))
        parts, places = [], []
        for length in range(n_steps, 0, -1):
            steps = self.shared.get(ids[left], length=length, pad=True, partial=True)
            found = np.isin(ids[left], steps.ids)
            parts.append(n_step_transitions(steps, gamma, normalize))
            places.append(left[found])
            left = left[~found]
            if not len(left):
                break
        else:
            raise IndexError(
                f"position {positions[left[0]]} holds no step: it was evicted, since resets and "
                "other writers take slots too, or was not added through this object; use sample()"
            )
        order = np.argsort(np.concatenate(places))
        batch: dict[str, Any] = map_tree(lambda *arrays: np.concatenate(arrays)[order], *parts)
        return batch
