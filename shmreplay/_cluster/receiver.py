"""`Receiver`: the lanes of one process on the owner's node."""

import collections
import concurrent.futures
import contextlib
import pickle
import signal
import threading
import time
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from .._errors import ClosedError
from .._forwarding.inbox import RowInbox
from .._forwarding.ledger import InboxLedger
from .._forwarding.messages import LEAST_GATHERING, Inbox, Stage
from .._forwarding.weights import Copies, WeightsInbox
from .._shm.handle import Handle
from .._shm.seats import totals
from .._weights.weights import SharedWeights
from .actors import future_of

_MOMENT = 0.05  # seconds
_QUESTIONS_A_SECOND = 2000  # each of which costs this node about 1.5 ms


class Order(NamedTuple):
    """What a lane is, and at which stage."""

    handle: bytes  # pickled
    forwarder: Any
    number: int  # among the forwarder's stand-ins
    ledger: tuple[str, int]  # its arguments
    first_token: int
    stage: Stage = Stage.FLOWING


class Status(NamedTuple):
    is_done: bool
    error: Exception | None
    warning: str


class Lane:
    def __init__(self, order: Order, target: Any) -> None:
        self.order, self._target = order, target
        self.gathering, self.is_closed = LEAST_GATHERING, False
        self.status = Status(False, None, "")
        self.thread = threading.Thread(target=self._run, name="shmreplay lane", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with contextlib.suppress(ClosedError), contextlib.closing(self._inbox()) as inbox:
                self._carry(inbox)
            self.status = self.status._replace(is_done=True)
        except Exception as error:
            cause: Any = error.cause if isinstance(error, RayTaskError) else error
            self.status = Status(True, cause.with_traceback(None), "")

    def _inbox(self) -> Inbox:
        if isinstance(self._target, Copies):
            return WeightsInbox(self._target)
        return RowInbox(self._target, InboxLedger(*self.order.ledger), self.order.first_token)

    def _carry(self, inbox: Inbox) -> None:
        calls = collections.deque[Any]()
        while not (inbox.has_all(self.order.stage) or self.is_closed) and ray.is_initialized():
            inbox.gathering = self.gathering
            while len(calls) < 2 * inbox.is_behind:
                calls.append(self._ask(inbox))
            inbox.work(self.order.stage)
            if not calls:  # only now, so that it tells of what has just been stored
                calls.append(self._ask(inbox))
            if concurrent.futures.wait([calls[0]], _MOMENT).done:
                inbox.take(_answer_in(calls.popleft()))
            self.status = Status(False, None, inbox.warning)
        while not inbox.is_done():
            inbox.work(max(self.order.stage, Stage.FINISHING))
            if self.order.stage >= Stage.STOPPING and not inbox.is_done():
                self.status = Status(True, None, inbox.warning)  # the rest waits for room, here
        inbox.end()
        self.status = Status(True, None, inbox.warning)

    def _ask(self, inbox: Inbox) -> Any:
        order = self.order
        return future_of(order.forwarder.answer.remote(order.number, *inbox.question(order.stage)))


def _answer_in(call: Any) -> Any:
    """None, after a pause, while the link is down or the forwarder is."""
    try:
        if answer := call.result():
            return answer[0]
    except RayError as error:
        if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
            raise
    time.sleep(_MOMENT)
    return None


class Receiver:
    """Each call says all that is wanted, so it does not matter what a restart has forgotten."""

    def __init__(self) -> None:
        self._lanes: dict[int, Lane] = {}
        self._targets: dict[bytes, Any] = {}
        self._handles: list[Handle] = []

    def direct(self, orders: dict[int, Order], all_lanes: int = 0) -> dict[int, Status]:
        """The more lanes there are, in all receivers together, the less often each asks."""
        for key in self._lanes.keys() - orders.keys():
            if not (lane := self._lanes[key]).thread.is_alive():
                del self._lanes[key]
            lane.is_closed = True
        for key, order in orders.items():
            if key not in self._lanes:
                self._lanes[key] = Lane(order, self._target(order.handle))
            self._lanes[key].order = order
            self._lanes[key].gathering = max(LEAST_GATHERING, all_lanes / _QUESTIONS_A_SECOND)
        return {key: self._lanes[key].status for key in orders}

    def _target(self, pickled: bytes) -> Any:
        if pickled not in self._targets:
            self._handles.append(handle := pickle.loads(pickled))
            handle._core.outlast_shutdown()
            is_weights = isinstance(handle, SharedWeights)
            self._targets[pickled] = Copies(handle, ray.put) if is_weights else handle
        return self._targets[pickled]

    def close_when_done(self, users: Handle) -> None:
        """In the owner. A queue's last rows wait for room while anyone else has it open."""
        self.direct({})
        threads = [lane.thread for lane in self._lanes.values()]

        def close_unless_others_than(handles: int) -> bool:
            with contextlib.suppress(ClosedError):
                is_busy = any(thread.is_alive() for thread in threads)
                if is_busy and totals(self._handles[0]._segment.core)["handles"] > handles:
                    return False
            self.close()
            return True

        def watch() -> None:
            while not close_unless_others_than(1):
                time.sleep(_MOMENT)

        if not close_unless_others_than(1):
            # At once with the user's handle, whose name is then free.
            users._segment.attachment.before_close.callback(close_unless_others_than, 2)
            threading.Thread(target=watch, name="shmreplay lanes", daemon=True).start()

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.is_closed = True
        for handle in self._handles:
            handle.close()
