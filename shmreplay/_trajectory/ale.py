"""ale-py's vector environment, which with `life_loss_info=True` ends episodes without a reset.

It does not say whether that option is on. But a game's frame counter falls behind the emulator's at
each reset, and at no other time. A life that follows another without one is a new episode, which
starts from the observation on which the last ended.
"""

from typing import Any

import numpy as np

from .._ring.steps import INDEX, TAIL
from .._shm.waiting import Deadline
from .._values.autoreset import NEXT_STEP, per_environment
from .._values.types import Array, Ids, Numbers, Value, VectorInfo
from .chains import Chains
from .writers import VectorWriter


def is_ale(envs: Any) -> bool:
    return hasattr(getattr(envs, "unwrapped", envs), "ale")


class AleVectorWriter(VectorWriter):
    def __init__(self, owner: object, chains: Chains, mode: str) -> None:
        super().__init__(owner, chains, mode)
        self._games = np.full(len(self._lanes), -1)  # the frame at which each game began
        self._games_now = self._games  # as of the step being recorded
        self._at_ending: list[Array] = []  # the observations of the last step that had an ending

    def step(
        self,
        /,
        action: Value,
        next_obs: Value,
        reward: Numbers,
        terminated: Numbers,
        truncated: Numbers,
        info: VectorInfo | None = None,
        *,
        priority: Numbers | None = None,
        timeout: float | None = None,
        **extras: Value,
    ) -> Ids:
        self._games_now = self._games_in(info)
        if self._mode == NEXT_STEP and self._at_ending:
            self._open_next_lives(timeout)
        ids = super().step(
            action,
            next_obs,
            reward,
            terminated,
            truncated,
            info,
            priority=priority,
            timeout=timeout,
            **extras,
        )
        self._games, self._at_ending = self._games_now, []
        if self._mode == NEXT_STEP and np.count_nonzero(self._state[:, INDEX] < 0):
            observations = self._convert(self._rows.observation, (next_obs,), {})
            self._at_ending = [array.copy() for array in observations]
        return ids

    def _games_in(self, info: Any) -> Array:
        frames = per_environment(info, "frame_number")
        in_game = per_environment(info, "episode_frame_number")
        if frames is None or in_game is None or frames[0] is None:
            return np.full(len(self._lanes), -1)
        games: Array = np.subtract(frames, in_game)
        return games

    def _same_game(self) -> Array:
        same: Array = (self._games_now == self._games) & (self._games >= 0)
        return same

    def _open_next_lives(self, timeout: float | None) -> None:
        self._chains.require_mine()
        going_on = self._same_game() & (self._state[:, INDEX] < 0) & (self._state[:, TAIL] >= 0)
        if going_on.any():
            observations = [array[going_on] for array in self._at_ending]
            self._chains.open(observations, self._lanes[going_on], Deadline(timeout))

    def _final(self, observations: list[Array], ended: Array, info: Any) -> list[Array]:
        """Without a reset `final_obs` is stale, and the observation is itself the final one."""
        return super()._final(observations, ended & ~self._same_game(), info)
