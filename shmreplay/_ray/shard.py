"""One node's shard: what is asked of it, be it by a local call or through its actor."""

import contextlib
import os
import pickle
from typing import Any

import numpy as np
import ray

from .._errors import ClosedError, EmptyError
from .._nesting import Nesting
from .._storage.sources import open_source
from .._values import Array


def mass_of(buffer: Any) -> float:
    return float(len(buffer) if buffer._layout.alpha is None else buffer._ring.total_mass())


def pack(arrays: list[Array]) -> list[tuple[str, tuple[int, ...], bytes]]:
    return [(array.dtype.char, array.shape, array.tobytes()) for array in arrays]


def unpack(packed: list[tuple[str, tuple[int, ...], bytes]]) -> list[Array]:
    return [np.ndarray(shape, dtype, data) for dtype, shape, data in packed]


def draw(buffer: Any, method: str, n: int, arguments: dict[str, Any]) -> Any:
    """A batch, or None if nothing can be drawn."""
    try:
        return getattr(buffer, method)(n, **arguments)
    except EmptyError:
        return None


class Shard:
    """The actor that keeps a shard alive. When Ray restarts it, it rejoins the same memory."""

    def __init__(
        self,
        kind: Any,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        file: str | None,
        empty: bool,
    ) -> None:
        self._error = None
        try:
            if file is None:
                self._buffer = kind.create(*arguments, **options, exist_ok=True)
            else:
                self._buffer = kind.load(file, **options, exist_ok=True)
                # A node that has no file of its own takes only the options from another's.
                if empty and not ray.get_runtime_context().was_current_actor_reconstructed:
                    self._buffer.clear()
        except Exception as error:  # raised here, it would make Ray restart us for ever
            self._error = error

    def started(self) -> Exception | None:
        return self._error

    def sample(self, request: bytes) -> bytes:
        """From `draw`'s arguments to our mass, and any rows: their nesting and packed arrays.

        Both are pickled by hand, since Ray sends plain bytes much faster than anything else.
        """
        batch = draw(self._buffer, *pickle.loads(request))
        if batch is None:
            return pickle.dumps((0.0, None))
        rows = Nesting(dict(batch)).structure, pack(batch._arrays)
        return pickle.dumps((mass_of(self._buffer), rows))

    def update(self, ids: bytes, priorities: bytes) -> None:
        with contextlib.suppress(ClosedError):  # nobody is waiting to be told
            self._buffer.update_priorities(np.frombuffer(ids, np.int64), np.frombuffer(priorities))

    def size(self) -> int:
        return len(self._buffer)

    def stats(self) -> Any:
        return self._buffer.stats()

    def save(self, file: str, compression: str | None) -> bool:
        os.makedirs(os.path.dirname(file), exist_ok=True)
        self._buffer.save(file, compression=compression)
        return True

    def shutdown(self) -> None:
        self._buffer.shutdown()

    def is_shut_down(self) -> bool:
        return bool(self._buffer._ring.is_shut_down())

    def end(self) -> None:
        if self._error is None:
            self._buffer.unlink()  # now, since Ray ends the collectors without letting them close
            self._buffer.close()


def holds_episodes(file: str) -> bool:
    with open_source(file, episodes=None) as source:
        return source.layout.episodes
