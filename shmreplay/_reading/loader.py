"""`Loader`: batches sampled ahead, by threads, while the learner trains."""

import atexit
import collections
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from .._arguments import integer
from .._errors import ClosedError, NoWriterError, StillEmptyError
from .._ring.ring import Ring
from .._shm import company, supervision
from .._shm.handle import StaysInProcess
from .._shm.interrupts import uninterrupted
from .._shm.waiting import Deadline, this_thread
from .._values.batch import Batch, arrays_of, halves
from .._values.tensors import hand_over, resolve_device, settle, use_own_cuda_stream, with_index
from .._values.types import Device
from .patience import Drought
from .recheck import Recheck
from .source import Source

Item = TypeVar("Item", covariant=True)
MAX_WORKERS = 64
SLICE = 0.05  # of a wait, after which the thread sees whether to stop


class Producer:
    """The thread's side. It must not refer to the loader, or dropping that could never stop it."""

    def __init__(
        self, sample: Callable[..., Any], device: Any, prefetch: int, timeout: float | None
    ) -> None:
        self._sample, self._device = sample, device
        self._prefetch, self._timeout = prefetch, timeout
        self.results: collections.deque[Any] = collections.deque()  # each stays until it is taken
        self.taken, self._made, self._wanted = 0, 0, prefetch
        # An item in either queue says: look again. `nudges` wakes the thread, `_news` a consumer.
        self.nudges: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.stopped, self.pid = False, os.getpid()
        self.thread = threading.Thread(target=self._run, name="shmreplay loader", daemon=True)

    def make(self, timeout: float) -> Any:
        """The next result, or None to be asked again."""
        return self._sample(self._device, timeout)

    def is_late(self) -> bool:
        """Whether the time that the thread waits now counts towards the timeout."""
        return True

    def rest(self) -> None:
        self.nudges.get()

    def discard(self) -> None:
        """Called once it is certain that the results will not be taken."""

    def is_awaited(self) -> bool:
        return self.thread in tuple(company.awaiting.values())

    def _run(self) -> None:
        try:
            this_thread.works_ahead = True
            use_own_cuda_stream(self._device)
            while not self.stopped:
                if self._made >= self._wanted or not self.nudges.empty():
                    self.rest()
                else:
                    self._produce()
        except BaseException as error:
            self._give(error)
        self._give(StopIteration())  # for a consumer that is waiting
        if self.stopped:
            self.discard()

    def _give(self, result: Any) -> None:
        self.results.append(result)
        self._made += 1
        self.wake_a_consumer()

    def wake_a_consumer(self) -> None:
        if self._news.empty():
            self._news.put(None)

    def _produce(self) -> None:
        deadline, drought = Deadline(self._timeout), Drought()
        while not self.stopped:
            is_late = self.is_late()
            try:
                batch = self.make(max(0, min(deadline.left(), SLICE)) if is_late else SLICE)
            except TimeoutError as error:
                if isinstance(error, NoWriterError) and not self.results and self.is_awaited():
                    raise
                if isinstance(error, StillEmptyError) and self._timeout is None:
                    if self.is_awaited():
                        drought.raise_if_stalled(error)
                elif not is_late:
                    deadline = Deadline(self._timeout)
                elif deadline.left() <= 0:
                    expired = deadline.expired("a batch")
                    if isinstance(error, StillEmptyError):
                        expired = StillEmptyError.of(error.reason, expired)
                    raise expired from error
            else:
                if batch is not None:
                    settle(self._device)
                    self._give(batch)
                return

    def await_result(self, rings: list[Ring]) -> None:
        try:
            company.awaiting[threading.get_native_id()] = self.thread
            while not self.results:
                start = time.monotonic_ns()
                with contextlib.suppress(queue.Empty):
                    self._news.get(timeout=SLICE)
                for ring in rings:
                    ring.core.count_wait(True, time.monotonic_ns() - start)
            self.wake_a_consumer()  # there may be another
        finally:
            company.awaiting.pop(threading.get_native_id(), None)

    def ask_for_one_more(self) -> None:
        """In place of the result that is about to be taken. Calling it twice asks for no more."""
        self._wanted = self.taken + 1 + self._prefetch
        self.nudges.put(None)

    def stop(self, *, join: bool) -> None:
        if self.pid == os.getpid():
            self.stopped = True
            self.nudges.put(None)
            self.discard()
            if join:
                self.thread.join()


_producers: weakref.WeakSet[Producer] = weakref.WeakSet()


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
        device: Device | None,
        prefetch: int,
        workers: int,
        timeout: float | None,
        source: Source[Any] | None = None,
    ) -> None:
        """`sample` makes a batch on a device, within so many seconds, from the `source`'s rows."""
        self._device = None if device is None else with_index(resolve_device(device))
        Deadline(timeout)  # checks it
        prefetch = integer("prefetch", prefetch, 1, 1024)
        workers = integer("workers", workers, 1, MAX_WORKERS)
        self._workers, self._turn = workers, 0  # `_turn` counts the batches handed over
        self._pid = os.getpid()
        self._recheck = source and Recheck(source, prefetch + 2 * workers)
        self._rings = source.rings() if source else []
        self._producers: list[Producer] = []
        self._start(sample, prefetch, timeout)

    def _start(self, sample: Callable[..., Any], prefetch: int, timeout: float | None) -> None:
        for i in range(self._workers):
            share = max(1, len(range(i, prefetch, self._workers)))
            producer = self._producer(sample, i, self._device, share, timeout)
            producer.thread.start()
            self._producers.append(producer)
            _producers.add(producer)
        atexit.unregister(_stop_all)
        atexit.register(
            _stop_all
        )  # again, so that it runs before the hooks of whatever it samples from

    def _producer(self, sample: Callable[..., Any], worker: int, *options: Any) -> Producer:
        return Producer(sample, *options)

    def _batches_in(self, result: Any) -> tuple[Batch, ...]:
        return halves(result)

    def _instead(self, turn: int) -> Item | None:
        """Of a batch that has rows which were removed since; None to go on to the next."""
        return None

    def _require_usable(self) -> None:
        if self._pid != os.getpid():
            raise ClosedError("a loader belongs to the process that made it")
        if supervision.failed:
            supervision.check_collectors()

    def __next__(self) -> Item:
        while True:
            turn = self._turn
            producer = self._producers[turn % self._workers]
            if producer.stopped:
                raise StopIteration
            self._require_usable()
            if not producer.results:
                producer.await_result(self._rings)
                continue
            result: Item | None = producer.results[0]
            if isinstance(result, BaseException):
                self.close()
                producer.wake_a_consumer()
                raise result
            if self._recheck and self._recheck.is_spoiled(result, turn):
                result = self._instead(turn)
            if self._device is not None and result is not None:
                for batch in self._batches_in(result):
                    hand_over(arrays_of(batch), self._device)
            producer.ask_for_one_more()
            # No call from here on: neither Ctrl-C nor another thread can then come in between.
            if turn == self._turn:
                self._turn, producer.taken = turn + 1, producer.taken + 1
                del producer.results[0]
                if result is not None:
                    return result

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
