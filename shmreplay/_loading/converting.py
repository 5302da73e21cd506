"""`Converter`: decoding, resizing and encoding a block's images, in several threads.

A file is read by one thread, in order, and each field of each block is then a task. Each image is
converted by itself, so the result does not depend on the number of threads.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import numpy as np

from .._errors import FormatError
from .._ring.layout import RingLayout
from .._storage.blocks import Block
from .._storage.formats import RowFile
from .._values.convert import cast
from .._values.images import has_colour, height_axis, resized_to
from .._values.nesting import Path
from .._values.schema import label
from .._values.tensors import require_torch
from .._values.types import Array

_BYTES_AT_ONCE = 1 << 20  # of pixels, which a core's cache still holds
_TASKS_AHEAD = 2  # for each thread
_BYTES_AHEAD = 256 << 20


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
        if self._blends and self._shape != saved.shape:
            require_torch("resize=")  # now, before anything is made, and not in many threads

    def is_needed(self, rows: Any) -> bool:
        if self._saved.is_variable:
            return False
        if self._shape != self._saved.shape:
            return True
        if self._from_jpeg:
            return not (self._to_jpeg and self._is_checked)
        return bool(self._to_jpeg or rows.dtype.hasobject)

    def allocate(self, rows: int) -> Array:
        if self._to_jpeg:
            return np.empty((rows, *self._to_jpeg.leading), object)
        return np.empty((rows, *self._shape), self._dtype)

    def fill(self, result: Array, rows: Array) -> None:
        step = max(1, _BYTES_AT_ONCE // max(1, *map(math.prod, (self._shape, self._saved.shape))))
        for start in range(0, len(rows), step):
            result[start : start + step] = self._converted(rows[start : start + step])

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
            problem = str(error).removeprefix(f"{self._label}: ").removeprefix("a stored ")
            raise FormatError(f"{self._what}: {self._label}: {problem}") from None


class _Started(NamedTuple):
    block: Block
    tasks: list[Callable[[], None]]
    nbytes: int  # of the arrays that they fill

    def finished(self) -> Block:
        for task in self.tasks:
            task()
        return self.block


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
        return self._start(block).finished()

    def in_order(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """It reads on while the threads work."""
        started = collections.deque[_Started]()
        for block in blocks:
            started.append(self._start(block))
            while started and self._is_far_enough(started):
                yield started.popleft().finished()
        while started:
            yield started.popleft().finished()

    def _is_far_enough(self, started: collections.deque[_Started]) -> bool:
        if not (self._pool and started[0].tasks):
            return True
        tasks = sum(len(each.tasks) for each in started) - len(started[0].tasks)
        nbytes = sum(each.nbytes for each in started)
        return tasks >= _TASKS_AHEAD * self._workers or nbytes > _BYTES_AHEAD

    def _start(self, block: Block) -> _Started:
        fields, tasks, nbytes = list(block.fields), list[Callable[[], None]](), 0
        for i, (conversion, rows) in enumerate(zip(self._conversions, block.fields, strict=True)):
            if conversion.is_needed(rows):
                fields[i] = result = conversion.allocate(len(rows))
                tasks.append(self._submit(functools.partial(conversion.fill, result, rows)))
                nbytes += result.nbytes
        return _Started(Block(fields, block.notes), tasks, nbytes)

    def _submit(self, call: Callable[[], None]) -> Callable[[], None]:
        """Returns a call after which it has been done."""
        if pool := self._pool:
            try:
                return pool.submit(call).result
            except RuntimeError:  # no thread can be started, so ours does the rest
                self._pool = None
                pool.shutdown()
        return call
