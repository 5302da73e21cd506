"""`Node`: the owner's line to one host."""

import pickle
import time
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RayTaskError

from .._collectors.crew import Ended
from .._collectors.worker import Birth
from .actors import actor_on, fingerprint, future_of
from .host import Charter, Forwarder, Host, HostReply, HostRequest


class HostDiedError(Exception):
    pass


class Node:
    """`number` is new each time that a node starts afresh."""

    def __init__(self, node_id: str, address: str, number: int, charter: Charter) -> None:
        self.id, self.number, self._charter = node_id, number, charter
        self.name = f"node {address} ({node_id[:8]})"
        self.workers: dict[int, float] = {}  # that have a life here or are to get one, since when
        self.awaited: dict[int, Birth] = {}  # the latter
        self._births: list[Birth] = []
        self._grace: float | None = None
        self.has_started = self.has_ended = False
        self.forwarder, threads = None, 4 * len(charter.shared)
        self.start_host()
        if charter.shared:
            self.forwarder = actor_on(
                node_id, Forwarder, charter.shared, max_restarts=-1, max_concurrency=threads
            )

    def start_host(self) -> None:
        self.host = actor_on(self.id, Host, fingerprint(), pickle.dumps(self._charter))
        self._charter = self._charter._replace(is_first=False)
        self._request: HostRequest | None = None  # that has no reply yet
        self._call: Any = None
        self._requests = 0
        self._births.clear()
        self.workers.clear()
        self.awaited.clear()

    @property
    def has_answered(self) -> bool:
        """The present host."""
        return self._requests > 1

    def start(self, birth: Birth) -> None:
        self._births.append(birth)
        self.workers[birth.worker.index] = time.monotonic()
        self.awaited[birth.worker.index] = birth

    def stop(self, grace: float) -> None:
        self._grace = grace if self._grace is None else min(grace, self._grace)

    def exchange(self, patience: float) -> HostReply | None:
        """Raises `HostDiedError`, or why the host cannot work.

        A host whose lives have ended is still asked, since that is how we learn of a node's death.
        """
        reply = self._reply() if self._call is not None and self._call.done() else None
        if self._call is None:
            if self._request is None:
                self._requests += 1
                self._request = HostRequest(self._requests, self._births, self._grace, patience)
                self._births = []
            self._call = future_of(self.host.exchange.remote(self._request))
        return reply

    def _reply(self) -> HostReply | None:
        call, self._call = self._call, None
        try:
            reply: HostReply | Exception = call.result()
        except RayTaskError as error:
            raise _lacking_the_library(error.cause) from None
        except (ActorDiedError, ActorUnschedulableError) as error:
            if isinstance(error, ActorDiedError) and error.actor_init_failed:
                raise _lacking_the_library(error) from None
            raise HostDiedError(str(error)) from None
        except RayError:  # the link is down
            return None
        if isinstance(reply, Exception):
            raise reply
        self._request = None
        self.has_started |= reply.has_started
        self.has_ended |= reply.has_ended
        for event in reply.events:
            self.awaited.pop(event.worker, None)
            if isinstance(event, Ended):
                del self.workers[event.worker]
        return reply

    def kill(self) -> None:
        for actor in filter(None, (self.host, self.forwarder)):
            ray.kill(actor)


def _lacking_the_library(cause: object) -> RuntimeError:
    return RuntimeError(f"it needs the same version of shmreplay as the learner has: {cause}")
