"""The gather that copies on the CPU: the core's quick tries, and the exact scan behind them."""

import dataclasses
from operator import itemgetter
from typing import Any

from .._errors import EmptyError
from .._ring.compression import Known
from .._ring.plan import Arrays, Plan
from .._ring.read import RowReader
from .._shm.waiting import attempts
from .exact import fill_exactly
from .request import Request


class CpuGather:
    def __init__(self, reader: RowReader) -> None:
        self._reader = reader

    def fill(
        self, request: Request[Any], plan: Plan, arrays: Arrays, counts: bool = True
    ) -> Arrays:
        """Fills every position whose id is -1, and if `counts` adds them to the rows sampled.

        The result is `arrays` itself, unless it had to be unpacked or cut short.
        """
        counts = counts and request.counts
        if request.batches > 1:
            return self._fill_each_batch(request, plan, arrays, counts)
        if gap_range := request.window.gap_range:
            request.gaps = request.rng().integers(*gap_range, len(arrays.ids), endpoint=True)
        if not plan.packed and request.try_to_fill(plan, arrays, counts):
            return arrays
        known: Known = {}
        for attempt in attempts():
            if not request.try_to_fill(plan, arrays):
                arrays = fill_exactly(request, self._reader, plan, arrays)
            unpacked = self._reader.unpack(plan, arrays, known, attempt)
            if (arrays.ids >= 0).all():
                self._reader.ring.core.count(0, len(arrays.ids) if counts else 0)
                return unpacked
        raise EmptyError("compressed rows are overwritten before they are read; lower the ratio")

    def _fill_each_batch(
        self, request: Request[Any], plan: Plan, arrays: Arrays, counts: bool
    ) -> Arrays:
        one, size = dataclasses.replace(request, batches=1), len(arrays.ids) // request.batches
        starts = range(0, len(arrays.ids), size)
        parts = [arrays.map(itemgetter(slice(start, start + size))) for start in starts]
        filled = [self.fill(one, plan, part, counts=False) for part in parts]
        self._reader.ring.core.count(0, len(arrays.ids) if counts else 0)
        return Arrays.concatenate(filled) if plan.packed else arrays
