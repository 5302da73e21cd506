"""`Planned`: a window as one ring reads it. It has a `Plan`, and turns the arrays into a batch."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .. import _core
from .._arguments import brief
from .._ring.plan import Arrays, Plan, only_ids
from .._values.batch import Batch, Borrowed, first_rows
from .._values.nesting import Nesting
from .._values.tensors import has_dtype, is_tensor


class Planned:
    """Its batch has the plan's outputs as fields. Subclasses make other batches."""

    gaps: tuple[int, int] | None = None  # for pairs: the least and most steps to the partner
    # A last step in Python, such as relabelling: from the plan's outputs to the batch's.
    finish: Callable[[Arrays], Arrays] | None = None
    # If a later step is chosen at random: how many steps a reader must see to choose fairly.
    horizon = 0

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.fields: Nesting = plan  # of the batch

    def batch(self, arrays: Arrays) -> Any:
        return Batch(self.fields.nest(arrays[0]), arrays[1], arrays[2], arrays[3])

    def arrays_in(self, out: Any) -> Arrays:
        """The reverse of `batch`, for `out=`. Refuses a batch that has other keys."""
        names = self.fields.names
        if type(out) is not Batch:
            require_refillable(out, names)
        arrays = _core.arrays_in(
            Arrays, names, out._values, out.ids, out.weights, out.probabilities
        )
        if arrays is None:
            raise _other_keys(out, names)
        return arrays

    def refilled(self, out: Any, size: int | None) -> Any:
        """What the caller gets once `arrays_in(out)` is filled, or its first `size` positions."""
        return out if size is None else first_rows(out, size)

    def probe(self) -> Plan:
        """A plan that copies no field, and only tells which ids have this window."""
        return only_ids(self.plan.walk)


class ChosenRows(Protocol):
    """The rows of one batch, which a source has chosen and a destination has copied."""

    planned: Planned
    size: int  # `fill` lowers it if a partial batch falls short

    def fill(self, plan: Plan, arrays: Arrays, used: bool = False) -> Arrays:
        """Fills each position that has no id; or if the arrays are `used`, every position.

        The result is `arrays` itself, unless it was cut short or the plan is not direct.
        """


class CountedRows(ChosenRows, Protocol):
    """Those that count as sampled."""

    filled: Arrays  # what `fill` returned last


class Folded(Planned):
    """For `batches=`, and ids with several axes: it folds the positions into those axes.

    With a `beta`, the weights are made anew within each row of the last axis.
    """

    def __init__(self, flat: Planned, axes: tuple[int, ...], beta: float | None = None) -> None:
        super().__init__(flat.plan)
        self._flat, self._axes, self._beta = flat, axes, beta
        self.gaps, self.finish = flat.gaps, flat.finish

    def batch(self, arrays: Arrays) -> Any:
        self._weigh(arrays)
        return self._flat.batch(arrays.map(lambda a: a.reshape(*self._axes, *a.shape[1:])))

    def arrays_in(self, out: object) -> Arrays:
        return self._flat.arrays_in(out).map(self._unfold)

    def refilled(self, out: Any, size: int | None) -> Any:
        self._weigh(self.arrays_in(out).as_numpy())
        return self._flat.refilled(out, None)

    def _unfold(self, array: Any) -> Any:
        """The same memory, with the leading axes as one."""
        shape, count = tuple(getattr(array, "shape", ())), len(self._axes)
        contiguous = shape and (
            array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous
        )
        if shape[:count] != self._axes or not contiguous:
            raise ValueError(
                f"out: expected contiguous arrays that start with {self._axes}, got {shape}"
            )
        return array.reshape(math.prod(self._axes), *shape[count:])

    def _weigh(self, arrays: Arrays) -> None:
        if self._beta is not None:
            shares = arrays.probabilities.reshape(self._axes)
            arrays.weights[:] = weights_of(shares, self._beta).reshape(-1)


def weights_of(probabilities: Any, beta: float) -> Any:
    """Importance weights along the last axis of an array or a tensor. Their largest is 1."""
    least = probabilities.amin(-1) if is_tensor(probabilities) else probabilities.min(-1)
    return (least[..., None] / probabilities) ** beta


def require_refillable(out: object, names: tuple[str, ...], kind: type[Batch] = Batch) -> Batch:
    """`out`, if it has these keys and the attributes of this kind of batch."""
    if not isinstance(out, Batch):
        raise TypeError(f"out: expected a Batch from an earlier call, got {brief(out)}")
    if isinstance(out, Borrowed):
        raise ValueError("out: a view is the buffer's own memory; pass a batch from sample()")
    if tuple(out) != names:
        raise _other_keys(out, names)
    if out._attributes != kind._attributes:
        raise ValueError(f"out: expected a {kind.__name__}, got a {type(out).__name__}")
    return out


def _other_keys(out: Batch, names: tuple[str, ...]) -> ValueError:
    return ValueError(f"out: expected a batch of {', '.join(names)}, got {out!r}")


def require_pair(out: object) -> tuple[Any, Any]:
    if not (isinstance(out, tuple) and len(out) == 2):
        raise TypeError(f"out: expected the pair of batches from an earlier call, got {brief(out)}")
    return out


def require_array(target: Any, like: Any, name: str, missing: int = 0) -> None:
    """That `out` has a place to write such an array to, with room for the `missing` rows too."""
    shape = (len(like) + missing, *like.shape[1:])
    if is_tensor(target):
        is_expanded = any(
            n > 1 and not s for n, s in zip(target.shape, target.stride(), strict=True)
        )
        is_writable = not (target.is_meta or (is_expanded and target.numel()))
    else:
        is_writable = isinstance(target, np.ndarray) and target.flags.writeable
    if not (is_writable and target.shape == shape and has_dtype(target, like.dtype)):
        got = f"{target.dtype} {tuple(target.shape)}" if is_writable else brief(target)
        raise ValueError(
            f"out: expected an array of {like.dtype} {shape} to write {name} to, got {got}"
        )
