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


def to_device(arrays: list[Array], device: Any) -> list[Any]:
    """Tensors on `device`; on the CPU they are the arrays' own memory. None changes nothing."""
    if device is None:
        return arrays
    import torch

    tensors = list(map(torch.from_numpy, arrays))
    target = resolve(device)
    return tensors if target.type == "cpu" else [tensor.to(target) for tensor in tensors]
