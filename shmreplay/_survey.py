"""A map of all stored episodes, from one pass over the rows' heads."""

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._layout import STAMP, Column
from ._recipe import IDS, Output, Recipe, Window
from ._sampler import Sampler, survivors
from ._scan import Candidates, Ids, stored_ids

_HEADS = Recipe(
    {
        name: Output(_core.FIRST, column)
        for name, column in {
            "stamp": STAMP,
            "previous": Column.word(_core.PREVIOUS_AT),
            "next": Column.word(_core.NEXT_AT),
            "writer": Column.word(_core.WRITER_AT),
            "index": Column.word(_core.INDEX_AT, "uint32"),
            "terminated": Column.word(_core.TERMINATED_AT, "bool"),
            "truncated": Column.word(_core.TRUNCATED_AT, "bool"),
        }.items()
    }
)


def _runs(joined: NDArray[np.bool_]) -> tuple[Ids, Ids]:
    """For each row, the first and last of its run. A `joined` row continues the one before."""
    starts = np.flatnonzero(~joined)
    run = np.cumsum(~joined) - 1
    return starts[run], np.append(starts[1:], len(joined))[run] - 1


class Survey:
    """Arrays with an entry for each row, writer by writer and then by age."""

    def __init__(self, sampler: Sampler) -> None:
        ring = sampler.ring
        arrays = survivors(sampler.read(_HEADS, stored_ids(ring)))
        order = np.argsort(_HEADS.nest(arrays)["writer"], kind="stable")
        head = _HEADS.nest(array[order] for array in arrays)
        self.ids: Ids = arrays[IDS][order]
        self.is_step = head["stamp"] & _core.COUNTED != 0
        self.index = head["index"].astype(np.int64)
        self.position = np.arange(len(order))

        tails = np.flatnonzero(head["next"] < 0)
        tails = tails[[not ring.is_alive(token) for token in head["writer"][tails].tolist()]]
        # Such a writer may have written more between our reading and its going.
        again = _HEADS.nest(sampler.read(_HEADS, self.ids[tails]))["next"]
        head["next"][tails] = np.where(again < 0, _core.LINK_CUT, again)
        self.ends_episode = (
            head["terminated"] | head["truncated"] | (head["next"] >= _core.LINK_CUT)
        )

        joined = np.zeros(len(order), bool)
        joined[1:] = head["previous"][1:] == self.ids[:-1]
        self.chain_start, self.chain_end = _runs(joined)
        self.episode_end = _runs(joined & self.is_step)[1]  # as far as it is stored

    def _has_frames(self, window: Window) -> NDArray[np.bool_]:
        needed = window.stack + np.minimum(self.index, window.burn_in)
        whole: NDArray[np.bool_] = self.is_step & (self.position - self.chain_start >= needed)
        return whole

    def candidates(self, recipe: Recipe) -> Candidates:
        window = recipe.window
        ahead = self.episode_end - self.position
        started = self._has_frames(window)
        aligned = started & (self.index % window.stride == 0)
        complete = (ahead + 1 >= window.steps) | (
            window.may_end_early & self.ends_episode[self.episode_end]
        )
        reach = ahead
        if window.across_episodes:
            steps_so_far = np.cumsum(self.is_step)
            reach = steps_so_far[self.chain_end] - steps_so_far
        longest = int((self.index[self.is_step] + 1).max(initial=0))
        if not started.any():
            obstacle = "the observations before the stored steps were evicted; raise the capacity"
        elif "second" in recipe.names:
            where = "one writer's" if window.across_episodes else "the longest episode's"
            obstacle = f"{where} stored steps are at most {reach[started].max()} apart"
        elif not aligned.any():
            obstacle = f"no stored step's index in its episode is a multiple of {window.stride}"
        elif window.may_end_early:
            obstacle = f"a step needs {window.steps} steps stored from it on, or its episode's end"
        elif longest < window.steps:
            obstacle = (
                f"the longest episode has {longest} steps, which is shorter than the window of "
                f"{window.steps}; lower the length, or pass pad=True"
            )
        else:
            obstacle = f"a window needs {window.steps} stored steps of one episode, and its burn-in"
        drawable = aligned & complete
        return Candidates(self.ids[drawable], int(self.is_step.sum()), obstacle, reach[drawable])

    def whole_episodes(self, stack: int) -> list[Ids]:
        """Each finished episode's rows, opening frames first. Oldest first."""
        firsts = (
            self._has_frames(Window(stack))
            & (self.index == 0)
            & self.ends_episode[self.episode_end]
        )
        return [
            self.ids[first - stack : self.episode_end[first] + 1]
            for first in sorted(np.flatnonzero(firsts), key=self.ids.__getitem__)
        ]
