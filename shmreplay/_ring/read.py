"""`RowReader`: copying rows, or the windows around them, by id."""

import numpy as np

from .._arguments import require_memory
from .._shm.waiting import attempts
from .._values.types import Ids
from .compression import Known
from .plan import Arrays, Plan
from .ring import Ring


class RowReader:
    def __init__(self, ring: Ring) -> None:
        self.ring = ring

    def read(self, plan: Plan, ids: Ids, *, any_lap: bool = False) -> Arrays:
        """The windows at these ids; with `any_lap`, at whatever rows their slots hold.

        Where one is gone, its id comes back as -1. Weights are 1, and probabilities 0.
        """
        require_memory("the number of rows", len(ids), plan.position_bytes)
        core, arrays = self.ring.core, plan.allocate(len(ids))
        arrays.weights.fill(1)
        arrays.probabilities.fill(0)
        known: Known = {}
        for attempt in attempts():
            busy = core.read(plan.core, arrays, None, ids, any_lap)
            found = np.count_nonzero(arrays.ids >= 0) if plan.packed else 0
            unpacked = self.unpack(plan, arrays, known, attempt)
            # Compressed bytes go when their row is rewritten, so losing them is worth a try too.
            if not busy and (not found or found == np.count_nonzero(arrays.ids >= 0)):
                break
            core.size()  # which recovers the dead
        return unpacked

    def unpack(self, plan: Plan, arrays: Arrays, known: Known, attempt: int) -> Arrays:
        """With compressed fields' data. Where some is gone, the id becomes -1."""
        if self.ring.compressed is None or not plan.packed:
            return arrays
        return self.ring.compressed.unpack(plan, arrays, known, tidy=attempt > 0)
