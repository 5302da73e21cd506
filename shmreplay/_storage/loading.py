"""From a file's rows into a ring: `load` and `restore`."""

import errno
import os
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _core
from .._arguments import FilePath, suggestion
from .._errors import FormatError
from .._ring.layout import RingLayout
from .._ring.limiter import same_limiter
from .._ring.plan import Plan
from .._ring.priorities import LeafValues, encode_priorities
from .._ring.ring import Ring
from .._ring.steps import WRITER, StepLayout, new_chains
from .._ring.write import Links, RowWriter
from .._shm.creating import Lifetime
from .._shm.exiting import file_work
from .._shm.header import RESUMED
from .._shm.names import is_in_use
from .._shm.segment import Segment
from .._values.schema import label
from .._values.types import Array
from . import fitting
from .blocks import Block
from .formats import Source
from .progress import progress_bar
from .sources import Order, open_source

_RING_OPTIONS = ("alpha", "eps", "batch_size", "limiter")
_LIFETIME_OPTIONS = ("name", "persist", "exist_ok", "overwrite", "path")


class Load:
    """What an open file asks for: a ring of `layout`, `lifetime` and `seed`, and then `fill`.

    `fields` is a layout whose schema is to be used instead of the file's.
    """

    def __init__(
        self,
        source: Source,
        fields: RingLayout | None,
        capacity: int | None,
        options: Mapping[str, Any],
    ) -> None:
        known = (*_RING_OPTIONS, *_LIFETIME_OPTIONS, "seed", "compress", "quality", "frame_stack")
        for option in options.keys() - known:
            raise TypeError(f"load() has no option {option!r}; {suggestion(option, known)}")
        if options.get("frame_stack") is not None:
            source.take_as_stacks(options["frame_stack"])
        elif fields:
            _adopt_stacks(source, fields)
        saved = source.layout
        if capacity is None:
            capacity = (
                saved.capacity if source.sized else max(saved.capacity, int(source.bounds[-1]))
            )
        chosen = {option: options.get(option, getattr(saved, option)) for option in _RING_OPTIONS}
        layout = (fields or saved).changed(capacity=capacity, **chosen)
        self.layout = fitting.compressed(layout, options.get("compress"), options.get("quality"))
        lifetime = {key: options[key] for key in _LIFETIME_OPTIONS if key in options}
        self.lifetime = Lifetime(**lifetime, require=self._require_joinable)
        self.seed, self._limiter_is_given = options.get("seed"), "limiter" in options
        _require_same_fields(source, self.layout)
        self._source, self._order = source, Order(source, newest=self.layout.capacity)
        if self.lifetime.overwrite:  # a damaged file must not cost the rows that it would replace
            for _ in self._order.runs():
                pass

    def _require_joinable(self, segment: Segment) -> None:
        """A job that went on elsewhere may come back to a machine that has its older rows."""
        if self._limiter_is_given:
            same_limiter(self.layout.limiter)(segment)
        past, added = self._source.past, segment.totals()["added"]
        if past and past.added > added and not is_in_use(segment.attachment.fd):
            raise ValueError(
                f"{segment.attachment.place} was left after {added:,} rows, and "
                f"{self._source.what} is newer, with {past.added:,}; pass overwrite=True as well, "
                "to go on from whichever has come further"
            )

    def fill(self, ring: Ring, progress: bool) -> None:
        """The ring must be new, and not yet open to others."""
        core, order, importer = ring.core, self._order, _importer(ring, self._source)
        place = ring.segment.attachment.place
        fitting.require_room_to_grow(place, ring.layout, self._source, order.rows)
        has_a_budget = any(field.ratio for field in ring.layout.schema.fields.values())
        keep_ids = order.fits(ring.layout.capacity)
        if not keep_ids:
            core.seek(order.end - order.rows)
        with progress_bar(progress, "loading", order.rows) as advance:
            for run in order.runs():
                if keep_ids:
                    core.seek(int(run.notes["id"][0]))
                importer.write(run)
                os.utime(ring.segment.attachment.fd)  # so that those who wait for it stay patient
                if not has_a_budget and core.store_totals()[2]:
                    raise OSError(errno.ENOSPC, f"{place} could grow no further")
                advance(len(run))
        if past := self._source.past:
            core.count(max(0, past.added - importer.steps), past.sampled)
            RESUMED.write(ring.segment.attachment.fd, (past.sampled + 1).to_bytes(8, "little"))
        core.start_limiter(self._backlog())
        _renew_default_priority(ring)

    def _backlog(self) -> float:
        """A run's own limiter goes on where it was. To any other, the past is no debt."""
        past, limiter = self._source.past, self.layout.limiter
        if not (past and limiter) or limiter != self._source.layout.limiter:
            return 0
        if past.backlog is not None:
            return past.backlog
        due = max(0, past.added - limiter.min_size) * limiter.samples_per_insert - past.sampled
        return max(-limiter.tolerance, min(due, limiter.tolerance))


def restore(ring: Ring, path: FilePath, keys: Any, progress: bool) -> int:
    ring.core.require_writable()
    with open_source(path, type(ring.layout), keys) as source:
        _adopt_stacks(source, ring.layout)
        _require_same_fields(source, ring.layout)
        order, importer = Order(source), _importer(ring, source)
        with progress_bar(progress, "restoring", 2 * order.rows) as advance:
            for run in order.runs():
                importer.convert(run)
                advance(len(run))
            for run in order.runs():
                importer.write(run)
                ring.core.start_limiter(0)  # each time, so that running writers are not held up
                advance(len(run))
        _renew_default_priority(ring)
        return importer.steps


