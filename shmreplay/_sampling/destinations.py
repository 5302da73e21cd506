"""Destinations: whose memory a batch is gathered into."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from .._ring.plan import Arrays, Plan
from .._ring.ring import Ring
from .._values.tensors import with_index
from .cpu_gather import CpuGather
from .request import Request
from .window import Result, Window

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
    device: "torch.device"

    def deliver(self, request: Request[Result]) -> Result:
        plan = request.window.plan
        arrays = self.gather.fill(request, plan, plan.allocate(request.size))
        return request.window.batch(arrays.on(self.device))


@dataclass
class GatheredByDevice:
    gather: Callable[[Request[Any]], Arrays]

    def deliver(self, request: Request[Result]) -> Result:
        return request.window.batch(self.gather(request))


class Refill:
    """`out=`: a result of an earlier call. A partial batch is the first rows of its arrays."""

    def __init__(
        self,
        gather: CpuGather,
        out: Any,
        window: Window[Any],
        size: int,
        device: "torch.device | None",
    ) -> None:
        self._gather, self._out, self._targets = gather, out, window.arrays_in(out)
        ids = self._targets.ids
        self._device = None if isinstance(ids, np.ndarray) else ids.device
        self._require_shapes(window.plan, size)
        if device is not None and (self._device is None or self._device.type != device.type):
            raise ValueError(f"out: expected tensors on {device}; leave device out to follow out's")

    def _require_shapes(self, plan: Plan, size: int) -> None:
        if len(self._targets.outputs) != len(plan.outputs):
            raise ValueError(f"out: expected a batch of this buffer's fields, got {self._out!r}")
        for array, packed in zip(self._targets.outputs, plan.outputs, strict=True):
            output = packed.unpacked()
            shape, dtype = (size, *output.shape), output.column.dtype
            same = str(array.dtype) == f"torch.{dtype}" if self._device else array.dtype == dtype
            if array.shape != shape or not same:
                raise ValueError(
                    f"out: expected an array of {dtype} {shape}, "
                    f"got {array.dtype} {tuple(array.shape)}"
                )

    def deliver(self, request: Request[Result]) -> Result:
        plan, targets, device = request.window.plan, self._targets, self._device
        if request.size < len(targets.ids):
            targets = targets.map(itemgetter(slice(request.size)))
        if not plan.packed and (device is None or device.type == "cpu"):
            hosts = targets if device is None else targets.map(lambda t: t.detach().numpy())
            plan.core.reuse(hosts)
            filled = self._gather.fill(request, plan, hosts)
        else:
            filled = self._gather.fill(request, plan, plan.allocate(request.size))
            for target, array in zip(
                targets.flat(), filled.on(device and "cpu").flat(), strict=True
            ):
                target[: len(array)] = array
        return request.window.refilled(self._out, len(filled.ids))


class Devices:
    """One handle's destination for each device, made when it is first asked for."""

    def __init__(self, ring: Ring, gather: CpuGather) -> None:
        self._ring, self._gather = ring, gather
        self._gathering: dict[torch.device, Destination] = {}

    def destination(self, device: "torch.device") -> Destination:
        if device.type not in GATHERING_DEVICES:
            return NewTensors(self._gather, device)
        self._ring.core.require_open()
        device = with_index(device)
        if device not in self._gathering:
            from .gpu_gather import GpuGather
            from .gpu_memory import bus_to

            gather = GpuGather(bus_to(device, self._ring), self._ring, self._gather)
            self._ring.segment.attachment.before_close.callback(self._gathering.clear)
            self._gathering.setdefault(device, GatheredByDevice(gather.gather))
        return self._gathering[device]
