"""A GPU as a destination. It reads a large batch out of the ring, and is sent a small one."""

import dataclasses
import weakref
from typing import Any

import numpy as np
import torch

from .. import _core
from .._ring.layout import ID, Column
from .._ring.plan import Arrays, Output, Plan
from .._ring.ring import Ring
from .._values.tensors import torch_dtype
from .._values.types import Array
from .gpu_memory import Bus, Parcel
from .planned import ChosenRows

DIRECT_BYTES = 256 << 10
_GAP_WORDS = 16  # a gap between two columns of up to this size is fetched, not skipped
_HEAD = Column(0, (2,), ID.dtype, ID.dtype)  # a row's stamp and id
_COMPUTED = range(_core.RETURN, _core.GAP + 1)  # the roles that copy no column


class _Located:
    """A plan that yields, in place of stored values, the heads of the rows that hold them."""

    def __init__(self, plan: Plan) -> None:
        wanted = [
            o if o.role in _COMPUTED else dataclasses.replace(o, column=_HEAD) for o in plan.outputs
        ]
        outputs = sorted(dict.fromkeys(wanted), key=lambda output: output.role in _COMPUTED)
        self.plan = Plan({"outputs": tuple(outputs)}, plan.walk)
        self.heads = sum(output.role not in _COMPUTED for output in outputs)
        self.sources = [outputs.index(output) for output in wanted]
        self.spans: list[range] = []  # the words of a row that hold the outputs' columns
        stored = [output.column for output in plan.outputs if output.role not in _COMPUTED]
        for column in sorted(stored, key=lambda column: column.offset):
            start, end = column.offset // 8, -(-(column.offset + column.nbytes) // 8)
            if self.spans and start <= self.spans[-1].stop + _GAP_WORDS:
                earlier = self.spans.pop()
                start, end = earlier.start, max(end, earlier.stop)
            self.spans.append(range(start, end))


class GpuGather:
    def __init__(self, bus: Bus, ring: Ring) -> None:
        self._bus, self._ring = bus, ring
        self._located: weakref.WeakKeyDictionary[Plan, _Located] = weakref.WeakKeyDictionary()

    def deliver(self, rows: ChosenRows, asked: int) -> Any:
        return rows.planned.batch(self._gather(rows))

    def _gather(self, rows: ChosenRows) -> Arrays:
        plan, n = rows.planned.plan, rows.size
        large = n * plan.nbytes >= DIRECT_BYTES and all(o.column.nbytes for o in plan.outputs)
        large = large and any(output.role not in _COMPUTED for output in plan.outputs)
        slots = self._bus.slots() if large and not plan.reads_a_store else None
        if slots is not None:
            results: list[torch.Tensor] = []
            with self._bus.side_stream(results):
                results += self._read_directly(rows, slots).flat()
            return Arrays.from_flat(results)
        parcel = Parcel(self._bus, [((n, *a.shape[1:]), a.dtype) for a in plan.allocate(0).flat()])
        pinned = Arrays.from_flat(parcel.arrays)
        arrays = rows.fill(plan, pinned, True)
        return Arrays.from_flat(parcel.send()) if arrays is pinned else self._send(arrays)

    def _send(self, arrays: Arrays) -> Arrays:
        return Arrays.from_flat(self._bus.send(arrays.flat()))

    def _read_directly(self, rows: ChosenRows, slots: torch.Tensor) -> Arrays:
        """The CPU draws, the device copies, and the CPU then checks the stamps, as for any read."""
        plan = rows.planned.plan
        if plan not in self._located:
            self._located[plan] = _Located(plan)
        located = self._located[plan]
        drawn = rows.fill(located.plan, located.plan.allocate(rows.size))
        heads, computed = drawn.outputs[: located.heads], drawn.outputs[located.heads :]
        stamps, ids = np.concatenate([head.reshape(-1, 2) for head in heads]).T.copy()
        wanted, places = self._distinct(ids % self._ring.layout.capacity, stamps != 0, heads, plan)

        sent = self._send(drawn._replace(outputs=[wanted, *places, *computed]))
        index, *sources = sent.outputs
        fetched = {span: _fetched(slots, span, index) for span in located.spans}
        outputs = [
            sources[source] if output.role in _COMPUTED else _cut(fetched, output, sources[source])
            for output, source in zip(plan.outputs, located.sources, strict=True)
        ]
        self._bus.wait()

        changed = (self._ring.core.stamps(ids) ^ stamps) >> _core.COUNT_SHIFT != 0
        changed &= stamps != 0
        if not changed.any():
            return sent._replace(outputs=outputs)
        for part in _split(changed, heads):
            drawn.ids[part.reshape(len(drawn.ids), -1).any(axis=1)] = -1
        return self._replace(rows, outputs, drawn)

    def _distinct(
        self, slots: Array, real: Array, heads: list[Array], plan: Plan
    ) -> tuple[Array, list[Array]]:
        """The slots to fetch, and for each head its place among them. Windows share many rows."""
        if not plan.walk.stack:
            return slots, [np.arange(len(slots))]
        wanted, places = np.unique(slots, return_inverse=True)
        return wanted, _split(np.where(real, places, len(wanted)), heads)

    def _replace(self, rows: ChosenRows, outputs: list[torch.Tensor], drawn: Arrays) -> Arrays:
        """Fills again where an id is -1. The CPU copies those, since it outruns any writer."""
        plan, n, spoiled = rows.planned.plan, len(drawn.ids), np.flatnonzero(drawn.ids < 0)
        arrays = drawn._replace(outputs=plan.allocate(n).outputs)  # untouched pages cost nothing
        if rows.fill(plan, arrays) is not arrays:
            # A partial batch, closed up: start again on the CPU.
            return self._send(rows.fill(plan, plan.allocate(rows.size)))
        sent = self._send(arrays._replace(outputs=[spoiled, *(a[spoiled] for a in arrays.outputs)]))
        index, *replacements = sent.outputs
        for output, replacement in zip(outputs, replacements, strict=True):
            _as_bytes(output).index_copy_(0, index, _as_bytes(replacement))
        return sent._replace(outputs=outputs)


def _split(flat: Array, heads: list[Array]) -> list[Array]:
    """Cuts a vector with a number for each head into arrays that are shaped as the heads are."""
    parts = np.split(flat, np.cumsum([head.size // 2 for head in heads])[:-1])
    return [part.reshape(head.shape[:-1]) for part, head in zip(parts, heads, strict=True)]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Because torch cannot index tensors of every dtype."""
    return tensor.view(len(tensor), -1).view(torch.uint8)


def _fetched(slots: torch.Tensor, words: range, index: torch.Tensor) -> torch.Tensor:
    """These words of these slots, and then a row of zeros, which padding points to."""
    rows = torch.empty((len(index) + 1, len(words)), dtype=slots.dtype, device=slots.device)
    torch.index_select(slots[:, words.start : words.stop], 0, index, out=rows[:-1])
    rows[-1] = 0
    return rows


def _cut(rows: dict[range, torch.Tensor], output: Output, places: torch.Tensor) -> torch.Tensor:
    """One column of these rows, on their device."""
    column: Any = output.column
    words = next(words for words in rows if column.offset // 8 in words)
    start = column.offset - 8 * words.start
    raw = rows[words].view(torch.uint8)[:, start : start + column.nbytes]
    values = raw.index_select(0, places.reshape(-1)).view(torch_dtype(column.stored))
    return values.view(len(places), *output.shape).to(torch_dtype(column.dtype))
