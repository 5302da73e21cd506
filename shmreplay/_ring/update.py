"""`update`: rewriting fields of stored rows, all of them or with an error."""

from typing import Any

import numpy as np

from .. import _core
from .._shm.waiting import Deadline, wait
from .._values.convert import as_id_array, one_row_each, outline
from .._values.convert_ragged import fit_variable, has_own_length
from .._values.schema import label
from .._values.types import Array, Ids
from .ring import Ring
from .write import RowWriter

_KEPT = 32
_BESIDE_OWN_VIEW = 1.0  # seconds that a thread waits by default if it may be waiting for itself


def update_rows(ring: Ring, ids: Any, values: dict[str, Any], timeout: float | None) -> int:
    if not values:
        raise TypeError("update() needs at least one field, as in update(ids, reward=...)")
    deadline, writer = Deadline(timeout), _writer_of(ring, values)
    part = writer.schema
    left, axes = as_id_array(ids, ring.end)[0].copy(), outline(ids)
    is_one = not axes and len(left) == 1  # and so its values have no leading axis
    rows = [
        fit_variable(value, field, label(path), 0 if is_one else len(axes) or 1)
        if has_own_length(value, field)
        else [value]
        if is_one and outline(value) == field.shape
        else one_row_each(value, axes, field.shape)
        for value, (path, field) in zip(part.in_order(values), part.fields.items(), strict=True)
    ]
    arrays = part.convert(
        (), part.nest(rows), batched=True, rows=len(left), rows_of="one for each id"
    )
    arrays = writer.encoded(arrays)
    ring.core.require_writable()
    if _core.byte_is_locked(ring.segment.attachment.fd, _core.LOG_BYTE):
        raise ValueError(
            "update() is refused while a log is recorded, which would keep the old values; add "
            "each row once it is complete, or use save() instead of record()"
        )
    changed = 0

    def try_all() -> bool:
        nonlocal left, arrays, changed
        while True:
            tried = left.copy()
            count, shortage = writer.update(left, arrays)
            changed += count
            if not np.count_nonzero(left >= 0):
                ring.room.warn_of_evictions()
                return True
            kept = (left >= 0) & _is_last(tried)  # or an earlier value would come after a later one
            left, arrays = left[kept], [array[kept] for array in arrays]
            if not (shortage and len(left)):
                return not len(left)
            ring.room.make(shortage)

    if try_all():
        return changed
    what = "rows that a view holds, or another process updates"
    if deadline.forever and ring.is_held_by_this_thread():
        deadline, what = Deadline(_BESIDE_OWN_VIEW), f"{what}; leave this thread's view first"
    try:
        wait(ring.core, try_all, deadline, what)
    except TimeoutError as error:
        error.add_note(f"{changed} rows were changed, and {len(left)} were not")
        raise
    return changed


def _writer_of(ring: Ring, values: dict[str, Any]) -> RowWriter:
    """Kept for the next call, unless it may name other parts of a dict."""
    schema, names = ring.layout.schema, tuple(values)
    if not (writer := ring.updaters.get(names)):
        writer = RowWriter(ring, schema.part(values))
        if len(ring.updaters) < _KEPT and not any(type(schema.structure[n]) is dict for n in names):
            ring.updaters[names] = writer
    return writer


def _is_last(ids: Ids) -> Array:
    is_last = np.zeros(len(ids), bool)
    is_last[len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]] = True
    return is_last
