"""`ClusterCrew`: which node each life goes to, and what follows when a host or a node is lost."""

import collections
import contextlib
import dataclasses
import itertools
import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Iterator

import ray
from ray.exceptions import RayError

from .._arguments import brief
from .._collectors.crew import Broken, Ended, Event
from .._collectors.job import Job
from .._collectors.local_crew import Rules
from .._collectors.reports import Reports
from .._collectors.setup import Setup
from .._collectors.worker import Birth
from .._forwarding.messages import Stage
from .._forwarding.shared import Shared, kind_standing_for
from .._shm.attachment import open_attachments
from .._shm.handle import Handle
from .._shm.interrupts import uninterrupted
from .connection import join_the_cluster
from .host import Charter, StandInsLostError
from .janitor import janitor_for
from .node import HostDiedError, Node
from .placement import Placement, living_nodes, require_a_node_with
from .traffic import Traffic

STRANDED_FOR = 120.0  # seconds in which no worker has a node, after which that is an error
_PAUSE, _SHORT_PAUSE, _PAUSE_A_NODE, _PLACING_EVERY = 0.05, 0.01, 0.005, 0.5
_MOST_FALSE_STARTS = 5
_STACK_PATIENCE, _LATE = 3.0, 5.0  # seconds

_log = logging.getLogger("shmreplay")


