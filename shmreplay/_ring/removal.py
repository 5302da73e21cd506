"""`remove`: taking rows or whole episodes out, all of them or with an error."""

from typing import Any

from .. import _core
from .._arguments import brief
from .._shm.waiting import Deadline
from .._values.batch import ids_in
from .._values.convert import as_id_array
from .._values.types import Ids
from .ring import Ring
from .update import PATIENCE, await_rows, refuse_beside_a_log


def used_ids(ring: Ring, ids: Any) -> Ids:
    """As a vector. An id from the future is refused, since it would come to mean another row."""
    if callable(ids) or type(ids) is dict or callable(getattr(ids, "ids", None)):
        raise TypeError(f"ids: expected ids, got {brief(ids)}; pass buffer.select(...).ids()")
    flat = as_id_array(ids_in(ids), ring.end)[0]
    if len(flat) and (least := int(flat.min())) < -1:
        raise ValueError(f"ids: expected ids or -1, got {least}")
    if len(flat) and (newest := int(flat.max())) >= (end := ring.end()):
        raise ValueError(
            f"ids: no row has had the id {newest} yet, as the next is {end}; ids come from this "
            "buffer's own calls, such as ids()"
        )
    return flat


def require_removable(ring: Ring) -> None:
    refuse_beside_a_log(ring, "removing", "rows; leave bad rows out before you add them")


def remove_rows(ring: Ring, ids: Ids, timeout: float | None, openings_too: bool = False) -> int:
    core, layout, deadline = ring.core, ring.layout, Deadline(timeout)
    is_linked = layout.has_episodes
    left = core.episode_rows(ids, layout.frame_stack, openings_too) if is_linked else ids.copy()
    removed, any_is_left = core.remove(left, False)
    try:
        while any_is_left:
            # Once it has begun, only rows that were taken at that very moment are left.
            await_rows(
                ring, left := left[left >= 0], deadline.with_at_least(PATIENCE * bool(removed))
            )
            more, any_is_left = core.remove(left, True)
            removed += more
    finally:
        _core.note_stored(removed)
    return removed
