"""Destinations: whose memory a batch is copied to. Every read ends in one."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from .. import _core
from .._ring.plan import Arrays
from .._ring.ring import Ring
from .._shm.interrupts import uninterrupted
from .._values.batch import Batch, first_of_pair, first_rows, from_halves, halves
from .._values.nesting import with_paths
from .._values.ragged import Ragged, is_text, on_numbers
from .._values.schema import label
from .._values.tensors import (
    has_numpy_view,
    is_tensor,
    resolve_device,
    tensor_maker,
    with_index,
    write_to,
)
from .planned import ChosenRows, Planned, require_array, require_pair, require_refillable

if TYPE_CHECKING:
    import torch

GATHERING_DEVICES = ("cuda",)  # the kinds of device that can read a ring by themselves
_ANY_LENGTH = (
    "out: values of any length need new memory for each batch; drop out=, or leave those values "
    "out with fields="
)


class Destination(Protocol):
    def deliver(self, rows: ChosenRows, asked: int) -> Any:
        """The batch of these rows. They are fewer than were `asked` for if it is partial."""


class NewArrays:
    def deliver(self, rows: ChosenRows, asked: int) -> Any:
        planned = rows.planned
        arrays = rows.fill(planned.plan, planned.plan.allocate(rows.size))
        if planned.finish:
            arrays = _core.in_batch_memory(planned.finish, arrays)
        return planned.batch(arrays)


class NewTensors:
    """A small batch for the CPU is read straight into tensors. Any other goes through arrays."""

    def __init__(self, device: "torch.device") -> None:
        self._make_tensor, self._is_cpu = tensor_maker(device), device.type == "cpu"

    def deliver(self, rows: ChosenRows, asked: int) -> Any:
        planned, tensors = rows.planned, None
        plan, make_tensor = planned.plan, self._make_tensor
        if self._is_cpu and plan.is_direct and not planned.finish:
            tensors = plan.core.allocate_tensors(Arrays, rows.size)
        if (arrays := rows.fill(plan, tensors or plan.allocate(rows.size))) is not tensors:
            if planned.finish:
                arrays = _core.in_batch_memory(planned.finish, arrays)
            arrays = arrays.map(on_numbers(make_tensor) if plan.has_any_length else make_tensor)
        return planned.batch(arrays)


NEW_ARRAYS = NewArrays()


@dataclass(slots=True)
class CopiedOut:
    """`out=`, by way of new arrays, so that it is unchanged if the read fails half way."""

    out: Any

    def deliver(self, rows: ChosenRows, asked: int) -> Any:
        return copy_into(self.out, NEW_ARRAYS.deliver(rows, asked), asked - rows.size)


@dataclass(slots=True)
class InPlaceOut:
    """`out=`, filled where it lies if the core can. `targets` are its arrays."""

    out: Any
    targets: Arrays

    def deliver(self, rows: ChosenRows, asked: int) -> Any:
        planned, targets = rows.planned, self.targets
        fits = rows.size == asked and getattr(targets.ids, "shape", None) == (asked,)
        if not (fits and planned.plan.is_direct) or planned.finish:
            return CopiedOut(self.out).deliver(rows, asked)
        try:
            filled = rows.fill(planned.plan, targets, True)
        except BufferError:  # the core takes only contiguous arrays of the right kind
            return self._through_numpy(rows, asked)
        return planned.refilled(self.out, None if filled is targets else len(filled.ids))

    def _through_numpy(self, rows: ChosenRows, asked: int) -> Any:
        """With an older torch, the core can fill CPU tensors only as NumPy's views of them."""
        tensors = self.targets.flat()
        if not all(map(has_numpy_view, tensors)):
            return CopiedOut(self.out).deliver(rows, asked)
        result = InPlaceOut(self.out, self.targets.as_numpy()).deliver(rows, asked)
        for tensor in tensors:
            if not tensor.is_inference():  # which has no version for autograd to check
                sys.modules["torch"].autograd.graph.increment_version(tensor)
        return result


