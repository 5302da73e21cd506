"""Writing episodes as chains of linked rows, one chain for each environment."""

import itertools
from typing import Any

import numpy as np

from . import _core, _priorities
from ._errors import ClosedError
from ._heap import Heap
from ._inlet import Ids, Links
from ._layout import RingLayout
from ._packed_inlet import inlet_for
from ._priorities import LeafValues
from ._schema import Schema, label
from ._segment import Segment
from ._values import Array, as_array, cast
from ._waiting import Deadline

WRITER, TAIL, INDEX = range(3)  # struct chain in csrc/ring.h
_DEFERRED = np.zeros((), np.uint32)


class EpisodeInlets:
    """What all of one handle's writers share."""

    def __init__(
        self, segment: Segment, ring: _core.Ring, layout: RingLayout, heap: Heap | None
    ) -> None:
        self.attachment, self.ring, self.stack = segment.attachment, ring, layout.frame_stack
        self.serials = itertools.count()
        self.steps = inlet_for(ring, layout, heap, layout.schema)
        self.frames = inlet_for(
            ring, layout, heap, Schema({"obs": layout.row_schema().tree()["obs"]})
        )
        tree = layout.schema.tree()
        self.observation = Schema({"obs": tree.pop("obs")})
        self.rest = Schema(tree)

    def require_stacks(self, before: list[Array], after: list[Array]) -> None:
        """Only the newest frame will be stored, so the others must be the ones we have."""
        for path, old, new in zip(self.observation.leaves, before, after, strict=False):
            if self.stack > 1 and not np.array_equal(
                old[:, 1:], new[:, :-1], old.dtype.kind == "f"
            ):
                raise ValueError(
                    f"{label(path)}: expected a stack of {self.stack} frames, oldest first, that "
                    "moves on by one at each step; use frame_stack=1 for other observations"
                )


class Chains:
    """The core moves `state` on as it commits, so no exception can leave it behind the ring."""

    def __init__(self, inlets: EpisodeInlets, count: int, deferring: bool) -> None:
        self.inlets, self._deferring = inlets, deferring
        self.state = np.full((count, 3), -1, np.int64)
        self._forks: int | None = -1  # as of taking our tokens; None once closed
        self._openings: list[Array] = []  # each chain's last reset observation, if it is a stack
        self.require_mine()

    def require_mine(self) -> None:
        """After a fork the episodes are the parent's, and this process starts its own."""
        if self._forks == self.inlets.attachment.forks:
            return
        if self._forks is None:
            raise ClosedError("this writer is closed")
        ring = self.inlets.ring
        self.state[:] = -1
        self.state[:, WRITER] = [ring.token(next(self.inlets.serials)) for _ in self.state]
        if self._deferring:
            ring.begin_deferring()
        self._forks = self.inlets.attachment.forks

    def close(self) -> None:
        forks, self._forks = self._forks, None
        if forks == self.inlets.attachment.forks:
            self.inlets.ring.end_chains(self.state, self._deferring)

    def __del__(self) -> None:
        self.close()

    def leaf_values(self, priority: Any) -> LeafValues | None:
        if priority is None:
            return _DEFERRED if self._deferring else None
        return _priorities.encode(self.inlets.ring, priority)

    def open(self, observations: list[Array], lanes: Ids, deadline: Deadline) -> None:
        """Starts an episode on each of these chains, with a row for each frame."""
        stack, frames = self.inlets.stack, observations
        if stack > 1:
            self._openings = self._openings or [
                np.empty((len(self.state), *leaf.shape[1:]), leaf.dtype) for leaf in observations
            ]
            for opening, leaf in zip(self._openings, observations, strict=True):
                opening[lanes] = leaf
            frames = [leaf.reshape(len(leaf) * stack, *leaf.shape[2:]) for leaf in observations]
        links = Links(self.state, lanes.repeat(stack), np.full(len(lanes) * stack, -1))
        try:
            self.inlets.frames.write_leaves(frames, 0, None, deadline, links)
        except BaseException:
            self.state[lanes, INDEX] = -1  # a step must not follow part of a stack
            raise

    def require_first_stacks(self, leaves: list[Array], lanes: Ids) -> None:
        """Checks those of the steps that are their episode's first."""
        first = self.state[lanes, INDEX] == 0
        if self._openings and first.any():
            before = [opening[lanes[first]] for opening in self._openings]
            self.inlets.require_stacks(before, [leaf[first] for leaf in leaves[: len(before)]])


def add_episode(
    inlets: EpisodeInlets,
    obs: Any,
    rest: dict[str, Any],
    terminated: Any,
    truncated: Any,
    priority: Any,
    deadline: Deadline,
) -> Ids:
    observations = inlets.observation.convert((obs,), {}, batched=True)
    steps = len(observations[0]) - 1
    if steps < 1:
        raise ValueError(f"obs: expected at least 2 observations, got {steps + 1}")
    terminated = _last_flag("terminated", terminated, steps)
    truncated = _last_flag("truncated", ~terminated[-1] if truncated is None else truncated, steps)
    if not (terminated[-1] or truncated[-1]):
        raise ValueError("expected an episode to end either terminated or truncated")
    rest = {**rest, "terminated": terminated, "truncated": truncated}
    others = inlets.rest.convert((), rest, True, rows=steps, rows_of="one fewer than obs")
    following = [leaf[1:] for leaf in observations]
    inlets.require_stacks([leaf[:-1] for leaf in observations], following)
    chains = Chains(inlets, 1, deferring=False)
    try:
        values = chains.leaf_values(priority)
        values = None if values is None else _priorities.one_each(values, steps)
        inlets.steps.admit(steps, deadline)
        chains.open([leaf[:1] for leaf in observations], np.zeros(1, np.int64), deadline)
        return inlets.steps.write_leaves(
            following + others, 0, values, deadline, Links(chains.state)
        )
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
