"""One pass over a dataset, which finds each episode's last row and what the file says there."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..._shm.interrupts import safe_point
from ..._values.types import Array
from .columns import Columns
from .names import ENDINGS
from .part import Part

# An episode's last row, and each mark's value there. `discount` is true where that was zero.
END = np.dtype([("row", "i8"), *((role, "?") for role in (*ENDINGS, "discount"))])


@dataclass
class Survey:
    """`marks` has a column for each role that marks episodes. `following` pairs each column of the
    observation with that of the next one, and `watched` are those that may have dummy rows.
    """

    columns: Columns
    marks: dict[str, str]
    following: dict[str, str]
    watched: list[str]
    ends: list[Array] = field(default_factory=list)  # of dtype END, for each part
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    _real_first: set[str] = field(default_factory=set)
    _real_last: set[str] = field(default_factory=set)

    def run(self, lengths: list[int]) -> None:
        """`counts` then has the "jumps" that alone ended an episode, the "flags within" what is
        known to be one episode, and the parts that begin "midway" through one.
        """
        pairs = [name for pair in self.following.items() for name in pair]
        step = self.columns.block_rows([*self.marks.values(), *pairs, *self.watched])
        for part, rows in zip(self.columns.parts, lengths, strict=True):
            found, opens = [np.empty(0, END)], self._begins_an_episode(part)
            for start in range(0, rows, step):
                safe_point()
                stop = min(start + step, rows)
                found.append(ends := self._ends_in(part, start, stop, rows))
                self._watch(part, start, stop, ends["row"] - start, opens)
                opens = stop - 1 in ends["row"][-1:]
            self.ends.append(np.concatenate(found))

    def starts_with_dummies(self, names: Iterable[str]) -> bool:
        """Whether every episode's first row of these is zero or NaN."""
        return self._real_first.isdisjoint(names)

    def ends_with_dummies(self, names: Iterable[str]) -> bool:
        return self._real_last.isdisjoint(names)

    def _begins_an_episode(self, part: Part) -> bool:
        begins = "first" not in self.marks or self._mark(part, "first", 0, 1).all()
        self.counts["midway"] += not begins
        return bool(begins)

    def _mark(self, part: Part, role: str, start: int, stop: int) -> Array:
        return self.columns.read(part, self.marks[role], start, stop).reshape(-1)

    def _flags(self, part: Part, role: str, start: int, stop: int, rows: int) -> Array:
        flags = np.zeros(stop - start, bool)
        if role not in self.marks:
            return flags
        if not self.columns.entries[self.marks[role]].shape:  # one for the whole episode
            flags[-1] = stop == rows and self._mark(part, role, 0, 1)[0]
            return flags
        values = self._mark(part, role, start, stop)
        flags[:] = values == 0 if role == "discount" else values != 0
        return flags

    def _ends_in(self, part: Part, start: int, stop: int, rows: int) -> Array:
        roles = (*ENDINGS, "last", "discount")
        flags = {role: self._flags(part, role, start, stop, rows) for role in roles}
        ends = np.logical_or.reduce([flags[role] for role in (*ENDINGS, "last")])
        if self.marks.keys().isdisjoint(("terminated", "done", "last")):
            ends |= flags["discount"]
        inner = min(stop, rows - 1) - start  # rows that another follows
        if part.is_episode:
            self.counts["flags within"] += int(ends[:inner].sum())
            ends[:] = False
        if "first" in self.marks:
            ends[:inner] |= self._mark(part, "first", start + 1, stop + 1)[:inner] != 0
        if "episode" in self.marks:
            numbers = self._mark(part, "episode", start, start + inner + 1)
            ends[:inner] |= _differ(numbers[1:], numbers[:-1])
        jumps = self._jumps(part, start, inner) & ~ends[:inner]
        self.counts["jumps"] += int(jumps.sum())
        ends[:inner] |= jumps
        ends[inner:] = True
        found = np.empty(int(ends.sum()), END)
        found["row"] = start + np.flatnonzero(ends)
        for role in (*ENDINGS, "discount"):
            found[role] = flags[role][ends]
        return found

    def _jumps(self, part: Part, start: int, count: int) -> Array:
        """Which rows' next observation is not the following row's observation."""
        jumps = np.zeros(count, bool)
        for obs, next_obs in self.following.items() if count else ():
            now = self.columns.read(part, obs, start + 1, start + 1 + count)
            then = self.columns.read(part, next_obs, start, start + count)
            if now.dtype.kind == then.dtype.kind == "f":  # as they will be stored
                with np.errstate(over="ignore"):
                    then = then.astype(now.dtype, copy=False)
            jumps |= _differ(now, then)
        return jumps

    def _watch(self, part: Part, start: int, stop: int, lasts: Array, opens: bool) -> None:
        firsts = np.append(np.zeros(int(opens), int), lasts[lasts + 1 < stop - start] + 1)
        for name in self.watched:
            if name in self._real_first and name in self._real_last:
                continue
            values = self.columns.read(part, name, start, stop)
            for real, rows in (self._real_first, firsts), (self._real_last, lasts):
                if np.nan_to_num(values[rows]).any():
                    real.add(name)


def _differ(ours: Array, theirs: Array) -> Array:
    """For each row. NaN equals NaN."""
    differ: Array = (ours != theirs) & ((ours == ours) | (theirs == theirs))
    return np.asarray(differ.any(axis=tuple(range(1, differ.ndim))))
