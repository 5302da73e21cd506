"""The handles that a worker gets on another node: they write as usual, and refuse to sample."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._buffer import RingBuffer
from .._errors import ClosedError
from .._queue.queue import SharedQueue
from .._reading.source import RingSource
from .._replay.buffer import ReplayBuffer
from .._ring.plan import Plan
from .._ring.priorities import as_priorities, encode_priorities, one_each
from .._ring.ring import Ring, RingHandle
from .._ring.steps import DROPPING, INDEX, STEP_HEAD, TAIL, WRITER, StepLayout
from .._ring.write import RowWriter
from .._shm.interrupts import interrupted_safely
from .._shm.waiting import Deadline
from .._trajectory.buffer import TrajectoryBuffer
from .._trajectory.chains import EpisodeRows
from .._values.batch import Batch, ids_in
from .._values.convert import as_id_array, one_row_each
from .._values.types import Ids, Numbers
from .._weights.weights import SharedWeights
from .layout import (
    ENDED,
    REOPENED,
    UNDER_WAY,
    Kind,
    StandInLayout,
    StandInRoom,
    StepStandInLayout,
    Word,
    Words,
)

Class = TypeVar("Class", bound=type)
_ALWAYS = "name", "capacity", "fields", "shutdown", "close", "unlink"
_OF_BUFFERS = "get", "update_priorities", "collected"
_INDEX = Plan.of_columns({"index": STEP_HEAD["index"]})


def _refusal(call: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            f"{call} works only on the learner's node. A worker on another has a stand-in, which "
            "passes its writes on; see docs/ray.md"
        )

    return refuse


def _only(*allowed: str) -> Callable[[Class], Class]:
    """Refuses every other call, so that none can give the stand-in's answer for the buffer's."""

    def restrict(kind: Class) -> Class:
        for name in set(dir(kind)) - {*_ALWAYS, *allowed}:
            is_public = not name.startswith("_") or name == "__getitem__"
            if is_public and not inspect.ismethod(member := getattr(kind, name)):
                refuse = _refusal(name)
                setattr(
                    kind, name, property(refuse, refuse) if type(member) is property else refuse
                )
        return kind

    return restrict


class StandIn(RingHandle):
    _layout: StandInLayout
    _notes: "Notes"  # set by whoever opens it; a worker's comes with its pickle

    def _open(self) -> None:
        super()._open()
        self._words = Words(self._segment)
        self._core.wait_with(StandInRoom(self._segment, self._core, self._layout).wait)

    @property
    def capacity(self) -> int:
        return self._layout.whole_capacity

    def __len__(self) -> int:
        return self._words[Word.LENGTH]


class Notes(StandIn):
    _parsers = {StandInLayout.kind: StandInLayout.parse}  # noqa: RUF012

    def _open(self) -> None:
        super()._open()
        self._writer = RowWriter(self._ring, self._layout.schema)

    def tell(
        self, rows: Ring, kind: Kind, subjects: Ids, values: Any, timeout: float | None
    ) -> None:
        """An end is not held up by the backlog, but only if there is no room at all."""
        columns = (
            (rows.end(), np.int64),
            (subjects, np.int64),
            (values, np.uint32),
            (kind, np.uint8),
        )
        arrays = [np.full(len(subjects), column, dtype) for column, dtype in columns]
        self._writer.write_arrays(arrays, None, Deadline(timeout), imported=kind >= Kind.END)
        rows.core.count(0, 0)  # which wakes the outbox


class _NoDraws(RingSource):
    """For mixtures and selections, which go past the handle."""

    random_rows = all_ids = ids = mass = _refusal("sampling")


class BufferStandIn(StandIn, RingBuffer):
    def _open(self) -> None:
        super()._open()
        self._source = _NoDraws(self._ring)

    @property
    def collected(self) -> int:
        return self._words[Word.OTHERS] + self._core.collected()

    def get(self, *ids: Any, count: bool = False, **keywords: Any) -> Any:
        try:
            return _refusal("get(count=True)")() if count else super().get(*ids, **keywords)
        except KeyError as error:
            error.add_note("This is a stand-in: what it keeps follows stand_in_bytes, not capacity")
            raise

    @interrupted_safely
    def update_priorities(self, ids: ArrayLike | Batch, priorities: Numbers) -> int:
        core, end = self._core, self._ring.end()
        flat, axes = as_id_array(ids_in(ids), self._ring.end)
        given = as_priorities(one_row_each(priorities, axes, ()), len(flat))
        values = encode_priorities(core, one_each(given, len(flat)))
        if len(flat) and (least := int(flat.min())) < -1:
            raise ValueError(f"ids: expected ids or -1, got {least}")
        used = (flat >= 0) & (flat < end)
        core.require_writable()
        self._notes.tell(self._ring, Kind.PRIORITY, flat[used], values[used], None)
        return core.set_leaf_values(flat, values)

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), self._notes

    def __setstate__(self, notes: Notes) -> None:
        self._notes = notes


@_only(*_OF_BUFFERS, "add", "extend")
class ReplayStandIn(BufferStandIn, ReplayBuffer):
    _parsers = Notes._parsers


class _ToldEpisodes(EpisodeRows):
    """Episodes are removed only in the buffer, which has all of their steps."""

    def __init__(self, ring: Ring, layout: StepLayout, notes: Notes) -> None:
        super().__init__(ring, layout)
        self._notes = notes
        self._discarded: dict[int, list[int]] = {}  # by writer: a row of each of its last two

    def _tell(self, kind: Kind, writers: Ids, values: Any, timeout: float | None) -> None:
        self._notes.tell(self.ring, kind, writers, values, timeout)

    def end(self, state: Ids, deferring: bool) -> None:
        """Without its note, the episode ends when this handle closes."""
        with contextlib.suppress(TimeoutError, ClosedError):
            self._tell(Kind.END, state[state[:, TAIL] >= 0, WRITER], 0, 0)
        super().end(state, deferring)

    @interrupted_safely
    def discard(
        self, state: Ids, under_way: Ids, ended: Ids, has_reopened: bool, timeout: float | None
    ) -> int:
        under_way = under_way[state[under_way, DROPPING] == 0]
        ended = ended[state[ended, TAIL] >= 0]
        writers = state[np.append(under_way, ended), WRITER]
        last = self.last_steps(state[ended, TAIL], has_reopened)
        lengths = map(self._steps_to_discard, state[ended, WRITER].tolist(), last.tolist())
        steps = int(state[under_way, INDEX].sum()) + sum(lengths)
        values = [UNDER_WAY] * len(under_way) + [REOPENED if has_reopened else ENDED] * len(ended)
        self._tell(Kind.DISCARD, writers, values, timeout)
        state[under_way, DROPPING] = True
        newest = np.append(state[under_way, TAIL], last)
        for writer, row in zip(writers.tolist(), newest.tolist(), strict=True):
            self._discarded[writer] = sorted({*self._discarded.get(writer, []), row})[-2:]
        return steps

    def _steps_to_discard(self, writer: int, last: int) -> int:
        """Of the episode that ended with this step, as far as the stand-in can tell."""
        ids = np.array([last])
        rows = self.core.episode_rows(ids, self.ring.layout.frame_stack, True)
        if not len(rows) or np.isin(self._discarded.get(writer, []), rows).any():
            return 0
        return int(self.ring.read(_INDEX, ids).outputs[0][0]) + 1


@_only(*_OF_BUFFERS, "writer", "vector_writer", "add_episode")
class TrajectoryStandIn(BufferStandIn, TrajectoryBuffer):
    _parsers = {StepStandInLayout.kind: StepStandInLayout.parse}  # noqa: RUF012
    _layout: StepStandInLayout

    def __setstate__(self, notes: Notes) -> None:
        self._notes, self._rows = notes, _ToldEpisodes(self._ring, self._layout, notes)


@_only("add", "extend")
class QueueStandIn(StandIn, SharedQueue):
    _parsers = Notes._parsers

    def _open_consumer(self) -> None:
        pass


@_only("pull", "read", "wait", "version", "pulled_version")
class WeightsStandIn(SharedWeights):
    pass
