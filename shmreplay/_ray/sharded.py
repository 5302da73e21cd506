"""`ShardedBuffer`: writes stay on their node, and samples span the cluster."""

import atexit
import math
import os
import pickle
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, Unpack, cast

import numpy as np
import ray
from numpy.typing import ArrayLike
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import _core
from .._arguments import FilePath, file_path, integer, real
from .._buffer import CreateOptions
from .._errors import ClosedError, EmptyError, ShutDownError, StillEmptyError
from .._replay.buffer import ReplayBuffer
from .._ring.priorities import as_priorities, one_each
from .._sampling.loader import Loader
from .._sampling.options import BatchOptions
from .._sampling.window import weights_of
from .._shm.handle import Closing, refuse_torch_save
from .._shm.names import AutomaticName, Name
from .._shm.supervision import check_collectors
from .._shm.waiting import FOREVER, Deadline
from .._storage.sources import holds_episodes
from .._trajectory.buffer import TrajectoryBuffer
from .._values.batch import Batch, SequenceBatch, first_rows, ids_in, map_batches
from .._values.convert import as_id_array, one_row_each
from .._values.field import Field, FieldTree
from .._values.nesting import as_keys
from .._values.ragged import join, take_rows
from .._values.types import Device, Numbers, Space
from . import folder, shard
from .calls import PATIENCE, Calls, end_actors


def _actor_on(node: str, kind: type, *arguments: object) -> Any:
    actor: Any = ray.remote(num_cpus=0, max_restarts=-1)(kind)
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return actor.options(scheduling_strategy=strategy).remote(*arguments)