@uninterrupted
def copy_into(out: Any, result: Any, missing: int) -> Any:
    """Copies a batch or a pair of arrays. Returns `out`; if rows are `missing`, its first ones."""
    batches = halves(result)
    targets = require_pair(out) if len(batches) > 1 else (out,)
    moves = [move for both in zip(targets, batches, strict=True) for move in _moves(*both, missing)]
    places = [_place_of(target) for target, source in moves if source.size]
    if len(set(places)) < len(places):
        raise ValueError("out: expected memory of its own for each array, and two have the same")
    for target, source in moves:
        write_to(target, source)
    if missing:
        return from_halves([first_rows(target, batches[0].size) for target in targets])
    return out


def _moves(out: Any, batch: Batch, missing: int) -> list[tuple[Any, Any]]:
    """Each array of `out` with the batch's that belongs there. It checks that all of them fit."""
    sources = _arrays_by_name(batch)
    if any(type(source) is Ragged or is_text(source) for source in sources.values()):
        raise ValueError(_ANY_LENGTH)
    targets = _arrays_by_name(require_refillable(out, tuple(batch), type(batch)))
    if targets.keys() != sources.keys():
        odd = min(targets.keys() ^ sources.keys())
        raise ValueError(f"out: expected a batch from such a call, and only one of them has {odd}")
    for name, source in sources.items():
        require_array(targets[name], source, name, missing)
    return [(targets[name], source) for name, source in sources.items()]


def _place_of(array: Any) -> tuple[Any, int]:
    if is_tensor(array):
        return array.device, array.data_ptr()
    return None, array.__array_interface__["data"][0]


def _arrays_by_name(batch: Batch) -> dict[str, Any]:
    fields = {label(path): array for path, array in with_paths(batch._values)}
    return fields | {f"`{name}`": getattr(batch, name) for name in batch._attributes}


def require_device(out: Any, device: Any) -> None:
    """A call that has both `out=` and `device=` must name the device that `out` is on."""
    ids = getattr(first_of_pair(out), "ids", None)
    if device is None or ids is None or (device == "cpu" and getattr(ids, "is_cpu", False)):
        return
    place, wanted = ids.device if is_tensor(ids) else None, resolve_device(device)
    if (
        not place
        or place.type != wanted.type
        or (place.type != "cpu" and place != with_index(wanted))
    ):
        raise ValueError(f"out: expected tensors on {wanted}; leave device out to follow out's")


class Destinations:
    """Those of one handle. A GPU can read the `ring` by itself, if there is one."""

    def __init__(self, ring: Ring | None = None) -> None:
        self._ring = ring
        self._on_the_host: dict[Any, Destination] = {None: NEW_ARRAYS}
        self._gathering: dict[torch.device, Destination] = {}

    def choose(self, planned: Planned, device: Any, out: Any, in_place: bool = True) -> Destination:
        if out is not None:
            if planned.plan.has_any_length:
                raise ValueError(_ANY_LENGTH)
            targets = planned.arrays_in(out)
            if device is not None:
                require_device(out, device)
            return InPlaceOut(out, targets) if in_place else CopiedOut(out)
        try:
            return self._on_the_host[device]
        except (KeyError, TypeError):
            return self._on(resolve_device(device), device, planned)

    def _on(self, device: "torch.device", given: Any, planned: Planned) -> Destination:
        if device.type not in GATHERING_DEVICES:
            return self._on_the_host.setdefault(given, NewTensors(device))
        if self._ring is None or planned.finish or not planned.plan.is_direct:
            return NewTensors(device)
        self._ring.core.require_open()
        device = with_index(device)
        if device not in self._gathering:
            from .gpu_gather import GpuGather
            from .gpu_memory import bus_to

            gather = GpuGather(bus_to(device, self._ring), self._ring)
            self._ring.segment.attachment.before_close.callback(self._gathering.clear)
            self._gathering.setdefault(device, gather)
        return self._gathering[device]


COPYING = Destinations()  # for rows that the CPU must copy: those of a queue or a reader
