"""Going through stored steps writer by writer, and reading finished episodes from end to end."""

import functools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arguments import integer
from .._ring.plan import Plan
from .._ring.ring import Ring
from .._ring.steps import STEP_HEAD, StepLayout
from .._values.batch import Batch
from .._values.nesting import Keys, Path, chosen, with_paths
from .._values.types import Array, Ids

_HEADS = Plan.of_columns(STEP_HEAD)
_FIRST_LOOK = 4096  # ids


def runs(joined: NDArray[np.bool_]) -> tuple[Ids, Ids]:
    """For each row, the first and last of its run. A `joined` row continues the one before."""
    starts = np.flatnonzero(~joined)
    run = np.cumsum(~joined) - 1
    return starts[run], np.append(starts[1:], len(joined))[run] - 1


def read_heads(ring: Ring, ids: Ids, plan: Plan = _HEADS) -> tuple[Ids, dict[str, Array]]:
    """Those of these rows that are stored, writer by writer and otherwise in the given order.

    The open link of a writer that has gone reads as cut.
    """
    arrays = ring.read(plan, ids).found()
    order = np.argsort(plan.nest(arrays.outputs)["writer"], kind="stable")
    ids, head = arrays.ids[order], plan.nest(array[order] for array in arrays.outputs)
    tails = np.flatnonzero(head["next"] < 0)
    # All writers of one handle die together, and asking whether one lives is a system call.
    stays, stay_of = np.unique(head["writer"][tails] >> _core.SERIAL_BITS, return_inverse=True)
    alive = [ring.core.is_alive(stay << _core.SERIAL_BITS) for stay in stays.tolist()]
    if not all(alive):
        tails = tails[~np.array(alive)[stay_of]]
        # Such a writer may have written more between our reading and its going.
        again = _HEADS.nest(ring.read(_HEADS, ids[tails]).outputs)["next"]
        head["next"][tails] = np.where(again < 0, _core.LINK_CUT, again)
    return ids, head


def ends_an_episode(head: dict[str, Array]) -> Array:
    ends: Array = head["terminated"] | head["truncated"] | (head["next"] >= _core.LINK_CUT)
    return ends


def _finished(ring: Ring, ids: Ids, stack: int, among: Ids | None) -> tuple[list[Ids], int]:
    """The ids of each episode that is whole among these, in the order in which they ended.

    Each starts with its opening frames. Also returns the newest id that ends any other episode, or
    -1. With `among`, an episode counts only if it has one of those steps.
    """
    ids, head = read_heads(ring, ids)
    is_step, joined = head["stamp"] & _core.COUNTED != 0, np.zeros(len(ids), bool)
    joined[1:] = head["previous"][1:] == ids[:-1]
    has_opening = np.arange(len(ids)) - runs(joined)[0] >= stack
    last, ends = runs(joined & is_step)[1], ends_an_episode(head) & is_step
    firsts = np.flatnonzero(is_step & (head["index"] == 0) & has_opening & ends[last])
    ends[last[firsts]] = False
    if among is not None:
        so_far = np.cumsum(np.isin(ids, among))
        firsts = firsts[so_far[last[firsts]] > so_far[firsts - 1]]
    firsts = firsts[np.argsort(ids[last[firsts]])]
    return [ids[first - stack : last[first] + 1] for first in firsts], ids[ends].max(initial=-1)


def _finished_last(ring: Ring, stack: int, count: int, among: Ids | None) -> list[Ids]:
    """It looks further and further back, until no episode that ended as late can be missing."""
    looked_at = _FIRST_LOOK
    while looked_at < (span := ring.span()).end - span.first:
        episodes, other_end = _finished(
            ring, np.arange(span.end - looked_at, span.end), stack, among
        )
        if len(episodes) >= count and episodes[-count][-1] > other_end:
            return episodes[-count:]
        looked_at *= 4
    return _finished(ring, ring.stored_ids(), stack, among)[0][-count:]


def _observations(layout: StepLayout, paths: list[Path], frames: list[Any], count: int) -> Any:
    """For each part of the observation, `count` of them from its frames."""
    if layout.frame_stack == 1:
        return frames
    spans = np.arange(count)[:, None] + np.arange(layout.frame_stack)
    return map(functools.partial(layout.observation_in, rows=spans), paths, frames)


def whole_episodes(
    owner: object,
    ring: Ring,
    layout: StepLayout,
    newest: int | None,
    fields: Keys,
    among: Ids | None,
) -> Iterator[Batch]:
    """It checks its arguments at once, and reads each episode when that is asked for."""
    stack = layout.frame_stack
    newest = None if newest is None else integer("newest", newest, 1, 2**62)
    tree = chosen(layout.schema.nest(layout.columns.values()), fields)
    rest = tree | {"terminated": STEP_HEAD["terminated"]}
    of_frames = Plan.of_columns({"obs": rest.pop("obs")} if "obs" in rest else {})
    of_steps = Plan.of_columns(rest)
    paths = [path for path, _ in with_paths(of_frames.structure)]

    def read(ids: Ids) -> Batch | None:
        frames, steps = ring.read(of_frames, ids), ring.read(of_steps, ids[stack:])
        if frames.found() is not frames or steps.found() is not steps:
            return None  # evicted since the episodes were listed
        values = of_steps.nest(steps.outputs)
        values |= of_frames.nest(_observations(layout, paths, frames.outputs, len(steps.ids) + 1))
        if "truncated" in values:
            values["truncated"][-1] |= not values["terminated"][-1]
        ring.core.set_probabilities(steps)
        return Batch({name: values[name] for name in tree}, *steps[1:])

    def episodes(owner: object) -> Iterator[Batch]:
        """It takes the `owner`, so that the handle stays open while the iterator lives."""
        if newest is None:
            found = _finished(ring, ring.stored_ids(), stack, among)[0]
        else:
            found = _finished_last(ring, stack, newest, among)
        for ids in sorted(found, key=itemgetter(stack)):
            if (episode := _core.in_batch_memory(read, ids)) is not None:
                yield episode

    return episodes(owner)
