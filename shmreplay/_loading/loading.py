"""From a file's rows into a ring: `load` and `restore`."""

import errno
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from .. import _core
from .._arguments import FilePath, byte_size, suggestion
from .._datasets.choice import Choice
from .._ring.layout import RingLayout
from .._ring.limiter import same_limiter
from .._ring.plan import Plan
from .._ring.ring import Ring
from .._shm.creating import Lifetime
from .._shm.header import COPY_OF, RESUMED
from .._shm.interrupts import finishes, safe_point
from .._shm.names import is_in_use
from .._shm.segment import Segment
from .._shm.waiting import attempts
from .._storage.formats import RowFile, checksum
from .._storage.progress import progress_bar
from .._storage.sources import RowsById
from .._values.schema import label
from .._values.types import Ids
from . import fitting
from .converting import Converter
from .importing import Importer, importer_for
from .opening import open_source
from .options import compressed, resized, sizes_of

Result = TypeVar("Result")
_ABSENT = "none of that name"
_RING_OPTIONS = ("alpha", "eps", "batch_size", "limiter")
_FIELD_OPTIONS = ("compress", "quality", "resize", "frame_stack")
_LIFETIME_OPTIONS = ("name", "persist", "exist_ok", "overwrite", "path")


class Load:
    """What an open file asks for: a ring of `layout`, `lifetime` and `seed`, and then `fill`.

    `fields` is a layout whose schema is to be used instead of the file's.
    """

    def __init__(
        self,
        source: RowFile,
        fields: RingLayout | None,
        capacity: int | None,
        options: Mapping[str, Any],
        workers: int,
    ) -> None:
        known = (*_RING_OPTIONS, *_LIFETIME_OPTIONS, *_FIELD_OPTIONS, "seed")
        for option in options.keys() - known:
            raise TypeError(f"load() has no option {option!r}; {suggestion(option, known)}")
        if options.get("frame_stack") is not None:
            source.take_as_stacks(options["frame_stack"])
        elif fields:
            _adopt_stacks(source, fields)
        saved = source.layout
        is_dataset = source.foreign or bool(source.past and source.past.refuses_rows)
        self._refuses_rows = is_dataset and capacity is None
        if capacity is None:
            capacity = (
                saved.capacity if source.sized else max(saved.capacity, int(source.bounds[-1]))
            )
        chosen = {option: options.get(option, getattr(saved, option)) for option in _RING_OPTIONS}
        layout = (fields or saved).changed(capacity=capacity, **chosen)
        layout = compressed(layout, options.get("compress"), options.get("quality"))
        _require_same_fields(source, layout)
        self.layout = resized(layout, options.get("resize"))
        lifetime = {key: options[key] for key in _LIFETIME_OPTIONS if key in options}
        self.lifetime = Lifetime(**lifetime, require=self._require_joinable)
        self.seed, self._limiter_is_given = options.get("seed"), "limiter" in options
        self._converter = Converter(source, self.layout, workers)
        self._source, self._order = source, RowsById(source, newest=self.layout.capacity)
        self._keeps_ids = self._order.fits(self.layout.capacity)
        self._is_one_lap = self._order.end - self._order.first <= self.layout.capacity
        if self._is_one_lap or not self._keeps_ids:
            self._order.join_across_gaps()
        if self.lifetime.overwrite:
            self.lifetime.store_bytes = self._verified_store_bytes()

    def _verified_store_bytes(self) -> int:
        """A file that is damaged or too large must not cost the rows that it would replace."""
        layout, source = self.layout, self._source
        runs = self._converter.in_order(self._order.runs())
        with self._converter:
            total = sum(fitting.bytes_of_any_length(layout, source, run) for run in runs)
        total += fitting.compressed_bytes(layout, source, self._order.rows)
        return min(total, fitting.enough_for(source))

    def _require_joinable(self, segment: Segment) -> None:
        """A job that went on elsewhere may come back to a machine that has its older rows."""
        if self._limiter_is_given:
            same_limiter(self.layout.limiter)(segment)
        if (theirs := COPY_OF.read(segment.attachment.fd)) and theirs != self._digest():
            raise ValueError(
                f"{segment.attachment.place} was loaded from another file than "
                f"{self._source.what}; choose another name"
            )
        past, added = self._source.past, segment.totals()["added"]
        if past and past.added > added and not is_in_use(segment.attachment.fd):
            raise ValueError(
                f"{segment.attachment.place} was left after {added:,} rows, and "
                f"{self._source.what} is newer, with {past.added:,}; pass overwrite=True as well, "
                "to go on from whichever has come further"
            )

    def _digest(self) -> bytes:
        """Of how many rows the file has, and of its first and last runs. It is never 0."""
        order, parts = self._order, [b"%d" % self._order.rows]
        for number in sorted({0, len(order) - 1}) if len(order) and self.lifetime.is_named else ():
            arrays = (
                Converter(self._source, self._source.layout).convert(order.run(number)).arrays()
            )
            parts.append(b"%d" % checksum(*map(np.ascontiguousarray, arrays)))
        return (checksum(*parts) | 1).to_bytes(8, "little")

    def fill(self, ring: Ring, progress: bool) -> None:
        """The ring must be new, and not yet open to others."""
        core, order, importer = ring.core, self._order, importer_for(ring, self._source)
        place = ring.segment.attachment.place
        fitting.require_room_to_grow(place, ring.layout, self._source, order.rows)
        core.seek(order.first if self._keeps_ids else order.end - order.rows)
        with self._converter, progress_bar(progress, "loading", order.rows) as advance:
            for run in self._converter.in_order(order.runs()):
                if self._keeps_ids:
                    self._pass_over_gaps(ring, run.notes["id"])
                importer.write(prepared := importer.prepare(run))
                importer.note_written(prepared)
                ring.segment.attachment.show_progress()
                grown, _, evicted = core.store_totals()
                is_short = evicted and ring.room.could_not_grow
                if is_short and grown < fitting.enough_for(self._source):
                    raise OSError(
                        errno.ENOSPC,
                        f"{place} could get only {byte_size(grown)} for values; {place.remedy()}",
                    )
                advance(len(run))
        if past := self._source.past:
            self._pass_over_removed(ring, past.next_id)
            core.imported(past.imported - importer.steps)
            core.count(max(past.added, importer.steps) - past.imported, past.sampled)
            RESUMED.write(ring.segment.attachment.fd, (past.sampled + 1).to_bytes(8, "little"))
        core.start_limiter(self._backlog())
        _renew_default_priority(ring)
        core.refuse_rows(self._refuses_rows)
        ring.segment.mark_as_copy(self._digest())

    def _pass_over_gaps(self, ring: Ring, ids: Ids) -> None:
        """So that the next rows get these ids."""
        start = ring.end() if self._is_one_lap else int(ids[0])
        if ids[-1] - start >= len(ids):
            ring.core.mark_removed(np.delete(np.arange(start, ids[-1] + 1), ids - start))
        ring.core.seek(int(ids[0]))

    def _pass_over_removed(self, ring: Ring, next_id: int) -> None:
        """So that the ids of the newest rows, if those were removed, come to mean no others."""
        if not self._order.rows:
            ring.core.seek(next_id)
        elif ring.end() < next_id <= ring.span().first + self.layout.capacity:
            ring.core.mark_removed(np.arange(ring.end(), next_id))
            ring.core.seek(next_id)

    def _backlog(self) -> float:
        """A run's own limiter goes on where it was. A different limiter starts at zero."""
        past, limiter = self._source.past, self.layout.limiter
        if not (past and limiter) or limiter != self._source.layout.limiter:
            return 0
        if past.backlog is not None:
            return past.backlog
        due = max(0, past.added - limiter.min_size) * limiter.samples_per_insert - past.sampled
        return max(-limiter.tolerance, min(due, limiter.tolerance))


