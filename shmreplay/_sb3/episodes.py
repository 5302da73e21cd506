"""`EpisodeBacking`: a `TrajectoryBuffer` by position.

Resets take slots and writers interleave, so a position cannot be worked out from an id. Positions
count only the steps that were added here, and a table keeps their ids.
"""

import contextlib
from typing import Any

import numpy as np

from .._errors import EmptyError
from .._trajectory.buffer import TrajectoryBuffer
from .._trajectory.writers import VectorWriter
from .._values.nesting import flatten_tree, map_tree
from .._values.types import Array
from .returns import Normalize, n_step_transitions
from .stacks import Stacks, are_equal
from .steps import Step, with_odds


class EpisodeBacking:
    def __init__(self, shared: TrajectoryBuffer, n_envs: int, pos: int, full: bool) -> None:
        self.shared, self._n_envs, ring = shared, n_envs, shared._access.ring
        self.buffer_size = max(shared.capacity // n_envs - ring.layout.frame_stack, 1)
        self._stacks = Stacks(ring) if ring.layout.frame_stack > 1 else None
        self.pos, self.full = pos % self.buffer_size, full
        self._ids = np.full((self.buffer_size, n_envs), -1)
        self._writer: VectorWriter | None = None
        # Each environment's next observation, while its episode lasts.
        self._expected: list[Array] = []
        self._open = np.zeros(n_envs, bool)

    def add(self, step: Step) -> None:
        given = step.next_obs
        step, jumps = self._stacks.storable(step) if self._stacks else (step, None)
        if self._writer is None:
            self._writer = self.shared.vector_writer(self._n_envs, autoreset_mode="Disabled")
        # An environment may have been reset without an ending, as `learn` does.
        for expected, found in zip(self._expected, flatten_tree(step.obs), strict=False):
            self._open &= are_equal(expected, found)
        if not self._open.all():
            self._writer.reset(step.obs, ~self._open)
        self._ids[self.pos] = self._writer.step(
            step.action, step.next_obs, step.reward, step.terminated, step.truncated
        )
        self._expected = [array.copy() for array in flatten_tree(given)]
        self._open = ~(step.terminated | step.truncated)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0
        if jumps is not None:
            with contextlib.suppress(Exception):  # the step is stored, and the next one tries again
                self._writer.reset(given, jumps)
                self._open |= jumps

    def cut(self) -> None:
        """End the open episodes now, as truncated."""
        if self._writer is not None:
            self._writer.close()
        self._writer, self._open[:] = None, False

    def clear(self) -> None:
        self.shared.clear()
        self.pos, self.full, self._open[:] = 0, False, False

    def sample(
        self, batch_size: int, beta: float, n_steps: int, gamma: float, normalize: Normalize
    ) -> dict[str, Any]:
        if n_steps > 1:
            with contextlib.suppress(EmptyError):  # no episode is n steps old yet
                steps = self.shared.sample_sequences(batch_size, n_steps, pad=True, beta=beta)
                return self._as_added(n_step_transitions(steps, gamma, normalize))
        batch = with_odds(self.shared.sample(batch_size, beta=beta))
        discount, reward = np.full(batch_size, gamma), normalize(batch["reward"])
        return self._as_added(
            batch | {"discount": discount, "reward": reward, "last": batch["ids"]}
        )

    def _as_added(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self._stacks:
            self._stacks.put_in_openings(batch["next_obs"], batch["terminated"], batch["last"])
        return batch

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
        return self._as_added(map_tree(lambda *arrays: np.concatenate(arrays)[order], *parts))
