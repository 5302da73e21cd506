"""Checking that observations move as stacks of frames do, since only the newest is stored."""

import itertools
from collections.abc import Mapping

import numpy as np

from .._ring.steps import INDEX, TAIL
from .._values.frames import Stack, require_stacks
from .._values.nesting import Path
from .._values.types import Array, Ids


class StackCheck:
    """One writer's. It checks each episode's first step, and until there is proof, every step.

    While nothing moves, any layout passes for a stack. Proof is a change that has gone all the way
    to the oldest frame, in a step that the opposite order of frames could not explain.
    """

    def __init__(self, stacks: Mapping[Path, Stack | None], chains: Ids) -> None:
        self._is_stack = list(map(bool, stacks.values()))
        self._stacks = {path: stack for path, stack in stacks.items() if stack}
        self._tails, self._indexes = chains[:, TAIL], chains[:, INDEX]
        self.unproven = set(range(len(self._stacks)))
        self._known: list[Array] = []  # the stacks of an observation of each chain
        self._known_at = np.full(len(chains), -1)  # and the id of its row

    def _stacked(self, observations: list[Array]) -> list[Array]:
        return list(itertools.compress(observations, self._is_stack))

    def is_due(self) -> bool:
        """Before a step: whether to `check` it. After a write: whether to `remember` it."""
        return bool(self.unproven or np.count_nonzero(self._indexes) < len(self._indexes))

    def check(self, observations: list[Array]) -> None:
        """Those that the steps led to."""
        is_known = (self._known_at == self._tails) & (self._indexes >= 0)
        if count := np.count_nonzero(is_known):
            some = slice(None) if count == len(is_known) else is_known
            before, after = (
                [a[some] for a in b] for b in (self._known, self._stacked(observations))
            )
            require_stacks(self._stacks, before, after)
            for i, stack in enumerate(self._stacks.values()):
                if i in self.unproven and _proves(stack.split(before[i]), stack.split(after[i])):
                    self.unproven.remove(i)

    def remember(self, observations: list[Array], env_ids: Ids | None = None) -> None:
        """Those that the chains, or some, now end with."""
        if env_ids is None:
            env_ids = np.flatnonzero(self._indexes >= 0 if self.unproven else self._indexes == 0)
        observations = self._stacked(observations)
        self._known = self._known or [np.empty_like(array) for array in observations]
        for known, array in zip(self._known, observations, strict=True):
            known[env_ids] = array if len(env_ids) == len(array) else array[env_ids]
        self._known_at[env_ids] = self._tails[env_ids]


def _proves(old: Array, new: Array) -> bool:
    def differ(one: Array, other: Array) -> Array:
        return np.asarray(((one != other) & (one == one)).reshape(len(one), -1).any(1))  # not NaN

    return bool((differ(old[:, 0], old[:, 1]) & differ(old[:, :-1], new[:, 1:])).any())
