"""`Stack`: how an observation holds several frames, of which each row stores one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .nesting import Path
from .schema import label
from .types import Array

CHANNELS_LAST = -1


class Stack(NamedTuple):
    frames: int
    shape: tuple[int, ...]  # of the observation
    frame_shape: tuple[int, ...]
    joined: int | None  # the axis along which they are joined, unless they have one of their own

    @staticmethod
    def of(frames: int, shape: tuple[int, ...], path: Path) -> "Stack":
        """Of an image's first and last axes, the shorter is its channels."""
        if shape[:1] == (frames,):
            return Stack(frames, shape, shape[1:], None)
        axis = CHANNELS_LAST if len(shape) == 3 and shape[-1] < shape[0] else 0
        if not shape or shape[axis] % frames:
            which = "; its last axis counts as channels, since that is shorter than its first"
            raise ValueError(
                f"{label(path)}: frame_stack={frames} needs a first axis of that length, or "
                f"channels that are a multiple of it, got shape {shape}{which if axis else ''}"
            )
        frame_shape = list(shape)
        frame_shape[axis] //= frames
        return Stack(frames, shape, tuple(frame_shape), axis)

    def split(self, observations: Array) -> Array:
        """`[n, frames, ...]` from `[n, ...]`, with no copy. JPEGs' bytes are apart already."""
        if self.joined is None or observations.dtype.hasobject:
            return observations
        n, (*others, last) = len(observations), self.frame_shape
        if self.joined == CHANNELS_LAST:
            return np.moveaxis(observations.reshape(n, *others, self.frames, last), -2, 1)
        return observations.reshape(n, self.frames, *self.frame_shape)

    def join(self, frames: Array) -> Array:
        """The reverse of `split`, under any leading axes."""
        axis = frames.ndim - len(self.frame_shape) - 1
        if self.joined == CHANNELS_LAST:
            return np.concatenate(list(np.moveaxis(frames, axis, 0)), -1)
        return frames.reshape(*frames.shape[:axis], *self.shape)


def require_stacks(
    stacks: Mapping[Path, Stack | None], before: list[Any], after: list[Any]
) -> None:
    """That each of an observation's arrays that is a stack has moved on as one does."""
    for (path, stack), old, new in zip(stacks.items(), before, after, strict=True):
        if (
            stack is None or min(old.ndim, new.ndim) == 1
        ):  # bytes in place of a stack, which writing refuses
            continue
        kept, moved = stack.split(old)[:, 1:], stack.split(new)[:, :-1]
        if not np.array_equal(kept, moved, old.dtype.kind not in "biuO"):
            raise ValueError(
                f"{label(path)}: expected a stack of {stack.frames} frames, oldest first, that "
                "moves on by one at each step; use frame_stack=1 for other observations"
            )
