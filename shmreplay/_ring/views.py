"""Rows where they lie: arrays over the slots, and the `with` block that keeps some still."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._shm.interrupts import enters, uninterrupted
from .._values.batch import Batch
from .._values.nesting import Keys, Nesting, chosen, map_tree, path_in, with_paths
from .._values.schema import label
from .._values.types import Array
from .layout import Column
from .plan import Plan
from .ring import Ring

Release = Callable[[], None]


def _uncompressed(node: Any) -> Any:
    """A tree of columns without the compressed ones. A tuple that loses one becomes a dict."""
    if not isinstance(node, dict | tuple):
        return None if node.in_store else node
    children = node.items() if isinstance(node, dict) else enumerate(node)
    kept = {key: left for key, child in children if (left := _uncompressed(child))}
    return tuple(kept.values()) if isinstance(node, tuple) and len(kept) == len(node) else kept


class InPlace(Nesting):
    """`fields` where they lie. Compressed ones lie elsewhere: they are left out, or need `plan`."""

    def __init__(self, ring: Ring, fields: Keys, *, leave_out: bool = True) -> None:
        columns = ring.layout.schema.nest(ring.layout.columns.values())
        named = [path_in(columns, key, "fields") for key in fields or ()]
        for path, column in with_paths(chosen(columns, fields)):
            if column.is_variable:
                raise ValueError(
                    f"{label(path)} is of any length, so its values do not lie side by side and "
                    "cannot be read in place; copy them, or use view(fields=...) for the others"
                )
            if column.in_store and leave_out and path in named:
                raise ValueError(f"{label(path)} is compressed, so it cannot be read in place")
        self.tree = chosen(_uncompressed(columns) if leave_out else columns, fields)
        super().__init__(self.tree)
        self._ring = ring
        self._columns: list[Column] = self.unnest(self.tree.values())
        # For a copy that stands in for a view, and so has the stored dtypes too.
        self.plan = Plan.of_columns(map_tree(lambda c: replace(c, dtype=c.stored), self.tree))

    def arrays(self, slots: slice, *, writable: bool) -> list[Array]:
        body, layout = self._ring.segment.body(writable=writable), self._ring.layout
        return [layout.view(body, column)[slots] for column in self._columns]


class View:
    """The `with` block. It keeps `owner`, so that the handle stays open as long as the view."""

    def __init__(self, owner: object, hold: Callable[[], tuple[Batch, Release]]) -> None:
        self._releases: list[Release] = []
        self._owner, self._hold = owner, hold

    @enters
    def __enter__(self) -> Batch:
        batch, release = self._hold()
        self._releases.append(release)
        return batch

    @uninterrupted
    def __exit__(self, *exception: object) -> None:
        self._releases.pop()()

    def __del__(self) -> None:
        for _ in range(len(getattr(self, "_releases", ()))):
            self.__exit__()
