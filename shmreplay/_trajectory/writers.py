"""`Writer` and `VectorWriter`: from an environment's results to a `TrajectoryBuffer`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._ring.priorities import LeafValues, one_each
from .._ring.steps import INDEX, TAIL
from .._ring.write import PER_LANE, Links, RowWriter
from .._shm.handle import StaysInProcess
from .._shm.interrupts import uninterrupted
from .._shm.waiting import Deadline
from .._values.autoreset import MODES, NEXT_STEP, SAME_STEP, per_environment
from .._values.convert import fit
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
        self._every_lane = Links(self._state, self._lanes)
        self._try_step = self._fast_path()

    def _fast_path(self) -> Callable[..., Ids | tuple[Ids, int] | None]:
        """The core's, which compressed fields cannot take."""
        steps, frames = self._rows.steps, self._rows.frames
        if not (isinstance(steps, RowWriter) and isinstance(frames, RowWriter)):
            return lambda *arguments: None
        lanes = MODES.index(self._mode), self._state, self._lanes
        return functools.partial(steps.core.write_step, steps.form, frames.form, *lanes)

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
        if timeout is not None:
            Deadline(timeout)  # a bad one is refused before anything is written
        result = self._try_step(values, extras, priorities, info)
        if isinstance(result, np.ndarray):
            return result
        steps, deadline = self._rows.steps, Deadline(timeout)
        arrays = self._convert(steps.schema, values, extras)
        if result is None and self._needs_only_steps(arrays):
            return steps.write_arrays(arrays, priorities, deadline, self._every_lane, limited=True)
        ids, done = result or (np.empty(len(self._lanes), np.int64), 0)
        ids[done:] = -1
        self._step_in_parts(ids, done, arrays, info, priorities, deadline)
        return ids

    def _needs_only_steps(self, arrays: list[Array]) -> bool:
        """Whether every lane is past its episode's first step, and none opens another now."""
        indexes = self._state[:, INDEX]
        least = indexes.item(indexes.argmin())  # `min` takes over twice as long
        return least > 0 and not (self._mode == SAME_STEP and self._ended(arrays).any())

    def _ended(self, arrays: list[Array]) -> Array:
        flags = self._rows.steps.schema.nest(arrays)
        return np.asarray(flags["terminated"] | flags["truncated"])

    def _step_in_parts(
        self,
        ids: Ids,
        done: int,
        arrays: list[Array],
        info: Any,
        priorities: LeafValues | None,
        deadline: Deadline,
    ) -> None:
        """The steps of all but the first `done` lanes, and then the opening rows that are due."""
        chains, steps = self._chains, self._rows.steps
        observations = arrays[: len(self._rows.observation.fields)]
        indexes = self._state[done:, INDEX]
        lanes, restarted, least = self._lanes[done:], self._lanes[:0], indexes.min(initial=1)
        if least < 0:
            lanes, restarted = lanes[indexes >= 0], lanes[indexes < 0]
            self._require_automatic_reset(restarted)
        elif self._mode == SAME_STEP:
            ended = self._ended(arrays)
            if len(restarted := np.flatnonzero(ended)):
                arrays = self._final(observations, ended, info) + arrays[len(observations) :]
                restarted = restarted[(restarted >= done) | (self._state[restarted, INDEX] < 0)]
        if len(lanes) < len(ids):
            arrays = [array[lanes] for array in arrays]
            priorities = None if priorities is None else one_each(priorities, len(ids))[lanes]
        if self._stacked and least <= 0:
            chains.require_first_stacks(arrays, lanes)
        links = Links(self._state, lanes)
        ids[lanes] = steps.write_arrays(arrays, priorities, deadline, links, limited=not done)
        if len(restarted):
            chains.open([array[restarted] for array in observations], restarted, deadline)

    def _convert(
        self, schema: Schema, values: tuple[Any, ...], extras: dict[str, Any]
    ) -> list[Array]:
        return schema.convert(values, extras, batched=True, rows=len(self._lanes), rows_of=PER_LANE)

    def _require_automatic_reset(self, lanes: Ids) -> None:
        if self._mode == NEXT_STEP:
            lanes = np.flatnonzero(self._state[:, TAIL] < 0)
        if len(lanes):
            raise ValueError(
                f"no episode is open in environments {lanes.tolist()}; "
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
