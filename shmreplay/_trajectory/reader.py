"""`EpisodeReader`: which of the steps that have come start a window that is complete."""

from typing import Any

import numpy as np

from .. import _core
from .._reading.planned import Planned
from .._reading.reader import Cut, Grouped, Reader, has_no_window, was_evicted
from .._reading.whole_episodes import ends_an_episode, read_heads, runs
from .._ring.plan import only_ids
from .._ring.ring import Ring
from .._values.types import Array, Ids


class EpisodeReader(Reader):
    """Made by `TrajectoryBuffer.reader`. It gives each window once, as soon as that is complete.

    It is to give each step once, so `length=` has other defaults here. Sequences run on through
    resets, unless `same_episode`, `pad` or `joined` is true. And they follow each other without
    overlap, unless you give a `stride`.
    """

    def _cut_for(self, keywords: dict[str, Any]) -> Cut:
        as_given = super()._cut_for(keywords)  # first, for the errors that any call would raise
        if keywords.get("length") is None:
            return as_given
        if keywords.get("same_episode") is None:
            keywords["same_episode"] = bool(keywords.get("pad") or keywords.get("joined"))
        has_stride = keywords.get("stride") is not None
        if keywords["same_episode"] and not has_stride:
            keywords["stride"] = keywords["length"]
        return Cut(self._source.window(keywords), not (has_stride or keywords["same_episode"]))

    def _group(self, arrived: Ids) -> Grouped:
        planned, back_to_back = self._cut
        if back_to_back:
            return _back_to_back(self._ring, arrived, planned.plan.walk.steps)
        too_new = arrived[:0]
        if planned.horizon:
            too_new = _too_new(self._ring, arrived, planned)
            arrived = np.delete(arrived, np.searchsorted(arrived, too_new))
        # Newest first: if a step's window is complete, those before it were already.
        verdicts = self._ring.read(only_ids(planned.plan.walk), arrived[::-1].copy()).ids[::-1]
        waiting = np.concatenate([arrived[verdicts == ~_core.STILL_OPEN], too_new])
        passed_over, evicted = arrived[has_no_window(verdicts)], int(was_evicted(verdicts).sum())
        return Grouped(arrived[verdicts >= 0, None], waiting, passed_over, evicted)


def _steps_by_writer(ring: Ring, arrived: Ids) -> tuple[Ids, dict[str, Array], Array, int]:
    """Their ids and heads, whether each goes on from the one before, and how many were evicted.

    A step whose writer's next episode was removed reads as that writer's last.
    """
    ids, head = read_heads(ring, arrived)
    is_step, evicted = head["stamp"] & _core.COUNTED != 0, len(arrived) - len(ids)
    if evicted:
        evicted = max(0, evicted - int(ring.were_removed(arrived).sum()))
    _cut_before_gaps(ring, ids, head, is_step)
    head = {name: column[is_step] for name, column in head.items()}
    goes_on = (head["writer"][1:] == head["writer"][:-1]) & (head["next"][:-1] != _core.LINK_CUT)
    return ids[is_step], head, np.append(False, goes_on)[: is_step.sum()], evicted


def _cut_before_gaps(ring: Ring, ids: Ids, head: dict[str, Array], is_step: Array) -> None:
    is_at_a_gap = (head["next"] >= 0) & ring.were_removed(head["next"] & ~_core.LINK_CUT)
    is_at_a_gap[:-1] |= (head["writer"][1:] == head["writer"][:-1]) & ring.were_removed(
        head["previous"][1:].copy()
    )
    last_step = np.maximum.accumulate(np.where(is_step, np.arange(len(ids)), 0))[is_at_a_gap]
    is_theirs = head["writer"][last_step] == head["writer"][is_at_a_gap]
    head["next"][last_step[is_theirs]] = _core.LINK_CUT


def _back_to_back(ring: Ring, arrived: Ids, length: int) -> Grouped:
    """Cuts each writer's steps into pieces that do not overlap."""
    ids, head, same_writer, evicted = _steps_by_writer(ring, arrived)
    first, last = runs(same_writer)
    in_a_piece = np.arange(len(ids)) - first < (last + 1 - first) // length * length
    groups = ids[in_a_piece].reshape(-1, length)
    waiting = ~in_a_piece & (head["next"][last] != _core.LINK_CUT)  # or else its writer has closed
    return Grouped(
        groups[np.argsort(groups[:, -1])], ids[waiting], ids[~in_a_piece & ~waiting], evicted
    )


def _too_new(ring: Ring, arrived: Ids, planned: Planned) -> Ids:
    """The steps that have less than the window's horizon after them, and may yet get more.

    Read now, the newest steps could only get a near partner, and a reader sees only the newest.
    """
    ids, head, same_writer, _ = _steps_by_writer(ring, arrived)
    across = planned.plan.walk.across_episodes
    ends = head["next"] == _core.LINK_CUT if across else ends_an_episode(head)
    _, last = runs(same_writer & ~np.roll(ends, 1))
    too_new: Ids = ids[(last + 1 - np.arange(len(ids)) < planned.horizon) & ~ends[last]]
    return too_new
