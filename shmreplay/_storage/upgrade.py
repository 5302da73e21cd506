"""Giving a segment of an earlier release today's layout, if it has compressed fields.

A new file is built beside it and then takes its name, so a kill at any point leaves one of the two
whole. Everything but the compressed values is copied as it is: ids, links, priorities, counters,
and whatever dead processes left unfinished, which is then recovered as usual.
"""

import contextlib
import dataclasses
import errno
import os

import numpy as np

from .. import _core
from .._errors import FormatError
from .._ring.layout import ID, STAMP, Column, RingLayout
from .._ring.older import FIRST_WITH_STORES
from .._ring.ring import Ring
from .._ring.steps import RING_PARSERS
from .._ring.write import RowWriter
from .._shm.attachment import Attachment
from .._shm.creating import CREATOR_PATIENCE
from .._shm.header import REMOVED, Header, read_header
from .._shm.interrupts import safe_point
from .._shm.names import Place, exclusively, opened
from .._shm.seats import read_seats
from .._shm.segment import mapped, parsed, pause, require_whole
from .._shm.waiting import Deadline
from .._values.nesting import Path
from .._values.schema import Schema
from .._values.types import Array
from .atomic import replacing
from .blocks import block_rows


def upgrade(place: Place, force: bool) -> None:
    """Does nothing to any other file. Opening that will say whatever is wrong with it."""
    with contextlib.ExitStack() as stack:
        try:
            fd = stack.enter_context(opened(place))
            header = read_header(fd, str(place))
            if header is None or header.version >= FIRST_WITH_STORES:
                return
            old = parsed(header, RING_PARSERS, place)
        except (OSError, FormatError):
            return
        if isinstance(old, RingLayout) and old.is_outdated:
            _take_turn(place, fd, header, old, force)


def _take_turn(place: Place, fd: int, header: Header, old: RingLayout, force: bool) -> None:
    deadline = Deadline(CREATOR_PATIENCE)
    while place.leads_to(fd):
        with exclusively(fd, _core.UPGRADE_BYTE) as our_turn:
            if our_turn and place.leads_to(fd):
                return _replace(place, fd, header, old, force)
        if deadline.left() <= 0:
            raise TimeoutError(f"another process began to upgrade {place}, and has not finished")
        pause()
    return None


def _replace(place: Place, fd: int, header: Header, old: RingLayout, force: bool) -> None:
    with exclusively(fd, _core.PRESENCE_BYTE) as alone:
        if not alone:
            problem = (
                f"{place} is open in an earlier shmreplay; close it there, to have it upgraded"
            )
            raise OSError(errno.EBUSY, problem)
        require_whole(place, fd, force)
        layout = old.changed()
        new = dataclasses.replace(header, version=layout.version, body_bytes=layout.body_bytes)
        place.require_room(new.total_bytes)
        with replacing(place.path) as draft:
            place.reserve(draft.fileno(), new)
            shared = os.pread(fd, _core.SEATS_END - REMOVED.at, REMOVED.at)  # tags, and the seats
            os.pwrite(draft.fileno(), shared, REMOVED.at)
            source = np.frombuffer(_core.Mapping(fd, header.total_bytes), np.uint8)  # type: ignore[call-overload]
            nameless = Place(f"/proc/self/fd/{draft.fileno()}")
            with contextlib.closing(Attachment(nameless, new=False)) as attachment:
                _fill(
                    Ring(mapped(attachment, new, layout, ready=False)),
                    old,
                    source[header.body_at :],
                )
            new.mark_ready(draft.fileno())


def _fill(ring: Ring, old: RingLayout, source: Array) -> None:
    layout, core, body = ring.layout, ring.core, ring.segment.body()
    body[: old.rows_at] = source[: old.rows_at]
    head = Column(0, (layout.head_bytes,), np.dtype(np.uint8), np.dtype(np.uint8))
    for column, was in zip(
        (head, *layout.columns.values()), (head, *old.columns.values()), strict=True
    ):
        if not column.in_store:
            layout.view(body, column)[:] = old.view(source, was)
    if any(seat.pid for seat in read_seats(core)):
        core.orphan()  # as joining would: its last users were killed
    was_shut_down = core.is_shut_down()
    core.join()
    core.set_shut_down(False)
    for path in layout.in_store:
        _fill_field(ring, path, old, source)
    if core.store_totals()[2]:
        raise FormatError("its compressed values do not fit today's layout; it is unchanged")
    core.set_shut_down(was_shut_down)


def _fill_field(ring: Ring, path: Path, old: RingLayout, source: Array) -> None:
    layout, column, memory = ring.layout, ring.layout.columns[path], source[old.stores_at :]
    references = old.view(source, Column(old.columns[path].offset, (2,), ID.dtype, ID.dtype))
    field = dataclasses.replace(layout.schema.fields[path], shape=column.shape)
    writer, ids = RowWriter(ring, Schema({"value": field}), [column]), ring.stored_ids()
    if layout.head_bytes == _core.STEP_BYTES and path[0] != "obs":  # which opening rows lack
        stamps = layout.view(ring.segment.body(), STAMP)
        ids = ids[stamps[ids % layout.capacity] & _core.COUNTED != 0]
    for part in np.array_split(ids, 1 + len(ids) // block_rows(layout)):
        safe_point()
        values = np.zeros((len(part), column.nbytes), np.uint8)
        for row, (where, seal) in enumerate(references[part % layout.capacity].tolist()):
            if data := old.old_store.value(memory, where, seal, column.nbytes):
                values[row] = np.frombuffer(data, np.uint8)
            else:  # the earlier release would have dropped this row on reading it
                ring.core.evict(int(part[row]))
        arrays = [values.view(column.stored).reshape(len(part), *column.shape)]
        ring.core.update(writer.form, (), writer.named(arrays), part.copy(), True, True, 0)
