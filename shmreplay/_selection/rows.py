"""`Rows`: what a selection's functions are given."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _core
from .._reading.keys import KeyPlans
from .._ring.plan import Plan
from .._ring.ring import Ring
from .._ring.steps import STEP_HEAD, needs_episodes
from .._values.nesting import Key
from .._values.ragged import take_rows
from .._values.types import Array, Ids

_INDEX = Plan.of_columns({"index": STEP_HEAD["index"]})
_MOST_ROWS, _MOST_BYTES = 8192, 32 << 20  # in a block, and in one key of it


class StartAgain(BaseException):
    """Leaves the user's function, whatever it catches, so that it gets other rows."""


@dataclass(slots=True)
class Blocks:
    """What all blocks of one selection share."""

    ring: Ring
    selector: _core.Selector
    key_plans: KeyPlans
    size: int = _MOST_ROWS  # lowered when a function first asks for a large key


class Rows:
    """A block of rows or steps. `rows[key]` copies one key of them, as `get` would give it."""

    __slots__ = ("_blocks", "_obstacles", "_values", "ids")
    ids: Ids

    def __init__(self, blocks: Blocks, ids: Ids) -> None:
        self._blocks, self.ids, self._values = blocks, ids, dict[Plan, list[Any]]()
        self._obstacles: Ids | None = None  # negative where a row could not be read

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<Rows: {len(self.ids):,} of them>"

    def __getitem__(self, key: Key) -> Any:
        planned = self._blocks.key_plans.of(key, "rows[...]")
        return planned.value_in(self._read(planned.plan))

    @property
    def step(self) -> Ids:
        """Each step's index in its episode, from 0."""
        self._require_episodes("step")
        indices: Ids = self._read(_INDEX)[0].astype(np.int64)
        return indices

    @property
    def episode_length(self) -> Ids:
        """The steps of each one's episode. A function that reads it sees only finished episodes."""
        return self._outcomes("episode_length")[0]

    @property
    def episode_return(self) -> Array:
        """The same for the sum of its rewards, which is NaN if its first steps had gone."""
        returns, layout = self._outcomes("episode_return")[1], self._blocks.ring.layout
        return returns.reshape(len(self.ids), *layout.columns["reward",].shape)

    def _outcomes(self, name: str) -> tuple[Ids, Array]:
        self._require_episodes(name)
        if (outcomes := self._blocks.selector.outcomes(self.ids)) is None:
            raise StartAgain
        return outcomes

    def _require_episodes(self, name: str) -> None:
        if not self._blocks.ring.layout.has_episodes:
            raise needs_episodes(f"rows.{name}")

    def _read(self, plan: Plan) -> list[Any]:
        """Another row's values stand in for those of one that has gone, whose verdict is void."""
        if plan in self._values:
            return self._values[plan]
        if len(self.ids) > (most := max(1, _MOST_BYTES // plan.position_bytes)):
            self._blocks.size = most
            raise StartAgain
        outputs, found, _, _ = self._blocks.ring.read(plan, self.ids)
        if found.min() < 0:
            self._obstacles = (
                found if self._obstacles is None else np.minimum(self._obstacles, found)
            )
            if found.max() < 0:
                raise NoneLeft
            rows = np.where(found < 0, found.argmax(), np.arange(len(found)))
            outputs = list(map(functools.partial(take_rows, rows=rows), outputs))
        return self._values.setdefault(plan, outputs)


class NoneLeft(BaseException):
    """No row of the block can be read."""
