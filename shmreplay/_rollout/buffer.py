"""`RolloutBuffer`: on-policy steps, filled lane by lane and read in place."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import _core
from .._arguments import integer, require_memory
from .._errors import EmptyError, WriterDiedError
from .._shm.creating import Lifetime
from .._shm.handle import Handle
from .._shm.interrupts import interrupted_safely, opens
from .._shm.supervision import writers_are_replaced
from .._shm.waiting import Deadline, wait
from .._summary.description import Description
from .._summary.tally import Tally
from .._values.batch import Batch, map_batches
from .._values.field import FieldTree
from .._values.nesting import Key, Keys, Nesting, as_keys, chosen, flatten_tree, with_paths
from .._values.tensors import require_torch, to_device, usable_device
from .._values.types import Array, Device, VectorEnv
from .lanes import Lanes
from .layout import RolloutLayout
from .writer import RolloutWriter

_GATHER_BYTES = 4 << 20  # minibatches are gathered and moved several at a time


class RolloutBuffer(Handle):
    """`num_steps` steps of `num_envs` environments, each in a lane that one collector fills."""

    _parsers = {"RolloutBuffer": RolloutLayout.parse}  # noqa: RUF012

    @classmethod
    @opens
    def create(
        cls,
        observation: FieldTree,
        action: FieldTree,
        num_envs: int,
        num_steps: int,
        *,
        extras: Mapping[str, FieldTree] | None = None,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        name: str | None = None,
        persist: bool = False,
        exist_ok: bool = False,
        seed: int | None = None,
    ) -> Self:
        """Create a rollout and reserve all its memory. Options are as for the other buffers."""
        layout = RolloutLayout(observation, action, num_envs, num_steps, extras, gamma, gae_lambda)
        with cls._creating(layout, Lifetime(name, persist, exist_ok), seed) as self:
            return self

    def _open(self) -> None:
        self._lanes = Lanes(self._segment)
        self._layout, self._core = self._lanes.layout, self._lanes.core

    @property
    def num_envs(self) -> int:
        """The number of lanes."""
        return self._layout.num_envs

    @property
    def num_steps(self) -> int:
        """The steps in each lane."""
        return self._layout.num_steps

    @property
    def fields(self) -> dict[str, Any]:
        """What writers add, and then advantage, returns, reward_to_go and valid."""
        return self._layout.schema.tree()

    def __len__(self) -> int:
        """The valid steps in finished lanes."""
        return self._lanes.valid_steps()

    def _fill(self) -> str:
        return f"{len(self):,} / {self._layout.capacity:,}"

    def describe(self, *, fields: Iterable[Key] | None = None) -> Description:
        """As `ReplayBuffer.describe`, of the valid steps in finished lanes."""
        block, figures = self.arrays(), {}
        valid = block["valid"] & self._lanes.finished(self._lanes.round())
        ids = np.flatnonzero(valid)
        for path, array in with_paths(chosen(block, as_keys(fields))):
            rows, tally = array.reshape(valid.size, *array.shape[2:]), Tally()
            at_once = max(1, _GATHER_BYTES // max(1, rows[:1].nbytes))
            for start in range(0, len(ids), at_once):
                tally.add(rows[ids[start : start + at_once]])
            figures[path] = tally.figures() | {"bytes": len(ids) * rows[:1].nbytes}
        return Description(len(ids), figures)

    def stats(self) -> dict[str, int]:
        """As `ReplayBuffer.stats`, with `rollouts`, the number of resets."""
        sizes = {"size": len(self), "capacity": self._layout.capacity}
        return {**sizes, "rollouts": self._lanes.round(), **self._segment.totals()}

    @opens
    def writer(
        self,
        lanes: int | slice | ArrayLike,
        envs: VectorEnv | str | Enum | None = None,
        *,
        autoreset_mode: str | Enum | None = None,
    ) -> RolloutWriter:
        """Claim some lanes, which must have no living writer, for a gymnasium vector environment.

        `lanes` is a range, slice or list; or one lane's number, for values without a leading axis.
        For any other environment, give its mode instead: "NextStep", "SameStep" or "Disabled".
        """
        return RolloutWriter(self, self._lanes, lanes, envs, autoreset_mode)

    @interrupted_safely
    def wait_full(self, timeout: float | None = None) -> None:
        """Sleep until every lane is finished.

        Raises `WriterDiedError` for unfinished lanes whose writer has gone. It does so once for
        each loss, so the next call waits for the collector that you start in its place. If this
        process's `Collectors` will start one, it just waits.
        """

        def is_full() -> bool:
            round_ = self._lanes.round()
            replaced = writers_are_replaced(self.name)
            if not replaced and (deserted := self._lanes.take_deserted(round_)):
                raise WriterDiedError(deserted)
            return bool(self._lanes.finished(round_).all())

        wait(self._core, is_full, Deadline(timeout), self._lanes.unfinished)

    def reset(self) -> None:
        """Start the next rollout. Publish new weights first.

        A writer that has not finished is not disturbed, but what it is collecting will not count.
        """
        self._core.require_writable()
        self._lanes.next_round()

    def arrays(self) -> dict[str, Any]:
        """The block itself, as read-only `[num_steps, num_envs, ...]` arrays."""
        return self._layout.schema.nest(self._layout.columns(self._segment.body(writable=False)))

    def tensors(self) -> dict[str, Any]:
        """The block itself, as CPU tensors. Between `wait_full` and `reset` it is the learner's."""
        require_torch("tensors()", "call arrays()")
        return self._layout.schema.nest(
            to_device(self._layout.columns(self._segment.body()), "cpu")
        )

    def minibatches(self, batch_size: int, *, device: Device | None = None) -> Iterator[Batch]:
        """Copies of each valid step once, shuffled, in batches of nearly equal size.

        There are `ceil(num_envs * num_steps / batch_size)`, however many steps are valid, so that
        every rank makes as many updates. Only if fewer steps than that are valid are there fewer.
        A step's id is `step * num_envs + lane`.
        """
        batch_size, device = integer("batch_size", batch_size, 1), usable_device(device)
        round_, valid = self._valid_flags()
        order = np.random.default_rng(self._core.random()).permutation(np.flatnonzero(valid))
        count = min(-(-self._layout.capacity // batch_size), len(order))
        bounds = np.arange(count + 1) * len(order) // max(count, 1)
        return self._batches(round_, order, len(order), bounds.tolist(), device)

    def sample(
        self,
        batch_size: int,
        *,
        batches: int | None = None,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
    ) -> Batch:
        """Copies of valid steps, drawn uniformly with replacement.

        The keywords are `ReplayBuffer.sample`'s. A rollout is one round, so it has no `newest`.
        """
        axes, layout = [integer("batch_size", batch_size, 1)], self._layout
        if batches is not None:
            axes.insert(0, integer("batches", batches, 1))
        size, keys = math.prod(axes), as_keys(fields)
        require_memory("batch_size", size, 16 + layout.body_bytes // layout.capacity)
        round_, valid = self._valid_flags()
        if not (total := int(np.count_nonzero(valid))):
            raise EmptyError("nothing can be drawn: the rollout has no valid step")
        drawn = _choose(np.random.default_rng(self._core.random()), valid, size)
        batch = next(self._batches(round_, drawn, total, [0, size], device, keys))
        return (
            batch
            if batches is None
            else map_batches(lambda a: a.reshape(*axes, *a.shape[1:]), batch)
        )

    def _valid_flags(self) -> tuple[int, Array]:
        """The round, and a flag for each id."""
        round_ = self._lanes.round()
        unfinished = np.flatnonzero(~self._lanes.finished(round_))
        if len(unfinished):
            raise EmptyError(
                f"lanes {unfinished[:20].tolist()} are not finished; call wait_full() first"
            )
        return round_, self.arrays()["valid"].reshape(-1)

    def _batches(
        self,
        round_: int,
        ids: Array,
        total: int,
        bounds: list[int],
        device: Any,
        fields: Keys = None,
    ) -> Iterator[Batch]:
        layout = self._layout
        block = chosen(layout.schema.nest(layout.columns(self._segment.body())), fields)
        columns = [c.reshape(layout.capacity, *c.shape[2:]) for c in flatten_tree(block)]
        nesting = Nesting(block)
        at_once = max(1, _GATHER_BYTES * len(bounds) // layout.body_bytes)
        for start in range(0, len(bounds) - 1, at_once):
            cuts = bounds[start : start + at_once + 1]
            some, sizes = ids[cuts[0] : cuts[-1]], np.diff(cuts).tolist()
            parts = _core.in_batch_memory(_gathered, columns, some, sizes, total, device)
            if self._lanes.round() != round_:
                raise EmptyError("the rollout was reset while its minibatches were being read")
            self._core.count(0, len(some))
            for *values, batch_ids, weights, probabilities in zip(*parts, strict=True):
                yield Batch(nesting.nest(values), batch_ids, weights, probabilities)


def _choose(rng: np.random.Generator, valid: Array, size: int) -> Array:
    """Most steps are valid, so trying a few more than are needed spares listing them all."""
    tried = rng.integers(len(valid), size=2 * size + 16)
    found = tried[valid[tried]]
    return found[:size] if len(found) >= size else rng.choice(np.flatnonzero(valid), size)


def _gathered(
    columns: list[Array], ids: Array, sizes: list[int], total: int, device: Any
) -> list[Any]:
    """For each column, and the ids, weights and probabilities: a part for each minibatch.

    Arrays have unused rows between their parts, so that each part starts on a 64-byte boundary.
    """

    def attributes(rows: Array) -> list[Array]:
        weights = np.ones(len(rows), np.float32)
        return [rows.copy(), weights, np.full_like(weights, 1 / total)]

    if len(sizes) == 1 or device is not None:
        arrays = to_device(
            [column.take(ids, axis=0) for column in columns] + attributes(ids), device
        )
        # Unlike split's parts, these may each be changed in place.
        return [[a] if len(sizes) == 1 else a.unsafe_split_with_sizes(sizes) for a in arrays]
    spaced = functools.cache(functools.partial(_spaced, ids, sizes))
    parts = []
    for column in columns:
        rows, places = spaced(64 // math.gcd(64, column.strides[0]))
        parts.append(map(column.take(rows, axis=0).__getitem__, places))
    rows, places = spaced(16)
    return parts + [map(array.__getitem__, places) for array in attributes(rows)]


def _spaced(ids: Array, sizes: list[int], step: int) -> tuple[Array, list[slice]]:
    """The ids with others between their parts, each of which starts at a multiple of `step`."""
    lengths = np.array(sizes)
    rooms = -(-lengths // step) * step
    starts = rooms.cumsum() - rooms
    shifts = np.repeat(lengths.cumsum() - lengths - starts, rooms)
    places = list(map(slice, starts.tolist(), (starts + lengths).tolist()))
    return ids.take(np.arange(len(shifts)) + shifts, mode="clip"), places