def _renew_default_priority(ring: Ring) -> None:
    """It is the largest that the last draw saw, so this makes one that copies nothing."""
    nothing = Plan({})
    ring.core.sample(nothing.core, nothing.allocate(1), False, 0.0, True, None, None)


def _adopt_stacks(source: Source, layout: RingLayout) -> None:
    if source.foreign and layout.frame_stack > 1:
        source.take_as_stacks(layout.options()["frame_stack"])


def _require_same_fields(source: Source, layout: RingLayout) -> None:
    theirs, ours = source.layout.schema.fields, layout.schema.fields
    for path in {**ours, **theirs}:
        shapes = [fields[path].shape if path in fields else "none" for fields in (ours, theirs)]
        if shapes[0] != shapes[1] and set(shapes) != {(), (1,)}:
            may_rename = "none" in shapes and source.foreign
            raise ValueError(
                f"{label(path)}: the buffer has {shapes[0]}, and {source.what} has {shapes[1]}"
                + ("; choose and rename its arrays with keys=" if may_rename else "")
            )
        if source.layout.frames(path) != layout.frames(path):
            raise ValueError(
                f"frame_stack: {source.what} has {source.layout.frames(path)}, not "
                f"{layout.frames(path)}, for {label(path)}"
            )


def _importer(ring: Ring, source: Source) -> "_Importer":
    kind = _StepImporter if isinstance(ring.layout, StepLayout) else _Importer
    return kind(ring, source)


class _Importer:
    """Writes a file's blocks into a ring. `steps` counts the rows that add to its length."""

    def __init__(self, ring: Ring, source: Source) -> None:
        self._core, self._layout, self._source = ring.core, ring.layout, source
        self._writer = RowWriter(ring, ring.layout.row_schema())
        self._jpegs = {path for path, column in ring.layout.columns.items() if column.images}
        self.steps = 0

    def convert(self, block: Block) -> tuple[list[Array], LeafValues | None]:
        saved = self._source.layout
        named = saved.schema.nest(block.decoded(saved, but_for=self._jpegs).fields)
        return self._writer.schema.convert((), named, batched=True), self._leaf_values(block)

    def write(self, block: Block) -> None:
        self._write(block, None)

    def _write(self, block: Block, links: Links | None) -> None:
        arrays, leaf_values = self.convert(block)
        with file_work():  # so that an exit does not wait for the rest of the file
            self._writer.write_arrays(arrays, leaf_values, None, links)
        self.steps += int(block.steps().sum())

    def _leaf_values(self, block: Block) -> Any:
        saved, layout = self._source.layout, self._layout
        if layout.alpha is None or saved.alpha is None or (saved.alpha == 0 and layout.alpha):
            return None
        mass = block.notes["mass"]
        if not (np.isfinite(mass) & ~np.signbit(mass)).all():
            raise FormatError(
                f"{self._source.what} is damaged: a priority is negative or not finite"
            )
        values = mass.view(np.uint32)
        if saved.alpha and (saved.alpha, saved.eps) != (layout.alpha, layout.eps):
            priorities = np.maximum(mass.astype(np.float64) ** (1 / saved.alpha) - saved.eps, 0)
            values = encode_priorities(self._core, priorities) & np.uint32(_core.GIVEN - 1)
        defaulted = np.where(values, values, np.uint32(self._core.default_leaf_value()))  # never 0
        return np.where(block.notes["given"], values | np.uint32(_core.GIVEN), defaulted)


class _StepImporter(_Importer):
    """Also links each writer's rows again, under their new ids."""

    def __init__(self, ring: Ring, source: Source) -> None:
        super().__init__(ring, source)
        self._tails: dict[int, tuple[int, list[int]]] = {}  # by writer: last id in the file, chain

    def write(self, block: Block) -> None:
        self._write(block, links := self._links(block))
        self._remember_tails(block, links)

    def _links(self, block: Block) -> Links:
        """A chain for each unbroken stretch of one writer's rows."""
        notes = block.notes
        order = np.argsort(notes["writer"], kind="stable")
        writer, ids, previous = (notes[key][order] for key in ("writer", "id", "previous"))
        starts = np.append(True, (writer[1:] != writer[:-1]) | (previous[1:] != ids[:-1]))
        chains = new_chains([0] * int(starts.sum()))
        for lane, (key, before) in enumerate(
            zip(writer[starts].tolist(), previous[starts].tolist(), strict=True)
        ):
            last, chain = self._tails.pop(key, (None, []))
            if last == before:
                chains[lane] = chain
            else:  # of no living writer, so that an episode left open counts as truncated
                chains[lane, WRITER] = _core.seatless_token(secrets.randbits(64))
        lanes = np.empty_like(order)
        lanes[order] = np.cumsum(starts) - 1
        return Links(chains, lanes, np.ascontiguousarray(notes["index"]))

    def _remember_tails(self, block: Block, links: Links) -> None:
        assert links.lanes is not None
        writers, from_end = np.unique(block.notes["writer"][::-1], return_index=True)
        for writer, row in zip(writers.tolist(), (len(block) - 1 - from_end).tolist(), strict=True):
            if not block.notes["last"][row]:
                self._tails[writer] = (
                    int(block.notes["id"][row]),
                    links.chains[links.lanes[row]].tolist(),
                )
