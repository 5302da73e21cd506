"""`EpisodeReader`: a `TrajectoryBuffer`'s steps, each once and in order."""

from collections.abc import Iterable

import numpy as np

from .. import _core
from .._ring.plan import Plan
from .._ring.read import RowReader
from .._sampling.in_order import BaseReader, Grouped
from .._sampling.sampler import Sampler
from .._values.batch import Batch
from .._values.types import Device, Ids
from .episode_map import ends_episode, read_heads, runs
from .options import Windows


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
        first_only: Iterable[str] = (),
        partial: bool = False,
        fields: Iterable[str] | None = None,
        device: Device | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Copy the next `n` transitions, as `sample` gives them. Each comes once it is complete.

        With `length`, `n` sequences instead. A writer's follow each other without overlap, through
        its resets, as in `sample_sequences(same_episode=False)`. The rest is as in `Reader.take`.
        """
        if length is None:
            if tuple(first_only):
                raise ValueError("first_only needs length=")
            transitions = self._windows.transitions(n_step, gamma, None, fields)
            return self._backlog.take(transitions, n, partial, device, timeout)
        if n_step != 1:
            raise ValueError("n_step= is for transitions, and length= asks for sequences")
        sequences = self._windows.sequences(length, 0, 1, False, first_only, False, fields)
        return self._backlog.take(sequences, n, partial, device, timeout)


def _into_windows(reader: RowReader, arrived: Ids, plan: Plan) -> Grouped:
    """Each writer's arrived steps follow each other, so counting them says which are complete."""
    ids, head = read_heads(reader, np.sort(arrived))
    evicted, is_step = len(arrived) - len(ids), head["stamp"] & _core.COUNTED != 0
    ids, head = ids[is_step], {key: column[is_step] for key, column in head.items()}
    position, length = np.arange(len(ids)), plan.walk.steps
    same_writer = np.zeros(len(ids), bool)
    same_writer[1:] = head["writer"][1:] == head["writer"][:-1]
    if plan.walk.timeline:
        first, last = runs(same_writer)
        complete = position - first < (last + 1 - first) // length * length
        groups = ids[complete].reshape(-1, length)
        waiting = ~complete & (head["next"][last] != _core.LINK_CUT)  # or it never will be
    else:
        _, last = runs(same_writer & (head["index"] > 0))
        complete = (last + 1 - position >= length) | ends_episode(head)[last]
        groups, waiting = ids[complete, None], ~complete
    return Grouped(groups[np.argsort(groups[:, -1])], ids[waiting], evicted)
