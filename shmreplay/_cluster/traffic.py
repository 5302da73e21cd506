"""`Traffic`: the owner's side of all lanes. It keeps what must outlive a receiver."""

import contextlib
import itertools
import logging
import os
import pickle
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from .. import _core
from .._forwarding.ledger import MOST_WRITERS, new_ledger
from .._forwarding.messages import Stage
from .._forwarding.shared import Shared
from .._queue.queue import SharedQueue
from .._shm.handle import Handle
from .._trajectory.buffer import TrajectoryBuffer
from .actors import actor_on, future_of
from .receiver import Order, Receiver, Status

_NODES_A_RECEIVER, _MOST_RECEIVERS = 8, 16
_ASK_EVERY, _PATIENCE = 0.25, 5.0  # seconds

_log = logging.getLogger("shmreplay")


class _Line:
    """To one receiver."""

    def __init__(self, receiver: Any) -> None:
        self.receiver, self.orders = receiver, dict[int, Order]()
        self.due_at = 0.0
        self._call: Any = None

    def statuses(self, all_lanes: int) -> dict[int, Status]:
        if isinstance(self.receiver, Receiver):
            return self.receiver.direct(self.orders, all_lanes)
        if self._call is None and time.monotonic() >= self.due_at:
            is_flowing = all(order.stage == Stage.FLOWING for order in self.orders.values())
            self.due_at = time.monotonic() + _ASK_EVERY * is_flowing
            self._call = future_of(self.receiver.direct.remote(self.orders, all_lanes))
        if self._call is None or not self._call.done():
            return {}
        call, self._call = self._call, None
        try:
            return dict(call.result())
        except RayTaskError as error:
            cause: Any = error.cause
            return dict.fromkeys(self.orders, Status(True, cause, ""))
        except RayError as error:  # or else Ray is restarting it
            is_final = isinstance(error, ActorDiedError) and error.actor_init_failed
            return dict.fromkeys(self.orders, Status(True, error, "")) if is_final else {}


def _may_defer(handle: Handle) -> bool:
    return isinstance(handle, TrajectoryBuffer) and handle._access.prioritized


class Traffic:
    def __init__(self, handles: list[Handle], here: str, last: contextlib.ExitStack) -> None:
        """Its own handles give the chains their seat, and receivers a way in."""
        self._here, self._users = here, handles
        self._in_owner: dict[int, _Line] = {}  # by the number of its queue
        last.callback(self._part_with_queues)
        self.handles = [last.enter_context(pickle.loads(pickle.dumps(each))) for each in handles]
        self._has_had_lanes = False
        self._lines: dict[int, _Line] = {}
        self._lanes: dict[int, tuple[int, _Line, int]] = {}  # by key: its node, line and ledger
        self._keys, self._warnings = itertools.count(), set[str]()
        last.callback(self._close)

    def open_lanes(self, node: int, forwarder: Any, shared: list[Shared]) -> None:
        for number, (handle, each) in enumerate(zip(self.handles, shared, strict=True)):
            if not self._has_had_lanes and _may_defer(handle):
                handle._core.begin_deferring()  # so that closing releases what no lane could
            key, line = next(self._keys), self._line_for(node, number)
            self._lanes[key] = node, line, (fd := new_ledger(each.first_id, each.remembered))
            token = handle._segment.core.token(node * MOST_WRITERS % (1 << _core.SERIAL_BITS))
            ledger = f"/proc/{os.getpid()}/fd/{fd}", each.remembered
            line.orders[key] = Order(pickle.dumps(handle), forwarder, number, ledger, token)
            line.due_at = 0
        self._has_had_lanes = True

    def _line_for(self, node: int, number: int) -> _Line:
        if isinstance(self.handles[number], SharedQueue):
            return self._in_owner.setdefault(number, _Line(Receiver()))
        if (place := node // _NODES_A_RECEIVER % _MOST_RECEIVERS) not in self._lines:
            self._lines[place] = _Line(actor_on(self._here, Receiver, max_restarts=-1))
        return self._lines[place]

    def advance(self, node: int, stage: Stage) -> None:
        for key, (its_node, line, _) in self._lanes.items():
            if its_node == node and line.orders[key].stage < stage:
                line.orders[key], line.due_at = line.orders[key]._replace(stage=stage), 0

    def nodes(self) -> set[int]:
        """That have lanes which are not done."""
        return {node for node, _, _ in self._lanes.values()}

    def look(self) -> Iterator[tuple[int, Exception]]:
        """The errors of lanes, with their nodes."""
        for line in (*self._lines.values(), *self._in_owner.values()):
            for key, (is_done, error, warning) in line.statuses(len(self._lanes)).items():
                if warning and warning not in self._warnings:
                    self._warnings.add(warning)
                    _log.warning(warning)
                if is_done and key in line.orders:
                    del line.orders[key]
                    node, _, ledger = self._lanes.pop(key)
                    os.close(ledger)
                    yield from [(node, error)] if error else []

    def _part_with_queues(self) -> None:
        for number, line in self._in_owner.items():
            line.receiver.close_when_done(self._users[number])

    def _close(self) -> None:
        """Receivers close their handles first, since one that Ray kills would remove no name."""
        if self._lines and ray.is_initialized():
            with contextlib.suppress(RayError):
                calls = [line.receiver.close.remote() for line in self._lines.values()]
                ray.wait(calls, num_returns=len(calls), timeout=_PATIENCE)
            for line in self._lines.values():
                ray.kill(line.receiver)
        for _, _, ledger in self._lanes.values():
            os.close(ledger)
