"""`offsets=`: a transition in which some keys have a time axis, around the drawn step."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ... import _core
from ..._arguments import brief, integer
from ..._ring.layout import Column
from ..._ring.plan import Output, Walk
from ..._values.nesting import Key, changed_at, is_key, path_in
from .window import MAX_STEPS

Offsets = tuple[tuple[Key, tuple[int, ...] | range], ...]
_FLAG = Column.word(0, "bool")


def as_offsets(name: str, given: Any) -> Offsets:
    """A range's numbers are checked later, when the window is planned."""
    if not isinstance(given, Mapping) or not all(map(is_key, given)):
        raise TypeError(
            f"{name}: expected a dict such as {{'action': range(8)}}, got {brief(given)}"
        )
    return tuple([(key, _hashable(key, steps)) for key, steps in given.items()])


def _hashable(key: Key, steps: Any) -> tuple[int, ...] | range:
    if type(steps) is range:
        return steps
    if isinstance(steps, str | bytes | Mapping | set) or not isinstance(steps, Iterable):
        raise TypeError(f"offsets: expected a list of steps for {brief(key)}, got {brief(steps)}")
    return _checked(key, steps)


def _checked(key: Key, steps: Iterable[Any]) -> tuple[int, ...]:
    name = f"offsets of {brief(key)}"
    some = itertools.islice(steps, MAX_STEPS + 1)
    numbers = tuple(
        n
        if type(n) is int and abs(n) < MAX_STEPS
        else integer(name, n, 1 - MAX_STEPS, MAX_STEPS - 1)
        for n in some
    )
    if not 0 < len(numbers) <= MAX_STEPS:
        raise ValueError(f"{name}: expected 1 to {MAX_STEPS:,} steps")
    return numbers


def at_offsets(
    tree: dict[str, Any], walk: Walk, offsets: Offsets, stored: dict[str, Any]
) -> tuple[dict[str, Any], Walk]:
    """Adds them to a transition's outputs and walk. `stored` is nested as a step's fields are."""
    stored = {key: node for key, node in stored.items() if key not in ("terminated", "truncated")}
    masks = {}
    for key, given in offsets:
        path, steps = path_in(stored, key, "offsets"), _checked(key, given)
        change = functools.partial(_at_offsets, steps, key)
        tree, masks[key] = changed_at(tree, path, change), change(Output(_core.MASK, _FLAG))
        ahead = max(steps) + 1
        if path[0] == "obs":
            next_key = f"next_{key}" if isinstance(key, str) else ("next_obs", *key[1:])
            tree = changed_at(tree, ("next_obs", *path[1:]), change)
            masks[next_key], ahead = (
                change(Output(_core.NEXT_MASK, _FLAG)),
                max(steps) + walk.n_step,
            )
        walk = walk._replace(burn_in=max(walk.burn_in, -min(steps)), steps=max(walk.steps, ahead))
    return tree | {"mask": masks}, walk


def _at_offsets(steps: tuple[int, ...], key: Key, output: Output) -> Output:
    if output.offsets:
        raise ValueError(f"offsets: {brief(key)} overlaps another key; name each part once")
    role = _core.FIRST if output.role == _core.RETURN else output.role
    return replace(output, role=role, axes=(len(steps), *output.axes), offsets=steps)
