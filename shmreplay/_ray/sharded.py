"""`ShardedBuffer`: writes stay on their node, and samples span the cluster."""

import atexit
import functools
import os
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import ray
from numpy.typing import ArrayLike

from .._arguments import FilePath, file_path, integer
from .._buffer import CreateOptions
from .._cluster.actors import actor_on
from .._cluster.placement import living_nodes
from .._errors import ShutDownError
from .._reading.calls import SampledSteps
from .._replay.buffer import ReplayBuffer
from .._ring.priorities import as_priorities, one_each
from .._shm.handle import Closing, refuse_torch_save
from .._shm.names import AutomaticName, Name
from .._shm.supervision import check_collectors
from .._shm.waiting import FOREVER, Deadline
from .._storage.sources import holds_episodes
from .._trajectory.buffer import TrajectoryBuffer
from .._values.batch import Batch, SequenceBatch, ids_in
from .._values.convert import as_id_array, one_row_each
from .._values.field import Field, FieldTree
from .._values.types import Numbers, Space
from . import folder, shard
from .calls import PATIENCE, Calls, end_actors
from .source import AllShards

_actor_on = functools.partial(actor_on, max_restarts=-1)


class ShardedBuffer(Closing, SampledSteps[Batch, SequenceBatch]):
    """One `ReplayBuffer` or `TrajectoryBuffer` on each node, sampled as if they were one.

    Pass it to tasks and actors. Collectors write to `local()`. The shards live until the handle
    that made them is closed or collected, or its process exits.

    Rows are drawn with replacement, by their share of all shards' mass, and weighted so. A shard
    that takes over 5 s, or a longer `timeout`, is left out until it answers.
    """

    _source: AllShards

    def __init__(
        self, kind: Any, name: str, nodes: list[str], actors: list[Any], seed: int | None = None
    ) -> None:
        """Use `create`, `create_trajectories` or `load`."""
        self._kind, self._name, self._nodes, self._actors = kind, name, nodes, actors
        self._calls = Calls(kind, name, nodes, actors, seed)
        self._source = AllShards(self._calls, kind is TrajectoryBuffer, seed)
        self._end: Any = None

    @classmethod
    def create(
        cls,
        fields: Mapping[str, FieldTree] | Space,
        capacity: int,
        **options: Unpack[CreateOptions],
    ) -> Self:
        """A `ReplayBuffer` of `capacity` rows on each living node, with `create`'s options."""
        return cls._start(ReplayBuffer, (fields, capacity), dict(options), [])

    @classmethod
    def create_trajectories(
        cls,
        observation: FieldTree,
        action: FieldTree,
        capacity: int,
        *,
        extras: Mapping[str, FieldTree] | None = None,
        reward: Field | None = None,
        frame_stack: int | Mapping[str, int] = 1,
        **options: Unpack[CreateOptions],
    ) -> Self:
        """A `TrajectoryBuffer` of `capacity` observations on each living node."""
        keywords = {"extras": extras, "reward": reward, "frame_stack": frame_stack, **options}
        return cls._start(TrajectoryBuffer, (observation, action, capacity), keywords, [])

    @classmethod
    def load(
        cls, directory: FilePath, *, capacity: int | None = None, **options: Unpack[CreateOptions]
    ) -> Self:
        """From what `save` wrote, in a directory that every node sees. The nodes may differ.

        A node that gets several files has one shard for them, by default of their whole capacity.
        """
        files = folder.files_in(Path(file_path("directory", directory)))
        kind = TrajectoryBuffer if holds_episodes(files[0]) else ReplayBuffer
        return cls._start(kind, (), {"capacity": capacity, **options}, files)

    @classmethod
    def _start(
        cls, kind: Any, arguments: tuple[Any, ...], options: dict[str, Any], files: list[str]
    ) -> Self:
        for option in options.keys() & {"limiter", "persist", "path"}:
            raise TypeError(f"a ShardedBuffer takes no {option}=")
        chosen, seed = options.pop("name", None), options.pop("seed", None)
        seed = None if seed is None else integer("seed", seed, 0, 2**128)
        name = Name.automatic("ray-").name if chosen is None else Name.of(chosen).name
        here = ray.get_runtime_context().get_node_id()
        nodes = sorted(living_nodes(), key=lambda node: node != here)
        actors, holders, seeds = [], [], np.random.SeedSequence(seed).generate_state(len(nodes))
        for i, node in enumerate(nodes):
            its_name = f"{name}.{i}" if chosen else AutomaticName(f"{name}.{i}")
            share = files[i :: len(nodes)] or files[:1], i >= len(files)
            its_options = {**options, "name": its_name, "seed": int(seeds[i])}
            actors.append(_actor_on(node, shard.Shard, kind, arguments, its_options, *share))
            if not chosen and node != here:  # on our own node, we hold it
                holders.append(_actor_on(node, shard.Holder, kind, its_name))
        self = cls(kind, name, nodes, actors, seed)
        is_resumable = bool(chosen and options.get("exist_ok"))
        self._end = weakref.finalize(self, end_actors, actors, holders, os.getpid(), is_resumable)
        atexit.register(self._end)  # now, so that it runs before Ray's own exit hook
        try:
            for group in actors, holders:
                started = [actor.started.remote() for actor in group]
                for error in filter(None, ray.get(started, timeout=shard.START_PATIENCE)):
                    raise error
            self._calls.here()
        except BaseException:
            self.close()
            raise
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        refuse_torch_save(self)
        return type(self), (self._kind, self._name, self._nodes, self._actors)

    def __repr__(self) -> str:
        return f"<ShardedBuffer {self._name!r}: {len(self._nodes) - len(self._calls.lost)} shards>"

    def local(self) -> Any:
        """This node's shard, as an ordinary buffer: writing to it makes no call to Ray.

        Its ids are its own, for its own `update_priorities`.
        """
        if self._calls.here()[1] is None:
            raise LookupError("this node joined after the buffer was made, so it has no shard")
        return self._calls.here()[1]

    @property
    def lost(self) -> list[str]:
        """The ids of the nodes that this handle has found dead."""
        return sorted({self._nodes[number] for number in self._calls.lost})

    def __len__(self) -> int:
        return sum(filter(None, self._calls.ask_all("size")))

    def stats(self) -> dict[str, int]:
        """The sums of the reachable shards' `stats`, and `shards`, how many those are."""
        return self._calls.stats()

    def wait_for(self, size: int, timeout: float | None = None) -> None:
        """Sleep until the shards together hold `size` rows, or are as full as they can get."""
        size, deadline = integer("size", size, 0, 2**62), Deadline(timeout)
        while len(self) < size:
            if any(self._calls.ask_all("is_shut_down")):
                raise ShutDownError("the buffer has been shut down")
            if (full := self._calls.ask_all("is_full")) and all(full):
                capacity = self.stats().get("capacity", 0)
                if size <= capacity:
                    return
                if deadline.forever and not self._calls.late:
                    raise ValueError(f"size: the reachable shards hold at most {capacity:,} rows")
            check_collectors()
            if deadline.left() <= 0:
                raise deadline.expired(f"{size} rows")
            time.sleep(0.02)

    def update_priorities(self, ids: ArrayLike | Batch, priorities: Numbers) -> None:
        """Send each priority to its row's shard, without waiting for it. It takes a batch too."""
        ids, axes = as_id_array(ids_in(ids), lambda: self._source.largest_id + 1)
        here, local = self._calls.here()
        priorities = one_row_each(priorities, axes, ())
        if (ids < -1).any():
            raise ValueError(f"ids: expected ids or -1, got {ids.min()}")
        priorities = one_each(as_priorities(priorities), len(ids))
        if not ((priorities >= 0) & (priorities < np.inf)).all():
            raise ValueError("priority: expected finite numbers >= 0")
        rows, shards = np.divmod(ids, len(self._actors))
        if local is not None:  # it also knows whether the buffer takes such priorities at all
            local._access.checked_priorities(priorities, len(ids))
        for number in self._calls.reachable():
            own = (shards == number) & (ids >= 0)
            if number == here:
                local.update_priorities(rows[own], priorities[own])
            elif own.any():
                self._actors[number].update.remote(rows[own].tobytes(), priorities[own].tobytes())

    def save(self, directory: FilePath, *, compression: str | None = None) -> None:
        """Have each node write its checkpoint: shard-0000.h5 and so on. A lost one's file stays.

        The folder's earlier save is replaced as a whole, once all are written.
        """
        save = folder.Save(Path(file_path("directory", directory)), len(self._actors))
        living = [i for i in range(len(self._actors)) if i not in self._calls.lost]
        try:
            calls = {i: self._actors[i].save.remote(save.file(i), compression) for i in living}
            for number, call in calls.items():
                self._require_saved(number, call)
            for number in living:
                self._require_saved(
                    number, self._actors[number].commit.remote(save, list(self._calls.lost))
                )
        except BaseException:
            discards = [self._actors[i].discard.remote(save, i) for i in living]
            ray.wait(discards, num_returns=len(discards), timeout=PATIENCE)
            raise

    def _require_saved(self, number: int, call: Any) -> None:
        if not self._calls.answer(number, call, FOREVER) and number not in self._calls.lost:
            raise OSError(f"the shard on node {self._nodes[number]} was not saved; try again")

    def shutdown(self) -> None:
        """Make waits and writes on every shard raise `ClosedError`."""
        self._calls.ask_all("shutdown")

    def close(self) -> None:
        """Detach this handle. If it made the shards, remove them."""
        self._calls.close()
        if self._end:
            self._end()
