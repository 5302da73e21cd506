"""A vector writer for environments that may end an episode without a reset, as at a lost life.

A life that follows another is a new episode, which starts from the observation that ended the last.
"""

from typing import Any

import numpy as np

from .._ring.steps import INDEX, TAIL
from .._shm.interrupts import counted
from .._values.autoreset import NEXT_STEP, Autoreset
from .._values.ragged import take_rows
from .._values.types import Array, Ids, Numbers, Value, VectorInfo
from .chains import Chains
from .writers import VectorWriter


class AleVectorWriter(VectorWriter):
    def __init__(self, owner: object, chains: Chains, autoreset: Autoreset) -> None:
        super().__init__(owner, chains, autoreset)
        self._autoreset = autoreset
        self._not_reset = np.zeros(autoreset.count, bool)  # as of the step being recorded
        self._at_ending: list[Array] = []  # the observations of the last step that had an ending

    @counted
    def step(
        self,
        /,
        action: Value,
        next_obs: Value,
        reward: Numbers,
        terminated: Numbers,
        truncated: Numbers,
        info: VectorInfo | None = None,
        **keywords: Any,
    ) -> Ids:
        self._not_reset = self._autoreset.not_reset(info)
        if self._mode == NEXT_STEP and self._at_ending:
            self._open_next_lives(keywords.get("timeout"))
        ids = None
        try:
            ids = super().step(action, next_obs, reward, terminated, truncated, info, **keywords)
            self._note_recorded(next_obs)
        except BaseException as error:
            if ids is not None or getattr(error, "stored", None):  # so Ctrl-C came too late
                self._note_recorded(next_obs)
            raise
        return ids

    def _note_recorded(self, next_obs: Value) -> None:
        self._autoreset.recorded()
        self._at_ending = []
        if self._mode == NEXT_STEP and np.count_nonzero(self._state[:, INDEX] < 0):
            observations = self._chains.convert_observations(next_obs, True)
            self._at_ending = [take_rows(array, self._env_ids) for array in observations]

    def _open_next_lives(self, timeout: float | None) -> None:
        self._chains.require_mine()
        going_on = self._not_reset & (self._state[:, INDEX] < 0) & (self._state[:, TAIL] >= 0)
        if going_on.any():
            obs = self._rows.observation.nest(self._at_ending)["obs"]
            self._open(obs, True, self._env_ids[going_on], timeout)

    def _ready_finals(self, info: Any) -> object:
        return None

    def _final(self, observations: list[Array], ended: Array, info: Any) -> list[Array]:
        """Without a reset `final_obs` is stale, and the observation is itself the final one."""
        return super()._final(observations, ended & ~self._not_reset, info)