class ShardedBuffer(Closing):
    """One `ReplayBuffer` or `TrajectoryBuffer` on each node, sampled as if they were one.

    Pass it to tasks and actors. Collectors write to `local()`. The shards live until the handle
    that made them is closed or collected, or its process exits.
    """

    def __init__(
        self, kind: Any, name: str, nodes: list[str], actors: list[Any], seed: int | None = None
    ) -> None:
        """Use `create`, `create_trajectories` or `load`."""
        self._kind, self._name, self._nodes, self._actors = kind, name, nodes, actors
        self._rng = np.random.default_rng(seed)
        self._shares = np.ones(len(actors)) / len(actors)  # as of the last sample
        self._calls = Calls(nodes, actors)
        self._local: tuple[int, Any] | None = None
        self._end: Any = None
        self._closed, self._largest_id = False, 0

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
        name = Name.automatic("ray-").name if chosen is None else Name.of(chosen).name
        here = ray.get_runtime_context().get_node_id()
        nodes = sorted(
            (node["NodeID"] for node in ray.nodes() if node["Alive"]), key=lambda node: node != here
        )
        actors, holders = [], []
        for i, node in enumerate(nodes):
            its_name = f"{name}.{i}" if chosen else AutomaticName(f"{name}.{i}")
            share = files[i :: len(nodes)] or files[:1], i >= len(files)
            its_options = {**options, "name": its_name}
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
            self._here()
        except BaseException:
            self.close()
            raise
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        refuse_torch_save(self)
        return type(self), (self._kind, self._name, self._nodes, self._actors)

    def __repr__(self) -> str:
        return f"<ShardedBuffer {self._name!r}: {len(self._nodes) - len(self._calls.lost)} shards>"

    def _here(self) -> tuple[int, Any]:
        """This node's shard's number and handle, or -1 and None."""
        if self._closed:
            raise ClosedError("this handle is closed")
        if self._local is None:
            node = ray.get_runtime_context().get_node_id()
            number = self._nodes.index(node) if node in self._nodes else -1
            self._local = (
                number,
                self._kind.attach(f"{self._name}.{number}") if number >= 0 else None,
            )
        return self._local

    def local(self) -> Any:
        """This node's shard, as an ordinary buffer: writing to it makes no call to Ray.

        Its ids are its own, for its own `update_priorities`.
        """
        if self._here()[1] is None:
            raise LookupError("this node joined after the buffer was made, so it has no shard")
        return self._here()[1]

    @property
    def lost(self) -> list[str]:
        """The ids of the nodes that this handle has found dead."""
        return sorted({self._nodes[number] for number in self._calls.lost})

    def _ask_all(self, method: str) -> list[Any]:
        self._here()
        return self._calls.ask_all(method)

    def __len__(self) -> int:
        return sum(filter(None, self._ask_all("size")))

    def stats(self) -> dict[str, int]:
        """The sums of the reachable shards' `stats`, and `shards`, how many those are."""
        each = list(filter(None, self._ask_all("stats")))
        return {
            **{key: sum(stats[key] for stats in each) for key in (each[0] if each else ())},
            "shards": len(each),
        }

    def wait_for(self, size: int, timeout: float | None = None) -> None:
        """Sleep until the shards together hold `size` rows, or are as full as they can get."""
        size, deadline = integer("size", size, 0, 2**62), Deadline(timeout)
        while len(self) < size:
            if any(self._ask_all("is_shut_down")):
                raise ShutDownError("the buffer has been shut down")
            if (full := self._ask_all("is_full")) and all(full):
                capacity = self.stats().get("capacity", 0)
                if size <= capacity:
                    return
                if deadline.forever and not self._calls.late:
                    raise ValueError(f"size: the reachable shards hold at most {capacity:,} rows")
            check_collectors()
            if deadline.left() <= 0:
                raise deadline.expired(f"{size} rows")
            time.sleep(0.02)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        batches: int | None = None,
        device: Device | None = None,
        timeout: float | None = None,
        **arguments: Any,
    ) -> Batch:
        """Rows drawn, with replacement, by their share of all shards' mass, and weighted so.

        It takes the other keywords of a buffer's `sample`, but for `replace`, `partial`, `newest`
        and `out`; with `length`, it is `sample_sequences`. A shard that takes over 5 s, or a longer
        `timeout`, is left out until it answers.
        """
        check_collectors()
        n, beta = integer("batch_size", batch_size, 1), real("beta", beta, 0, 10)
        for option in arguments.keys() & {"replace", "partial", "newest", "out"}:
            raise TypeError(f"a ShardedBuffer's sample takes no {option}=")
        method = self._kind._sampling_method(arguments)
        if method == "sample_pairs":
            raise TypeError("a ShardedBuffer samples no pairs; use local().sample_pairs")
        if arguments.get("fields") is not None:
            arguments["fields"] = as_keys(arguments["fields"])
        axes = (n,) if batches is None else (integer("batches", batches, 1), n)
        deadline, parts = Deadline(timeout or 0), None
        while parts is None:  # again if a shard failed between two calls, or none has rows yet
            try:
                parts = self._draw(
                    method, math.prod(axes), arguments, max(deadline.timeout, PATIENCE)
                )
            except EmptyError as error:
                if timeout is None:
                    raise
                self._pause(deadline, error)
        order = self._rng.permutation(math.prod(axes)).reshape(axes)
        batch = map_batches(lambda *arrays: take_rows(join(*arrays), order), *parts)
        batch.weights = _core.in_batch_memory(weights_of, batch.probabilities, beta)
        self._largest_id = max(self._largest_id, int(batch.ids.max()))
        return batch if device is None else batch.to(device)

    def sample_sequences(self, batch_size: int, length: int, **arguments: Any) -> SequenceBatch:
        """As `sample`, from each shard's `sample_sequences`."""
        if self._kind is not TrajectoryBuffer:
            raise TypeError("sample_sequences needs episodes; use create_trajectories")
        return cast(SequenceBatch, self.sample(batch_size, length=length, **arguments))

    def _pause(self, deadline: Deadline, error: EmptyError) -> None:
        if any(self._ask_all("is_shut_down")):
            raise ShutDownError("the buffer has been shut down")
        if deadline.left() <= 0:
            expired, stats = deadline.expired("something to draw"), self.stats()
            counts = {key: stats.get(key, 0) for key in ("size", "added", "capacity")}
            raise StillEmptyError.of(str(error), expired, **counts) from None
        check_collectors()
        time.sleep(0.02)

    def _draw(
        self, method: str, n: int, arguments: dict[str, Any], patience: float
    ) -> list[Batch] | None:
        """Usually one round trip: each shard sends its mass with a few more rows than it owed last
        time. The counts are then drawn from these fresh masses, and any shortfall is fetched."""
        wanted = {
            i: min(n, math.ceil(n * self._shares[i] + 3 * math.sqrt(n * self._shares[i]) + 1))
            for i in self._calls.reachable()
        }
        rows, masses = self._fetch(method, wanted, arguments, patience), np.zeros(len(self._actors))
        for number, drawn in rows.items():
            masses[number] = drawn.mass * drawn.drawable
        total = sum(drawn.mass for drawn in rows.values())
        if not masses.any():
            raise EmptyError("nothing can be drawn from any shard")
        self._shares = shares = masses / masses.sum()
        counts = self._rng.multinomial(n, shares).tolist()
        short = {i: count for i, count in enumerate(counts) if count > wanted.get(i, 0)}
        if short:
            more = self._fetch(method, short, arguments, patience)
            if more.keys() != short.keys():
                return None
            rows |= more
        parts = []
        for number, count in enumerate(counts):
            if count:
                parts.append(part := first_rows(rows[number].batch, count))
                part.ids = part.ids * len(self._actors) + number
                if isinstance(part, SequenceBatch):
                    steps = part.step_ids
                    part.step_ids = np.where(steps < 0, -1, steps * len(self._actors) + number)
                part.probabilities = np.maximum(
                    part.probabilities * np.float32(rows[number].mass / total), np.float32(1e-37)
                )
        return parts

    def _fetch(
        self, method: str, counts: dict[int, int], arguments: dict[str, Any], patience: float
    ) -> dict[int, shard.Drawn]:
        (here, local), deadline = self._here(), Deadline(patience)
        calls = {
            i: self._actors[i].sample.remote(cloudpickle.dumps((method, n, arguments)))
            for i, n in counts.items()
            if i != here
        }
        rows = {}
        if here in counts:
            rows[here] = shard.draw(local, method, counts[here], arguments)
        for number, call in calls.items():
            reply = self._calls.answer(number, call, deadline)
            rows[number] = pickle.loads(reply) if reply else None
        return {number: drawn for number, drawn in rows.items() if drawn}

    def update_priorities(self, ids: ArrayLike | Batch, priorities: Numbers) -> None:
        """Send each priority to its row's shard, without waiting for it. It takes a batch too."""
        ids, axes = as_id_array(ids_in(ids), lambda: self._largest_id + 1)
        here, local = self._here()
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

    def loader(
        self,
        batch_size: int,
        *,
        device: Device | None = None,
        prefetch: int = 2,
        workers: int = 1,
        **sample_arguments: Unpack[BatchOptions],
    ) -> Loader[Batch]:
        """Batches fetched ahead, which hides the network behind the training step."""
        return Loader(self.sample, batch_size, device, prefetch, workers, sample_arguments)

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
        self._ask_all("shutdown")

    def close(self) -> None:
        """Detach this handle. If it made the shards, remove them."""
        self._closed = True
        if self._local and self._local[1] is not None:
            self._local[1].close()
        if self._end:
            self._end()
