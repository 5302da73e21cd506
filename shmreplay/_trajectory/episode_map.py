"""A map of all stored episodes, from one pass over the rows' heads."""

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._ring.plan import Plan, Walk
from .._ring.read import RowReader
from .._ring.steps import STEP_HEAD
from .._values.types import Array, Ids

NEEDS_END = (_core.UNIFORM, _core.FINAL)  # the futures that only a finished episode has
_HEADS = Plan.of_columns(STEP_HEAD)


def runs(joined: NDArray[np.bool_]) -> tuple[Ids, Ids]:
    """For each row, the first and last of its run. A `joined` row continues the one before."""
    starts = np.flatnonzero(~joined)
    run = np.cumsum(~joined) - 1
    return starts[run], np.append(starts[1:], len(joined))[run] - 1


def read_heads(reader: RowReader, ids: Ids) -> tuple[Ids, dict[str, Array]]:
    """Those of these rows that are stored, writer by writer and otherwise in the given order.

    The open link of a writer that has gone reads as cut.
    """
    arrays = reader.read(_HEADS, ids).found()
    order = np.argsort(_HEADS.nest(arrays.outputs)["writer"], kind="stable")
    ids, head = arrays.ids[order], _HEADS.nest(array[order] for array in arrays.outputs)
    tails = np.flatnonzero(head["next"] < 0)
    # The lanes of one handle live and die together, and each question is a system call.
    stays, stay_of = np.unique(head["writer"][tails] >> _core.SERIAL_BITS, return_inverse=True)
    alive = [reader.ring.core.is_alive(stay << _core.SERIAL_BITS) for stay in stays.tolist()]
    if not all(alive):
        tails = tails[~np.array(alive)[stay_of]]
        # Such a writer may have written more between our reading and its going.
        again = _HEADS.nest(reader.read(_HEADS, ids[tails]).outputs)["next"]
        head["next"][tails] = np.where(again < 0, _core.LINK_CUT, again)
    return ids, head


def ends_episode(head: dict[str, Array]) -> NDArray[np.bool_]:
    ends: NDArray[np.bool_] = (
        head["terminated"] | head["truncated"] | (head["next"] >= _core.LINK_CUT)
    )
    return ends


class EpisodeMap:
    """Arrays with an entry for each row, writer by writer and then by age."""

    def __init__(self, reader: RowReader) -> None:
        self.ids, head = read_heads(reader, reader.ring.stored_ids())
        self.is_step = head["stamp"] & _core.COUNTED != 0
        self.index = head["index"].astype(np.int64)
        self.position = np.arange(len(self.ids))
        self.ends_episode = ends_episode(head)

        joined = np.zeros(len(self.ids), bool)
        joined[1:] = head["previous"][1:] == self.ids[:-1]
        self.chain_start, self.chain_end = runs(joined)
        self.episode_end = runs(joined & self.is_step)[1]  # as far as it is stored

    def has_frames(self, walk: Walk) -> NDArray[np.bool_]:
        """The steps whose observation and burn-in are stored."""
        if walk.timeline and walk.across_episodes:
            steps = np.flatnonzero(self.is_step)
            earliest = np.full(len(self.ids), -1)  # each step's first of the burn-in
            earliest[steps[walk.burn_in :]] = steps[: max(0, len(steps) - walk.burn_in)]
        else:
            earliest = self.position - np.minimum(self.index, walk.burn_in)
        whole: NDArray[np.bool_] = self.is_step & (earliest - self.chain_start >= walk.stack)
        return whole

    def has_steps(self, walk: Walk) -> NDArray[np.bool_]:
        """The rows from which the walk's steps are stored, or may end early and do."""
        ended: NDArray[np.bool_] = self.ends_episode[self.episode_end]
        if walk.future in NEEDS_END:
            return ended
        across = walk.timeline and walk.across_episodes
        enough: NDArray[np.bool_] = self.steps_ahead(across_episodes=across) + 1 >= walk.steps
        return enough | ended if walk.may_end_early else enough

    def steps_ahead(self, *, across_episodes: bool) -> Ids:
        """How many stored steps follow each row: in its episode, or by its writer."""
        if not across_episodes:
            return self.episode_end - self.position
        steps_so_far = np.cumsum(self.is_step)
        ahead: Ids = steps_so_far[self.chain_end] - steps_so_far
        return ahead

    def whole_episodes(self, stack: int) -> list[Ids]:
        """Each finished episode's rows, opening frames first. Oldest first."""
        firsts = (
            self.has_frames(Walk(stack)) & (self.index == 0) & self.ends_episode[self.episode_end]
        )
        return [
            self.ids[first - stack : self.episode_end[first] + 1]
            for first in sorted(np.flatnonzero(firsts), key=self.ids.__getitem__)
        ]
