"""`Window`, and the one place where a call's keywords become one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Protocol, TypeVar

from ... import _core
from ..._arguments import suggestion
from ..._ring.plan import Plan
from ..._ring.ring import Ring
from ..._ring.steps import needs_episodes
from ..._values.nesting import Keys, as_keys, chosen
from ..planned import Planned

MAX_STEPS = 2**20
_KEPT = 32  # plans for each handle, since planning takes long
_ONLY_WHEN_DRAWING = "since it does not draw at random; `sample` and `loader` do"
_OF_OTHER_CALLS = {
    **dict.fromkeys(("beta", "replace", "newest", "batches"), _ONLY_WHEN_DRAWING),
    "out": "since it reads the next batch while you use this one",
    "partial": "since its batches are as full as they can be",
    "count": "which only `get` has; `sample`, loaders and epochs always count",
    **dict.fromkeys(("prefetch", "workers"), "which is for `loader` and `epoch`"),
    **dict.fromkeys(("seed", "rank", "world_size", "drop_last"), "which is for `epoch`"),
}
_OTHER_KEYWORDS = (*_OF_OTHER_CALLS, "device", "timeout")

_KINDS: list[type["Window"]] = []
Made = TypeVar("Made")


class Kept(Protocol):
    def __call__(self, make: Callable[..., Made], /, *arguments: Hashable) -> Made:
        """`make(ring, *arguments)`, which is kept for the next call with the same arguments."""


def keyword(default: Any, check: Callable[[str, Any], Any]) -> Any:
    """A field of a window. `check` gets its name and the caller's value, and gives what to keep."""
    return dataclasses.field(default=default, metadata={"check": check})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window:
    """One whole row. Each subclass is a kind of window on episodes, with its keywords as fields.

    It knows no buffer, so mixtures and shards hand one to each of their parts.
    """

    # The keywords that ask for this kind. The kind that has none is the default for episodes.
    chosen_by: ClassVar[tuple[str, ...]] = ()
    refusals: ClassVar[dict[str, str]] = {}  # the words for other kinds' keywords, if they need any

    fields: Keys = keyword(None, lambda name, given: as_keys(given, name))

    def __init_subclass__(cls) -> None:
        _KINDS.append(cls)

    def planned(self, kept: Kept) -> Planned:
        """For the ring behind `kept`."""
        return kept(_plan_rows, self.fields)


def _plan_rows(ring: Ring, fields: Keys) -> Planned:
    columns = ring.layout.schema.nest(ring.layout.columns.values())
    return Planned(Plan.of_columns(chosen(columns, fields)))


_KEYWORDS: dict[type[Window], dict[str, dataclasses.Field[Any]]] = {}


def _keywords_of(kind: type[Window]) -> dict[str, dataclasses.Field[Any]]:
    if kind not in _KEYWORDS:
        _KEYWORDS[kind] = {field.name: field for field in dataclasses.fields(kind)}
    return _KEYWORDS[kind]


def window_of(keywords: Mapping[str, Any], has_episodes: bool) -> Window:
    """None means not given. So does another kind's keyword at its default, such as `n_step=1`."""
    kind = _kind_for(keywords) if has_episodes else Window
    own, values = _keywords_of(kind), {}
    for name, given in keywords.items():
        if name not in own:
            _refuse_unless_idle(name, given, kind)
        elif given is not None:
            values[name] = own[name].metadata["check"](name, given)
    return kind(**values)


def _kind_for(keywords: Mapping[str, Any]) -> type[Window]:
    for kind in _KINDS:
        for name in kind.chosen_by:
            if keywords.get(name) is not None:
                return kind
    return next(kind for kind in _KINDS if not kind.chosen_by)


def _refuse_unless_idle(name: str, given: Any, kind: type[Window]) -> None:
    """For a keyword that this kind of window does not have."""
    others = [other for other in _KINDS if name in _keywords_of(other)]
    if name in _OF_OTHER_CALLS:
        raise TypeError(f"this call takes no {name!r}, {_OF_OTHER_CALLS[name]}")
    if not others:
        known = {*_OTHER_KEYWORDS, *(keyword for each in _KINDS for keyword in _keywords_of(each))}
        raise TypeError(f"this call takes no {name!r}; {suggestion(name, sorted(known))}")
    if given is None:
        return
    if kind is Window:
        raise needs_episodes(f"{name}=")
    field = _keywords_of(others[0])[name]
    if field.metadata["check"](name, given) == field.default:
        return
    if kind.chosen_by:
        what = kind.refusals.get(name, f"{name}=, which is for another kind of window")
        raise ValueError(f"{kind.chosen_by[0]}= takes no {what}")
    raise ValueError(f"{name}= needs {' or '.join(f'{other.chosen_by[0]}=' for other in others)}")


class Windows:
    """One handle's planned windows."""

    def __init__(self, ring: Ring) -> None:
        self._has_episodes = ring.layout.has_episodes
        self._kept: Any = functools.lru_cache(_KEPT)(lambda make, *given: make(ring, *given))
        self._by_keywords: dict[Hashable, Planned] = {}

    def planned(self, window: Window) -> Planned:
        return window.planned(self._kept)

    def named(self, keywords: dict[str, Any]) -> Planned:
        """Keywords of plain types are checked only the first time that they come."""
        key = _core.plain_key(keywords) if keywords else ()
        if not (planned := self._by_keywords.get(key)):
            planned = window_of(keywords, self._has_episodes).planned(self._kept)
            if key is not None:
                if len(self._by_keywords) >= _KEPT:
                    self._by_keywords.clear()
                self._by_keywords[key] = planned
        return planned
