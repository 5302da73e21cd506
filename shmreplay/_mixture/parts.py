"""Which buffers can be mixed, and in which fields they differ."""

from typing import Any

import numpy as np

from .._arguments import brief, real
from .._buffer import RingBuffer
from .._values.nesting import Key, Path, path_in
from .._values.schema import label
from .._values.types import Array

_OBSERVATIONS = ("next_obs", "future_obs")  # keys of a batch that hold the field obs


def in_shares(pairs: list[Any]) -> tuple[list[RingBuffer], Array | None]:
    if not pairs or not all(
        isinstance(p, tuple | list) and len(p) == 2 and isinstance(p[0], RingBuffer) for p in pairs
    ):
        raise TypeError(
            f"expected (buffer, share) pairs, or buffers with by='priority', got {brief(pairs)}"
        )
    shares = np.array([real("share", share, 0) for _, share in pairs])
    if not shares.any():
        raise ValueError("expected some share above 0")
    return [buffer for buffer, _ in pairs], shares / shares.sum()


def as_one(buffers: list[Any]) -> list[RingBuffer]:
    if not buffers or not all(isinstance(buffer, RingBuffer) for buffer in buffers):
        raise TypeError(f"by='priority': expected buffers with no shares, got {brief(buffers)}")
    if len(rules := {buffer._access.mass_rule for buffer in buffers}) > 1:
        raise ValueError(f"by='priority': expected one alpha and eps in all buffers, got {rules}")
    return buffers


def stored_path(buffer: RingBuffer, key: Key) -> Path:
    """Where a batch's key leads among a buffer's fields; empty if it does not."""
    tree = buffer._access.schema.structure
    aliases = _OBSERVATIONS if hasattr(buffer, "sample_sequences") else ()
    try:
        first, *rest = path_in(tree | dict.fromkeys(aliases, tree.get("obs")), key, "fields")
    except ValueError:
        return ()
    return ("obs" if first in aliases else first, *rest)


def differences_between(buffers: list[RingBuffer]) -> dict[Path, str]:
    """For each field in which some buffer differs from the first: how."""
    first, found = buffers[0], {}
    for other in buffers[1:]:
        if first._access.kind != other._access.kind:
            raise TypeError(f"expected buffers of one kind, got {first!r} and {other!r}")
        ours, theirs = (
            {p: (f.shape, f.dtype.name) for p, f in b._access.schema.fields.items()}
            for b in (first, other)
        )
        for path in ours | theirs:
            if ours.get(path) != theirs.get(path):
                found[path] = (
                    f"{label(path)}: {first!r} has {ours.get(path)}, "
                    f"{other!r} has {theirs.get(path)}"
                )
    return found
