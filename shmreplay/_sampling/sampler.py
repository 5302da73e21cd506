"""`Sampler`: one handle's way from a call's arguments to a batch, at random or by id."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arguments import flag, integer, real, require_memory
from .._ring.limiter import wait_to_sample
from .._ring.plan import Arrays
from .._ring.read import RowReader
from .._shm.waiting import Deadline
from .._values.convert import as_id_array
from .._values.tensors import resolve_device
from .._values.types import Device
from .cpu_gather import CpuGather
from .destinations import Destination, Devices, NewArrays, Out, Refill
from .exact import fall_short
from .folded import Folded
from .request import Request
from .selection import ByMass, Newest, Selection, Uniform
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
        newest: int | None = None,
        batches: int | None = None,
        device: Device | None = None,
        out: Result | None = None,
        timeout: float | None = None,
        counts: bool = True,
    ) -> Result:
        # The usual arguments pass their checks without a call.
        if type(size) is not int or not 0 < size < 2**31:
            size = self.batch_size(size)
        if type(replace) is not bool or type(partial) is not bool:
            replace, partial = flag("replace", replace), flag("partial", partial)
        if type(beta) is not float or not 0 <= beta <= 1:
            beta = real("beta", beta, 0, 10)
        each = size
        if batches is not None:
            window, size = self._fold(window, batches, size, beta, partial)
        if large := size > window.plan.modest:
            most = size if replace or batches else min(size, self._layout.capacity)
            require_memory("batch_size", most, window.plan.position_bytes)
        destination: Destination = self._new_arrays
        if out is not None:
            plain = batches is None and newest is None and timeout is None and replace
            if plain and self._refill_at_once(window, out, size, beta, device, counts):
                return out
            target = None if device is None else resolve_device(device)
            destination = Refill(self._gather, Out(out, window, size, target))
        elif device is not None:
            destination = self._devices.destination(device)
        if newest is not None:
            newest = integer("newest", newest, 1, 2**62)
        if timeout is not None or self._layout.limiter is not None:
            wait_to_sample(self._core, self._layout.limiter, size, Deadline(timeout))
        selection: Selection = self.selection
        if newest is not None:
            selection = Newest(self._core, newest, by_mass=self._layout.alpha is not None)
        request = Request(window, selection, size, beta, replace, partial, counts)
        if out is not None or not replace:
            available = self._available(each, replace, partial)
            request.size = size if batches else available
            request.batches = 1 if replace else size // each
        if large and not self._can_draw(request):
            request.size = 0
        return destination.deliver(request)

    def _fold(
        self, window: Window[Result], batches: int, size: int, beta: float, partial: bool
    ) -> tuple[Window[Result], int]:
        """The window for several batches, and their rows together."""
        batches = integer("batches", batches, 1, (2**31 - 1) // size)
        if partial:
            raise ValueError("batches= takes no partial=True, since they could differ in size")
        folded = Folded(window, (batches, size), None if self._layout.alpha is None else beta)
        return folded, batches * size

    def _refill_at_once(
        self, window: Window[Any], out: Any, size: int, beta: float, device: Any, counts: bool
    ) -> bool:
        """The usual `out=`, in one call to the core. If that says no, the long way follows."""
        if window.plan.packed or self._layout.limiter is not None:
            return False
        arrays = window.arrays_in(out)
        on_the_cpu = device is None or (device == "cpu" and type(arrays.ids) is not np.ndarray)
        return on_the_cpu and self._core.refill(window.plan.core, arrays, size, beta, counts)

    def _available(self, wanted: int, replace: bool, partial: bool) -> int:
        """Asked before drawing, so that `out` is left alone and no scan is wasted."""
        stored = self._core.size()
        if stored >= (1 if replace else wanted):
            return wanted
        obstacle = "no more are stored" if stored else None
        fall_short(self.reader.ring, wanted, stored, obstacle, partial)
        return stored

    def _can_draw(self, request: Request[Any]) -> bool:
        """Tries one, before a large batch's memory is touched. Raises unless it is partial."""
        plan, one = request.window.plan, dataclasses.replace(request, size=1, batches=1)
        return bool(len(self._gather.fill(one, plan, plan.allocate(1), counts=False).ids))

    def get(
        self, window: Window[Result], ids: ArrayLike, *, partial: bool, device: Device | None
    ) -> Result:
        (wanted, axes), partial = as_id_array(ids), flag("partial", partial)
        if len(axes) > 1:
            if partial:
                raise ValueError(f"partial=True needs a vector of ids, and got shape {axes}")
            window = Folded(window, axes)
        arrays = self.reader.read(window.plan, wanted)
        gone = wanted[arrays.ids < 0]
        if len(gone) and not partial:
            raise KeyError(f"id {gone[0]} is not stored whole ({len(gone)} of these are not)")
        return window.batch(self.with_probabilities(arrays.found()).on(device))

    def with_probabilities(self, arrays: Arrays) -> Arrays:
        """Completes what the reader returned."""
        arrays.probabilities[:] = self.selection.probabilities(arrays.ids)
        return arrays
