"""`Sampler`: one handle's way from a call's arguments to a batch, at random or by id."""

from typing import Any

from numpy.typing import ArrayLike

from .._arguments import flag, integer, real, require_memory
from .._ring.limiter import wait_to_sample
from .._ring.plan import Arrays
from .._ring.read import RowReader
from .._shm.waiting import Deadline
from .._values.convert import as_ids
from .._values.tensors import resolve_device
from .._values.types import Device
from .cpu_gather import CpuGather
from .destinations import Destination, Devices, NewArrays, Refill
from .exact import fall_short
from .request import Request
from .selection import ByMass, Uniform
from .window import Result, Window


class Sampler:
    def __init__(self, reader: RowReader) -> None:
        self.reader, ring = reader, reader.ring
        self._core, self._layout = ring.core, ring.layout
        self.selection = Uniform(ring.core) if ring.layout.alpha is None else ByMass(ring.core)
        self._gather = CpuGather(reader)
        self._new_arrays, self._devices = NewArrays(self._gather), Devices(ring, self._gather)

    def batch_size(self, given: int | None) -> int:
        if given is None and self._layout.batch_size is None:
            raise TypeError("batch_size is missing: pass it here, or to create()")
        return integer("batch_size", self._layout.batch_size if given is None else given, 1)

    def sample(
        self,
        window: Window[Result],
        size: int | None,
        *,
        beta: float,
        replace: bool = True,
        partial: bool = False,
        device: Device | None = None,
        out: Result | None = None,
        timeout: float | None = None,
    ) -> Result:
        # The usual arguments pass their checks without a call.
        if type(size) is not int or not 0 < size < 2**31:
            size = self.batch_size(size)
        if type(replace) is not bool or type(partial) is not bool:
            replace, partial = flag("replace", replace), flag("partial", partial)
        if type(beta) is not float or not 0 <= beta <= 1:
            beta = real("beta", beta, 0, 10)
        if large := size > window.plan.modest:
            most = size if replace else min(size, self._layout.capacity)
            require_memory("batch_size", most, window.plan.position_bytes)
        target = None if device is None else resolve_device(device)
        destination: Destination = self._new_arrays
        if out is not None:
            destination = Refill(self._gather, out, window, size, target)
        elif target is not None:
            destination = self._devices.destination(target)
        if timeout is not None or self._layout.limiter is not None:
            wait_to_sample(self._core, self._layout.limiter, size, Deadline(timeout))
        if out is not None or not replace:
            size = self._available(size, replace, partial)
        if large and not self._can_draw(window, partial):
            size = 0
        return destination.deliver(Request(window, self.selection, size, beta, replace, partial))

    def _available(self, wanted: int, replace: bool, partial: bool) -> int:
        """Asked before drawing, so that `out` is left alone and no scan is wasted."""
        stored = self._core.size()
        if stored >= (1 if replace else wanted):
            return wanted
        obstacle = "no more are stored" if stored else None
        fall_short(self.reader.ring, wanted, stored, obstacle, partial)
        return stored

    def _can_draw(self, window: Window[Any], partial: bool) -> bool:
        """Tries one, before a large batch's memory is touched. Raises unless `partial`."""
        one = Request(window, self.selection, size=1, beta=0.0, replace=True, partial=partial)
        return bool(len(self._gather.fill(one, window.plan, window.plan.allocate(1), False).ids))

    def get(
        self, window: Window[Result], ids: ArrayLike, *, partial: bool, device: Device | None
    ) -> Result:
        wanted, partial = as_ids(ids), flag("partial", partial)
        arrays = self.reader.read(window.plan, wanted)
        gone = wanted[arrays.ids < 0]
        if len(gone) and not partial:
            raise KeyError(f"id {gone[0]} is not stored whole ({len(gone)} of these are not)")
        return window.batch(self.with_probabilities(arrays.found()).on(device))

    def with_probabilities(self, arrays: Arrays) -> Arrays:
        """Completes what the reader returned."""
        arrays.probabilities[:] = self.selection.probabilities(arrays.ids)
        return arrays
