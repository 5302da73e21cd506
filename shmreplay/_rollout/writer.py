"""`RolloutWriter`: one collector's lanes of a `RolloutBuffer`."""

import contextlib
import itertools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._arguments import brief, integer
from .._errors import ClosedError
from .._shm.handle import StaysInProcess
from .._shm.interrupts import uninterrupted
from .._shm.waiting import Deadline, wait
from .._values.autoreset import NEXT_STEP, Autoreset, is_mode
from .._values.convert import as_ids, fit
from .._values.types import Array, Numbers, Value, VectorInfo
from .lanes import Lanes

_serials = itertools.count()


def _estimate(
    reward: Array,
    value: Array,
    terminated: Array,
    truncated: Array,
    last_value: Array,
    final_value: Array | None,
    gamma: float,
    gae_lambda: float,
) -> tuple[Array, Array]:
    """Generalized advantages and discounted rewards-to-go, as [steps, lanes].

    A truncated step bootstraps from `final_value`, or if that is None from the next step's value.
    """
    following = np.concatenate([value[1:], last_value[None]], dtype=np.float64)[: len(value)]
    if final_value is not None:
        following = np.where(truncated, final_value, following)
    following[terminated] = 0
    stops = np.ascontiguousarray(terminated | truncated)
    stops[-1:] = True
    following *= gamma
    advantage = np.subtract(following + reward, value, order="C")
    following[~stops] = 0
    reward_to_go = np.add(following, reward, order="C")
    _core.sum_backwards(advantage, stops, len(last_value), gamma * gae_lambda)
    _core.sum_backwards(reward_to_go, stops, len(last_value), gamma)
    return advantage, reward_to_go


