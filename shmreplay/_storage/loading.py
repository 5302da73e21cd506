"""From a file's rows into a ring: `load` and `restore`."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _core
from .._arguments import FilePath, suggestion
from .._errors import FormatError
from .._ring.layout import RingLayout
from .._ring.plan import Plan
from .._ring.priorities import LeafValues, encode_priorities
from .._ring.ring import Ring
from .._ring.steps import WRITER, StepLayout, new_chains
from .._ring.write import Links
from .._ring.writers import row_writer
from .._shm.exiting import file_work
from .._shm.waiting import Deadline
from .._values.schema import label
from .._values.types import Array
from .blocks import Block
from .formats import Source
from .progress import progress_bar
from .sources import Order, open_source

_RING_OPTIONS = ("alpha", "eps", "batch_size", "limiter")
_LIFETIME_OPTIONS = ("name", "persist", "exist_ok", "seed", "path")


class Load:
    """What an open file asks for: a ring of `layout`, made with `lifetime`, and then `fill`.

    `fields` is a layout whose schema is to be used instead of the file's.
    """

    def __init__(
        self,
        source: Source,
        fields: RingLayout | None,
        capacity: int | None,
        options: Mapping[str, Any],
    ) -> None:
        known = _RING_OPTIONS + _LIFETIME_OPTIONS
        for option in options.keys() - known:
            raise TypeError(f"load() has no option {option!r}; {suggestion(option, known)}")
        saved = source.layout
        if capacity is None:
            capacity = (
                saved.capacity if source.sized else max(saved.capacity, int(source.bounds[-1]))
            )
        chosen = {option: options.get(option, getattr(saved, option)) for option in _RING_OPTIONS}
        self.layout = (fields or saved).changed(capacity=capacity, **chosen)
        self.lifetime = {key: options[key] for key in _LIFETIME_OPTIONS if key in options}
        _require_same_fields(source, self.layout)
        self._source, self._order = source, Order(source, newest=self.layout.capacity)

    def fill(self, ring: Ring, progress: bool) -> None:
        """The ring must be new, and not yet open to others."""
        core, order, importer = ring.core, self._order, _importer(ring, self._source)
        keep_ids = order.fits(ring.layout.capacity)
        if not keep_ids:
            core.seek(order.end - order.rows)
        with progress_bar(progress, "loading", order.rows) as advance:
            for run in order.runs():
                if keep_ids:
                    core.seek(int(run.notes["id"][0]))
                importer.write(run)
                advance(len(run))
        if self._source.counts:  # so that a rate limiter carries on where it was
            added, sampled = self._source.counts
            core.count(max(0, added - importer.steps), sampled)
        nothing = Plan({})  # a draw sets the default priority
        core.sample(nothing.core, nothing.allocate(1), None, 0.0, True, False, None)


def restore(ring: Ring, path: FilePath, keys: Any, progress: bool) -> int:
    ring.core.require_writable()
    with open_source(path, type(ring.layout), keys) as source:
        _require_same_fields(source, ring.layout)
        order, importer = Order(source), _importer(ring, source)
        with progress_bar(progress, "restoring", 2 * order.rows) as advance:
            for step in importer.convert, importer.write:
                for run in order.runs():
                    step(run)
                    advance(len(run))
        return importer.steps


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
        self._writer = row_writer(ring, ring.layout.row_schema())
        self.steps = 0

    def convert(self, block: Block) -> tuple[list[Array], LeafValues | None]:
        named = self._source.layout.schema.nest(block.fields)
        return self._writer.schema.convert((), named, batched=True), self._leaf_values(block)

    def write(self, block: Block) -> None:
        self._write(block, None)

    def _write(self, block: Block, links: Links | None) -> None:
        arrays, leaf_values = self.convert(block)
        with file_work():  # so that an exit does not wait for the rest of the file
            self._writer.write_arrays(arrays, leaf_values, Deadline(None), links)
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
