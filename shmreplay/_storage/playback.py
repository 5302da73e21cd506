"""`read_log`: a log's rows again, in order."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arguments import FilePath, integer
from .._ring.steps import StepLayout, stacked
from .._values.batch import Batch
from .._values.nesting import Nesting
from .._values.types import Device, FileKeys
from .blocks import Block, reblock
from .sources import Order, open_source


def read_log(
    path: FilePath, batch_size: int, *, keys: FileKeys | None = None, device: Device | None = None
) -> Iterator[Batch]:
    """Yield a log's rows in the order of their ids; the last batch may be smaller.

    A `TrajectoryBuffer`'s log yields its steps: obs, action, reward, terminated, truncated, the
    extras, and next_obs. It reads any other file that `load` takes too, with its `keys`.
    """
    batch_size = integer("batch_size", batch_size, 1)
    with open_source(path, keys=keys) as source:
        tree, blocks = source.layout.schema.tree(), Order(source).runs()
        dtypes = [field.dtype for field in source.layout.schema.fields.values()]
        if isinstance(source.layout, StepLayout):
            frames = source.layout.observation_arrays
            tree, dtypes = {**tree, "next_obs": tree["obs"]}, dtypes + dtypes[:frames]
            blocks = _steps(source.layout, blocks)
        nesting = Nesting(tree)
        for block in reblock(blocks, batch_size):
            arrays = [
                array.astype(dtype) for array, dtype in zip(block.fields, dtypes, strict=True)
            ]
            ids, weights = block.notes["id"].copy(), np.ones(len(block), np.float32)
            batch = Batch(
                nesting.nest(arrays), ids, weights, weights / np.float32(source.bounds[-1])
            )
            yield batch if device is None else batch.to(device)


def _steps(layout: StepLayout, blocks: Iterator[Block]) -> Iterator[Block]:
    """Each step whose observation the file holds, with that first and the next one last."""
    stack, frames = layout.frame_stack, layout.observation_arrays
    stacks = layout.observation_frames()
    recent: dict[int, tuple[int, collections.deque[Any]]] = {}  # by writer: last id, last frames
    for block in blocks:
        rows, windows = [], []
        notes = zip(
            *(block.notes[key].tolist() for key in ("id", "writer", "previous", "index", "last")),
            strict=True,
        )
        for row, (row_id, writer, previous, index, last) in enumerate(notes):
            before, history = recent.pop(writer, (None, None))
            if history is None or before != previous:
                history = collections.deque(maxlen=stack + 1)
            history.append([array[row].copy() for array in block.fields[:frames]])
            if index >= 0 and len(history) > stack:
                rows.append(row)
                windows.append(list(history))
            if not last:
                recent[writer] = row_id, history
        if rows:
            steps = block[rows]
            seen = [
                np.array([[frame[i] for frame in window] for window in windows])
                for i in range(frames)
            ]
            now = [stacked(a[:, :-1], stack, k) for a, k in zip(seen, stacks, strict=True)]
            then = [stacked(a[:, 1:], stack, k) for a, k in zip(seen, stacks, strict=True)]
            yield Block(now + steps.fields[frames:] + then, steps.notes)
