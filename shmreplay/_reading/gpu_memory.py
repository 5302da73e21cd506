"""The way to a device's memory. All that is special to CUDA is in `CudaBus`."""

import contextlib
import ctypes
import logging
import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .. import _core
from .._arguments import brief
from .._ring.layout import RingLayout
from .._ring.ring import Ring
from .._shm.header import round_up
from .._shm.names import Name
from .._shm.segment import Segment
from .._values.tensors import torch_dtype
from .._values.types import Array, Spec

SWITCH = "SHMREPLAY_DIRECT_READS"
_PORTABLE_AND_MAPPED = 1 | 2
_log = logging.getLogger("shmreplay")


class Parcel:
    """Several arrays in one block of host memory, so that one transfer carries them all."""

    def __init__(self, bus: "Bus", specs: Sequence[Spec]) -> None:
        self._bus, self._specs, self._places, end = bus, specs, [], 0
        for shape, dtype in specs:
            start = round_up(end, 64)
            end = start + math.prod(shape) * dtype.itemsize
            self._places.append(slice(start, end))
        self._block = bus.allocate(end)
        host = self._block.numpy()
        self.arrays: list[Array] = [
            host[place].view(dtype).reshape(shape)
            for place, (shape, dtype) in zip(self._places, specs, strict=True)
        ]

    def send(self) -> list[torch.Tensor]:
        block = self._block.to(self._bus.device, non_blocking=True)
        # Each is copied out, on the device: one that is kept or saved must not bring the others.
        return [
            block[place].view(torch_dtype(dtype)).view(shape).clone()
            for place, (shape, dtype) in zip(self._places, self._specs, strict=True)
        ]


class Bus:
    """The CPU in the place of a GPU, so that all but `CudaBus` can be tested without one."""

    def __init__(self, device: torch.device, ring: Ring) -> None:
        self.device, self._segment, self._layout = device, ring.segment, ring.layout

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def send(self, arrays: Sequence[Array]) -> list[torch.Tensor]:
        parcel = Parcel(self, [(array.shape, array.dtype) for array in arrays])
        for target, array in zip(parcel.arrays, arrays, strict=True):
            target[...] = array
        return parcel.send()

    def slots(self) -> torch.Tensor | None:
        """The ring's rows as `[capacity, words]` that the device can read, if it can."""
        layout = self._layout
        rows = self._segment.body()[layout.rows_at :][: layout.capacity * layout.stride]
        return torch.from_numpy(rows.view(np.int64).reshape(layout.capacity, -1))

    @contextlib.contextmanager
    def side_stream(self, results: list[torch.Tensor]) -> Iterator[None]:
        """Work in the block does not queue behind the caller's, and `results` are safe after it."""
        yield

    def wait(self) -> None:
        """Returns once the device has done what it was given in `side_stream`."""


class CudaBus(Bus):
    def __init__(self, device: torch.device, ring: Ring) -> None:
        super().__init__(device, ring)
        self._threads = threading.local()
        self._slots: torch.Tensor | None = None
        in_memory = isinstance(ring.segment.attachment.place, Name)  # a file cannot be pinned
        self._tried = not in_memory or not _direct_reads_are_on()

    @property
    def _stream(self) -> Any:
        """A stream for each thread, so that a loader's workers do not wait for each other."""
        if not hasattr(self._threads, "stream"):
            self._threads.stream = torch.cuda.Stream(self.device)
        return self._threads.stream

    def allocate(self, size: int) -> torch.Tensor:
        # Torch keeps pinned blocks, and reuses one only when the transfers from it have finished.
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def slots(self) -> torch.Tensor | None:
        if not self._tried:
            self._tried = True
            try:
                self._slots = self._register()
            except (RuntimeError, OSError, TypeError, ValueError) as error:
                _log.warning(
                    "the GPU cannot read this buffer directly, so batches are copied: %s", error
                )
                with contextlib.suppress(RuntimeError):  # the next launch reports a pending error
                    torch.zeros(1, device=self.device).add_(1)
        return self._slots

    def _register(self) -> torch.Tensor:
        with torch.cuda.device(self.device):
            pinned = _Registration(self._segment, self._layout)
            slots = torch.as_tensor(pinned, device=self.device)
        if slots.data_ptr() != pinned.__cuda_array_interface__["data"][0]:
            raise RuntimeError("torch made a copy of it")
        return slots

    @contextlib.contextmanager
    def side_stream(self, results: list[torch.Tensor]) -> Iterator[None]:
        with torch.cuda.stream(self._stream):
            yield
        current = torch.cuda.current_stream(self.device)
        current.wait_stream(self._stream)
        for tensor in results:
            tensor.record_stream(current)

    def wait(self) -> None:
        self._stream.synchronize()


def _direct_reads_are_on() -> bool:
    """ROCm passes for CUDA in torch, but has no driver that `device_address` could ask."""
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SWITCH}: expected 0 or 1, got {brief(setting)}")
    return setting != "0" and not torch.version.hip


def device_address(host_address: int) -> int:
    """Where kernels see registered host memory. Torch does not offer this call."""
    address = ctypes.c_uint64()
    status = ctypes.CDLL("libcuda.so.1").cuMemHostGetDevicePointer_v2(
        ctypes.byref(address), ctypes.c_void_p(host_address), 0
    )
    if status:
        raise RuntimeError(f"cuMemHostGetDevicePointer failed with error {status}")
    return address.value


def bus_to(device: torch.device, ring: Ring) -> Bus:
    return CudaBus(device, ring) if device.type == "cuda" else Bus(device, ring)


class _Registration:
    """A mapping of its own, pinned for as long as a tensor refers to this object."""

    def __init__(self, segment: Segment, layout: RingLayout) -> None:
        segment.core.require_open()
        mapping: Any = _core.Mapping(segment.attachment.fd, segment.header.total_bytes)
        memory = np.frombuffer(mapping, np.uint8)
        runtime: Any = torch.cuda.cudart()
        status = int(
            runtime.cudaHostRegister(memory.ctypes.data, memory.size, _PORTABLE_AND_MAPPED)
        )
        if status:
            raise RuntimeError(f"cudaHostRegister failed with error {status}")
        unregister = weakref.finalize(self, _unregister, runtime, memory, os.getpid())
        unregister.atexit = False
        try:
            # Under WSL2 the two differ, and a kernel that used the host's would kill the context.
            if device_address(memory.ctypes.data) != memory.ctypes.data:
                raise RuntimeError("it sees host memory at another address")
        except BaseException:
            unregister()
            raise
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (layout.capacity, layout.stride // 8),
            "typestr": "<i8",
            "data": (memory.ctypes.data + segment.header.body_at + layout.rows_at, False),
            "version": 2,
        }


def _unregister(runtime: Any, memory: Array, owner: int) -> None:
    """`memory` stays mapped until this has returned."""
    if os.getpid() == owner:
        runtime.cudaHostUnregister(memory.ctypes.data)
