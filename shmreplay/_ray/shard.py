"""One node's shard: what is asked of it, be it by a local call or through its actor."""

import contextlib
import os
import pickle
from typing import Any

import numpy as np
import ray

from .._errors import ClosedError, EmptyError
from .._values.batch import Batch


def draw(buffer: Any, method: str, n: int, arguments: dict[str, Any]) -> Batch | None:
    """None if nothing can be drawn."""
    try:
        batch: Batch = getattr(buffer, method)(n, **arguments)
    except EmptyError:
        return None
    return batch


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
        """From `draw`'s arguments to our mass and the batch, if any.

        Both are pickled by hand, since Ray sends plain bytes much faster than anything else.
        """
        batch = draw(self._buffer, *pickle.loads(request))
        mass = 0.0 if batch is None else self._buffer._access.mass()
        return pickle.dumps((mass, batch), pickle.HIGHEST_PROTOCOL)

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

    def shutdown(self) -> None:
        self._buffer.shutdown()

    def is_shut_down(self) -> bool:
        return bool(self._buffer._access.is_shut_down())

    def end(self) -> None:
        if self._error is None:
            self._buffer.unlink()  # now, since Ray ends the collectors without letting them close
            self._buffer.close()
