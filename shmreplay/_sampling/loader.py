"""`Loader`: batches sampled ahead, by a thread, while the learner trains."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from .._arguments import integer
from .._errors import ClosedError
from .._shm.handle import StaysInProcess
from .._shm.waiting import Deadline
from .._values.batch import arrays_of
from .._values.tensors import hand_over, resolve_device, settle, with_index
from .._values.types import Device

Item = TypeVar("Item", covariant=True)
_SLICE = 0.05  # of a wait for the rate limiter, after which the thread sees whether to stop


class Loader(StaysInProcess, Iterator[Item], Generic[Item]):
    """An endless iterator of batches, each with memory of its own. Made by `loader`.

    An error in sampling is raised in its turn, and ends it. So do `close`, the end of a `with`
    block, and garbage collection.
    """

    _pid = 0

    def __init__(
        self,
        sample: Callable[..., Item],
        batch_size: int | None,
        device: Device | None,
        prefetch: int,
        arguments: Mapping[str, Any],
    ) -> None:
        arguments = dict(arguments)
        if "out" in arguments:
            raise TypeError("a loader takes no out=, since it samples while a batch is in use")
        self._device = None if device is None else with_index(resolve_device(device))
        timeout = Deadline(arguments.pop("timeout", None)).timeout
        self._orders: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stop = threading.Event()
        for _ in range(integer("prefetch", prefetch, 1, 1024)):
            self._orders.put(None)

        def one(timeout: float, device: Any = self._device) -> Any:
            batch = sample(batch_size, device=device, timeout=timeout, **arguments)
            settle(device)
            return batch

        # The thread must not refer to `self`, or dropping the loader could never stop it.
        work = one, timeout, self._orders, self._results, self._stop
        self._thread = threading.Thread(
            target=_produce, args=work, name="shmreplay loader", daemon=True
        )
        self._thread.start()
        self._pid = os.getpid()

    def __next__(self) -> Item:
        if self._stop.is_set():
            raise StopIteration
        if self._pid != os.getpid():
            raise ClosedError("a loader belongs to the process that made it")
        result = self._results.get()
        if isinstance(result, BaseException):
            self.close()
            raise result
        self._orders.put(None)
        for batch in result if isinstance(result, tuple) else (result,):
            hand_over(arrays_of(batch), self._device)
        item: Item = result
        return item

    def close(self) -> None:
        """Stop sampling, and wait for the thread."""
        self.__del__()
        if self._pid == os.getpid():
            self._thread.join()

    def __del__(self) -> None:
        if self._pid == os.getpid():
            self._stop.set()
            self._orders.put(None)
            self._results.put(StopIteration())  # for a consumer that is waiting in another thread


def _produce(
    one: Callable[[float], Any],
    timeout: float,
    orders: "queue.SimpleQueue[None]",
    results: "queue.SimpleQueue[Any]",
    stop: threading.Event,
) -> None:
    try:
        while True:
            orders.get()
            deadline = Deadline(timeout)
            while not stop.is_set():
                try:
                    results.put(one(max(0, min(deadline.left(), _SLICE))))
                    break
                except TimeoutError as error:
                    if deadline.left() <= 0:
                        raise TimeoutError(f"waited {timeout:g} s for a batch") from error
            else:
                return
    except BaseException as error:
        results.put(error)
