"""Selections: which ids are drawn, and with what probability. See also csrc/read/select.c."""

from abc import ABC, abstractmethod

import numpy as np

from .. import _core
from .._ring.priorities import masses_of
from .._values.types import Array, Ids
from .window import Candidates


class Selection(ABC):
    among: tuple[int, int] | None = None  # the least id to draw, and how many rows that leaves

    def __init__(self, core: _core.Ring) -> None:
        self.core = core
        # The core draws and copies in one loop, so that the two overlap their cache misses.
        self.draw_and_copy = core.sample

    def narrow(self, found: Candidates) -> None:
        """Drops the candidates that this selection would never draw, whatever their mass."""
        return

    @abstractmethod
    def mass(self) -> float:
        """Of all the rows together."""

    @abstractmethod
    def probabilities(self, ids: Ids) -> Array:
        """Each row's share of `mass`."""


class Uniform(Selection):
    def mass(self) -> float:
        return float(self.core.size())

    def probabilities(self, ids: Ids) -> Array:
        return np.full(len(ids), 1 / max(self.core.size(), 1))


class ByMass(Selection):
    def mass(self) -> float:
        return self.core.total_mass()

    def probabilities(self, ids: Ids) -> Array:
        return masses_of(self.core.leaf_values(ids)) / (self.mass() or 1)


class Newest(Selection):
    """Among the rows that were the n newest when it was made, and any added since."""

    def __init__(self, core: _core.Ring, n: int, *, by_mass: bool) -> None:
        super().__init__(core)
        self.among = self._least_id, self._count = core.newest(n)
        self._n, self._by_mass = n, by_mass

    def narrow(self, found: Candidates) -> None:
        older = found.ids < self._least_id
        if older.any():
            found.keep(~older)
            found.obstacle = f"the others are not among the newest {self._n}, or {found.obstacle}"

    def mass(self) -> float:
        if self._by_mass:
            return self.core.total_mass(self._least_id)
        return float(self._count or self.core.size())

    def probabilities(self, ids: Ids) -> Array:
        masses = masses_of(self.core.leaf_values(ids)) if self._by_mass else np.ones(len(ids))
        return masses / (self.mass() or 1)
