"""`Latch`: a flag that the supervisor's thread sets once, and that the owner waits for.

`threading.Event` would not do: a Ctrl-C in its `wait` can leave its lock taken for good.
"""

import contextlib
import queue

_LOOK_AGAIN = 0.05  # seconds; only one waiter is woken


class Latch:
    def __init__(self) -> None:
        self._is_set = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self._is_set = True
        self._wake.put(None)

    def wait_briefly(self, at_most: float = _LOOK_AGAIN) -> bool:
        """Returns whether it is set."""
        if not self._is_set:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=max(0, min(at_most, _LOOK_AGAIN)))
        return self._is_set

    def wait(self) -> None:
        while not self.wait_briefly():
            pass
