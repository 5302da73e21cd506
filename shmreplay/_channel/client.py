"""`Client`: a collector's side of a channel."""

from typing import Any

from .._shm.handle import StaysInProcess
from .._shm.interrupts import uninterrupted
from .._shm.waiting import wait_in_core
from .._values.types import Ids, Value
from .tenancy import Tenancy


class Client(StaysInProcess):
    """Some lanes of a channel, for one thread at a time. Made by `InferenceChannel.client`."""

    def __init__(self, owner: object, tenancy: Tenancy, batched: bool) -> None:
        self._owner = owner  # keeps the handle open
        self._tenancy, self._core, self._lanes = tenancy, tenancy.core, tenancy.places
        self._batched, self._submitted = batched, False
        self._core.withdraw(self._lanes)  # a predecessor's call

    @property
    def lanes(self) -> Ids:
        """Its lanes, as a request's `ids` name them."""
        return self._lanes.copy()

    def __call__(
        self, /, *values: Value, timeout: float | None = None, **named: Value
    ) -> dict[str, Any]:
        """Send a value for each input, and return the outputs, in arrays of their own.

        If it raises, as at a timeout, the next call takes its place.
        """
        self._ask(values, named)
        return self._collect(timeout)

    def submit(self, /, *values: Value, **named: Value) -> None:
        """The first half of a call, which never waits."""
        self._ask(values, named)
        self._submitted = True

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """The outputs for the last `submit`. After a timeout, call it again, or `cancel`."""
        self._tenancy.require_held("client")
        if not self._submitted:
            raise ValueError("result() needs a submit() before it")
        outputs = self._collect(timeout)
        self._submitted = False
        return outputs

    def cancel(self) -> None:
        """Give up the last `submit`, whose answer then reaches nobody."""
        self._tenancy.require_held("client")
        self._submitted = False
        self._core.withdraw(self._lanes)

    def _ask(self, values: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._tenancy.require_held("client")
        if self._submitted:
            raise ValueError("the last submit() is still open; call result() or cancel() first")
        if not self._core.ask(self._lanes, values, named, self._batched):
            schema, rows = self._tenancy.layout.inputs, len(self._lanes)
            hint = "" if self._batched else "; use client(n) for several lanes"
            arrays = schema.convert(
                values,
                named,
                batched=self._batched,
                hint=hint,
                rows=rows,
                rows_of="one for each lane",
            )
            asked = self._core.ask(self._lanes, (), schema.nest(arrays), True)
            assert asked

    def _collect(self, timeout: float | None) -> dict[str, Any]:
        arrays = wait_in_core(self._core, self._answers, timeout, "a server's answer")
        return self._tenancy.layout.outputs.nest(arrays)

    def _answers(self, seconds: float) -> list[Any] | None:
        return self._core.collect(self._lanes, self._batched, seconds)

    @uninterrupted
    def close(self) -> None:
        """Free its lanes. Garbage collection, closing the channel, and death do the same."""
        self._tenancy.release()
