"""`Writer` and `VectorWriter`: from an environment's results to a `TrajectoryBuffer`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._ring.priorities import LeafValues, one_each
from .._ring.steps import INDEX, TAIL
from .._ring.write import PER_LANE, Links
from .._shm.handle import StaysInProcess
from .._shm.interrupts import uninterrupted
from .._shm.waiting import Deadline
from .._values.autoreset import NEXT_STEP, SAME_STEP, per_environment
from .._values.convert import as_array, fit
from .._values.schema import Schema
from .._values.types import Array, Ids, Numbers, Value, VectorInfo
from .chains import Chains

_ONLY_LANE = np.zeros(1, np.int64)


class _BaseWriter(StaysInProcess):
    def __init__(self, owner: object, chains: Chains) -> None:
        self._owner = owner  # keeps the handle open
        self._chains, self._rows = chains, chains.rows
        self._state, self._links = chains.state, Links(chains.state)
        self._stacked = chains.rows.stack > 1

    @uninterrupted
    def close(self) -> None:
        """End any open episode as truncated, and release deferred steps at the default priority.

        Garbage collection, closing the buffer, and the death of this process do the same.
        """
        self._chains.close()


class Writer(_BaseWriter):
    """Records one environment, from one thread at a time. Made by `TrajectoryBuffer.writer`."""

    def reset(self, obs: Value, *, timeout: float | None = None) -> None:
        """Start an episode. One that was still open ends as truncated."""
        self._chains.require_mine()
        arrays = self._rows.observation.convert(
            (obs,), {}, batched=False, hint="; use vector_writer() for several"
        )
        self._chains.open(arrays, _ONLY_LANE, Deadline(timeout))

    def step(
        self,
        /,
        action: Value,
        next_obs: Value,
        reward: Numbers,
        terminated: Numbers,
        truncated: Numbers,
        info: Mapping[str, Any] | None = None,
        *,
        priority: Numbers | None = None,
        timeout: float | None = None,
        **extras: Value,
    ) -> int:
        """Record `step(action, *env.step(action))`, and return the transition's id."""
        chains, values = self._chains, (next_obs, action, reward, terminated, truncated)
        chains.require_mine()
        index = self._state.item(INDEX)
        if index < 0:
            raise ValueError("no episode is open; call reset(obs) before this step")
        if index == 0 and self._stacked:
            arrays = self._rows.steps.schema.convert(values, extras, batched=False)
            chains.require_first_stacks(arrays, _ONLY_LANE)
        leaf_value = chains.leaf_values(priority)
        return self._rows.steps.write_one(values, extras, leaf_value, timeout, self._links)


class VectorWriter(_BaseWriter):
    """Records a vector environment. Made by `TrajectoryBuffer.vector_writer`."""

    def __init__(self, owner: object, chains: Chains, mode: str) -> None:
        super().__init__(owner, chains)
        self._mode = mode
        self._lanes = np.arange(len(self._state))
        self._links = Links(self._state, self._lanes)

    def reset(
        self, obs: Value, mask: ArrayLike | None = None, *, timeout: float | None = None
    ) -> None:
        """Start an episode in every environment, or in those that `mask` selects.

        `obs` always has a row for each. Episodes that were still open end as truncated.
        """
        self._chains.require_mine()
        arrays = self._convert(self._rows.observation, (obs,), {})
        lanes = self._lanes
        if mask is not None:
            lanes = lanes[fit(mask, lanes.shape, np.dtype(bool), "mask", batched=False)[0]]
        self._chains.open([array[lanes] for array in arrays], lanes, Deadline(timeout))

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
        """Record `step(action, *envs.step(action))`.

        Returns an id for each environment, or -1 where this step was only an automatic reset.
        """
        self._chains.require_mine()
        values = (next_obs, action, reward, terminated, truncated)
        priorities = self._chains.leaf_values(priority)
        if not self._is_one_row_each(terminated, truncated):
            return self._step_in_parts(values, extras, info, priorities, Deadline(timeout))
        restarted = self._state[:, INDEX] < 0
        ids = self._rows.steps.write_many(values, extras, priorities, timeout, self._links)
        ids[restarted] = -1
        return ids

    def _is_one_row_each(self, terminated: Numbers, truncated: Numbers) -> bool:
        """Whether the core can take the step as it is. After an ending it writes an opening row,
        which is just what NEXT_STEP means, unless that takes several frames."""
        if self._mode == SAME_STEP:
            flags = as_array(terminated, "terminated"), as_array(truncated, "truncated")
            if any(map(np.count_nonzero, flags)):
                return False
        if self._stacked:  # an episode's first step is checked against its opening frames
            return not np.count_nonzero(self._state[:, INDEX] <= 0)
        return not np.count_nonzero(self._state[:, TAIL if self._mode == NEXT_STEP else INDEX] < 0)

    def _step_in_parts(
        self,
        values: tuple[Any, ...],
        extras: dict[str, Any],
        info: Any,
        priorities: LeafValues | None,
        deadline: Deadline,
    ) -> Array:
        """The steps, and then the opening rows of episodes that restarted."""
        chains, steps = self._chains, self._rows.steps
        arrays = self._convert(steps.schema, values, extras)
        observations = arrays[: len(self._rows.observation.fields)]
        lanes, restarted = self._lanes, self._state[:, INDEX] < 0
        if restarted.any():
            self._require_automatic_reset(restarted)
            lanes = lanes[~restarted]
            arrays = [array[lanes] for array in arrays]
            if priorities is not None:
                priorities = one_each(priorities, len(self._lanes))[lanes]
        elif self._mode == SAME_STEP:
            flags = steps.schema.nest(arrays)
            restarted = flags["terminated"] | flags["truncated"]
            if restarted.any():
                arrays = self._final(observations, restarted, info) + arrays[len(observations) :]
        if self._stacked:
            chains.require_first_stacks(arrays, lanes)

        ids = np.full(len(self._lanes), -1)
        ids[lanes] = steps.write_arrays(
            arrays, priorities, deadline, Links(self._state, lanes), limited=True
        )
        if restarted.any():
            chains.open(
                [array[restarted] for array in observations], self._lanes[restarted], deadline
            )
        return ids

    def _convert(
        self, schema: Schema, values: tuple[Any, ...], extras: dict[str, Any]
    ) -> list[Array]:
        return schema.convert(values, extras, batched=True, rows=len(self._lanes), rows_of=PER_LANE)

    def _require_automatic_reset(self, ended: Array) -> None:
        if self._mode == NEXT_STEP:
            ended = self._state[:, TAIL] < 0
        if ended.any():
            raise ValueError(
                f"no episode is open in environments {np.flatnonzero(ended).tolist()}; "
                "call reset(obs, mask) before this step"
            )

    def _final(self, observations: list[Array], ended: Array, info: Any) -> list[Array]:
        """The observations that the steps led to, where the environment has already moved on."""
        lanes, given = np.flatnonzero(ended), per_environment(info, "final_obs")
        if any(given is None or given[lane] is None for lane in lanes):
            raise ValueError(
                "an episode ended in SameStep mode, so its last observation is in "
                "info['final_obs']; pass info, as in step(action, *envs.step(action))"
            )
        finals = [array.copy() for array in observations]
        for lane in lanes:
            final = self._rows.observation.convert((given[lane],), {}, batched=False)
            for array, value in zip(finals, final, strict=True):
                array[lane] = value[0]
        return finals
