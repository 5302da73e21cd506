"""`Reader`: a `ReplayBuffer`'s rows, each once and in order."""

from collections.abc import Iterable

from .._ring.plan import Plan
from .._ring.ring import Ring
from .._sampling.in_order import BaseReader, Grouped
from .._sampling.sampler import Sampler
from .._sampling.window import row_windows
from .._values.batch import Batch
from .._values.nesting import Key, as_keys
from .._values.types import Device, Ids


class Reader(BaseReader):
    """Made by `ReplayBuffer.reader`. It sees each row once, and each writer's in order.

    It removes nothing, holds up no writer, and is not counted by a rate limiter. It belongs to one
    process, and to one thread at a time.
    """

    def __init__(self, owner: object, sampler: Sampler, start: str) -> None:
        super().__init__(owner, sampler, start, _each_alone)
        self._windows = row_windows(sampler.ring.layout)

    def take(
        self,
        n: int,
        *,
        partial: bool = False,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Copy the next `n` rows, once that many have come. With `partial`, what there is now.

        After `shutdown` it gives what is left, the last batch short, and then raises `ClosedError`.
        """
        return self._take(self._windows(as_keys(fields)), n, partial, device, timeout)


def _each_alone(ring: Ring, ids: Ids, plan: Plan) -> Grouped:
    ids.sort()
    return Grouped(ids[:, None], ids[:0], 0)
