"""The keywords of the sampling calls, for signatures that pass them on."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from .._values.nesting import Key
from .hindsight import Hindsight


class DrawOptions(TypedDict, total=False):
    beta: float
    replace: bool
    partial: bool
    newest: int | None
    batches: int | None
    fields: Iterable[Key] | None
    timeout: float | None


class TransitionOptions(DrawOptions, total=False):
    n_step: int
    future: str | float | None
    hindsight: Hindsight | None
    offsets: Mapping[Any, Iterable[int]] | None
    gamma: float


class SequenceOptions(DrawOptions, total=False):
    burn_in: int
    stride: int
    pad: bool | Literal["edge"]
    first_only: Iterable[Key]
    same_episode: bool


class PairOptions(DrawOptions, total=False):
    same_episode: bool
    gamma: float


class BatchOptions(TransitionOptions, SequenceOptions, total=False):
    length: int
