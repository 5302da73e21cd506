"""Handing arrays to torch, which is imported only when someone asks for tensors."""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _core
from .._arguments import brief
from .types import Array

if TYPE_CHECKING:
    import torch

_ADDED_TO_NUMPY = 2  # as a dtype's `isbuiltin`


def require_torch(what: str, otherwise: str = "") -> None:
    """Imports it. A collector's machine may well have none."""
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        advice = f"pip install torch, or {otherwise}" if otherwise else "pip install torch"
        raise ModuleNotFoundError(
            f"{what} needs torch, which is not installed: {advice}", name="torch"
        ) from None


def resolve_device(device: Any) -> "torch.device":
    require_torch("a device", "give none, to get NumPy arrays")
    import torch

    if isinstance(device, torch.device):
        return device
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device: expected a torch device or 'auto', got {brief(device)}"
        ) from error


def usable_device(device: Any) -> "torch.device | None":
    """For a call that cannot be undone: a device that is not there raises now, not afterwards."""
    return None if device is None else _tried(resolve_device(device))


@functools.lru_cache(maxsize=64)
def _tried(device: "torch.device") -> "torch.device":
    tensor_maker(device)(np.zeros(1, np.float32))
    return device


def with_index(device: "torch.device") -> "torch.device":
    """Plain "cuda" means whichever device is current."""
    import torch

    plain = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if plain else device


@functools.lru_cache(maxsize=64)
def tensor_maker(device: "torch.device") -> Callable[[Array], Any]:
    """From an array to a tensor on `device`. On the CPU it is the array's own memory."""
    import torch

    if device.type == "cpu":
        return torch.from_numpy
    return lambda array: torch.from_numpy(array).to(device)


def to_device(arrays: list[Array], device: Any) -> list[Any]:
    """None changes nothing."""
    return arrays if device is None else list(map(tensor_maker(resolve_device(device)), arrays))


def stored_to_device(arrays: list[Array], device: Any) -> list[Any]:
    """As `to_device`, for arrays in their stored dtypes."""
    if device is None:
        return arrays
    make_tensor = tensor_maker(resolve_device(device))
    return [_to_tensor(array, make_tensor) for array in arrays]


def _to_tensor(array: Array, make_tensor: Callable[[Array], Any]) -> Any:
    """Between NumPy and torch, bfloat16 must travel as its bits."""
    if array.dtype.isbuiltin != _ADDED_TO_NUMPY:
        return make_tensor(array)
    return make_tensor(array.view(np.int16)).view(torch_dtype(array.dtype))


def _to_array(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy(force=True)
    import ml_dtypes

    return tensor.view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)


def has_dtype(array: Any, dtype: np.dtype[Any]) -> bool:
    """For an array or a tensor."""
    return bool(array.dtype == (torch_dtype(dtype) if is_tensor(array) else dtype))


@functools.cache
def dtype_name(dtype: Any) -> str:
    """The same for NumPy's and torch's."""
    return str(dtype).removeprefix("torch.")


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def has_numpy_view(value: Any) -> bool:
    """Whether it is a tensor whose memory NumPy can write to."""
    is_plain = is_tensor(value) and value.is_cpu and value.layout == sys.modules["torch"].strided
    return is_plain and not value.is_neg() and value.dtype != sys.modules["torch"].bfloat16


def write_to(target: Any, values: Any) -> None:
    """Into the first rows of an array or a tensor, even one that requires a gradient."""
    if is_tensor(target):
        target.detach()[: len(values)] = sys.modules["torch"].as_tensor(values, device="cpu")
    else:
        target[: len(values)] = _to_array(values) if is_tensor(values) else values


def address_of(array: Any) -> int:
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr())


def memory_of(array: Any) -> object:
    """Equal for arrays, or tensors, that are one under two names."""
    if isinstance(array, np.ndarray):
        return address_of(array), array.shape, array.strides, array.dtype
    return array.data_ptr(), array.shape, array.stride(), array.dtype, array.device


def copied(array: Any) -> Any:
    return array.clone() if is_tensor(array) else _core.in_batch_memory(array.copy)


def mover(device: "torch.device | None", *, copy: bool) -> Callable[[Any], Any]:
    """From an array or a tensor to a tensor on `device`, or with None to an array."""
    make_tensor = None if device is None else tensor_maker(device)

    def move(array: Any) -> Any:
        if type(array) is not np.ndarray and is_tensor(array):
            array = array.clone() if copy else array
            return _to_array(array) if device is None else array.to(device)
        array = np.asarray(array)  # from JAX, perhaps
        array = np.array(array) if copy or not array.flags.writeable else array
        return array if make_tensor is None else _to_tensor(array, make_tensor)

    return move


def take_rows(array: Any, rows: Array) -> Any:
    """A copy of these rows of an array or a tensor."""
    if not is_tensor(array):
        return array[rows]
    rows = rows.copy()  # torch takes no negative stride
    taken = indexable(array)[rows]
    return taken if taken.dtype == array.dtype else taken.view(array.dtype)


def indexable(tensor: Any) -> Any:
    """The same memory, with wide unsigned integers as signed ones, which torch can index."""
    if tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor
    return tensor.view(torch_dtype(np.dtype(f"i{tensor.element_size()}")))


def join(*arrays: Any, axis: int = 0) -> Any:
    """Arrays, or tensors, along an axis."""
    concatenate = sys.modules["torch"].cat if is_tensor(arrays[0]) else np.concatenate
    return concatenate(arrays, axis)


def largest(array: Any) -> Any:
    """Along the last axis of an array or a tensor."""
    return array.amax(-1) if is_tensor(array) else array.max(-1)


def use_own_cuda_stream(device: "torch.device | None") -> None:
    """For a new thread, which would start on GPU 0 and queue behind the default stream.

    By default its allocations and waits would also spoil another thread's capture of a CUDA graph.
    The stream is from torch's pool of 32, so a capture may still happen to be on the same one.
    """
    if device is not None and device.type == "cuda":
        import torch

        torch.cuda.set_device(device)
        if not torch.version.hip:
            thread_local = ctypes.byref(ctypes.c_int(1))
            if status := ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(
                thread_local
            ):
                raise RuntimeError(f"cuThreadExchangeStreamCaptureMode failed with error {status}")
        torch.cuda.set_stream(torch.cuda.Stream(device))


def settle(device: "torch.device | None") -> None:
    """Before tensors leave the thread that made them: its stream must have finished with them."""
    if device is not None and device.type == "cuda":
        import torch

        torch.cuda.current_stream(device).synchronize()


def hand_over(tensors: Iterable[Any], device: "torch.device | None") -> None:
    """In the thread that takes them over: no reuse of their memory until its stream is done."""
    if device is not None and device.type == "cuda":
        import torch

        stream = torch.cuda.current_stream(device)
        for tensor in tensors:
            tensor.record_stream(stream)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
