"""`Requests` and `Request`: a server's side of a channel."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _core
from .._shm import supervision
from .._shm.handle import StaysInProcess
from .._shm.interrupts import uninterrupted
from .._shm.waiting import wait_in_core
from .._values.batch import Batch
from .._values.tensors import tensor_maker
from .._values.types import Ids, Value
from .tenancy import Tenancy


class _Desk:
    """It stays a server's for as long as its iterator, or its open request, is in use."""

    def __init__(self, owner: object, tenancy: Tenancy, size: int) -> None:
        self._owner = owner  # keeps the handle open
        self.tenancy, self.core, self.layout = tenancy, tenancy.core, tenancy.layout
        self.notes = np.zeros(_core.SERVER_WORDS, np.int64)
        self.notes[0] = tenancy.places[0]
        self.lanes: Ids = np.zeros(size, np.int64)
        self.calls: Ids = np.zeros(size, np.int64)
        self.round = 0  # of the request that may be answered


class Request(Batch):
    """A batch with a row for each waiting lane, whose `ids` are the lanes."""

    __slots__ = ("_desk", "_round", "_rows")
    _is_bound = True
    _desk: _Desk | None
    _round: int
    _rows: int

    def reply(self, /, *values: Value, **named: Value) -> None:
        """Answer it once, with a row of each output for each of its rows.

        A reply that is refused changes nothing, and can be tried again.
        """
        desk = getattr(self, "_desk", None)
        if desk is None or desk.round != self._round:
            raise ValueError("a request is answered once, itself, and before the next is taken")
        desk.tenancy.require_held("server")
        batch = desk.notes, desk.lanes[: self._rows], desk.calls[: self._rows]
        # First, since a second reply could change an answer while its client reads it.
        self._desk = None
        if desk.core.reply(*batch, values, named):
            return
        self._desk, schema = desk, desk.layout.outputs
        arrays = schema.convert(
            values, named, batched=True, rows=self._rows, rows_of="one for each in the request"
        )
        self._desk = None
        answered = desk.core.reply(*batch, (), schema.nest(arrays))
        assert answered

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self._values, self.ids, self.weights, self.probabilities)


class Requests(StaysInProcess, Iterator[Request]):
    """An endless iterator, for one thread at a time. Made by `InferenceChannel.requests`."""

    def __init__(
        self,
        owner: object,
        tenancy: Tenancy,
        size: int,
        wait: float,
        device: Any,
        timeout: float | None,
    ) -> None:
        self._desk = _Desk(owner, tenancy, size)
        self._wait, self._timeout = wait, timeout
        self._make_tensor = None if device is None else tensor_maker(device)
        self._ones: dict[int, Any] = {}  # by the number of rows

    def __next__(self) -> Request:
        desk = self._desk
        desk.tenancy.require_held("server")
        if supervision.failed:
            supervision.check_collectors()
        desk.round += 1
        try:
            arrays = wait_in_core(desk.core, self._take, self._timeout, "a request")
        except TimeoutError:
            if not (arrays := desk.core.take(desk.notes, desk.lanes, desk.calls, 0, 0)):
                raise
        rows = len(arrays[0])
        ids = _core.in_batch_memory(desk.lanes[:rows].copy)
        if (ones := self._ones.get(rows)) is None:
            ones = _core.in_batch_memory(np.ones, rows, np.float32)
            ones = self._ones[rows] = self._make_tensor(ones) if self._make_tensor else ones
        if self._make_tensor:
            arrays, ids = list(map(self._make_tensor, arrays)), self._make_tensor(ids)
        request = Request(desk.layout.inputs.nest(arrays), ids, ones, ones)
        request._desk, request._round, request._rows = desk, desk.round, rows
        return request

    def _take(self, seconds: float) -> Any:
        desk = self._desk
        return desk.core.take(desk.notes, desk.lanes, desk.calls, self._wait, seconds)

    @uninterrupted
    def __del__(self) -> None:
        if (desk := getattr(self, "_desk", None)) and desk.tenancy.is_held():
            desk.core.offer(desk.notes)

    @uninterrupted
    def close(self) -> None:
        """Stop serving. A request that is still open goes to the next server."""
        self.__del__()
        self._desk.tenancy.release()
