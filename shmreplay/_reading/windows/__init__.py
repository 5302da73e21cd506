"""Windows: which rows are read around an id, and what batch they make.

`window.py` turns a call's keywords into one checked, frozen `Window`. Each other file is one kind
of window, which every call takes once it is imported here. The classes below only tell type
checkers the keywords.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from ..._values.nesting import Key
from . import pairs, sequences, transitions  # noqa: F401
from .hindsight import Hindsight


class PairKeywords(TypedDict, total=False):
    fields: Iterable[Key] | None
    gamma: float | None
    same_episode: bool | None


class SequenceKeywords(PairKeywords, total=False):
    burn_in: int | None
    stride: int | None
    pad: bool | Literal["edge", "terminated"] | None
    joined: bool | None
    first_only: Iterable[Key] | None


class OneBatchKeywords(SequenceKeywords, total=False):
    n_step: int | None
    future: str | float | None
    hindsight: Hindsight | None
    offsets: Mapping[Any, Iterable[int]] | None
    length: int | None


class WindowKeywords(OneBatchKeywords, total=False):
    min_gap: int | None
    max_gap: int | None
