"""`Sampler`: one handle's way from a call's arguments to a batch, at random or by id."""

import dataclasses
import functools
from typing import Any

from numpy.typing import ArrayLike

from .._arguments import flag, integer, real, require_memory
from .._ring.limiter import wait_to_sample
from .._ring.plan import Arrays
from .._ring.priorities import masses_of
from .._ring.ring import Ring
from .._shm.supervision import check_collectors, failed
from .._shm.waiting import FOREVER, Deadline
from .._values.convert import as_id_array
from .._values.types import Device
from .destinations import Destinations
from .patience import patiently
from .ranks import Turns
from .request import Request, fall_short
from .window import Folded, Result, Window


class Sampler:
    def __init__(self, ring: Ring) -> None:
        self.ring, self._core, self._layout = ring, ring.core, ring.layout
        self._destinations = Destinations(ring)
        self.epoch_turns = Turns(ring.segment)

    def batch_size(self, given: int | None) -> int:
        if given is None and self._layout.batch_size is None:
            raise TypeError("batch_size is missing: pass it here, or to create()")
        return integer("batch_size", self._layout.batch_size if given is None else given, 1)

    def sample(
        self,
        window: Window[Result],
        size: int | None,
        beta: float,
        replace: bool = True,
        partial: bool = False,
        newest: int | None = None,
        batches: int | None = None,
        device: Device | None = None,
        out: Result | None = None,
        timeout: float | None = None,
        deadline: Deadline | None = None,
    ) -> Result:
        """With a `timeout`, it calls itself until that succeeds. `deadline` is for the limiter."""
        if timeout is not None:
            options = beta, replace, partial, newest, batches, device, out
            deadline = Deadline(timeout)
            attempt = functools.partial(self.sample, window, size, *options, None, deadline)
            return patiently(attempt, [self.ring], deadline)
        if failed:
            check_collectors()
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
        destination, core = self._destinations.choose(window, size, device, out), self._core
        if newest is not None:
            newest = integer("newest", newest, 1, 2**62)
        if core.limiter():
            wait_to_sample(core, size, deadline or FOREVER)
        among = None if newest is None else core.newest(newest)
        request = Request(core, window, size, beta, replace, partial, among)
        # Asked before drawing, so that `out` is left alone and no list is wasted.
        if (out is not None or not replace) and (stored := core.size()) < (1 if replace else each):
            fall_short(core, each, stored, [], partial)
            request.size = stored
        if batches and not replace:
            request.batches = size // each
        if large and not self._can_draw(request):
            request.size = 0
        result = destination.deliver(request)
        core.count(0, request.size)  # only now, so that an error changes nothing
        return result

    def _fold(
        self, window: Window[Result], batches: int, size: int, beta: float, partial: bool
    ) -> tuple[Window[Result], int]:
        """The window for several batches, and their rows together."""
        batches = integer("batches", batches, 1, (2**31 - 1) // size)
        if partial:
            raise ValueError("batches= takes no partial=True, since they could differ in size")
        folded = Folded(window, (batches, size), None if self._layout.alpha is None else beta)
        return folded, batches * size

    def _can_draw(self, request: Request[Any]) -> bool:
        """Tries one, before a large batch's memory is touched. Raises unless it is partial."""
        plan, one = request.window.plan, dataclasses.replace(request, size=1, batches=1)
        return bool(len(one.fill(plan, plan.allocate(1)).ids))

    def get(
        self, window: Window[Result], ids: ArrayLike, *, partial: bool, device: Device | None
    ) -> Result:
        (wanted, axes), partial = as_id_array(ids, self.ring.end), flag("partial", partial)
        if len(axes) > 1:
            if partial:
                raise ValueError(f"partial=True needs a vector of ids, and got shape {axes}")
            window = Folded(window, axes)
        arrays = self.ring.read(window.plan, wanted, gaps=window.gap_range)
        if (found := arrays.found()) is not arrays and not partial:
            gone = wanted[arrays.ids < 0]
            raise KeyError(f"id {gone[0]} is not stored whole ({len(gone)} of these are not)")
        arrays = self.with_probabilities(found)
        return window.batch((window.finish(arrays) if window.finish else arrays).on(device))

    def mass(self) -> float:
        """Of all the rows together."""
        return float(self._core.size()) if self._layout.alpha is None else self._core.total_mass()

    def with_probabilities(self, arrays: Arrays) -> Arrays:
        """Completes what `Ring.read` returned, with each row's share of `mass`."""
        uniform = self._layout.alpha is None
        masses = 1 if uniform else masses_of(self._core.leaf_values(arrays.ids))
        arrays.probabilities[:] = masses / (self.mass() or 1)
        return arrays
