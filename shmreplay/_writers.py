"""`Writer` and `VectorWriter`: from an environment's results to a `TrajectoryBuffer`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._autoreset import NEXT_STEP, SAME_STEP
from ._chains import INDEX, TAIL, Chains
from ._handle import StaysInProcess
from ._inlet import PER_LANE, Links
from ._priorities import LeafValues, one_each
from ._values import Array, as_array, fit
from ._waiting import Deadline

_ONLY_LANE = np.zeros(1, np.int64)


class _BaseWriter(StaysInProcess):
    def __init__(self, owner: object, chains: Chains) -> None:
        self._owner = owner  # keeps the handle open
        self._chains, self._inlets = chains, chains.inlets
        self._state, self._links = chains.state, Links(chains.state)
        # A step needs a closer look up to this index: before a reset, and first in a stack.
        self._watched = 0 if chains.inlets.stack > 1 else -1

    def close(self) -> None:
        """End any open episode as truncated, and release deferred steps at the default priority.

        Garbage collection, closing the buffer, and the death of this process do the same.
        """
        self._chains.close()


class Writer(_BaseWriter):
    """Records one environment, from one thread at a time. Made by `TrajectoryBuffer.writer`."""

    def reset(self, obs: Any, *, timeout: float | None = None) -> None:
        """Start an episode. One that was still open ends as truncated."""
        self._chains.require_mine()
        leaves = self._inlets.observation.convert(
            (obs,), {}, False, "; use vector_writer() for several"
        )
        self._chains.open(leaves, _ONLY_LANE, Deadline(timeout))

    def step(
        self,
        /,
        action: Any,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        priority: Any = None,
        timeout: float | None = None,
        **extras: Any,
    ) -> int:
        """Record `step(action, *env.step(action))`, and return the transition's id."""
        chains, values = self._chains, (next_obs, action, reward, terminated, truncated)
        chains.require_mine()
        index = self._state.item(INDEX)
        if index <= self._watched:
            if index < 0:
                raise ValueError("no episode is open; call reset(obs) before this step")
            chains.require_first_stacks(
                self._inlets.steps.schema.convert(values, extras, False), _ONLY_LANE
            )
        step_id: int = self._inlets.steps.write(
            values, extras, _core.LIMITED, chains.leaf_values(priority), timeout, self._links
        )
        return step_id


class VectorWriter(_BaseWriter):
    """Records a vector environment. Made by `TrajectoryBuffer.vector_writer`."""

    def __init__(self, owner: object, chains: Chains, mode: str) -> None:
        super().__init__(owner, chains)
        self._mode = mode
        self._lanes = np.arange(len(self._state))
        self._links = Links(self._state, self._lanes)

    def reset(self, obs: Any, mask: Any = None, *, timeout: float | None = None) -> None:
        """Start an episode in every environment, or in those that `mask` selects.

        `obs` always has a row for each. Episodes that were still open end as truncated.
        """
        self._chains.require_mine()
        leaves = self._convert(self._inlets.observation, (obs,), {})
        lanes = self._lanes
        if mask is not None:
            lanes = lanes[fit(mask, lanes.shape, np.dtype(bool), "mask", batched=False)[0]]
        self._chains.open([leaf[lanes] for leaf in leaves], lanes, Deadline(timeout))

    def step(
        self,
        /,
        action: Any,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any = None,
        *,
        priority: Any = None,
        timeout: float | None = None,
        **extras: Any,
    ) -> NDArray[np.int64]:
        """Record `step(action, *envs.step(action))`.

        Returns an id for each environment, or -1 where this step was only an automatic reset.
        """
        self._chains.require_mine()
        values = (next_obs, action, reward, terminated, truncated)
        priorities = self._chains.leaf_values(priority)
        if not self._is_one_row_each(terminated, truncated):
            return self._step_in_parts(values, extras, info, priorities, Deadline(timeout))
        restarted = self._state[:, INDEX] < 0
        mode = _core.LIMITED | _core.BATCHED
        ids: Array = self._inlets.steps.write(
            values, extras, mode, priorities, timeout, self._links
        )
        ids[restarted] = -1
        return ids

    def _is_one_row_each(self, terminated: Any, truncated: Any) -> bool:
        """Whether the core can take the step as it is. After an ending it writes an opening row,
        which is just what NEXT_STEP means, unless that takes several frames."""
        if self._mode == SAME_STEP:
            flags = as_array(terminated, "terminated"), as_array(truncated, "truncated")
            if any(map(np.count_nonzero, flags)):
                return False
        column = TAIL if self._mode == NEXT_STEP and self._watched < 0 else INDEX
        return not np.count_nonzero(self._state[:, column] <= self._watched)

    def _step_in_parts(
        self,
        values: tuple[Any, ...],
        extras: dict[str, Any],
        info: Any,
        priorities: LeafValues | None,
        deadline: Deadline,
    ) -> Array:
        """The steps, and then the opening rows of episodes that restarted."""
        chains, steps = self._chains, self._inlets.steps
        leaves = self._convert(steps.schema, values, extras)
        observations = leaves[: len(self._inlets.observation.leaves)]
        lanes, restarted = self._lanes, self._state[:, INDEX] < 0
        if restarted.any():
            self._require_automatic_reset(restarted)
            lanes = lanes[~restarted]
            leaves = [leaf[lanes] for leaf in leaves]
            if priorities is not None:
                priorities = one_each(priorities, len(self._lanes))[lanes]
        elif self._mode == SAME_STEP:
            flags = steps.schema.nest(leaves)
            restarted = flags["terminated"] | flags["truncated"]
            if restarted.any():
                leaves = self._final(observations, restarted, info) + leaves[len(observations) :]
        if self._watched == 0:
            chains.require_first_stacks(leaves, lanes)

        ids = np.full(len(self._lanes), -1)
        ids[lanes] = steps.write_leaves(
            leaves, _core.LIMITED, priorities, deadline, Links(self._state, lanes)
        )
        if restarted.any():
            chains.open(
                [leaf[restarted] for leaf in observations], self._lanes[restarted], deadline
            )
        return ids

    def _convert(self, schema: Any, values: tuple[Any, ...], extras: dict[str, Any]) -> list[Array]:
        leaves: list[Array] = schema.convert(
            values, extras, True, rows=len(self._lanes), rows_of=PER_LANE
        )
        return leaves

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
        if not hasattr(info, "get") or info.get("final_obs") is None:
            raise ValueError(
                "an episode ended in SameStep mode, so its last observation is in "
                "info['final_obs']; pass info, as in step(action, *envs.step(action))"
            )
        finals = [leaf.copy() for leaf in observations]
        for lane in np.flatnonzero(ended):
            final = self._inlets.observation.convert((info["final_obs"][lane],), {}, False)
            for leaf, value in zip(finals, final, strict=True):
                leaf[lane] = value[0]
        return finals
