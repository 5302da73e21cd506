"""Writing episodes as chains of linked rows, one chain for each environment."""

import itertools
from typing import Any

import numpy as np

from .._errors import ClosedError
from .._ring.priorities import LeafValues, encode_priorities, one_each
from .._ring.removal import remove_rows, require_removable
from .._ring.ring import REMOVED, Ring
from .._ring.steps import DROPPING, INDEX, STEP_HEAD, TAIL, StepLayout, new_chains
from .._ring.write import RowWriter
from .._shm.interrupts import interrupted_safely, uninterrupted
from .._shm.waiting import Deadline
from .._values.convert import as_array, cast
from .._values.frames import require_stacks
from .._values.schema import Schema
from .._values.types import Array, Ids

_DEFERRED = np.zeros((), np.uint32)
ONLY_ENV = np.zeros(1, np.int64)
PER_ENV = "one for each environment"


class EpisodeRows:
    """What all of one handle's writers share: the ways to write a step, and an opening frame."""

    def __init__(self, ring: Ring, layout: StepLayout) -> None:
        self.ring, self.attachment, self.core = ring, ring.segment.attachment, ring.core
        self.stacks = {path: c.stack for path, c in layout.columns.items() if path[0] == "obs"}
        self.serials = itertools.count()
        tree = layout.schema.tree()
        self.observation = Schema({"obs": tree.pop("obs")})
        self.rest = Schema(tree)
        self.steps = RowWriter(ring, layout.schema)
        self.openings = RowWriter(ring, self.observation, whole_stacks=True)

    def end(self, state: Ids, deferring: bool) -> None:
        self.core.end_chains(state, deferring)

    @interrupted_safely
    def discard(
        self, state: Ids, under_way: Ids, ended: Ids, has_reopened: bool, timeout: float | None
    ) -> int:
        """The episodes that are `under_way` on some chains, and those that `ended` on others.

        The flag is for an episode whose rows have all been evicted, and so get no notice.
        """
        dropping = state[:, DROPPING].copy()
        dropping[under_way] = True
        ids = np.append(state[under_way, TAIL], self.last_steps(state[ended, TAIL], has_reopened))
        removed = remove_rows(self.ring, ids, timeout, True)
        state[:, DROPPING] = dropping
        return removed

    def last_steps(self, tails: Ids, has_reopened: bool) -> Ids:
        """Of chains that have ended an episode, and perhaps opened the next at once. Or -1."""
        layout = self.ring.layout
        links = layout.view(self.ring.segment.body(writable=False), STEP_HEAD["previous"])
        for _ in range(layout.frame_stack * has_reopened):  # whose rows may have been removed
            previous, occupants = links[tails % layout.capacity], self.core.occupants(tails)
            tails = np.where(
                (tails >= 0) & ((occupants == tails) | (occupants == REMOVED)), previous, -1
            )
        return tails


class Chains:
    """The core moves `state` on as it commits, so no exception can leave it behind the ring."""

    _forks: int | None = None  # as of taking our tokens; None when closed

    def __init__(self, rows: EpisodeRows, count: int, deferring: bool) -> None:
        self.rows, self._deferring = rows, deferring
        self.state = new_chains([-1] * count)
        self._forks = -1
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
            self.rows.end(self.state, self._deferring)

    @uninterrupted
    def __del__(self) -> None:
        self.close()

    def leaf_values(self, priority: Any) -> LeafValues | None:
        if priority is None:
            return _DEFERRED if self._deferring else None
        return encode_priorities(self.rows.core, priority)

    def open(self, obs: Any, batched: bool, env_ids: Ids, deadline: Deadline) -> None:
        """Starts an episode on these chains. If `batched`, `obs` has a row for every chain."""
        rows, state = self.rows, self.state
        if not rows.core.open_episodes(rows.openings.form, state, env_ids, obs, batched, deadline):
            arrays = rows.openings.encoded(self.convert_observations(obs, batched), env_ids)
            obs = rows.observation.nest(arrays)["obs"]
            opened = rows.core.open_episodes(
                rows.openings.form, state, env_ids, obs, True, deadline
            )
            assert opened

    def discard(
        self, env_ids: Ids, has_ended: Array, has_reopened: bool, timeout: float | None
    ) -> int:
        """On each of these chains: the episode that `has_ended`, or else any that is under way."""
        require_removable(self.rows.ring)
        under_way = env_ids[~has_ended & (self.state[env_ids, INDEX] >= 0)]
        return self.rows.discard(self.state, under_way, env_ids[has_ended], has_reopened, timeout)

    def convert_observations(self, obs: Any, batched: bool) -> list[Array]:
        hint = "" if batched else "; use vector_writer() for several"
        count = len(self.state)
        return self.rows.observation.convert(
            (obs,), {}, batched=batched, hint=hint, rows=count, rows_of=PER_ENV
        )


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
    truncated = _last_flag(
        "truncated", not terminated[-1] if truncated is None else truncated, steps
    )
    if not (terminated[-1] or truncated[-1]):
        raise ValueError("expected an episode to end either terminated or truncated")
    rest = {**rest, "terminated": terminated, "truncated": truncated}
    others = rows.rest.convert((), rest, batched=True, rows=steps, rows_of="one fewer than obs")
    following = [array[1:] for array in observations]
    require_stacks(rows.stacks, [array[:-1] for array in observations], following)
    chains = Chains(rows, 1, deferring=False)
    try:
        values = chains.leaf_values(priority)
        values = None if values is None else one_each(values, steps)
        first = rows.openings.encoded([array[:1] for array in observations], ONLY_ENV)
        forms, named = (rows.steps.form, rows.openings.form), rows.steps.named(following + others)
        obs = rows.observation.nest(first)["obs"]
        ids = rows.core.add_episode(*forms, chains.state, obs, (), named, values, deadline)
        assert ids is not None
        return ids
    finally:
        chains.close()


def _last_flag(name: str, value: Any, steps: int) -> Array:
    """A flag for each step, from the last one's or from all of them."""
    if type(value) is not bool:
        given = cast(as_array(value, name), np.dtype(bool), name).reshape(-1)
        if len(given) not in (1, steps) or given[:-1].any():
            raise ValueError(f"{name}: expected one flag, or {steps} of which only the last is set")
        value = given[-1]
    flags = np.zeros(steps, bool)
    flags[-1] = value
    return flags
