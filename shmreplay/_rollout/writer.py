"""`RolloutWriter`: one collector's lanes of a `RolloutBuffer`."""

import contextlib
import itertools
from typing import Any

import numpy as np

from .. import _core
from .._arguments import brief, integer
from .._errors import ClosedError
from .._shm.handle import StaysInProcess
from .._shm.interrupts import uninterrupted
from .._shm.waiting import Deadline, wait
from .._values.autoreset import NEXT_STEP, parse_mode
from .._values.convert import as_ids, fit
from .._values.types import Array, Numbers, Value
from .gae import estimate
from .lanes import Lanes

_serials = itertools.count()


class RolloutWriter(StaysInProcess):
    """Fills some lanes, from one thread at a time. Made by `RolloutBuffer.writer`."""

    _forks: int | None = None  # as of claiming the lanes; None when closed

    def __init__(self, owner: object, shared: Lanes, lanes: Any, autoreset_mode: Any) -> None:
        self._owner, self._shared, self._layout = owner, shared, shared.layout
        self._next_step = parse_mode(autoreset_mode) == NEXT_STEP
        self._lanes, self._batched = _parse_lanes(lanes, self._layout.num_envs)
        first, count = int(self._lanes[0]), len(self._lanes)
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

        self._token = shared.core.token(next(_serials))
        shared.claim(self._lanes.tolist(), self._token)
        self._forks = shared.segment.attachment.forks
        self._round, self._steps = shared.round(), 0
        # Lanes that our predecessor finished may be in training now. If one of ours is unfinished
        # they cannot be, and we fill them all again.
        self._finished = bool(shared.finished(self._round)[self._lanes].all())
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
        *,
        value: Numbers,
        log_prob: Numbers,
        final_value: Numbers | None = None,
        **extras: Value,
    ) -> None:
        """Record a step of each lane: `obs` is what the action was chosen from, `value` its value.

        Unless the mode is NEXT_STEP, `final_value` is required when any lane is truncated: the
        value of that episode's last observation. Its other entries are ignored.
        """
        self._require_unfinished()
        step, lanes = self._steps, self._lanes
        if step == self._layout.num_steps:
            raise ValueError(f"these lanes have all their {step} steps; call finish(last_value)")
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
        self._steps += 1  # only now, so that a refused step is written over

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
        advantage, reward_to_go = estimate(
            reward,
            value,
            terminated,
            truncated,
            last_values,
            final_values,
            self._layout.gamma,
            self._layout.gae_lambda,
        )
        valid = ~np.concatenate([self._just_ended[None], terminated | truncated])[:steps]
        valid |= not self._next_step
        advantage = np.where(valid, advantage, 0).astype(np.float32)
        block["advantage"][:steps, lanes] = advantage
        block["returns"][:steps, lanes] = advantage + value
        block["reward_to_go"][:steps, lanes] = np.where(valid, reward_to_go, 0)
        block["valid"][:steps, lanes] = valid
        for column in self._columns:
            column[steps:, lanes] = 0
        self._finished = True
        self._shared.core.count(int(valid.sum()), 0)
        self._shared.mark(self._lanes.tolist(), self._round)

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
        self._round, self._steps, self._finished = shared.round(), 0, False

    @uninterrupted
    def close(self) -> None:
        """Give the lanes up. If they are needed and nobody has taken them, `wait_full` says so."""
        forks, self._forks = self._forks, None
        if forks is not None and forks == self._shared.segment.attachment.forks:
            with contextlib.suppress(ClosedError):  # closing the handle gave them up
                self._shared.release(self._lanes.tolist(), self._token)

    @uninterrupted
    def __del__(self) -> None:
        self.close()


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
