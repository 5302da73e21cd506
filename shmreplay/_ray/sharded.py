"""`ShardedBuffer`: writes stay on their node, and samples span the cluster."""

import atexit
import contextlib
import math
import os
import pickle
import secrets
import time
import warnings
import weakref
from typing import Any, Self

import numpy as np
import ray
from ray.exceptions import (
    ActorDiedError,
    ActorUnschedulableError,
    GetTimeoutError,
    RayError,
    RayTaskError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import _priorities
from .._arguments import FilePath, file_path, integer, real
from .._batch import Batch
from .._device import to_device
from .._errors import ClosedError, EmptyError
from .._handle import Closing
from .._loader import Loader
from .._nesting import Nesting
from .._recipe import IDS, PROBABILITIES, WEIGHTS
from .._replay import ReplayBuffer
from .._trajectory import TrajectoryBuffer
from .._values import Array, as_ids
from .._waiting import Deadline
from . import shard

_PATIENCE = 5.0  # after this, a shard that has not answered is left out until it does
_START_PATIENCE = 600.0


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
        self._late: dict[int, Any] = {}  # shards that have not answered, and what we wait for
        self._lost: set[int] = set()
        self._local: tuple[int, Any] | None = None
        self._end: Any = None
        self._closed = False

    @classmethod
    def create(cls, fields: Any, capacity: int, **options: Any) -> Self:
        """A `ReplayBuffer` of `capacity` rows on each living node, with `create`'s options."""
        return cls._start(ReplayBuffer, (fields, capacity), options, [])

    @classmethod
    def create_trajectories(
        cls, observation: Any, action: Any, capacity: int, **options: Any
    ) -> Self:
        """A `TrajectoryBuffer` of `capacity` observations on each living node."""
        return cls._start(TrajectoryBuffer, (observation, action, capacity), options, [])

    @classmethod
    def load(cls, directory: FilePath, **options: Any) -> Self:
        """From what `save` wrote, in a directory that every node sees. The nodes may differ."""
        directory = file_path("directory", directory)
        names = [
            name
            for name in os.listdir(directory)
            if name.startswith("shard-") and name.endswith(".h5")
        ]
        if not names:
            raise FileNotFoundError(f"{directory!r} holds no shard-*.h5 files")
        files = [os.path.join(directory, name) for name in sorted(names)]
        return cls._start(
            TrajectoryBuffer if shard.holds_episodes(files[0]) else ReplayBuffer, (), options, files
        )

    @classmethod
    def _start(
        cls, kind: Any, arguments: tuple[Any, ...], options: dict[str, Any], files: list[str]
    ) -> Self:
        for option in options.keys() & {"limiter", "persist", "exist_ok", "path"}:
            raise TypeError(f"a ShardedBuffer takes no {option}=")
        name, seed = (
            options.pop("name", None) or f"ray-{secrets.token_hex(6)}",
            options.pop("seed", None),
        )
        here = ray.get_runtime_context().get_node_id()
        living = sorted(
            (node["NodeID"] for node in ray.nodes() if node["Alive"]), key=lambda node: node != here
        )
        nodes = [living[i % len(living)] for i in range(max(len(living), len(files)))]
        actor: Any = ray.remote(num_cpus=0, max_restarts=-1)(shard.Shard)
        actors = [
            actor.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
            ).remote(
                kind,
                arguments,
                {**options, "name": f"{name}.{i}"},
                files[i % len(files)] if files else None,
                i >= len(files),
            )
            for i, node in enumerate(nodes)
        ]
        self = cls(kind, name, nodes, actors, seed)
        self._end = weakref.finalize(self, _end, actors, os.getpid())
        atexit.register(self._end)  # now, so that it runs before Ray's own exit hook
        try:
            for error in ray.get(
                [actor.started.remote() for actor in actors], timeout=_START_PATIENCE
            ):
                if error:
                    raise error
        except BaseException:
            self.close()
            raise
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._kind, self._name, self._nodes, self._actors)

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
        return sorted({self._nodes[number] for number in self._lost})

    def _reachable(self) -> list[int]:
        self._here()
        for number, call in list(self._late.items()):
            if ray.wait([call], timeout=0)[0]:
                self._late.pop(number, None)
                self._answer(number, call, Deadline(0), quiet=True)
        return [i for i in range(len(self._actors)) if i not in self._lost and i not in self._late]

    def _answer(self, number: int, call: Any, deadline: Deadline, quiet: bool = False) -> Any:
        """The call's result, or None if the shard is lost or late."""
        try:
            return ray.get(call, timeout=None if deadline.forever else max(0, deadline.left()))
        except RayTaskError as error:
            raise error.cause from None
        except (ActorDiedError, ActorUnschedulableError):
            self._lost.add(number)
            state = "is lost, with its rows"
        except (GetTimeoutError, RayError):
            self._late[number] = self._actors[number].started.options(max_task_retries=-1).remote()
            state = "does not answer"
        if not quiet or number in self._lost:
            warnings.warn(
                f"the shard on node {self._nodes[number]} {state}; carrying on without it",
                RuntimeWarning,
                stacklevel=2,
            )
        return None

    def _ask_all(self, method: str) -> list[Any]:
        calls = {i: getattr(self._actors[i], method).remote() for i in self._reachable()}
        deadline = Deadline(_PATIENCE)
        return [self._answer(number, call, deadline) for number, call in calls.items()]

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
        """Sleep until the shards together hold `size` rows."""
        size, deadline = integer("size", size, 0, 2**62), Deadline(timeout)
        while len(self) < size:
            if any(self._ask_all("is_shut_down")):
                raise ClosedError("the buffer has been shut down")
            if deadline.left() <= 0:
                raise TimeoutError(f"waited {deadline.timeout:g} s for {size} rows")
            time.sleep(0.02)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        device: Any = None,
        timeout: float | None = None,
        **arguments: Any,
    ) -> Batch:
        """Rows drawn, with replacement, by their share of all shards' mass, and weighted so.

        Trajectories take `n_step` and `gamma`, or `length` and `sample_sequences`' other keywords.
        A shard that takes over 5 s, or a longer `timeout`, is left out until it answers.
        """
        n, beta = integer("batch_size", batch_size, 1), real("beta", beta, 0, 10)
        for option in arguments.keys() & {"replace", "partial", "out"}:
            raise TypeError(f"a ShardedBuffer's sample takes no {option}=")
        method = "sample_sequences" if "length" in arguments else "sample"
        parts: list[list[Array]] = []
        while not parts:  # again only if a shard failed between two calls
            nesting, parts = self._draw(
                method, n, arguments, max(Deadline(timeout or 0).timeout, _PATIENCE)
            )
        order = self._rng.permutation(n)
        arrays = [np.concatenate(column).take(order, axis=0) for column in zip(*parts, strict=True)]
        arrays[WEIGHTS] = (arrays[PROBABILITIES].min() / arrays[PROBABILITIES]) ** np.float32(beta)
        arrays = to_device(arrays, device)
        return Batch(nesting.nest(arrays), arrays)

    def _draw(
        self, method: str, n: int, arguments: dict[str, Any], patience: float
    ) -> tuple[Nesting, list[list[Array]]]:
        """Usually one round trip: each shard sends its mass with a few more rows than it owed last
        time. The counts are then drawn from these fresh masses, and any shortfall is fetched."""
        wanted = {
            i: min(n, math.ceil(n * self._shares[i] + 3 * math.sqrt(n * self._shares[i]) + 1))
            for i in self._reachable()
        }
        masses, nesting, rows = self._fetch(method, wanted, arguments, patience)
        if nesting is None or not masses.any():
            raise EmptyError("nothing can be drawn from any shard")
        self._shares = shares = masses / masses.sum()
        counts = self._rng.multinomial(n, shares).tolist()
        short = {i: count for i, count in enumerate(counts) if count > wanted.get(i, 0)}
        if short:
            more = self._fetch(method, short, arguments, patience)[2]
            if more.keys() != short.keys():
                return nesting, []
            rows |= more
        parts = []
        for number, count in enumerate(counts):
            if count:
                parts.append(part := [array[:count] for array in rows[number]])
                part[IDS] = part[IDS] * len(self._actors) + number
                part[PROBABILITIES] = np.maximum(
                    part[PROBABILITIES] * np.float32(shares[number]), np.float32(1e-37)
                )
        return nesting, parts

    def _fetch(
        self, method: str, counts: dict[int, int], arguments: dict[str, Any], patience: float
    ) -> tuple[Array, Nesting | None, dict[int, list[Array]]]:
        (here, local), deadline = self._here(), Deadline(patience)
        calls = {
            i: self._actors[i].sample.remote(pickle.dumps((method, n, arguments)))
            for i, n in counts.items()
            if i != here
        }
        masses, nesting, rows = np.zeros(len(self._actors)), None, {}
        if here in counts and (batch := shard.draw(local, method, counts[here], arguments)):
            masses[here], nesting, rows[here] = (
                shard.mass_of(local),
                Nesting(dict(batch)),
                batch._arrays,
            )
        for number, call in calls.items():
            reply = self._answer(number, call, deadline)
            masses[number], found = pickle.loads(reply) if reply else (0, None)
            if found:
                nesting, rows[number] = nesting or Nesting(found[0]), shard.unpack(found[1])
        return masses, nesting, rows

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Send each priority to its row's shard, without waiting for it."""
        ids, (here, local) = as_ids(ids), self._here()
        if (ids < -1).any():
            raise ValueError(f"ids: expected ids or -1, got {ids.min()}")
        priorities = _priorities.one_each(_priorities.as_priorities(priorities), len(ids))
        if not ((priorities >= 0) & (priorities < np.inf)).all():
            raise ValueError("priority: expected finite numbers >= 0")
        rows, shards = np.divmod(ids, len(self._actors))
        if local is not None:  # it also knows whether the buffer takes such priorities at all
            _priorities.encode(local._ring, priorities)
        for number in self._reachable():
            own = (shards == number) & (ids >= 0)
            if number == here:
                local.update_priorities(rows[own], priorities[own])
            elif own.any():
                self._actors[number].update.remote(rows[own].tobytes(), priorities[own].tobytes())

    def loader(
        self, batch_size: int, *, device: Any = None, prefetch: int = 2, **sample_arguments: Any
    ) -> Loader:
        """Batches fetched ahead, which hides the network behind the training step."""
        return Loader(self.sample, batch_size, device, prefetch, sample_arguments)

    def save(self, directory: FilePath, *, compression: str | None = None) -> None:
        """Have each node write its checkpoint: shard-0000.h5 and so on. A lost one's file stays."""
        directory = file_path("directory", directory)
        calls = {
            i: self._actors[i].save.remote(os.path.join(directory, f"shard-{i:04}.h5"), compression)
            for i in range(len(self._actors))
            if i not in self._lost
        }
        for number, call in calls.items():
            if not self._answer(number, call, Deadline(None)) and number not in self._lost:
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


def _end(actors: list[Any], owner: int) -> None:
    if os.getpid() != owner or not ray.is_initialized():
        return
    with contextlib.suppress(RayError):
        calls = [actor.end.remote() for actor in actors]
        ray.wait(calls, num_returns=len(calls), timeout=_PATIENCE)
        for actor in actors:
            ray.kill(actor)
