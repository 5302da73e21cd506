"""Writing episodes as chains of linked rows, one chain for each environment."""

import itertools
from typing import Any

import numpy as np

from .._errors import ClosedError
from .._ring.limiter import wait_to_add
from .._ring.priorities import LeafValues, encode_priorities, one_each
from .._ring.ring import Ring
from .._ring.steps import INDEX, StepLayout, new_chains
from .._ring.write import Links
from .._ring.writers import row_writer
from .._shm.interrupts import interrupted_safely, uninterrupted
from .._shm.waiting import Deadline
from .._values.convert import as_array, cast
from .._values.schema import Schema, label
from .._values.types import Array, Ids

_DEFERRED = np.zeros((), np.uint32)


class EpisodeRows:
    """What all of one handle's writers share: the ways to write a step, and an opening frame."""

    def __init__(self, ring: Ring, layout: StepLayout) -> None:
        self.attachment, self.core = ring.segment.attachment, ring.core
        self.stack, self.limiter = layout.frame_stack, layout.limiter
        self.stacks = layout.observation_frames()
        self.serials = itertools.count()
        self.steps = row_writer(ring, layout.schema)
        self.frames = row_writer(ring, Schema({"obs": layout.row_schema().tree()["obs"]}))
        tree = layout.schema.tree()
        self.observation = Schema({"obs": tree.pop("obs")})
        self.rest = Schema(tree)

    def require_stacks(self, before: list[Array], after: list[Array]) -> None:
        """Only the newest frame will be stored, so the others must be the ones we have."""
        for path, frames, old, new in zip(
            self.observation.fields, self.stacks, before, after, strict=False
        ):
            if frames > 1 and not np.array_equal(
                old[:, 1:], new[:, :-1], old.dtype.kind not in "biu"
            ):
                raise ValueError(
                    f"{label(path)}: expected a stack of {frames} frames, oldest first, that "
                    "moves on by one at each step; use frame_stack=1 for other observations"
                )

    def opening_rows(self, observations: list[Array]) -> list[Array]:
        """A row for each frame of the largest stack. An entry with fewer repeats its oldest."""
        rows = []
        for array, frames in zip(observations, self.stacks, strict=True):
            stacks = array if frames > 1 else array[:, None]
            if frames < self.stack:
                stacks = stacks[:, np.maximum(np.arange(frames - self.stack, frames), 0)]
            rows.append(stacks.reshape(len(array) * self.stack, *stacks.shape[2:]))
        return rows


class Chains:
    """The core moves `state` on as it commits, so no exception can leave it behind the ring."""

    _forks: int | None = None  # as of taking our tokens; None when closed

    def __init__(self, rows: EpisodeRows, count: int, deferring: bool) -> None:
        self.rows, self._deferring = rows, deferring
        self.state = new_chains([-1] * count)
        self._forks = -1
        self._openings: list[Array] = []  # each chain's last reset observation, if it is a stack
        self.require_mine()

    def require_mine(self) -> None:
        """After a fork the episodes are the parent's, and this process starts its own."""
        if self._forks == self.rows.attachment.forks:
            return
        self._take_tokens()

    @uninterrupted
    def _take_tokens(self) -> None:
        if self._forks is None:
            raise ClosedError("this writer is closed")
        core = self.rows.core
        self.state[:] = new_chains([core.token(next(self.rows.serials)) for _ in self.state])
        if self._deferring:
            core.begin_deferring()
        self._forks = self.rows.attachment.forks

    @uninterrupted
    def close(self) -> None:
        forks, self._forks = self._forks, None
        if forks is not None and forks == self.rows.attachment.forks:
            self.rows.core.end_chains(self.state, self._deferring)

    @uninterrupted
    def __del__(self) -> None:
        self.close()

    def leaf_values(self, priority: Any) -> LeafValues | None:
        if priority is None:
            return _DEFERRED if self._deferring else None
        return encode_priorities(self.rows.core, priority)

    def open(self, observations: list[Array], lanes: Ids, deadline: Deadline) -> None:
        """Starts an episode on each of these chains, with a row for each frame."""
        stack, frames = self.rows.stack, observations
        if stack > 1:
            self._openings = self._openings or [
                np.empty((len(self.state), *array.shape[1:]), array.dtype) for array in observations
            ]
            for opening, array in zip(self._openings, observations, strict=True):
                opening[lanes] = array
            frames = self.rows.opening_rows(observations)
        links = Links(self.state, lanes.repeat(stack), np.full(len(lanes) * stack, -1))
        try:
            self.rows.frames.write_arrays(frames, None, deadline, links)
        except BaseException:
            self.state[lanes, INDEX] = -1  # a step must not follow part of a stack
            raise

    def require_first_stacks(self, arrays: list[Array], lanes: Ids) -> None:
        """Checks those of the steps that are their episode's first."""
        first = self.state[lanes, INDEX] == 0
        if self._openings and first.any():
            before = [opening[lanes[first]] for opening in self._openings]
            self.rows.require_stacks(before, [array[first] for array in arrays[: len(before)]])


@interrupted_safely
def add_episode(
    rows: EpisodeRows,
    obs: Any,
    rest: dict[str, Any],
    terminated: Any,
    truncated: Any,
    priority: Any,
    deadline: Deadline,
) -> Ids:
    observations = rows.observation.convert((obs,), {}, batched=True)
    steps = len(observations[0]) - 1
    if steps < 1:
        raise ValueError(f"obs: expected at least 2 observations, got {steps + 1}")
    terminated = _last_flag("terminated", terminated, steps)
    truncated = _last_flag("truncated", ~terminated[-1] if truncated is None else truncated, steps)
    if not (terminated[-1] or truncated[-1]):
        raise ValueError("expected an episode to end either terminated or truncated")
    rest = {**rest, "terminated": terminated, "truncated": truncated}
    others = rows.rest.convert((), rest, batched=True, rows=steps, rows_of="one fewer than obs")
    following = [array[1:] for array in observations]
    rows.require_stacks([array[:-1] for array in observations], following)
    chains = Chains(rows, 1, deferring=False)
    try:
        values = chains.leaf_values(priority)
        values = None if values is None else one_each(values, steps)
        wait_to_add(rows.core, rows.limiter, steps, deadline)
        chains.open([array[:1] for array in observations], np.zeros(1, np.int64), deadline)
        return rows.steps.write_arrays(following + others, values, deadline, Links(chains.state))
    finally:
        chains.close()


def _last_flag(name: str, value: Any, steps: int) -> Array:
    """A flag for each step, from the last one's or from all of them."""
    given = cast(as_array(value, name), np.dtype(bool), name).reshape(-1)
    if len(given) not in (1, steps) or given[:-1].any():
        raise ValueError(f"{name}: expected one flag, or {steps} of which only the last is set")
    flags = np.zeros(steps, bool)
    flags[-1] = given[-1]
    return flags
