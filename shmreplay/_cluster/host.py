"""The two actors of a node that has workers: `Host` and `Forwarder`."""

import contextlib
import dataclasses
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any, NamedTuple

import ray

from .._collectors.crew import Event
from .._collectors.local_crew import LocalCrew, Rules, allow_descriptors
from .._collectors.reports import Reports
from .._collectors.script import Script
from .._collectors.setup import Setup, environment_with
from .._collectors.variables import is_library
from .._collectors.worker import Birth
from .._forwarding.messages import Outbox
from .._forwarding.shared import Shared, has_news, outbox_of
from .._shm.handle import Handle
from .._shm.names import sweep
from .actors import fingerprint

MOST_A_NODE = 1000  # workers: each takes a seat, as do the actors
_SOON = 0.01  # seconds


class Charter(NamedTuple):
    """What a host starts with, as a pickle that only the same code should read."""

    setup: Setup
    rules: Rules
    shared: list[Shared]
    is_first: bool  # on its node, so that it makes the stand-ins
    directory: str
    argv: list[str]
    path: list[str]


class HostRequest(NamedTuple):
    """One that is sent again has the same number, and gets the same reply."""

    number: int
    births: list[Birth]
    grace: float | None  # if the workers are to stop
    patience: float


class HostReply(NamedTuple):
    events: list[Event]
    reports: Reports
    has_started: bool
    has_ended: bool


class StandInsLostError(Exception):
    """Both of a node's actors died, and so did the memory that they kept."""


class Host:
    def __init__(self, expected: str, charter: bytes) -> None:
        self._error: Exception | None = None
        self._last: tuple[int, HostReply] | None = None
        self._requests: queue.SimpleQueue[HostRequest] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._has_started = self._has_ended = False
        try:
            if fingerprint() != expected:
                raise RuntimeError(
                    f"its shmreplay ({fingerprint()}, in {os.path.dirname(__file__)}) is not the "
                    f"learner's ({expected}); install the same version on every node"
                )
            self._open(pickle.loads(charter))
        except Exception as error:  # raised here, it would reach the owner only as text
            self._error = error

    def _open(self, charter: Charter) -> None:
        sweep()
        try:
            self._stand_ins = [s.create() if charter.is_first else s.find() for s in charter.shared]
        except FileNotFoundError as error:
            raise (error if charter.is_first else StandInsLostError) from None
        pairs = zip(charter.shared, self._stand_ins, strict=True)
        setup = dataclasses.replace(
            charter.setup,
            script=_settle_in(charter),
            owner=os.getpid(),
            environment=environment_with(charter.setup.threads),
            stand_ins={shared.identity: pickle.dumps(handle) for shared, handle in pairs},
        )
        allow_descriptors(min(charter.rules.count, MOST_A_NODE))
        self._crew = LocalCrew(setup, charter.rules)
        threading.Thread(target=self._run, name="shmreplay collectors", daemon=True).start()

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with contextlib.ExitStack() as last:
                self._crew.open(last)
                self._watch()
        except Exception as error:
            self._error = error
        self._has_ended = True

    def _watch(self) -> None:
        crew, births, is_stopping, has_begun = self._crew, list[Birth](), False, False
        while not (is_stopping and crew.has_ended()):
            with contextlib.suppress(queue.Empty):
                request = self._requests.get(timeout=_SOON if births else crew.pause)
                births += request.births
                if request.grace is not None:
                    crew.stop(request.grace)
                    is_stopping = True
            while births and not is_stopping and all(map(has_news, self._stand_ins)):
                crew.start(births.pop(0))
                has_begun = True
            for event in crew.look():
                self._events.put(event)
            self._has_started = has_begun and crew.has_started()

    def exchange(self, request: HostRequest) -> HostReply | Exception:
        if self._error:
            return self._error
        if self._last and self._last[0] == request.number:
            return self._last[1]
        if request.births or request.grace is not None:
            self._requests.put(request)
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.get(timeout=request.patience))
        has_started, has_ended = self._has_started, self._has_ended  # before their last events
        while not self._events.empty():
            events.append(self._events.get())
        reply = HostReply(events, self._crew.take_reports(), has_started, has_ended)
        self._last = request.number, reply
        return self._error or reply

    def whereabouts(self, silent_for: float, pids: list[int]) -> list[str]:
        return self._crew.whereabouts(silent_for, pids)


def _settle_in(charter: Charter) -> Script | None:
    """Takes the owner's arguments, folder and path; but files from a folder that Ray has sent."""
    script, path, sys.argv = charter.setup.script, charter.path, charter.argv

    def in_the_copy(owners: str) -> str | None:
        relative = os.path.relpath(os.path.join(charter.directory, owners), charter.directory)
        is_there = not relative.startswith("..") and os.path.exists(relative)
        return os.path.abspath(relative) if is_there else None

    if ray.get_runtime_context().runtime_env.get("working_dir"):
        sys.path[:0] = [
            copy for each in path if (copy := in_the_copy(each)) and not is_library(each + "/")
        ]
        script = script and dataclasses.replace(
            script, path=in_the_copy(script.path) or script.path
        )
    else:
        with contextlib.suppress(OSError):
            os.chdir(charter.directory)
    sys.path += [each for each in path if each not in sys.path]
    return script


class Forwarder:
    """Ray restarts it. Each of its stand-ins is asked about from a thread of its own."""

    def __init__(self, shared: list[Shared]) -> None:
        self._shared, self._lock = shared, threading.Lock()
        self._handles: list[Handle] = []
        self._outboxes: list[Outbox] = []

    def answer(self, number: int, *question: Any) -> tuple[Any] | None:
        """None while it cannot find the stand-ins."""
        with self._lock:
            try:
                self._handles += (each.find() for each in self._shared[len(self._handles) :])
            except FileNotFoundError:
                return None
            self._outboxes = self._outboxes or list(map(outbox_of, self._handles))
        return (self._outboxes[number].answer(*question),)
