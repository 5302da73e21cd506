"""Writing a file's blocks into a ring, with their priorities and links."""

import secrets
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._errors import FormatError
from .._ring.priorities import LeafValues, encode_priorities
from .._ring.ring import Ring
from .._ring.steps import WRITER, StepLayout, new_chains
from .._ring.write import Links, RowWriter
from .._shm.exiting import file_work
from .._shm.interrupts import counted
from .._storage.blocks import Block
from .._storage.formats import RowFile
from .._values.types import Array


class Prepared(NamedTuple):
    """A block as the core takes it."""

    block: Block
    arrays: list[Array]
    leaf_values: LeafValues | None
    steps: Array  # for each row, whether it counts in the ring's length
    links: Links | None = None
    has_fragments: bool = False  # some steps may lack the frames before them


def importer_for(ring: Ring, source: RowFile) -> "Importer":
    kind = _StepImporter if isinstance(ring.layout, StepLayout) else Importer
    return kind(ring, source)


class Importer:
    """Each block, with its images converted, goes through `prepare`, `write` and `note_written`.

    Any of those can be tried again if it fails before a row is stored. `steps` counts the rows that
    add to the ring's length.
    """

    def __init__(self, ring: Ring, source: RowFile) -> None:
        self._core, self._layout, self._source = ring.core, ring.layout, source
        self._writer = RowWriter(ring, ring.layout.row_schema())
        self.steps = 0

    def verify(self, block: Block) -> None:
        """Raises what writing it would, and stores nothing."""
        arrays = Importer.prepare(self, block).arrays
        if self._layout.in_store:
            self._core.require_room(self._writer.form, (), self._writer.named(arrays))

    def prepare(self, block: Block) -> Prepared:
        named = self._source.layout.schema.nest(block.fields)
        arrays = self._writer.schema.convert((), named, batched=True)
        return Prepared(block, arrays, self._leaf_values(block), block.steps())

    def write(self, prepared: Prepared) -> None:
        steps = int(np.count_nonzero(prepared.steps))
        try:
            with file_work():  # so that an exit does not wait for the rest of the file
                self._write_counted(prepared)
        except BaseException as error:
            self.steps += int(np.count_nonzero(prepared.steps[: getattr(error, "stored", 0)]))
            raise
        self.steps += steps
        if prepared.has_fragments:
            self._core.note_gap()

    @counted
    def _write_counted(self, prepared: Prepared) -> None:
        self._writer.write_arrays(
            prepared.arrays, prepared.leaf_values, None, prepared.links, imported=True
        )

    def note_written(self, prepared: Prepared) -> None:
        pass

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


class _StepImporter(Importer):
    """Also links each writer's rows again, under their new ids."""

    def __init__(self, ring: Ring, source: RowFile) -> None:
        super().__init__(ring, source)
        self._tails: dict[int, tuple[int, list[int]]] = {}  # by writer: last id in the file, chain

    def prepare(self, block: Block) -> Prepared:
        """With a chain for each unbroken stretch of one writer's rows."""
        notes, stack = block.notes, self._layout.frame_stack
        order = np.argsort(notes["writer"], kind="stable")
        writer, ids, previous = (notes[key][order] for key in ("writer", "id", "previous"))
        starts = np.append(True, (writer[1:] != writer[:-1]) | (previous[1:] != ids[:-1]))
        chains, is_new = new_chains([0] * int(starts.sum())), np.zeros(int(starts.sum()), bool)
        for place, (key, before) in enumerate(
            zip(writer[starts].tolist(), previous[starts].tolist(), strict=True)
        ):
            last, chain = self._tails.get(key, (None, []))
            if last == before:
                chains[place] = chain
            else:  # of no living writer, so that an episode left open counts as truncated
                chains[place, WRITER], is_new[place] = (
                    _core.seatless_token(secrets.randbits(64)),
                    True,
                )
        chain_of, sorted_chains = np.empty_like(order), np.cumsum(starts) - 1
        chain_of[order] = sorted_chains
        first_rows = np.flatnonzero(starts)[is_new, None] + np.arange(stack)
        are_frames = np.append(notes["index"][order] < 0, np.zeros(stack, bool))[first_rows]
        is_whole = are_frames.all() and not starts[first_rows[:, 1:]].any()
        links = Links(chains, chain_of, np.ascontiguousarray(notes["index"]))
        return super().prepare(block)._replace(links=links, has_fragments=not is_whole)

    def note_written(self, prepared: Prepared) -> None:
        block, links = prepared.block, prepared.links
        assert links is not None and links.chain_of is not None
        writers, from_end = np.unique(block.notes["writer"][::-1], return_index=True)
        for writer, row in zip(writers.tolist(), (len(block) - 1 - from_end).tolist(), strict=True):
            if block.notes["last"][row]:
                self._tails.pop(writer, None)
            else:
                chain = links.chains[links.chain_of[row]].tolist()
                self._tails[writer] = int(block.notes["id"][row]), chain
