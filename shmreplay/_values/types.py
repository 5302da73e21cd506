"""The types in public signatures. Other libraries' are protocols, so that none is imported."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, SupportsFloat, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]
Ids = NDArray[np.int64]
Spec = tuple[tuple[int, ...], np.dtype[Any]]  # the shape and dtype of one row of an array


class TorchDevice(Protocol):
    @property
    def type(self) -> str: ...

    @property
    def index(self) -> int | None: ...


class TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class Module(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


class Space(Protocol):
    """A gymnasium space."""

    @property
    def shape(self) -> tuple[int, ...] | None: ...

    def sample(self) -> Any: ...


class Parts(Protocol):
    """A `Ragged`."""

    lengths: Any


class VectorEnv(Protocol):
    """A gymnasium vector environment."""

    @property
    def num_envs(self) -> int: ...


Device: TypeAlias = str | int | TorchDevice
DType: TypeAlias = DTypeLike | TorchDType
Model: TypeAlias = Module | Mapping[str, "ArrayLike | Model"] | list[Any] | tuple[Any, ...]
VectorInfo: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Numbers: TypeAlias = ArrayLike | SupportsFloat
Value: TypeAlias = Numbers | Parts | Mapping[str, "Value"] | Sequence["Value"]
FileKeys: TypeAlias = Mapping[str, "str | tuple[str, ...] | FileKeys"]
