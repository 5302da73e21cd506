"""Handing arrays to torch, which is imported only when someone asks for tensors."""

from typing import TYPE_CHECKING, Any

from ._arguments import brief
from ._values import Array

if TYPE_CHECKING:
    import torch


def resolve(device: Any) -> "torch.device":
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


def with_index(device: "torch.device") -> "torch.device":
    """Plain "cuda" means whichever device is current."""
    import torch

    plain = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if plain else device


def to_device(arrays: list[Array], device: Any) -> list[Any]:
    """Tensors on `device`; on the CPU they are the arrays' own memory. None changes nothing."""
    if device is None:
        return arrays
    import torch

    tensors = list(map(torch.from_numpy, arrays))
    target = resolve(device)
    return tensors if target.type == "cpu" else [tensor.to(target) for tensor in tensors]


def settle(device: "torch.device | None") -> None:
    """Before tensors leave the thread that made them: its stream must have finished with them."""
    if device is not None and device.type == "cuda":
        import torch

        torch.cuda.current_stream(device).synchronize()


def hand_over(batches: Any, device: "torch.device | None") -> None:
    """In the thread that takes them over: no reuse of their memory until its stream is done."""
    if device is not None and device.type == "cuda":
        import torch

        stream = torch.cuda.current_stream(device)
        for batch in batches if isinstance(batches, tuple) else (batches,):
            for tensor in (*batch._arrays, *([batch.source] if hasattr(batch, "source") else ())):
                tensor.record_stream(stream)
