"""`EpisodeReader`: a `TrajectoryBuffer`'s steps, each once and in order."""

from collections.abc import Iterable

import numpy as np

from .. import _core
from .._ring.plan import Plan, only_ids
from .._ring.ring import Ring
from .._sampling.in_order import BaseReader, Grouped
from .._sampling.sampler import Sampler
from .._sampling.window import Window
from .._values.batch import Batch
from .._values.nesting import Key
from .._values.types import Device, Ids
from .options import Windows
from .whole_episodes import read_heads, runs


class EpisodeReader(BaseReader):
    """Made by `TrajectoryBuffer.reader`. As a `Reader`, for steps."""

    def __init__(self, owner: object, sampler: Sampler, start: str, windows: Windows) -> None:
        super().__init__(owner, sampler, start, _into_windows)
        self._windows = windows

    def take(
        self,
        n: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        length: int | None = None,
        first_only: Iterable[Key] = (),
        partial: bool = False,
        fields: Iterable[Key] | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Copy the next `n` transitions, as `sample` gives them. Each comes once it is complete.

        With `length`, `n` sequences instead. A writer's follow each other without overlap, through
        its resets, as in `sample_sequences(same_episode=False)`. The rest is as in `Reader.take`.
        """
        shape = 0, 1, False, first_only, length is None
        window: Window[Batch] = self._windows.by_id(n_step, gamma, None, length, fields, *shape)
        return self._take(window, n, partial, device, timeout)


def _into_windows(ring: Ring, arrived: Ids, plan: Plan) -> Grouped:
    arrived = np.sort(arrived)
    if plan.walk.timeline:
        return _into_sequences(ring, arrived, plan.walk.steps)
    # Newest first: if a step's transition is complete, those before it were already.
    verdicts = ring.read(only_ids(plan.walk), arrived[::-1].copy()).ids[::-1]
    waiting = verdicts == ~_core.STILL_OPEN
    evicted = (verdicts < 0) & ~waiting & (verdicts != ~_core.NOT_A_STEP)
    return Grouped(arrived[verdicts >= 0, None], arrived[waiting], int(evicted.sum()))


def _into_sequences(ring: Ring, arrived: Ids, length: int) -> Grouped:
    """Cuts each writer's steps into pieces that do not overlap."""
    ids, head = read_heads(ring, arrived)
    evicted, is_step = len(arrived) - len(ids), head["stamp"] & _core.COUNTED != 0
    ids, writer, following = ids[is_step], head["writer"][is_step], head["next"][is_step]
    first, last = runs(np.append(False, writer[1:] == writer[:-1])[: len(ids)])
    in_a_piece = np.arange(len(ids)) - first < (last + 1 - first) // length * length
    groups = ids[in_a_piece].reshape(-1, length)
    waiting = ~in_a_piece & (following[last] != _core.LINK_CUT)  # or it never will be
    return Grouped(groups[np.argsort(groups[:, -1])], ids[waiting], evicted)
