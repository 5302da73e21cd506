"""Destinations: whose memory a batch is gathered into."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic, Protocol

import numpy as np

from .._arguments import brief
from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._values.batch import Batch, arrays_of, first_rows
from .._values.tensors import (
    has_dtype,
    is_tensor,
    resolve_device,
    tensor_maker,
    to_device,
    with_index,
)
from .._values.types import Array
from .cpu_gather import CpuGather
from .request import Request
from .window import Result, Window, require_refillable

if TYPE_CHECKING:
    import torch

GATHERING_DEVICES = ("cuda",)  # the kinds of device that have a gather of their own


class Destination(Protocol):
    def deliver(self, request: Request[Result]) -> Result: ...


@dataclass
class NewArrays:
    gather: CpuGather

    def deliver(self, request: Request[Result]) -> Result:
        plan = request.window.plan
        return request.window.batch(self.gather.fill(request, plan, plan.allocate(request.size)))


@dataclass
class NewTensors:
    gather: CpuGather
    make_tensor: Callable[[Array], Any]

    def deliver(self, request: Request[Result]) -> Result:
        plan = request.window.plan
        arrays = self.gather.fill(request, plan, plan.allocate(request.size))
        return request.window.batch(arrays.map(self.make_tensor))


@dataclass
class GatheredByDevice:
    gather: Callable[[Request[Any]], Arrays]

    def deliver(self, request: Request[Result]) -> Result:
        return request.window.batch(self.gather(request))


class Out(Generic[Result]):
    """`out=`: a result of an earlier call. A partial batch is the first rows of its arrays."""

    def __init__(
        self, out: Any, window: Window[Result], size: int, device: "torch.device | None"
    ) -> None:
        self._out, self._window = out, window
        self._targets = targets = window.arrays_in(out)
        plan = window.plan
        place = None if isinstance(targets.ids, np.ndarray) else targets.ids.device
        if plan.packed or not (plan.core.fits(targets) and len(targets.ids) == size):
            _require_shapes(targets, plan, size)
        _require_device(place, device)
        if place is not None and place.type == "cpu":
            self._targets = targets.map(lambda tensor: tensor.detach().numpy())
        self._in_place = not plan.packed and plan.core.fits(self._targets)

    def filled_by(self, fill: Callable[[Arrays], Arrays], size: int) -> Result:
        targets = self._targets
        if size < len(targets.ids):
            targets = targets.map(itemgetter(slice(size)))
        if self._in_place:
            filled = fill(targets)
        else:
            filled = fill(self._window.plan.allocate(size))
            sources = filled.on("cpu") if is_tensor(targets.ids) else filled
            for target, source in zip(targets.flat(), sources.flat(), strict=True):
                target[: len(source)] = source
        return self._window.refilled(self._out, len(filled.ids))


@dataclass
class Refill:
    gather: CpuGather
    out: Out[Any]

    def deliver(self, request: Request[Result]) -> Result:
        def fill(arrays: Arrays) -> Arrays:
            arrays.ids.fill(-1)
            return self.gather.fill(request, request.window.plan, arrays)

        result: Result = self.out.filled_by(fill, request.size)
        return result


def _require_device(place: Any, wanted: Any) -> None:
    if wanted is not None and (place is None or place.type != wanted.type):
        raise ValueError(f"out: expected tensors on {wanted}; leave device out to follow out's")


def _require_shapes(targets: Arrays, plan: Plan, size: int) -> None:
    if len(targets.outputs) != len(plan.outputs):
        raise ValueError(f"out: expected {len(plan.outputs)} arrays, got {len(targets.outputs)}")
    for array, (shape, dtype) in zip(targets.outputs, plan.unpacked_specs, strict=True):
        if not hasattr(array, "shape"):
            raise ValueError(
                f"out: expected an array of {dtype} {(size, *shape)}, got {brief(array)}"
            )
        if array.shape != (size, *shape) or not has_dtype(array, dtype):
            raise ValueError(
                f"out: expected an array of {dtype} {(size, *shape)}, "
                f"got {array.dtype} {tuple(array.shape)}"
            )


class Devices:
    """One handle's destination for each device, made when it is first asked for."""

    def __init__(self, ring: Ring, gather: CpuGather) -> None:
        self._ring, self._gather = ring, gather
        self._by_name: dict[str, Destination] = {}
        self._gathering: dict[torch.device, Destination] = {}

    def destination(self, device: Any) -> Destination:
        if type(device) is str and device in self._by_name:
            return self._by_name[device]
        name, device = device, resolve_device(device)
        if device.type not in GATHERING_DEVICES:
            return self._by_name.setdefault(
                str(name), NewTensors(self._gather, tensor_maker(device))
            )
        self._ring.core.require_open()
        device = with_index(device)
        if device not in self._gathering:
            from .gpu_gather import GpuGather
            from .gpu_memory import bus_to

            gather = GpuGather(bus_to(device, self._ring), self._ring, self._gather)
            self._ring.segment.attachment.before_close.callback(self._gathering.clear)
            self._gathering.setdefault(device, GatheredByDevice(gather.gather))
        return self._gathering[device]


def deliver_copy(batch: Batch, device: Any, out: Any) -> Batch:
    """For a batch that had to be finished on the host: the same destinations, one copy later."""
    if out is None:
        return batch if device is None else batch.to(device)
    targets = list(arrays_of(require_refillable(out, tuple(batch))))
    place = out.ids.device if is_tensor(out.ids) else None
    _require_device(place, None if device is None else resolve_device(device))
    sources = list(arrays_of(batch))
    suit = len(targets) == len(sources) and all(
        tuple(target.shape[1:]) == source.shape[1:]
        and len(target) >= len(source)
        and has_dtype(target, source.dtype)
        for target, source in zip(targets, sources, strict=True)
    )
    if not suit:
        raise ValueError(f"out: expected a batch from the same call, got {out!r}")
    for target, source in zip(targets, to_device(sources, place and "cpu"), strict=True):
        target[: len(source)] = source
    filled: Batch = out if out.size == batch.size else first_rows(out, batch.size)
    return filled


def require_size(out: Any, size: int, batches: int | None) -> None:
    axes = (size,) if batches is None else (batches, size)
    if isinstance(out, Batch) and tuple(out.ids.shape) != axes:
        raise ValueError(f"out: expected a batch of {axes}, got one of {tuple(out.ids.shape)}")
