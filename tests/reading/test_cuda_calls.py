"""What is asked of CUDA, against a fake runtime whose device is the CPU."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import numbers

from shmreplay._reading import gpu_memory
from shmreplay._reading.destinations import require_device

THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, which ignores other threads' captures


class FakeCuda:
    """Torch's runtime and the driver in one."""

    def __init__(self):
        self.register_error = self.pointer_error = self.offset = 0
        self.registered, self.addresses_read = set(), []

    def cudaHostRegister(self, address, size, flags):
        if not self.register_error:
            self.registered.add(address)
        return self.register_error

    def cudaHostUnregister(self, address):
        self.registered.remove(address)

    def cuMemHostGetDevicePointer_v2(self, result, address, flags):
        assert address.value in self.registered
        result._obj.value = address.value + self.offset
        return self.pointer_error

    def as_tensor(self, memory, device):
        interface = memory.__cuda_array_interface__
        self.addresses_read.append(interface["data"][0])
        holder = SimpleNamespace(__array_interface__=interface | {"version": 3}, kept=memory)
        return torch.from_numpy(np.asarray(holder))


class FakeBus(gpu_memory.CudaBus):
    allocate, side_stream, wait = (
        gpu_memory.Bus.allocate,
        gpu_memory.Bus.side_stream,
        gpu_memory.Bus.wait,
    )


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: ("stream", device))
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: fake)
    monkeypatch.setattr(torch, "as_tensor", fake.as_tensor)
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": fake}.__getitem__)
    monkeypatch.setattr(gpu_memory, "bus_to", FakeBus)
    monkeypatch.setattr("shmreplay._reading.destinations.GATHERING_DEVICES", ("cpu",))
    monkeypatch.delenv("SHMREPLAY_DIRECT_READS", raising=False)
    return fake


def sample_twice():
    with numbers(8, 8) as buffer:
        for _ in range(2):
            batch = buffer.sample(100_000, device="cpu")
            assert torch.equal(batch["x"], batch.ids)


def test_a_device_that_sees_the_hosts_addresses_reads_the_ring(cuda, caplog):
    sample_twice()
    assert len(cuda.addresses_read) == 1 and not cuda.registered and not caplog.text


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("register_error", "cudaHostRegister failed"),
        ("pointer_error", "cuMemHostGetDevicePointer failed"),
        ("offset", "another address"),  # as under WSL2
    ],
)
def test_batches_are_copied_where_the_device_cannot_read_the_ring(fault, reason, cuda, caplog):
    setattr(cuda, fault, 4096)
    sample_twice()
    assert not cuda.addresses_read and not cuda.registered and caplog.text.count(reason) == 1


@pytest.mark.parametrize("why", ["ROCm", "0"])
def test_rocm_and_the_switch_turn_direct_reads_off(why, cuda, monkeypatch):
    if why == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "6.2")
    else:
        monkeypatch.setenv("SHMREPLAY_DIRECT_READS", why)
    sample_twice()
    assert not cuda.addresses_read


def test_a_switch_that_is_neither_0_nor_1_is_refused(cuda, monkeypatch):
    monkeypatch.setenv("SHMREPLAY_DIRECT_READS", "off")
    with pytest.raises(ValueError, match="SHMREPLAY_DIRECT_READS"):
        sample_twice()


def test_a_loaders_thread_has_its_own_device_stream_and_capture_mode(monkeypatch):
    thread, seen, target = threading.local(), [], torch.device("cuda", 1)

    def stream(name):
        return SimpleNamespace(synchronize=lambda: seen.append(f"waited for {name}"))

    def draw(*_):
        seen.append(getattr(thread, "device", "GPU 0"))
        return ()

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: stream("its own"))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(thread, "device", device))
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: setattr(thread, "stream", stream))
    monkeypatch.setattr(
        torch.cuda,
        "current_stream",
        lambda device: getattr(thread, "stream", stream("the learner's")),
    )
    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=lambda m: seen.append(m._obj.value))
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.__getitem__)
    monkeypatch.setattr("shmreplay._reading.source.RingSource.draw", draw)
    with numbers(4, 4) as buffer, buffer.loader(2, device=target) as loader:
        next(loader)
    assert seen[:3] == [THREAD_LOCAL, target, "waited for its own"]


def test_each_thread_reads_on_a_side_stream_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    with numbers(1) as buffer, ThreadPoolExecutor(1) as other:
        bus = gpu_memory.CudaBus(torch.device("cuda", 0), buffer._ring)
        assert bus._stream is bus._stream is not other.submit(lambda: bus._stream).result(60)


def test_out_on_another_gpu_is_refused(monkeypatch):
    first, second = (torch.device("cuda", index) for index in range(2))
    monkeypatch.setattr("shmreplay._reading.destinations.is_tensor", lambda _: True)
    out = SimpleNamespace(ids=SimpleNamespace(device=second))
    require_device(out, second)
    with pytest.raises(ValueError, match="expected tensors on cuda:0"):
        require_device(out, first)