def restore(
    ring: Ring, path: FilePath, choice: Choice, resize: Any, progress: bool, clear: bool = False
) -> int:
    ring.core.require_writable() if clear else ring.core.require_adding()
    with open_source(path, type(ring.layout), choice) as source:
        _adopt_stacks(source, ring.layout)
        resize = sizes_of(ring.layout, source.layout) if resize is True else resize
        _require_same_fields(source, ring.layout, resize)
        order, importer = RowsById(source), importer_for(ring, source)
        order.join_across_gaps()
        with (
            Converter(source, ring.layout, choice.workers) as converter,
            progress_bar(progress, "restoring", 2 * order.rows) as advance,
        ):
            for run in converter.in_order(order.runs()):
                importer.verify(run)
                advance(len(run))
            safe_point()
            if clear:
                ring.clear()
            _append(ring, order, converter, importer, advance)
        return importer.steps


@finishes
def _append(
    ring: Ring,
    order: RowsById,
    converter: Converter,
    importer: Importer,
    advance: Callable[[int], object],
) -> None:
    """Each step has worked once already. It replaces rows, so from here there is no way back."""
    try:
        for number in range(len(order)):
            run = _persistently(converter.convert, _persistently(order.run, number))
            prepared = _persistently(importer.prepare, run)
            _persistently(importer.write, prepared)
            _persistently(importer.note_written, prepared)
            ring.core.start_limiter(0)  # each time, so that running writers are not held up
            advance(len(run))
        _persistently(_renew_default_priority, ring)
    finally:
        _core.note_stored(importer.steps)


def _persistently(step: Callable[[Any], Result], argument: Any) -> Result:
    """Tries again for a while, as memory or descriptors may be short for only a moment."""
    for _ in attempts():
        try:
            return step(argument)
        except Exception as error:
            if getattr(error, "stored", 0):
                raise
            failure = error
    raise failure


def _renew_default_priority(ring: Ring) -> None:
    """It is the largest that the last draw saw, so this makes one that copies nothing."""
    nothing = Plan({})
    ring.core.sample(nothing.core, nothing.allocate(1), False, 0.0, True, None, None)


def _adopt_stacks(source: RowFile, layout: RingLayout) -> None:
    if source.foreign and layout.frame_stack > 1:
        source.take_as_stacks(layout.options()["frame_stack"])


def _require_same_fields(source: RowFile, layout: RingLayout, resize: Any = None) -> None:
    theirs, ours = resized(source.layout, resize).schema.fields, layout.schema.fields
    for path in {**ours, **theirs}:
        shapes = [fields[path].shape if path in fields else _ABSENT for fields in (ours, theirs)]
        if shapes[0] != shapes[1] and set(shapes) != {(), (1,)}:
            may_rename = _ABSENT in shapes and source.foreign
            may_resize = resize is None and path in sizes_of(layout, source.layout)
            raise ValueError(
                f"{label(path)}: the buffer has {shapes[0]}, and {source.what} has {shapes[1]}"
                + ("; choose and rename its arrays with keys=" if may_rename else "")
                + ("; pass resize=True" if may_resize else "")
            )
        if source.layout.frames(path) != layout.frames(path):
            raise ValueError(
                f"frame_stack: {source.what} has {source.layout.frames(path)}, not "
                f"{layout.frames(path)}, for {label(path)}"
            )
