"""`Calls`: asking the shards' actors, some of which may be slow or gone."""

import contextlib
import os
import warnings
from typing import Any

import ray
from ray.exceptions import (
    ActorDiedError,
    ActorUnschedulableError,
    GetTimeoutError,
    RayError,
    RayTaskError,
)

from .._errors import ClosedError
from .._shm.attachment import is_failing
from .._shm.waiting import Deadline

PATIENCE = 5.0  # after this, a shard that has not answered is left out until it does


class Calls:
    """One handle's way to the shards: to its own node's directly, and to the others by Ray."""

    def __init__(
        self, kind: Any, name: str, nodes: list[str], actors: list[Any], seed: int | None
    ) -> None:
        self._kind, self._name, self.nodes, self.actors = kind, name, nodes, actors
        self._seed = seed
        self._local: tuple[int, Any] | None = None
        self._is_closed = False
        self.late: dict[int, Any] = {}  # shards that have not answered, and what we wait for
        self.lost: set[int] = set()

    def here(self) -> tuple[int, Any]:
        """This node's shard's number and handle, or -1 and None."""
        if self._is_closed:
            raise ClosedError("this handle is closed")
        if self._local is None:
            node = ray.get_runtime_context().get_node_id()
            number = self.nodes.index(node) if node in self.nodes else -1
            name = f"{self._name}.{number}"
            shard = self._kind.attach(name, seed=self._seed) if number >= 0 else None
            self._local = number, shard
        return self._local

    def close(self) -> None:
        self._is_closed = True
        if self._local and self._local[1] is not None:
            self._local[1].close()

    def reachable(self) -> list[int]:
        for number, call in list(self.late.items()):
            if ray.wait([call], timeout=0)[0]:
                self.late.pop(number, None)
                self.answer(number, call, Deadline(0), quiet=True)
        return [i for i in range(len(self.actors)) if i not in self.lost and i not in self.late]

    def answer(self, number: int, call: Any, deadline: Deadline, quiet: bool = False) -> Any:
        """The call's result, or None if the shard is lost or late."""
        try:
            return ray.get(call, timeout=None if deadline.forever else max(0, deadline.left()))
        except RayTaskError as error:
            raise error.cause from None
        except (ActorDiedError, ActorUnschedulableError):
            self.lost.add(number)
            state = "is lost, with its rows"
        except (GetTimeoutError, RayError):
            self.late[number] = self.actors[number].started.options(max_task_retries=-1).remote()
            state = "does not answer"
        if not quiet or number in self.lost:
            warnings.warn(
                f"the shard on node {self.nodes[number]} {state}; carrying on without it",
                RuntimeWarning,
                stacklevel=2,
            )
        return None

    def ask_all(self, method: str) -> list[Any]:
        self.here()  # which refuses a closed handle
        calls = {i: getattr(self.actors[i], method).remote() for i in self.reachable()}
        deadline = Deadline(PATIENCE)
        return [self.answer(number, call, deadline) for number, call in calls.items()]

    def stats(self) -> dict[str, int]:
        each = list(filter(None, self.ask_all("stats")))
        return {
            **{key: sum(stats[key] for stats in each) for key in (each[0] if each else ())},
            "shards": len(each),
        }


def end_actors(shards: list[Any], holders: list[Any], owner: int, is_resumable: bool) -> None:
    if os.getpid() != owner or not ray.is_initialized():
        return
    with contextlib.suppress(RayError):
        calls = [shard.end.remote(is_resumable and is_failing()) for shard in shards]
        ray.wait(calls, num_returns=len(calls), timeout=PATIENCE)
        for actor in *shards, *holders:
            ray.kill(actor)
