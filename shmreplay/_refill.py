"""`out=`: sampling into a batch from an earlier call."""

from typing import Any

import numpy as np

from ._arguments import brief
from ._batch import Batch, Borrowed
from ._device import to_device
from ._filling import Filling
from ._recipe import IDS, Recipe


def require_suitable(out: Any, recipe: Recipe, n: int, device: Any) -> None:
    if not isinstance(out, Batch):
        raise TypeError(f"out: expected a Batch from an earlier call, got {brief(out)}")
    arrays, outputs = out._arrays, [output.unpacked() for output in recipe.outputs]
    if isinstance(out, Borrowed):
        raise ValueError("out: a view is the buffer's own memory; pass a batch from sample()")
    if tuple(out) != recipe.names or len(arrays) != len(outputs) + 3:
        raise ValueError(f"out: expected a batch of {', '.join(recipe.names)}, got {out!r}")
    is_numpy = isinstance(out.ids, np.ndarray)
    for array, output in zip(arrays, outputs, strict=False):
        dtype = output.column.dtype
        if array.shape != (n, *output.shape) or (
            array.dtype != dtype if is_numpy else str(array.dtype) != f"torch.{dtype}"
        ):
            raise ValueError(
                f"out: expected an array of {dtype} {(n, *output.shape)}, "
                f"got {array.dtype} {tuple(array.shape)}"
            )
    if device is not None and (is_numpy or out.ids.device.type != device.type):
        raise ValueError(f"out: expected tensors on {device}; leave device out to follow out's")


def refill(out: Batch, recipe: Recipe, n: int, fill: Filling) -> Batch:
    """`out` itself, or if the batch is partial, one over the first rows of its arrays."""
    targets = out._arrays if n == out.size else [array[:n] for array in out._arrays]
    device = None if isinstance(out.ids, np.ndarray) else out.ids.device
    if not recipe.packed and (device is None or device.type == "cpu"):
        hosts = targets if device is None else [tensor.detach().numpy() for tensor in targets]
        filled = fill(recipe, recipe.plan.batch(n, hosts))
    else:
        filled = fill(recipe, recipe.empty(n))
        for target, array in zip(targets, to_device(filled, device and "cpu"), strict=True):
            target[: len(array)] = array
    size = len(filled[IDS])
    return out if size == out.size else recipe.batch([array[:size] for array in targets])
