"""From a file's rows into a ring: `load` and `restore`."""

import secrets
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from .. import _core, _priorities
from .._arguments import suggestion
from .._errors import FormatError
from .._inlet import Links
from .._layout import RingLayout
from .._packed_inlet import inlet_for
from .._recipe import Recipe
from .._sampler import Sampler
from .._schema import Schema, label
from .._values import Array
from .._waiting import Deadline
from .sources import Order, open_source
from .table import Block, Source, progress_bar

if TYPE_CHECKING:
    from .._buffer import RingBuffer

Buffer = TypeVar("Buffer", bound="RingBuffer")
_RING_OPTIONS = ("alpha", "eps", "batch_size", "limiter")
_LIFETIME = {"name": None, "persist": False, "exist_ok": False, "seed": None, "path": None}


def load(
    cls: type[Buffer],
    path: Any,
    wanted: RingLayout | None,
    capacity: int | None,
    progress: bool,
    options: dict[str, Any],
) -> Buffer:
    """`wanted` gives the fields, where the file's are not to be taken as they are."""
    for option in options.keys() - {*_RING_OPTIONS, *_LIFETIME}:
        raise TypeError(
            f"load() has no option {option!r}; {suggestion(option, [*_RING_OPTIONS, *_LIFETIME])}"
        )
    with open_source(path, episodes=cls._episodes) as source:
        saved, fields = source.layout, wanted or source.layout
        if capacity is None:
            capacity = (
                saved.capacity if source.sized else max(saved.capacity, int(source.bounds[-1]))
            )
        layout = RingLayout(
            fields.schema,
            capacity,
            frame_stack=fields.frame_stack if fields.episodes else None,
            **{option: options.get(option, getattr(saved, option)) for option in _RING_OPTIONS},
        )
        _require_same_fields(source, layout)
        order = Order(source, newest=layout.capacity)
        lifetime: dict[str, Any] = {
            option: options.get(option, default) for option, default in _LIFETIME.items()
        }
        with cls._creating(layout, **lifetime) as buffer:
            if not buffer._segment.ready:  # or else exist_ok found it running
                _fill(buffer._sampler, source, order, progress)
            return buffer


def _fill(sampler: Sampler, source: Source, order: Order, progress: bool) -> None:
    ring, filler = sampler.ring, _Filler(sampler, source)
    keep_ids = order.fits(sampler.layout.capacity)
    if not keep_ids:
        ring.seek(order.end - order.rows)
    with progress_bar(progress, "loading", order.rows) as advance:
        for run in order.runs():
            if keep_ids:
                ring.seek(int(run.notes["id"][0]))
            filler.write(run)
            advance(len(run))
    if source.counts:  # so that a rate limiter carries on where it was
        ring.count(max(0, source.counts[0] - filler.steps), source.counts[1])
    nothing = Recipe({})  # a draw sets the default priority
    ring.sample(nothing.plan, nothing.empty(1), None, 0.0, True, False)


def restore(sampler: Sampler, path: Any, progress: bool) -> int:
    sampler.ring.require_writable()
    with open_source(path, episodes=sampler.layout.episodes) as source:
        _require_same_fields(source, sampler.layout)
        order, filler = Order(source), _Filler(sampler, source)
        with progress_bar(progress, "restoring", 2 * order.rows) as advance:
            for step in filler.convert, filler.write:
                for run in order.runs():
                    step(run)
                    advance(len(run))
        return filler.steps


def _require_same_fields(source: Source, layout: RingLayout) -> None:
    theirs, ours = source.layout.schema.leaves, layout.schema.leaves
    for path in {**ours, **theirs}:
        shapes = [fields[path].shape if path in fields else "none" for fields in (ours, theirs)]
        if shapes[0] != shapes[1] and set(shapes) != {(), (1,)}:
            raise ValueError(
                f"{label(path)}: the buffer has {shapes[0]}, and {source.what} has {shapes[1]}"
            )
    if source.layout.frame_stack != layout.frame_stack:
        raise ValueError(
            f"frame_stack: {source.what} has {source.layout.frame_stack}, not {layout.frame_stack}"
        )


class _Filler:
    def __init__(self, sampler: Sampler, source: Source) -> None:
        self._ring, self._layout, self._source = sampler.ring, sampler.layout, source
        self._theirs: Schema = source.layout.schema
        self._inlet = inlet_for(self._ring, self._layout, sampler.heap, self._layout.row_schema())
        self._tails: dict[int, tuple[int, list[int]]] = {}  # by writer: last id in the file, chain
        self.steps = 0

    def convert(self, block: Block) -> tuple[list[Array], Any]:
        leaves = self._inlet.schema.convert((), self._theirs.nest(block.fields), batched=True)
        return leaves, self._leaf_values(block)

    def write(self, block: Block) -> None:
        leaves, values = self.convert(block)
        links = self._links(block) if self._layout.episodes else None
        self._inlet.write_leaves(leaves, 0, values, Deadline(None), links)
        self.steps += int(block.steps().sum())
        if links:
            self._remember_tails(block, links)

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
            values = _priorities.encode(self._ring, priorities) & np.uint32(_core.GIVEN - 1)
        return values | block.notes["given"] * np.uint32(_core.GIVEN)

    def _links(self, block: Block) -> Links:
        """A chain for each unbroken stretch of one writer's rows."""
        notes = block.notes
        order = np.argsort(notes["writer"], kind="stable")
        writer, ids, previous = (notes[key][order] for key in ("writer", "id", "previous"))
        starts = np.append(True, (writer[1:] != writer[:-1]) | (previous[1:] != ids[:-1]))
        chains = np.full((int(starts.sum()), 3), -1)
        # Tokens of no seat, so of a dead writer: an episode that is left open counts as truncated.
        bits = np.random.default_rng(secrets.randbits(64)).integers(2**52, size=len(chains))
        chains[:, 0] = bits >> 31 << 42 | bits & 0x7FFFFFFF
        for lane, (key, before) in enumerate(
            zip(writer[starts].tolist(), previous[starts].tolist(), strict=True)
        ):
            last, chain = self._tails.pop(key, (None, None))
            if last == before:
                chains[lane] = chain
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
