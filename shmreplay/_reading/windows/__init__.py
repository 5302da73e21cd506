"""Windows: which rows are read around an id, and what batch they make.

`window.py` turns a call's keywords into one checked, frozen `Window`. Each other file is one kind
of window, which every call takes once it is imported here. The class below only tells type
checkers the keywords.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from ..._values.nesting import Key
from . import pairs, sequences, transitions  # noqa: F401
from .hindsight import Hindsight


class WindowKeywords(TypedDict, total=False):
    """All but `length`, `min_gap` and `max_gap`. Signatures name those, for their result's type."""

    fields: Iterable[Key] | None
    n_step: int | None
    gamma: float | None
    future: str | float | None
    offsets: Mapping[Any, Iterable[int]] | None
    hindsight: Hindsight | None
    burn_in: int | None
    stride: int | None
    pad: bool | Literal["edge", "terminated"] | None
    joined: bool | None
    first_only: Iterable[Key] | None
    same_episode: bool | None
