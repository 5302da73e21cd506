"""`RolloutBuffer`: on-policy steps, filled lane by lane and read in place."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import integer, require_memory
from .._errors import EmptyError, WriterDiedError
from .._shm.handle import Handle
from .._shm.interrupts import interrupted_safely, opens
from .._shm.seats import totals
from .._shm.supervision import writers_are_replaced
from .._shm.waiting import Deadline, wait
from .._values.batch import Batch, map_batches
from .._values.field import FieldTree
from .._values.nesting import Keys, Nesting, as_keys, chosen, flatten_tree
from .._values.tensors import to_device
from .._values.types import Array, Device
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
        with cls._creating(
            layout, name=name, persist=persist, exist_ok=exist_ok, seed=seed
        ) as self:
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

    def stats(self) -> dict[str, int]:
        """As `ReplayBuffer.stats`, with `rollouts`, the number of resets."""
        sizes = {"size": len(self), "capacity": self._layout.capacity}
        return {**sizes, "rollouts": self._lanes.round(), **totals(self._segment)}

    @opens
    def writer(self, lanes: int | slice | ArrayLike, autoreset_mode: str | Enum) -> RolloutWriter:
        """Claim some lanes, which must have no living writer.

        `lanes` is a range, slice or list; or one lane's number, for values without a leading axis.
        `autoreset_mode` is gymnasium's `AutoresetMode`, or its string value.
        """
        return RolloutWriter(self, self._lanes, lanes, autoreset_mode)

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
            if not replaced and (orphans := self._lanes.take_orphans(round_)):
                raise WriterDiedError(orphans)
            return bool(self._lanes.finished(round_).all())

        wait(self._core, is_full, Deadline(timeout), "every lane to be finished")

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
        return self._layout.schema.nest(
            to_device(self._layout.columns(self._segment.body()), "cpu")
        )

    def minibatches(self, batch_size: int, *, device: Device | None = None) -> Iterator[Batch]:
        """Copies of each valid step once, shuffled. The last batch may be smaller.

        A step's id is `step * num_envs + lane`.
        """
        batch_size = integer("batch_size", batch_size, 1)
        round_, valid = self._valid_flags()
        order = np.random.default_rng(self._core.random()).permutation(np.flatnonzero(valid))
        return self._batches(round_, order, len(order), batch_size, device)

    def sample(
        self,
        batch_size: int,
        *,
        batches: int | None = None,
        fields: Iterable[str] | None = None,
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
        batch = next(self._batches(round_, drawn, total, size, device, keys))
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
        self, round_: int, ids: Array, total: int, batch_size: int, device: Any, fields: Keys = None
    ) -> Iterator[Batch]:
        layout = self._layout
        block = chosen(layout.schema.nest(layout.columns(self._segment.body())), fields)
        columns = [c.reshape(layout.capacity, *c.shape[2:]) for c in flatten_tree(block)]
        nesting = Nesting(block)
        at_once = batch_size * max(
            1, _GATHER_BYTES * layout.capacity // (batch_size * layout.body_bytes)
        )
        for start in range(0, len(ids), at_once):
            some = ids[start : start + at_once]
            arrays = [column.take(some, axis=0) for column in columns]
            if self._lanes.round() != round_:
                raise EmptyError("the rollout was reset while its minibatches were being read")
            self._core.count(0, len(some))
            arrays += [
                some,
                np.ones(len(some), np.float32),
                np.full(len(some), 1 / total, np.float32),
            ]
            parts = [_split(array, batch_size) for array in to_device(arrays, device)]
            for *values, batch_ids, weights, probabilities in zip(*parts, strict=True):
                yield Batch(nesting.nest(values), batch_ids, weights, probabilities)


def _choose(rng: np.random.Generator, valid: Array, size: int) -> Array:
    """Most steps are valid, so trying a few more than are needed spares listing them all."""
    tried = rng.integers(len(valid), size=2 * size + 16)
    found = tried[valid[tried]]
    return found[:size] if len(found) >= size else rng.choice(np.flatnonzero(valid), size)


def _split(array: Any, size: int) -> Any:
    if isinstance(array, np.ndarray):
        return [array[start : start + size] for start in range(0, len(array), size)]
    return array.unsafe_split(size)  # unlike split's, these may be changed in place one by one
