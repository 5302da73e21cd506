"""One node's shard: what is asked of it, be it by a local call or through its actor."""

import contextlib
import os
import pickle
from typing import Any, NamedTuple

import numpy as np
import ray

from .._errors import ClosedError, EmptyError
from .._loading.opening import open_source
from .._reading.at_random import Draws
from .._reading.planned import Planned
from .._reading.source import RingSource
from .._reading.windows.window import Window
from .._shm.names import Name
from .._shm.segment import EVERY_KIND, look_at
from .._shm.waiting import FOREVER
from .._values.batch import first_of_pair
from . import folder

START_PATIENCE = 600.0
_TRIALS, _TURNS = 512, 32
_FEWEST = 32  # if fewer of all trials have the window, the shard goes through every row


class Drawn(NamedTuple):
    result: Any  # a batch or a pair; or the `EmptyError`, if nothing can be drawn
    mass: float = 0.0
    drawable: float = 0.0  # the share of that mass that has such a window, as trials estimate it


def draw(buffer: Any, window: Window, n: int, partial: bool) -> Drawn:
    source: RingSource = buffer._source
    planned, draws = source.windows.planned(window), Draws(n, partial=partial)
    try:
        result = source.draw(planned, draws, None, None, FOREVER)
    except EmptyError as error:
        return Drawn(error.with_traceback(None))
    if not first_of_pair(result).size:
        return Drawn(result)
    return Drawn(result, source.mass(planned), _drawable(source, planned, n))


def _drawable(source: RingSource, planned: Planned, n: int) -> float:
    """Close enough that its error is small beside the chance in a draw of `n` rows."""
    at_once, found = max(_TRIALS, 2 * n), 0
    for turns in range(1, _TURNS + 1):
        found += source.drawable_among(planned, at_once)
        if found >= max(_FEWEST, 4 * n if turns < _TURNS else 0):
            return found / (turns * at_once)
    return source.drawable_share(planned)


def _opened(
    kind: Any, arguments: tuple[Any, ...], options: dict[str, Any], files: list[str], empty: bool
) -> Any:
    """A new shard, or one of all these files; if `empty`, with their options but no rows."""
    restarted = ray.get_runtime_context().was_current_actor_reconstructed
    # A shard that was made of several files, or of none, is not as any one file describes it.
    if restarted or (options.get("exist_ok") and files and (empty or files[1:])):
        with contextlib.suppress(FileNotFoundError):
            return kind._take_over(options["name"], None)
    if not files:
        return kind.create(*arguments, **options)
    if options["capacity"] is None and files[1:]:
        options = {**options, "capacity": sum(map(_capacity_in, files))}
    buffer = kind.load(files[0], **options)
    for file in files[1:]:
        buffer.restore(file)
    if empty:
        buffer.clear()
    return buffer


def _capacity_in(file: str) -> int:
    with open_source(file) as source:
        return source.layout.capacity


class Shard:
    """The actor that keeps a shard alive. When Ray restarts it, it rejoins the same memory."""

    def __init__(
        self,
        kind: Any,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        files: list[str],
        empty: bool,
    ) -> None:
        self._error = None
        try:
            self._buffer = _opened(kind, arguments, options, files, empty)
        except Exception as error:  # raised here, it would make Ray restart us for ever
            self._error = error

    def started(self) -> Exception | None:
        return self._error

    def sample(self, request: bytes) -> bytes:
        """From `draw`'s arguments to its result.

        Both are pickled by hand, since Ray sends plain bytes much faster than anything else.
        """
        return pickle.dumps(draw(self._buffer, *pickle.loads(request)), pickle.HIGHEST_PROTOCOL)

    def update(self, ids: bytes, priorities: bytes) -> None:
        with contextlib.suppress(ClosedError):  # nobody is waiting to be told
            self._buffer.update_priorities(np.frombuffer(ids, np.int64), np.frombuffer(priorities))

    def size(self) -> int:
        return len(self._buffer)

    def is_full(self) -> bool:
        return bool(self._buffer._access.is_full())

    def stats(self) -> Any:
        return self._buffer.stats()

    def save(self, file: str, compression: str | None) -> bool:
        os.makedirs(os.path.dirname(file), exist_ok=True)
        self._buffer.save(file, compression=compression)
        return True

    def commit(self, save: folder.Save, lost: list[int]) -> bool:
        save.commit(lost)
        return True

    def discard(self, save: folder.Save, number: int) -> None:
        save.discard(number)

    def shutdown(self) -> None:
        self._buffer.shutdown()

    def is_shut_down(self) -> bool:
        return bool(self._buffer._access.is_shut_down())

    def end(self, keep_rows: bool) -> None:
        if self._error is not None:
            return
        if keep_rows and len(self._buffer):
            self._buffer._access.ring.core.orphan()
            self._buffer.close()
            return
        self._buffer.close()
        place = Name.of(self._buffer.name)
        with contextlib.suppress(FileNotFoundError), look_at(place, EVERY_KIND) as left:
            if left and not left.core.has_keeper():  # or else another `ShardedBuffer` has it too
                self._buffer.unlink()  # since Ray ends the collectors without letting them close


class Holder:
    """A second actor, for a shard that has no name of the user's.

    Any `create` frees such a shard if nobody has it open, as while Ray restarts its own actor.
    """

    def __init__(self, kind: Any, name: str) -> None:
        with contextlib.suppress(Exception):  # the shard's actor says what is wrong
            self._buffer = kind.attach(name, timeout=START_PATIENCE)

    def started(self) -> None:
        pass
