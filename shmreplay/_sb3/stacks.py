"""Frame stacks, where a step's `next_obs` need not follow from its `obs`.

A step stores only the newest frame of its `next_obs`. But loops such as CleanRL's give a step that
terminates the next episode's first observation instead. Such a step is stored as both terminated
and truncated, and the next episode is opened at once. Reading takes that opening for its
`next_obs`, so batches have just what was added, and no frame is stored for it.

At a time limit, `VecNormalize` gives a final observation that it has normalised, clipped and
restored. Its earlier frames are then taken from `obs`, which has them exactly.
"""

from typing import Any

import numpy as np

from .. import _core
from .._ring.plan import Plan
from .._ring.ring import Ring
from .._ring.steps import STEP_HEAD, StepLayout
from .._values.nesting import flatten_tree, map_tree
from .._values.schema import label
from .._values.types import Array, Ids
from .steps import Step


class Stacks:
    def __init__(self, ring: Ring) -> None:
        assert isinstance(ring.layout, StepLayout)
        self._ring, self._layout = ring, ring.layout
        columns = {path: c for path, c in ring.layout.columns.items() if path[0] == "obs"}
        self._stacks = {path: column.stack for path, column in columns.items()}
        self._links = Plan.of_columns({key: STEP_HEAD[key] for key in ("next", "truncated")})
        self._frames = Plan.of_columns({str(i): c for i, c in enumerate(columns.values())})

    def _jumps_in(self, step: Step) -> Array:
        """The environments whose `next_obs` does not follow. Only an episode's last may."""
        jumps, ended = np.zeros(len(step.reward), bool), step.terminated | step.truncated
        pairs = zip(flatten_tree(step.obs), flatten_tree(step.next_obs), strict=True)
        for (path, stack), (old, new) in zip(self._stacks.items(), pairs, strict=True):
            if stack:
                jumps |= ~are_equal(stack.split(old)[:, 1:], stack.split(new)[:, :-1])
                if jumps.any() and (envs := np.flatnonzero(jumps & ~ended)).size:
                    raise ValueError(
                        f"{label(path)}: in environment {envs[0]}, next_obs is not obs moved on by "
                        f"one frame, as frame_stack={stack.frames} needs. At a time limit, pass "
                        "the episode's final observation. A gymnasium vector environment needs "
                        "autoreset_mode=AutoresetMode.SAME_STEP"
                    )
        return jumps

    def storable(self, step: Step) -> tuple[Step, Array | None]:
        """With stacks that follow; and the environments, if any, whose steps are marked."""
        if not (jumps := self._jumps_in(step)).any():
            return step, None
        stacks = iter(self._stacks.values())

        def following(old: Array, new: Array) -> Array:
            if not (stack := next(stacks)):
                return new
            frames = stack.split(old)[:, 1:], stack.split(new)[:, -1:]
            return stack.join(np.concatenate(frames, 1))

        next_obs = map_tree(following, step.obs, step.next_obs)
        marked = jumps & step.terminated
        step = step._replace(next_obs=next_obs, truncated=step.truncated | marked)
        return step, marked if marked.any() else None

    def put_in_openings(self, next_obs: Any, terminated: Array, last_ids: Ids) -> None:
        """In a batch's `next_obs`, for the steps that are marked so."""
        if not (places := np.flatnonzero(terminated)).size:
            return
        ring, depth = self._ring, self._layout.frame_stack
        (links, is_marked), ids, _, _ = ring.read(self._links, last_ids[places])
        if not (is_marked := is_marked & (ids >= 0)).any():
            return
        places, links, rows = places[is_marked], links[is_marked], [ids[is_marked]]
        for _ in range(depth):
            rows.append(np.where((rows[-1] < 0) | (links < 0), -1, links & ~_core.LINK_CUT))
            links = ring.read(self._links, rows[-1]).outputs[0]
        found = ring.read(self._frames, np.stack(rows, 1).ravel())
        at = np.arange(len(found.ids)).reshape(-1, depth + 1)
        is_next = (found.ids[at] >= 0).all(1)
        for frames in found.outputs:  # or else a collector has set both flags
            is_next &= are_equal(frames[at[:, 0]], frames[at[:, -1]])
        arrays = zip(self._stacks, flatten_tree(next_obs), found.outputs, strict=True)
        for path, array, frames in arrays:
            array[places[is_next]] = self._layout.observation_in(path, frames, at[is_next, 1:])


def are_equal(one: Array, other: Array) -> Array:
    """For each row. NaN equals NaN."""
    same = one == other
    if one.dtype.kind == "f":
        same |= (one != one) & (other != other)
    rows: Array = same.all(axis=tuple(range(1, one.ndim)))
    return rows
