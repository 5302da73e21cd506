"""`Writer` and `VectorWriter`: from an environment's results to a `TrajectoryBuffer`."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import flag
from .._ring.priorities import one_each
from .._ring.steps import INDEX, TAIL
from .._ring.write import Links
from .._shm.handle import StaysInProcess
from .._shm.interrupts import counted, uninterrupted
from .._shm.waiting import Deadline
from .._values.autoreset import MODES, NEXT_STEP, SAME_STEP, Autoreset, final_observation
from .._values.convert import fit
from .._values.ragged import Ragged, is_text, join, take_rows
from .._values.types import Array, Ids, Numbers, Value, VectorInfo
from .chains import ONLY_ENV, PER_ENV, Chains
from .stacks import StackCheck


class _BaseWriter(StaysInProcess):
    def __init__(self, owner: object, chains: Chains) -> None:
        self._owner = owner  # keeps the handle open
        self._chains, self._rows = chains, chains.rows
        self._state, self._links = chains.state, Links(chains.state)
        stacks = chains.rows.stacks
        self._stacks = StackCheck(stacks, chains.state) if any(stacks.values()) else None

    def _open(self, obs: Value, batched: bool, env_ids: Ids, timeout: float | None) -> None:
        self._chains.require_mine()
        self._chains.open(obs, batched, env_ids, Deadline(timeout))
        if self._stacks:
            self._stacks.remember(self._chains.convert_observations(obs, batched), env_ids)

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
        self._open(obs, False, ONLY_ENV, timeout)

    @counted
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
        leaf_value, stacks = chains.leaf_values(priority), self._stacks
        if stacks and (not index or stacks.unproven):
            stacks.check(observations := chains.convert_observations(next_obs, False))
        row_id: int = self._rows.steps.write(
            values, extras, False, leaf_value, timeout, self._links
        )
        if stacks and stacks.unproven:
            stacks.remember(observations)
        return row_id

    @counted
    def discard(self, *, ended: bool = False, timeout: float | None = None) -> int:
        """Remove the episode under way, and return how many steps went.

        Its further steps are dropped, until the next `reset`. If the latest step has ended its
        episode, that is no longer under way, and goes only with `ended=True`.
        """
        self._chains.require_mine()
        has_ended = (self._state[:, INDEX] < 0) & flag("ended", ended)
        return self._chains.discard(ONLY_ENV, has_ended, False, timeout)


class VectorWriter(_BaseWriter):
    """Records a vector environment. Made by `TrajectoryBuffer.vector_writer`."""

    def __init__(self, owner: object, chains: Chains, autoreset: Autoreset) -> None:
        super().__init__(owner, chains)
        self._mode = autoreset.mode
        self._env_ids = np.arange(len(self._state))
        self._reset_at = self._state[:, TAIL].copy()  # each one's newest row, after a `reset`
        forms, env_ids = (self._rows.steps.form, self._rows.openings.form), self._env_ids
        self._write = functools.partial(
            self._rows.core.step, *forms, MODES.index(self._mode), self._state, env_ids
        )

    def reset(
        self, obs: Value, mask: ArrayLike | None = None, *, timeout: float | None = None
    ) -> None:
        """Start an episode in every environment, or in those that `mask` selects.

        `obs` always has a row for each. Episodes that were still open end as truncated.
        """
        self._open(obs, True, env_ids := self._chosen_by(mask), timeout)
        self._reset_at[env_ids] = self._state[env_ids, TAIL]

    @counted
    def discard(
        self,
        mask: ArrayLike | None = None,
        *,
        ended: bool | None = None,
        timeout: float | None = None,
    ) -> int:
        """As `Writer.discard`, in every environment or in those that `mask` selects.

        If the latest step has ended an episode in one that `mask` selects, you must say which you
        mean. `ended=True` removes that episode. False keeps it, and in "SameStep" mode drops the
        next, which is already under way.
        """
        self._chains.require_mine()
        env_ids, is_same_step = self._chosen_by(mask), self._mode == SAME_STEP
        index, tail = self._state[env_ids, INDEX], self._state[env_ids, TAIL]
        has_ended = index == 0 if is_same_step else index < 0
        has_ended &= (tail >= 0) & (tail != self._reset_at[env_ids])
        if ended is None and mask is not None and has_ended.any():
            raise ValueError(
                f"the latest step ended episodes in environments {env_ids[has_ended].tolist()}; "
                "pass ended=True to remove those, or ended=False to keep them"
            )
        has_ended &= ended is not None and flag("ended", ended)
        return self._chains.discard(env_ids, has_ended, is_same_step, timeout)

    def _chosen_by(self, mask: ArrayLike | None) -> Ids:
        env_ids = self._env_ids
        if mask is not None:
            env_ids = env_ids[fit(mask, env_ids.shape, np.dtype(bool), "mask", batched=False)[0]]
        return env_ids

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
        deadline, stacks = None if timeout is None else Deadline(timeout), self._stacks
        ids = None
        if not (must_check := stacks is not None and stacks.is_due()):
            finals = self._ready_finals(info) if self._mode == SAME_STEP else None
            ids = self._write(values, extras, priorities, finals, deadline)
        if ids is None:
            values, extras, finals = self._converted(values, extras, info, must_check)
            priorities = None if priorities is None else one_each(priorities, len(self._env_ids))
            ids = self._write(values, extras, priorities, finals, deadline)
            assert ids is not None
        if stacks and stacks.is_due():
            stacks.remember(self._chains.convert_observations(next_obs, True))
        return ids

    def _ready_finals(self, info: Any) -> object:
        """What the core may take for the last observations of the episodes that ended."""
        return info.get("final_obs") if type(info) is dict else None

    def _converted(
        self, values: tuple[Any, ...], extras: dict[str, Any], info: Any, must_check: bool
    ) -> tuple[Any, dict[str, Any], Array | None]:
        """Values, extras and final observations that the core is sure to take; or the error."""
        schema, observation, n = self._rows.steps.schema, self._rows.observation, len(self._env_ids)
        arrays = schema.convert(values, extras, batched=True, rows=n, rows_of=PER_ENV)
        self._require_open_episodes()
        named, led_to, finals = schema.nest(arrays), arrays[: len(observation.fields)], None
        restarted = self._state[:, INDEX] < 0
        if (
            self._mode == SAME_STEP
            and (restarted := named["terminated"] | named["truncated"]).any()
        ):
            led_to, finals = self._final(led_to, restarted, info), np.full(n, None)
            env_ids = np.flatnonzero(restarted)
            last = self._rows.openings.encoded([take_rows(array, env_ids) for array in led_to])
            for row, env_id in enumerate(env_ids.tolist()):
                finals[env_id] = observation.nest(_row_of(array, row) for array in last)["obs"]
        if self._stacks and must_check:
            self._stacks.check(led_to)
        named = schema.nest(self._rows.steps.encoded(arrays, restarted))
        return (named.pop("obs"),), named, finals

    def _require_open_episodes(self) -> None:
        closed = self._state[:, TAIL if self._mode == NEXT_STEP else INDEX] < 0
        if closed.any():
            raise ValueError(
                f"no episode is open in environments {np.flatnonzero(closed).tolist()}; "
                "call reset(obs, mask) before this step"
            )

    def _final(self, observations: list[Array], ended: Array, info: Any) -> list[Array]:
        """The observations that the steps led to, where the environment has already moved on."""
        schema, env_ids = self._rows.observation, np.flatnonzero(ended)
        given = [
            final_observation(info, env_id, schema.structure["obs"]) for env_id in env_ids.tolist()
        ]
        finals = [schema.convert((final,), {}, batched=False) for final in given]
        order = self._env_ids.copy()
        order[env_ids] = len(order) + np.arange(len(env_ids))
        return [take_rows(join(*parts), order) for parts in zip(observations, *finals, strict=True)]


def _row_of(array: Any, row: int) -> Any:
    """A number stays an array, since the core does not know every type of scalar."""
    return array[row] if type(array) is Ragged or is_text(array) else array[row, ...]
