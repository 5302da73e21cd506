"""Which buffers can be mixed, and in which fields they differ."""

from typing import Any

import numpy as np

from .._arguments import brief, real
from .._reading.calls import Stored
from .._values.nesting import Key, Keys, Path, path_in
from .._values.schema import label
from .._values.types import Array

_OBSERVATIONS = ("next_obs", "future_obs")  # keys of a batch that hold the field obs


def in_shares(pairs: list[Any]) -> tuple[list[Stored], Array | None]:
    if not pairs or not all(
        isinstance(p, tuple | list) and len(p) == 2 and isinstance(p[0], Stored) for p in pairs
    ):
        raise TypeError(
            f"expected (buffer, share) pairs, or buffers with by='priority', got {brief(pairs)}"
        )
    shares = np.array([real("share", share, 0) for _, share in pairs])
    if not shares.any():
        raise ValueError("expected some share above 0")
    return [buffer for buffer, _ in pairs], shares / shares.sum()


def as_one(buffers: list[Any]) -> list[Stored]:
    if not buffers or not all(isinstance(buffer, Stored) for buffer in buffers):
        raise TypeError(f"by='priority': expected buffers with no shares, got {brief(buffers)}")
    if not all(buffer._source.has_the_rings_masses for buffer in buffers):
        raise ValueError(
            "by='priority' takes no selection with weight=, balance= or half_life=, whose masses "
            "are not priorities; give the parts shares"
        )
    layouts = [buffer._source.ring.layout for buffer in buffers]
    if len(rules := {(each.alpha, each.eps if each.alpha else None) for each in layouts}) > 1:
        raise ValueError(f"by='priority': expected one alpha and eps in all buffers, got {rules}")
    return buffers


class Agreement:
    """Which fields all of these buffers have alike. They must have at least one."""

    def __init__(self, buffers: list[Stored]) -> None:
        self._buffers, self._differences = buffers, _differences_between(buffers)
        self._agreed: set[Keys] = set()
        if not buffers[0]._source.ring.layout.schema.fields.keys() - self._differences.keys():
            raise ValueError(next(iter(self._differences.values())))

    def require(self, fields: Keys) -> None:
        if fields in self._agreed:
            return
        starts = [_stored_path(buffer, key) for buffer in self._buffers for key in fields or ()]
        for path, difference in self._differences.items():
            if not fields or any(start and path[: len(start)] == start for start in starts):
                raise ValueError(f"{difference}; sample the others with fields=")
        self._agreed.add(fields)


def _stored_path(buffer: Stored, key: Key) -> Path:
    """Where a batch's key leads among a buffer's fields; empty if it does not."""
    layout = buffer._source.ring.layout
    tree, aliases = layout.schema.structure, _OBSERVATIONS if layout.has_episodes else ()
    try:
        first, *rest = path_in(tree | dict.fromkeys(aliases, tree.get("obs")), key, "fields")
    except ValueError:
        return ()
    return ("obs" if first in aliases else first, *rest)


def _differences_between(buffers: list[Stored]) -> dict[Path, str]:
    """A message for each field in which some buffer differs from the first."""
    first, found = buffers[0], {}
    for other in buffers[1:]:
        layouts = first._source.ring.layout, other._source.ring.layout
        if layouts[0].kind != layouts[1].kind:
            raise TypeError(f"expected buffers of one kind, got {first!r} and {other!r}")
        ours, theirs = (
            {p: (f.shape, f.dtype.name) for p, f in layout.schema.fields.items()}
            for layout in layouts
        )
        for path in ours | theirs:
            if ours.get(path) != theirs.get(path):
                found[path] = (
                    f"{label(path)}: {first!r} has {ours.get(path)}, "
                    f"{other!r} has {theirs.get(path)}"
                )
    return found