class RolloutWriter(StaysInProcess):
    """Fills some lanes, from one thread at a time. Made by `RolloutBuffer.writer`."""

    _forks: int | None = None  # as of claiming the lanes; None when closed

    def __init__(self, owner: object, shared: Lanes, lanes: Any, envs: Any, mode: Any) -> None:
        self._owner, self._shared, self._layout = owner, shared, shared.layout
        self._lanes, self._batched = _parse_lanes(lanes, self._layout.num_envs)
        first, count = int(self._lanes[0]), len(self._lanes)
        self._autoreset = _autoreset_of(envs, mode, count)
        self._next_step = self._autoreset.mode == NEXT_STEP
        adjacent = (self._lanes == np.arange(first, first + count)).all()
        self._index = slice(first, first + count) if adjacent else self._lanes  # a slice is quicker
        added, offsets = self._layout.added, self._layout.offsets
        columns = tuple((offsets[path], f.dtype, f.shape, 1) for path, f in added.fields.items())
        self._form = _core.Form(added.names, tuple(added.structure.values()), columns)
        self._body = shared.segment.body()
        self._columns = self._layout.columns(self._body)
        self._block = self._layout.schema.nest(self._columns)
        self._final_values = np.zeros((self._layout.num_steps, len(self._lanes)), np.float32)
        self._just_ended = np.zeros(len(self._lanes), bool)  # before this round's first step
        # By step: it is real though an ending came before it; and a reset has cut it off.
        self._real, self._cut = np.zeros((2, self._layout.num_steps + 1, count), bool)
        self._may_go_on = self._next_step and self._autoreset.may_go_on
        self._stores_info = "info" in added.names  # an extra of that name

        self._token = shared.core.token(next(_serials))
        shared.claim(self._lanes.tolist(), self._token)
        self._forks = shared.segment.attachment.forks
        self._round, self._steps = shared.round(), 0
        # Lanes that our predecessor finished may be in training now. If one of ours is unfinished
        # they cannot be, and we fill them all again.
        self._finished = all(shared.is_finished(lane, self._round) for lane in self._lanes.tolist())
        if not self._finished:
            shared.mark(self._lanes.tolist(), -1)

    def _require_mine(self) -> None:
        if self._forks != self._shared.segment.attachment.forks:
            raise ClosedError("this writer is closed, or belongs to the process that made it")
        self._shared.core.require_writable()

    def _require_unfinished(self) -> None:
        self._require_mine()
        if self._finished:
            raise ValueError("these lanes are finished for this rollout; call wait_reset() first")

    def _per_lane(self, name: str, value: Any) -> Array:
        shape = (len(self._lanes),)
        if self._batched and np.ndim(value) > 1:
            return fit(value, (*shape, 1), np.dtype(np.float32), name, batched=False)[0, :, 0]
        values: Array = fit(value, shape, np.dtype(np.float32), name, batched=False)[0]
        return values

    def add(
        self,
        /,
        obs: Value,
        action: Value,
        reward: Numbers,
        terminated: Numbers,
        truncated: Numbers,
        info: VectorInfo | None = None,
        *,
        value: Numbers,
        log_prob: Numbers,
        final_value: Numbers | None = None,
        **extras: Value,
    ) -> None:
        """Record a step of each lane: `obs` is what the action was chosen from, `value` its value.

        Unless the mode is NEXT_STEP, `final_value` is required when any lane is truncated: the
        value of that episode's last observation. Its other entries are ignored. `info` is what the
        environments gave; ale-py's is required in NEXT_STEP mode.
        """
        self._require_unfinished()
        step, lanes = self._steps, self._lanes
        if step == self._layout.num_steps:
            raise ValueError(f"these lanes have all their {step} steps; call finish(last_value)")
        if self._stores_info:
            extras["info"] = info  # type: ignore[assignment]
        went_on = self._autoreset.not_reset(info) if self._may_go_on else None
        values = (obs, action, reward, terminated, truncated, value, log_prob)
        first = step * self._layout.num_envs
        if not self._form.scatter(self._body, values, extras, self._batched, first, lanes):
            arrays = self._layout.added.convert(
                values, extras, batched=self._batched, rows=len(lanes), rows_of="one for each lane"
            )
            for column, array in zip(self._columns, arrays, strict=False):
                column[step, lanes] = array
        if not self._next_step and np.count_nonzero(self._block["truncated"][step, self._index]):
            if final_value is None:
                raise ValueError(
                    "a lane is truncated; pass final_value, the value of its last observation"
                )
            self._final_values[step] = self._per_lane("final_value", final_value)
        if went_on is not None:
            self._real[step] |= went_on
            self._autoreset.recorded()
        self._steps += 1  # only now, so that a refused step is written over

    def reset(self, mask: ArrayLike | None = None) -> None:
        """Say that the collector has itself reset its environments, or those that `mask` selects.

        Their next step is real. If this cuts an episode short, the value of its last observation
        is not known, so its last step only lends its own value to the one before, and is not valid.
        """
        self._require_mine()
        chosen = np.ones(len(self._lanes), bool)
        if mask is not None:
            chosen = fit(mask, chosen.shape, chosen.dtype, "mask", batched=False)[0]
        self._real[self._steps] |= chosen
        if 0 < self._steps < self._layout.num_steps and not self._finished:
            last = self._steps - 1, self._lanes
            is_settled = self._block["terminated"][last]
            if not self._next_step:  # a truncated step came with its final value
                is_settled = is_settled | self._block["truncated"][last]
            self._cut[last[0]] |= chosen & ~is_settled

    @uninterrupted
    def finish(self, last_value: Numbers) -> None:
        """Compute advantages and hand the lanes over. Steps that were not added are not valid.

        `last_value` is the value of the observation after the last step.
        """
        self._require_unfinished()
        last_values = self._per_lane("last_value", last_value)
        block, lanes, steps = self._block, self._index, self._steps
        reward, value, terminated, truncated = (
            block[name][:steps, lanes] for name in ("reward", "value", "terminated", "truncated")
        )
        final_values = None if self._next_step else self._final_values[:steps]
        cut = self._cut[:steps]
        advantage, reward_to_go = _estimate(
            np.where(cut, value, reward),
            value,
            terminated | cut,
            truncated,
            last_values,
            final_values,
            self._layout.gamma,
            self._layout.gae_lambda,
        )
        valid = ~np.concatenate([self._just_ended[None], terminated | truncated])[:steps]
        valid = (valid | self._real[:steps] | (not self._next_step)) & ~cut
        block["truncated"][:steps, lanes] = truncated | cut
        advantage = np.where(valid, advantage, 0).astype(np.float32)
        block["advantage"][:steps, lanes] = advantage
        block["returns"][:steps, lanes] = advantage + value
        block["reward_to_go"][:steps, lanes] = np.where(valid, reward_to_go, 0)
        block["valid"][:steps, lanes] = valid
        for column in self._columns:
            column[steps:, lanes] = 0
        self._shared.core.count(int(valid.sum()), 0)
        self._shared.mark(self._lanes.tolist(), self._round)
        self._finished = True

    def wait_reset(self, timeout: float | None = None) -> None:
        """Sleep until the lanes are to be filled again. Pull new weights after this.

        It returns at once if they are still empty, so a collector's loop may start with it.
        """
        self._require_mine()
        shared, deadline = self._shared, Deadline(timeout)
        if self._finished or self._steps:
            wait(
                shared.core,
                lambda: shared.round() != self._round,
                deadline,
                "the learner's reset()",
            )
        if self._steps:
            last = self._steps - 1, self._lanes
            self._just_ended = self._block["terminated"][last] | self._block["truncated"][last]
            self._real[0], self._real[1:] = self._real[self._steps], False
        self._round, self._steps, self._finished, self._cut[:] = shared.round(), 0, False, False

    @uninterrupted
    def close(self) -> None:
        """Give the lanes up. If they are needed and nobody has taken them, `wait_full` says so."""
        forks, self._forks = self._forks, None
        if forks is not None and forks == self._shared.segment.attachment.forks:
            with contextlib.suppress(ClosedError):  # closing the handle gave them up
                self._shared.owners.release(self._lanes.tolist(), self._token)

    @uninterrupted
    def __del__(self) -> None:
        self.close()


def _autoreset_of(envs: Any, mode: Any, lanes: int) -> Autoreset:
    if envs is None and mode is None:
        raise ValueError("expected the vector environment, or else its autoreset_mode")
    if mode is None and is_mode(envs):
        envs, mode = None, envs
    autoreset = Autoreset(lanes if envs is None else envs, mode)
    if autoreset.count != lanes:
        raise ValueError(f"envs: expected {lanes}, one for each lane, got {autoreset.count}")
    return autoreset


def _parse_lanes(lanes: Any, count: int) -> tuple[Array, bool]:
    """The lanes, and whether values come with an axis for them."""
    if isinstance(lanes, slice):
        integer("lanes", lanes.stop or 0, -count, count)
        lanes = range(count)[lanes]
    if isinstance(lanes, range) and len(lanes) > count:
        raise ValueError(f"lanes: expected at most {count}, got {lanes}")
    chosen = as_ids(lanes, "lanes").copy()
    if (
        not len(chosen)
        or len(np.unique(chosen)) < len(chosen)
        or chosen.min() < 0
        or chosen.max() >= count
    ):
        raise ValueError(
            f"lanes: expected different numbers from 0 to {count - 1}, got {brief(lanes)}"
        )
    return chosen, np.ndim(lanes) > 0
