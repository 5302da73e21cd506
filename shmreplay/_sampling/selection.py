"""Selections: which ids are drawn, and with what probability. See also csrc/read/select.c."""

from abc import ABC, abstractmethod

import numpy as np

from .. import _core
from .._ring.priorities import masses_of
from .._values.types import Array, Ids


class Selection(ABC):
    def __init__(self, core: _core.Ring) -> None:
        self.core = core
        # The core draws and copies in one loop, so that the two overlap their cache misses.
        self.draw_and_copy = core.sample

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
