"""`update`: rewriting fields of stored rows, all of them or with an error."""

from typing import Any

from .. import _core
from .._shm.waiting import FOREVER, Deadline, wait
from .._values.convert import as_id_array, one_row_each, outline
from .._values.convert_ragged import fit_variable, has_own_length
from .._values.schema import label
from .._values.types import Ids
from .ring import Ring
from .write import RowWriter

_KEPT = 32
PATIENCE = 1.0  # seconds: for a call that has begun, or a thread that may be waiting for itself


def update_rows(ring: Ring, ids: Any, values: dict[str, Any], timeout: float | None) -> int:
    if not values:
        raise TypeError("update() needs at least one field, as in update(ids, reward=...)")
    deadline, writer = FOREVER if timeout is None else Deadline(timeout), _writer_of(ring, values)
    left, axes = as_id_array(ids, ring.end)[0].copy(), outline(ids)
    refuse_beside_a_log(ring, "update()", "old values; add each row once it is complete")
    if "reward" in values:
        ring.core.expect_new_rewards()

    def attempt(named: dict[str, Any], insists: bool) -> int | None:
        # With all rows free the core hardly ever waits. If it must, it has changed some already.
        patience = deadline.with_at_least(PATIENCE)
        return ring.core.update(writer.form, (), named, left, False, insists, patience)

    changed = attempt(values, False) if len(axes) == 1 else None
    if changed is None:  # the values are unusual, or a row is taken
        changed = attempt(named := _converted(writer, values, axes, len(left)), False)
    if changed is None:
        await_rows(ring, left, deadline)
        changed = attempt(named, True)
    assert changed is not None
    return changed


def refuse_beside_a_log(ring: Ring, call: str, kept_and_remedy: str) -> None:
    ring.core.require_writable()
    if ring.is_recorded():
        raise ValueError(
            f"{call} is refused while a log is recorded, which would keep the {kept_and_remedy}, "
            "or use save() instead of record()"
        )


def _converted(
    writer: RowWriter, values: dict[str, Any], axes: tuple[int, ...], count: int
) -> dict[str, Any]:
    """As the core takes them, with one leading axis in place of the ids' `axes`."""
    part = writer.schema
    is_one = not axes and count == 1  # and so its values have no leading axis
    rows = [
        fit_variable(value, field, label(path), 0 if is_one else len(axes) or 1)
        if has_own_length(value, field)
        else [value]
        if is_one and outline(value) == field.shape
        else one_row_each(value, axes, field.shape)
        for value, (path, field) in zip(part.in_order(values), part.fields.items(), strict=True)
    ]
    arrays = part.convert((), part.nest(rows), batched=True, rows=count, rows_of="one for each id")
    return writer.named(arrays)


def await_rows(ring: Ring, ids: Ids, deadline: Deadline) -> None:
    """Waits until each row has been free once. With many short views, all may never be at once."""

    def all_were_free() -> bool:
        nonlocal ids
        ring.core.size()  # which recovers the dead
        ids = ids[ring.core.stamps(ids) & _core.STATE_BITS >= _core.HELD]
        return not len(ids)

    what = "rows that a view holds, or another process updates"
    if deadline.forever and ring.is_held_by_this_thread():
        deadline, what = Deadline(PATIENCE), f"{what}; leave this thread's view first"
    wait(ring.core, all_were_free, deadline, what)


def _writer_of(ring: Ring, values: dict[str, Any]) -> RowWriter:
    """The writer is kept for the next call, unless a value is a dict, whose keys may change."""
    schema, names = ring.layout.schema, tuple(values)
    if not (writer := ring.updaters.get(names)):
        writer = RowWriter(ring, schema.part(values))
        if len(ring.updaters) < _KEPT and not any(type(schema.structure[n]) is dict for n in names):
            ring.updaters[names] = writer
    return writer
