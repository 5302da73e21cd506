"""`Converter`: decoding, resizing and encoding a block's images, in several threads.

A file is read by one thread, in order. Each image is then converted by itself, so the result does
not depend on the number of threads.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from .._errors import FormatError
from .._ring.layout import RingLayout
from .._storage.blocks import Block
from .._storage.formats import RowFile
from .._values.convert import cast
from .._values.images import has_colour, height_axis, resized_to
from .._values.nesting import Path
from .._values.schema import label
from .._values.types import Array

_TASK_BYTES = 1 << 20  # of pixels, which a core's cache still holds
_TASKS_AHEAD = 4  # for each thread


class _Conversion:
    """Of one field. Without a layout that is `wanted`, it ends in pixels as they were saved."""

    def __init__(self, source: RowFile, wanted: RingLayout | None, path: Path, saved: Any) -> None:
        self._what, self._label, self._is_checked = source.what, label(path), not source.foreign
        self._saved, self._from_jpeg = saved, source.layout.columns[path].images
        self._to_jpeg = wanted and wanted.columns[path].images
        self._shape, self._dtype = saved.shape, saved.dtype
        if wanted and height_axis(saved.shape) is not None:
            self._shape = wanted.columns[path].value_shape
            is_bytes = wanted.columns[path].dtype == np.uint8
            self._dtype = np.dtype(np.uint8) if is_bytes else saved.dtype
        self._blends = has_colour(path, saved) or bool(self._from_jpeg)

    def is_needed(self, rows: Any) -> bool:
        if self._saved.is_variable:
            return False
        if self._shape != self._saved.shape:
            return True
        if self._from_jpeg:
            return not (self._to_jpeg and self._is_checked)
        return bool(self._to_jpeg or rows.dtype.hasobject)

    def tasks(self, rows: Array) -> tuple[Array, list[Callable[[], None]]]:
        """An array for the result, and the calls that fill it."""
        if self._to_jpeg:
            result = np.empty((len(rows), *self._to_jpeg.leading), object)
        else:
            result = np.empty((len(rows), *self._shape), self._dtype)

        def fill(some: slice) -> None:
            result[some] = self._converted(rows[some])

        step = max(1, _TASK_BYTES // max(map(math.prod, (self._shape, self._saved.shape))))
        starts = range(0, len(rows), step)
        return result, [functools.partial(fill, slice(at, at + step)) for at in starts]

    def _converted(self, rows: Array) -> Array:
        is_resized = self._shape != self._saved.shape
        if self._from_jpeg and self._to_jpeg and not is_resized:
            return self._of_jpegs(rows, decoded=False)
        if self._from_jpeg:
            rows = self._of_jpegs(rows, decoded=True)
        elif rows.dtype.hasobject:
            images = [picture.pixels() for picture in rows]
            rows = images[0][None] if len(images) == 1 else np.stack(images)
        if rows.dtype != self._dtype:
            rows = cast(rows, self._dtype, self._label)
        if is_resized:
            axis = height_axis(self._saved.shape) or 0
            rows = resized_to(rows, self._shape, axis, blend=self._blends)
        return self._to_jpeg.encode(rows) if self._to_jpeg else rows

    def _of_jpegs(self, rows: Array, *, decoded: bool) -> Array:
        images = self._from_jpeg
        assert images
        if self._is_checked:
            return images.decode(rows)
        try:
            rows = images.checked(rows, self._label, by_header=decoded and all(rows.flat))
            return images.decode(rows) if decoded else rows
        except ValueError as error:
            raise FormatError(f"{self._what}: {error}") from None


class Converter:
    """Its threads start when it first has work for them, and end with its `with` block."""

    def __init__(self, source: RowFile, wanted: RingLayout | None, workers: int = 1) -> None:
        fields = source.layout.row_schema().fields
        self._conversions = [_Conversion(source, wanted, *each) for each in fields.items()]
        self._workers = workers
        self._pool: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        if self._workers > 1:
            self._pool = ThreadPoolExecutor(self._workers, "shmreplay-load")
        return self

    def __exit__(self, *exception: object) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown(cancel_futures=True)

    def convert(self, block: Block) -> Block:
        return _finished(*self._start(block))

    def in_order(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """It reads on while the threads work."""
        started: collections.deque[tuple[Block, list[_Task]]] = collections.deque()
        for block in blocks:
            started.append(self._start(block))
            while started and (
                not (self._pool and started[0][1])
                or sum(len(tasks) for _, tasks in started) - len(started[0][1])
                >= _TASKS_AHEAD * self._workers
            ):
                yield _finished(*started.popleft())
        while started:
            yield _finished(*started.popleft())

    def _start(self, block: Block) -> tuple[Block, list["_Task"]]:
        fields, tasks = list(block.fields), list[_Task]()
        for i, conversion in enumerate(self._conversions):
            if conversion.is_needed(fields[i]):
                fields[i], calls = conversion.tasks(fields[i])
                tasks += [(call, self._submit(call)) for call in calls]
        return Block(fields, block.notes), tasks

    def _submit(self, call: Callable[[], None]) -> Future[None] | None:
        pool = self._pool
        try:
            return pool.submit(call) if pool else None
        except RuntimeError:  # no thread can be started, so ours does the rest
            assert pool
            self._pool = None
            pool.shutdown()
            return None


_Task = tuple[Callable[[], None], Future[None] | None]


def _finished(block: Block, tasks: list[_Task]) -> Block:
    for call, future in tasks:
        future.result() if future else call()
    return block
