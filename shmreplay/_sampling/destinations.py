"""Destinations: whose memory a batch is copied to. Every sample and every take ends in one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol

from .. import _core
from .._arguments import brief
from .._ring.plan import Arrays
from .._ring.ring import Ring
from .._values.ragged import on_numbers
from .._values.tensors import has_dtype, is_tensor, resolve_device, tensor_maker, with_index
from .._values.types import Array, Spec
from .window import Order, Result, Window

if TYPE_CHECKING:
    import torch

GATHERING_DEVICES = ("cuda",)  # the kinds of device that can read a ring by themselves


class Destination(Protocol):
    def deliver(self, order: Order[Result]) -> Result: ...


def _in_new_arrays(order: Order[Any]) -> Arrays:
    window = order.window
    arrays = order.fill(window.plan, window.plan.allocate(order.size))
    return arrays if window.finish is None else _core.in_batch_memory(window.finish, arrays)


@dataclass
class NewMemory:
    make_tensor: Callable[[Array], Any] | None = None

    def deliver(self, order: Order[Result]) -> Result:
        arrays = _in_new_arrays(order)
        if make_tensor := self.make_tensor:
            arrays = arrays.map(
                on_numbers(make_tensor) if order.window.plan.has_any_length else make_tensor
            )
        return order.window.batch(arrays)


class Out(Generic[Result]):
    """`out=`: a result of an earlier call. A partial batch is the first rows of its arrays."""

    __slots__ = ("_out", "_size", "_targets")

    def __init__(self, out: Any, window: Window[Result], size: int, device: Any) -> None:
        if window.plan.has_any_length:
            raise ValueError(
                "out: values of any length need new memory for each batch; leave out= out, or "
                "those with fields="
            )
        self._out, self._size, self._targets = out, size, window.arrays_in(out)
        ids = self._targets.ids
        if device is not None and not (device == "cpu" and getattr(ids, "is_cpu", False)):
            _require_device(ids.device if is_tensor(ids) else None, resolve_device(device))

    def deliver(self, order: Order[Any]) -> Any:
        window, targets, size = order.window, self._targets, self._size
        if (filled := self._in_place(order, targets)) is None:
            _require_shapes(targets, window.specs, size)
            if is_tensor(targets.ids) and targets.ids.device.type == "cpu":
                filled = self._in_place(order, targets := targets.as_numpy())
        if filled is None:
            filled = _in_new_arrays(order)
            sources = filled.on("cpu") if is_tensor(targets.ids) else filled
            for target, source in zip(targets.flat(), sources.flat(), strict=True):
                target[: len(source)] = source
        is_full = filled is targets or len(filled.ids) == size
        return window.refilled(self._out, None if is_full else len(filled.ids))

    def _in_place(self, order: Order[Any], targets: Arrays) -> Arrays | None:
        """None if the core cannot fill them as they are."""
        window, size = order.window, self._size
        if window.finish or not window.plan.is_direct or order.size != size:
            return None
        if getattr(targets.ids, "shape", None) != (size,):
            return None
        try:
            return order.fill(window.plan, targets, True)
        except BufferError:
            return None


def _require_device(place: Any, wanted: Any) -> None:
    if (
        not place
        or place.type != wanted.type
        or (place.type != "cpu" and place != with_index(wanted))
    ):
        raise ValueError(f"out: expected tensors on {wanted}; leave device out to follow out's")


def _require_shapes(targets: Arrays, specs: list[Spec], size: int) -> None:
    if len(targets.outputs) != len(specs):
        raise ValueError(f"out: expected {len(specs)} arrays, got {len(targets.outputs)}")
    for array, (shape, dtype) in zip(targets.outputs, specs, strict=True):
        if not hasattr(array, "shape"):
            raise ValueError(
                f"out: expected an array of {dtype} {(size, *shape)}, got {brief(array)}"
            )
        if array.shape != (size, *shape) or not has_dtype(array, dtype):
            raise ValueError(
                f"out: expected an array of {dtype} {(size, *shape)}, "
                f"got {array.dtype} {tuple(array.shape)}"
            )


class Destinations:
    """One handle's. With a ring, a GPU reads that by itself."""

    def __init__(self, ring: Ring | None = None) -> None:
        self._ring = ring
        self._on_the_host: dict[Any, Destination] = {None: NewMemory()}
        self._gathering: dict[torch.device, Destination] = {}

    def choose(self, window: Window[Any], size: int, device: Any, out: Any) -> Destination:
        if out is not None:
            return Out(out, window, size, device)
        if (device is None or type(device) is str) and device in self._on_the_host:
            return self._on_the_host[device]
        name, device = device, resolve_device(device)
        if device.type not in GATHERING_DEVICES:
            return self._on_the_host.setdefault(str(name), NewMemory(tensor_maker(device)))
        if self._ring is None or window.finish or not window.plan.is_direct:
            return NewMemory(tensor_maker(device))
        self._ring.core.require_open()
        device = with_index(device)
        if device not in self._gathering:
            from .gpu_gather import GpuGather
            from .gpu_memory import bus_to

            gather = GpuGather(bus_to(device, self._ring), self._ring)
            self._ring.segment.attachment.before_close.callback(self._gathering.clear)
            self._gathering.setdefault(device, gather)
        return self._gathering[device]
