"""`read_log`: a log's rows again, in order."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arguments import FilePath, integer
from .._datasets.choice import Choice
from .._ring.steps import StepLayout
from .._storage.blocks import Block, reblock
from .._storage.sources import RowsById
from .._values.batch import Batch
from .._values.nesting import Nesting
from .._values.ragged import Ragged, is_text, join, take_rows
from .._values.types import Device, FileKeys
from .converting import Converter
from .opening import open_source


def read_log(
    path: FilePath, batch_size: int, *, keys: FileKeys | None = None, device: Device | None = None
) -> Iterator[Batch]:
    """Yield a log's rows in the order of their ids; the last batch may be smaller.

    A `TrajectoryBuffer`'s log yields its steps: obs, action, reward, terminated, truncated, the
    extras, and next_obs. It reads any other file that `load` takes too, with its `keys`.
    """
    batch_size = integer("batch_size", batch_size, 1)
    with open_source(path, choice=Choice.of(keys, workers=1)) as source:
        tree = source.layout.schema.tree()
        blocks = Converter(source, None).in_order(RowsById(source).runs())
        dtypes = [field.dtype for field in source.layout.schema.fields.values()]
        if isinstance(source.layout, StepLayout):
            frames = source.layout.observation_arrays
            tree, dtypes = {**tree, "next_obs": tree["obs"]}, dtypes + dtypes[:frames]
            blocks = _steps(source.layout, blocks)
        nesting = Nesting(tree)
        for block in reblock(blocks, batch_size):
            arrays = list(map(_copied_as, block.fields, dtypes))
            ids, weights = block.notes["id"].copy(), np.ones(len(block), np.float32)
            batch = Batch(
                nesting.nest(arrays), ids, weights, weights / np.float32(source.bounds[-1])
            )
            yield batch if device is None else batch.to(device)


def _copied_as(entry: Any, dtype: np.dtype[Any]) -> Any:
    if type(entry) is Ragged:
        return Ragged(entry.values.astype(dtype), lengths=entry.lengths.copy())
    return entry.copy() if is_text(entry) else entry.astype(dtype)


def _steps(layout: StepLayout, blocks: Iterator[Block]) -> Iterator[Block]:
    """Each step whose observation the file holds, with that first and the next one last."""
    stack, frames = layout.frame_stack, layout.observation_arrays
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
            history.append([_kept(array, row) for array in block.fields[:frames]])
            if index >= 0 and len(history) > stack:
                rows.append(row)
                windows.append(list(history))
            if not last:
                recent[writer] = row_id, history
        if rows:
            steps = block[rows]
            seen = [join(*[frame[i] for w in windows for frame in w]) for i in range(frames)]
            places = np.arange(len(rows) * (stack + 1)).reshape(-1, stack + 1)
            now, then = (
                [
                    layout.observation_in(*each, p)
                    for each in zip(layout.columns, seen, strict=False)
                ]
                for p in (places[:, :-1], places[:, 1:])
            )
            yield Block(now + steps.fields[frames:] + then, steps.notes)


def _kept(entry: Any, row: int) -> Any:
    """A copy, so that it does not keep its whole block in memory."""
    if type(entry) is not Ragged:
        return entry[row : row + 1].copy()
    return take_rows(entry, np.array([row]))