class ClusterCrew:
    """A `Crew`."""

    def __init__(
        self, job: Job, setup: Setup, rules: Rules, resources: dict[str, float], nbytes: int
    ) -> None:
        self._handles, self._jobs_names = _handles_of(job), job.names
        join_the_cluster()
        require_a_node_with(resources)
        self._here, self._resources = ray.get_runtime_context().get_node_id(), resources
        self._stand_in_bytes, self._placement = nbytes, Placement(resources)
        setup = dataclasses.replace(setup, inherited=[], environment={})
        self._charter = Charter(setup, rules, [], True, os.getcwd(), sys.argv[:], sys.path[:])
        self._nodes: dict[str, Node] = {}  # by id
        self._numbers, self._names = itertools.count(), dict[int, str]()
        self._births: dict[int, Birth] = {}  # that have no node yet
        self._false_starts = collections.Counter[str]()  # by node: hosts that never answered
        self._stage, self._is_late_at = Stage.FLOWING, math.inf
        self._lock, self._reports = threading.Lock(), Reports()
        self._placed_at, self._had_a_node_at = 0.0, time.monotonic()
        self._has_told_of_waiting = self._is_abandoned = False
        self.pause = 0.0

    def open(self, last: contextlib.ExitStack) -> None:
        if self._handles:
            last.enter_context(janitor_for([each.name for each in self._handles]))
        last.callback(self._leave_the_cluster)
        self._traffic = Traffic(self._handles, self._here, last)

    def _leave_the_cluster(self) -> None:
        if ray.is_initialized():
            for node in self._nodes.values():
                node.kill()
            self._placement.release_all()
        self._nodes, self._handles = {}, []

    def start(self, birth: Birth) -> None:
        self._births[birth.worker.index] = birth
        self._placement.reserve(birth.worker.index)

    def stop(self, grace: float) -> None:
        self._end(Stage.STOPPING, grace)

    def finish(self) -> None:
        self._end(Stage.FINISHING, 0)

    def _end(self, stage: Stage, grace: float) -> None:
        self._stage = max(stage, self._stage)
        self._is_late_at = time.monotonic() + min(grace, 1e9) + _LATE
        self._births.clear()
        for node in self._nodes.values():
            node.stop(grace)

    def abandon(self) -> None:
        self._is_abandoned = True

    def has_started(self) -> bool:
        nodes = self._nodes.values()
        is_placed = all(index in self._placement.unplaced for index in self._births)
        has_begun = any(n.has_started for n in nodes) and not any(n.awaited for n in nodes)
        return has_begun and is_placed and self._placement.is_settled()

    def has_ended(self) -> bool:
        if self._is_abandoned or not ray.is_initialized():
            if self._traffic.nodes():
                _log.warning("the collectors were cut off; their last rows may not have arrived")
            return True
        has_lives = not all(node.has_ended for node in self._nodes.values())
        return self._stage > Stage.FLOWING and not has_lives and not self._traffic.nodes()

    def look(self) -> Iterator[Event]:
        if not ray.is_initialized():
            if self._stage == Stage.FLOWING:
                yield Broken(0, "has lost its cluster", RuntimeError("Ray has been shut down"))
            return
        is_calm = self._stage == Stage.FLOWING and self.has_started()
        self.pause = max(_PAUSE if is_calm else _SHORT_PAUSE, _PAUSE_A_NODE * len(self._nodes))
        yield from self._place()
        for node in list(self._nodes.values()):
            yield from self._hear_from(node)
        for number, error in self._traffic.look():
            workers = (i for n in self._nodes.values() if n.number == number for i in n.workers)
            consequence = f"cannot deliver from {self._names[number]}"
            yield Broken(min(workers, default=0), consequence, error)
        if time.monotonic() > self._is_late_at:
            self._tell_of_delay()

    def _tell_of_delay(self) -> None:
        self._is_late_at = math.inf
        running = {node.number for node in self._nodes.values() if not node.has_ended}
        if late := [self._names[number] for number in sorted(running | self._traffic.nodes())]:
            told = "still waiting for the last rows from %s; Ctrl-C gives them up"
            _log.warning(told, ", ".join(late))

    def _place(self) -> Iterator[Event]:
        placement, now = self._placement, time.monotonic()
        if self._births and (not placement.is_settled() or now > self._placed_at + _PLACING_EVERY):
            self._placed_at = now
            placement.look()
        for index in self._births.keys() - placement.unplaced.keys():
            spot = placement.spots[index]
            if node := self._nodes.get(spot.node) or self._open_node(spot.node):
                node.start(self._births.pop(index)._replace(environment=spot.environment))
            else:
                placement.release(index)
                placement.reserve(index)
        if not self._births or any(node.workers for node in self._nodes.values()):
            self._had_a_node_at = now
        elif now > self._had_a_node_at + STRANDED_FOR:
            self._had_a_node_at = math.inf
            why = f"no node has had {self._resources} free for {STRANDED_FOR:g} s; see `ray status`"
            yield Broken(min(self._births), "could not be started", TimeoutError(why))
        is_waiting = bool(self._births) and placement.is_settled()
        if is_waiting and not self._has_told_of_waiting:
            told = "%d collectors are waiting for a node with %s free"
            _log.warning(told, len(self._births), self._resources)
        self._has_told_of_waiting = is_waiting

    def _open_node(self, node_id: str) -> Node | None:
        if not (facts := living_nodes().get(node_id)):
            return None
        number, charter = next(self._numbers), self._charter
        if node_id != self._here:
            names = frozenset(self._jobs_names | {each.name for each in open_attachments()})
            charter = charter._replace(
                setup=dataclasses.replace(charter.setup, routes={}, out_of_reach=names),
                shared=[Shared.of(h, number, self._stand_in_bytes) for h in self._traffic.handles],
            )
        node = self._nodes[node_id] = Node(node_id, facts["NodeManagerAddress"], number, charter)
        self._names[number] = node.name
        if node.forwarder:
            self._traffic.open_lanes(number, node.forwarder, charter.shared)
        return node

    def _hear_from(self, node: Node) -> Iterator[Event]:
        try:
            reply = node.exchange(self.pause)
        except HostDiedError as error:
            yield from self._after_death(node, error)
            return
        except StandInsLostError:
            yield from self._lose(node, "lost its stand-ins, when both of its actors died")
            return
        except Exception as error:
            yield from self._refuse(node, error)
            return
        if reply:
            with self._lock:
                self._reports.add_all(reply.reports)
            del self._false_starts[node.id]
            for event in reply.events:
                yield from self._told(_on(node, event) if node.id != self._here else event)
        if node.has_ended:
            self._traffic.advance(node.number, self._stage)

    def _told(self, event: Event) -> Iterator[Event]:
        """A worker that the supervisor does not start again makes room for others."""
        yield event
        if isinstance(event, Ended) and event.worker not in self._births:
            self._placement.release(event.worker)

    def _after_death(self, node: Node, error: HostDiedError) -> Iterator[Event]:
        """Lives that had not begun have not failed."""
        self._false_starts[node.id] += not node.has_answered
        if node.id not in living_nodes():
            yield from self._lose(node, "is lost")
        elif self._false_starts[node.id] >= _MOST_FALSE_STARTS:
            yield from self._refuse(node, RuntimeError(f"no actor can be started there: {error}"))
        else:
            ended = self._take_workers_of(node, f"was on {node.name}, whose host was killed")
            node.start_host()
            for event in ended:
                yield from self._told(event)

    def _take_workers_of(self, node: Node, failure: str) -> list[Ended]:
        if self._stage == Stage.FLOWING:
            self._births |= node.awaited
        now, begun = time.monotonic(), node.workers.keys() - node.awaited.keys()
        return [Ended(index, failure, now - node.workers[index]) for index in sorted(begun)]

    def _lose(self, node: Node, state: str) -> Iterator[Event]:
        _log.warning("%s %s; rows that it had not sent are gone", node.name, state)
        ended = self._take_workers_of(node, f"was on {node.name}, which {state}")
        self._forget(node)
        for index in node.workers:
            self._placement.release(index)
            if index in self._births:
                self._placement.reserve(index)
        for event in ended:
            yield from self._told(event)

    def _refuse(self, node: Node, error: Exception) -> Iterator[Event]:
        consequence = f"could not be started on {node.name}"
        self._forget(node)
        yield Broken(min(node.workers, default=0), consequence, error)
        for index in list(node.workers):
            yield from self._told(Ended(index, None))

    def _forget(self, node: Node) -> None:
        del self._nodes[node.id]
        node.kill()
        self._traffic.advance(node.number, Stage.LOST)

    @uninterrupted
    def take_reports(self) -> Reports:
        with self._lock:
            reports, self._reports = self._reports, Reports()
        return reports

    def whereabouts(self, silent_for: float, pids: Collection[int]) -> list[str]:
        if not ray.is_initialized() or not (nodes := list(self._nodes.values())):
            return []
        ours = {self._here: list(pids)}
        calls = [node.host.whereabouts.remote(silent_for, ours.get(node.id, [])) for node in nodes]
        ray.wait(calls, num_returns=len(calls), timeout=_STACK_PATIENCE)
        lines = []
        for node, call in zip(nodes, calls, strict=True):
            try:
                lines += [f"on {node.name}, {line}" for line in ray.get(call, timeout=0)]
            except RayError:
                lines.append(f"{node.name} does not answer")
        return lines


def _on(node: Node, event: Event) -> Event:
    if not (isinstance(event, Ended) and event.failure):
        return event
    lacks_files = re.search("(?m)^(ModuleNotFound|FileNotFound)Error", event.traceback)
    advice = "\nTo send your files there, use ray.init(runtime_env={'working_dir': '.'})"
    return event._replace(
        failure=f"ran on {node.name}, and {event.failure}{advice * bool(lacks_files)}"
    )


def _handles_of(job: Job) -> list[Handle]:
    """One for each segment. Raises for whatever only one machine can share."""
    for part in job.needs_inherited:
        raise TypeError(
            f"{brief(part)} is shared only within one machine; across nodes, use SharedWeights for "
            "a model, and shutdown() to end the workers"
        )
    for handle in job.handles:
        kind_standing_for(handle)
    return list({each._segment.header.identity: each for each in job.handles}.values())
