"""`Supervisor`: the owner's thread that decides when lives start, and when to give up."""

import contextlib
import logging
import queue
import signal
import threading
import traceback
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from .. import _core
from .._errors import CollectorError
from .._shm import supervision
from .._shm.attachment import open_attachments
from .crew import Began, Broken, Crew, Ended, Event
from .job import Job
from .local_crew import Rules
from .worker import Birth, Worker

HEALTHY_AFTER = 60.0  # seconds, after which a life's failure is the first in a row again

_log = logging.getLogger("shmreplay")
_LOOK_AGAIN = 0.05  # seconds; only one waiter is woken


class Latch:
    """Set once. `threading.Event` would not do: a Ctrl-C in its `wait` can leave it locked."""

    def __init__(self) -> None:
        self.is_set = False
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._wake.put(None)

    def wait_briefly(self, at_most: float = _LOOK_AGAIN) -> bool:
        """Returns whether it is set."""
        if not self.is_set:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=max(0, min(at_most, _LOOK_AGAIN)))
        return self.is_set

    def wait(self) -> None:
        while not self.wait_briefly():
            pass


@dataclass
class _Place:
    index: int
    is_done: bool = False  # or it stays down
    lives: int = 0
    failures: int = 0  # in a row


class Supervisor:
    def __init__(self, job: Job, crew: Crew, rules: Rules, seed: tuple[int, ...]) -> None:
        self._job, self.crew, self._rules = job, crew, rules
        self._entropy = np.random.SeedSequence(seed or None).entropy
        self._places = [_Place(index) for index in range(rules.count)]
        self._stop_requests: queue.SimpleQueue[float] = queue.SimpleQueue()
        self._stopping = self._one_has_returned = False
        self._failure: tuple[int, str] | None = None
        self.pids: dict[int, int] = {}  # by index
        self.restarted = 0
        self.supervising = contextlib.ExitStack()  # until it closes, waits count on these workers
        self.start_error: BaseException | None = None
        self.started, self.finished = Latch(), Latch()
        self.thread = threading.Thread(target=self._run, name="shmreplay collectors", daemon=True)

    def check(self) -> None:
        if self._failure:
            raise CollectorError(*self._failure)

    def has(self, name: str) -> bool:
        return name in self._job.names

    def replaces_writers(self) -> bool:
        """After a failure too, which the wait then raises in place of a lost writer."""
        return not self._one_has_returned

    def whereabouts(self, silent_for: float, pids: Collection[int] = ()) -> list[str]:
        return self.crew.whereabouts(silent_for, pids)

    def request_stop(self, grace: float) -> None:
        self._stop_requests.put(grace)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with contextlib.ExitStack() as last:
            last.callback(self.finished.set)
            last.callback(self.started.set)
            last.callback(self.pids.clear)
            try:
                for attachment in filter(lambda each: self.has(each.name), open_attachments()):
                    attachment.count_lock(_core.COLLECTORS_BYTE, 1)
                    last.callback(attachment.count_lock, _core.COLLECTORS_BYTE, -1)
                    attachment.count_lock(_core.SUPERVISED_BYTE, 1)
                    self.supervising.callback(attachment.count_lock, _core.SUPERVISED_BYTE, -1)
                self.crew.open(last)
                for place in self._places:
                    self._ask_for_life(place)
            except Exception as error:
                self.start_error = error
                return
            try:
                self._watch()
            except Exception:  # the owner must learn of it, and no life may go on unwatched
                self._give_up(0, f"lost its supervisor:\n{traceback.format_exc()}")

    def _ask_for_life(self, place: _Place) -> None:
        sequence = np.random.SeedSequence(self._entropy, spawn_key=(place.index, place.lives))
        seed = int(sequence.generate_state(1)[0] >> 2)  # so that seed + lane fits an int32
        self.crew.start(Birth(Worker(place.index, len(self._places), seed), place.lives))
        place.lives += 1

    def _watch(self) -> None:
        crew = self.crew
        while not crew.has_ended():
            with contextlib.suppress(queue.Empty):
                crew.stop(self._stop_requests.get(timeout=crew.pause))
                self._stopping = True
            for event in crew.look():
                self._note(event)
            if self.start_error or crew.has_started():
                self.started.set()
            if not self._stopping and all(place.is_done for place in self._places):
                self._stopping = True
                crew.finish()

    def _note(self, event: Event) -> None:
        place, is_starting = self._places[event.worker], not self.started.is_set
        match event:
            case Began():
                self.restarted += place.lives > 1
                self.pids[place.index] = event.pid
            case Broken() if is_starting:
                event.error.add_note(f"So collector {place.index} {event.consequence}")
                self.start_error = self.start_error or event.error
            case Broken():
                cause = "".join(traceback.format_exception_only(event.error)).rstrip()
                self._give_up(place.index, f"{event.consequence}: {cause}")
            case Ended():
                if event.was_refused and is_starting:
                    self.start_error = TypeError(event.traceback)
                self._after(place, event)

    def _after(self, place: _Place, end: Ended) -> None:
        failure, lives = None if self.start_error else end.failure, place.lives
        if end.age >= HEALTHY_AFTER:
            place.failures = 0
        if failure is None:
            self._one_has_returned = True
        elif not self._stopping:
            self._replace(place, failure)
        elif end.traceback:
            _log.warning("collector %d was being stopped, and %s", place.index, failure)
        if place.lives == lives:
            place.is_done = True
            self.pids.pop(place.index, None)

    def _replace(self, place: _Place, failure: str) -> None:
        index, restarts = place.index, self._rules.restarts
        place.failures += 1
        if place.failures > restarts:
            repeatedly = f"failed {place.failures} times in a row. At last it "
            self._give_up(index, repeatedly + failure if restarts else failure)
            return
        tally = f"{place.failures} of {restarts}"
        _log.warning("restarting collector %d (%s), which %s", index, tally, failure)
        try:
            self._ask_for_life(place)
        except Exception:
            self._give_up(index, f"{failure}\nIt could not be restarted:\n{traceback.format_exc()}")

    def _give_up(self, index: int, failure: str) -> None:
        _log.error("collector %d %s", index, failure)
        self._failure = self._failure or (index, failure)
        supervision.failed.add(self)
