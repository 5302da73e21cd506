"""`Loader`: batches sampled ahead, by threads, while the learner trains."""

import atexit
import functools
import itertools
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from .._arguments import integer
from .._errors import ClosedError, NoWriterError, StillEmptyError
from .._shm import supervision
from .._shm.handle import StaysInProcess
from .._shm.interrupts import uninterrupted
from .._shm.waiting import Deadline
from .._values.batch import arrays_of
from .._values.tensors import hand_over, resolve_device, settle, with_index, work_apart
from .._values.types import Device
from .patience import Drought

Item = TypeVar("Item", covariant=True)
MAX_WORKERS = 64
_SLICE = 0.05  # of a wait, after which the thread sees whether to stop


class _Producer:
    """The thread's side. It must not refer to the loader, or dropping that could never stop it."""

    def __init__(
        self, sample: Callable[..., Any], device: Any, prefetch: int, timeout: float | None
    ) -> None:
        self._sample, self._device = sample, device
        self._prefetch, self._timeout = prefetch, timeout
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.nudges: queue.SimpleQueue[None] = queue.SimpleQueue()  # each says: look again
        self.stopped, self.pid = False, os.getpid()
        self.thread = threading.Thread(target=self._run, name="shmreplay loader", daemon=True)

    def _run(self) -> None:
        try:
            work_apart(self._device)
            while not self.stopped:
                if self.results.qsize() >= self._prefetch or not self.nudges.empty():
                    self.nudges.get()
                else:
                    self._produce()
        except BaseException as error:
            self.results.put(error)
        self.results.put(StopIteration())  # for a consumer that is waiting

    def _produce(self) -> None:
        deadline, drought = Deadline(self._timeout), Drought()
        while not self.stopped:
            try:
                batch = self._sample(
                    device=self._device, timeout=max(0, min(deadline.left(), _SLICE))
                )
            except TimeoutError as error:
                if isinstance(error, NoWriterError) and self.results.empty():
                    raise
                is_awaited = self.thread in tuple(supervision.awaiting.values())
                if isinstance(error, StillEmptyError) and self._timeout is None and is_awaited:
                    drought.require_hope(error)
                if deadline.left() <= 0:
                    expired = deadline.expired("a batch")
                    if isinstance(error, StillEmptyError):
                        expired = StillEmptyError.of(error.reason, expired)
                    raise expired from error
            else:
                settle(self._device)
                self.results.put(batch)
                return

    def next_result(self) -> Any:
        if not self.results.empty():
            return self.results.get()
        self.nudges.put(None)  # Ctrl-C may have come before the last call's nudge
        try:
            supervision.awaiting[threading.get_ident()] = self.thread
            return self.results.get()
        finally:
            supervision.awaiting.pop(threading.get_ident(), None)

    def stop(self, *, join: bool) -> None:
        if self.pid == os.getpid():
            self.stopped = True
            self.nudges.put(None)
            if join:
                self.thread.join()


_producers: weakref.WeakSet[_Producer] = weakref.WeakSet()


@uninterrupted
def _stop_all() -> None:
    """At exit. A thread that Python froze inside torch would abort the process."""
    for producer in list(_producers):
        producer.stop(join=True)


class Loader(StaysInProcess, Iterator[Item], Generic[Item]):
    """An endless iterator of batches, each with memory of its own. Made by `loader`.

    An error in sampling is raised in its turn, and ends it. So do `close`, the end of a `with`
    block, and garbage collection.
    """

    @uninterrupted
    def __init__(
        self,
        sample: Callable[..., Item],
        batch_size: int | None,
        device: Device | None,
        prefetch: int,
        workers: int,
        arguments: Mapping[str, Any],
    ) -> None:
        arguments = dict(arguments)
        if "out" in arguments:
            raise TypeError("a loader takes no out=, since it samples while a batch is in use")
        self._device = None if device is None else with_index(resolve_device(device))
        Deadline(timeout := arguments.pop("timeout", None))  # checks it
        sample = functools.partial(sample, batch_size, **arguments)
        prefetch = integer("prefetch", prefetch, 1, 1024)
        workers = integer("workers", workers, 1, MAX_WORKERS)
        self._producers: list[_Producer] = []
        for i in range(workers):
            share = max(1, len(range(i, prefetch, workers)))
            producer = _Producer(self._for_worker(sample, i, workers), self._device, share, timeout)
            producer.thread.start()
            self._producers.append(producer)
            _producers.add(producer)
        self._turns = itertools.cycle(self._producers)
        atexit.unregister(_stop_all)
        atexit.register(_stop_all)  # anew, to run before the hooks of whatever it samples from

    @staticmethod
    def _for_worker(sample: Callable[..., Any], worker: int, workers: int) -> Callable[..., Any]:
        return sample

    def __next__(self) -> Item:
        producer = next(self._turns)
        if producer.stopped:
            raise StopIteration
        if producer.pid != os.getpid():
            raise ClosedError("a loader belongs to the process that made it")
        if supervision.failed:
            supervision.check_collectors()
        result = producer.next_result()
        if isinstance(result, BaseException):
            self.close()
            producer.results.put(StopIteration())  # for any other consumer
            raise result
        producer.nudges.put(None)
        for batch in result if isinstance(result, tuple) else (result,):
            hand_over(arrays_of(batch), self._device)
        item: Item = result
        return item

    @uninterrupted
    def close(self) -> None:
        """Stop sampling, and wait for the threads."""
        for join in (False, True):
            for producer in self._producers:
                producer.stop(join=join)

    @uninterrupted
    def __del__(self) -> None:
        for producer in getattr(self, "_producers", ()):  # none, if the arguments were refused
            producer.stop(join=False)
