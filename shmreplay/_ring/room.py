"""What a write does when it cannot go on: it waits, and finds room for a store that is full."""

import errno
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import _core
from .._arguments import byte_size, warn_the_caller
from .._shm.header import round_up
from .._shm.interrupts import interrupted_safely, uninterrupted
from .._shm.room import FULL
from .._shm.segment import Segment
from .._shm.waiting import Deadline, wait
from .limiter import wait_to_add

_LEAST_STEP, _HUGE_PAGE = 256 << 10, 2 << 20
_MAKE_DO = 1.0  # seconds, after which a store that could not grow tries again


class Shortage(NamedTuple):
    """A store has no room for a row. All are bytes."""

    file_at: int  # where the store lies in its file; 0 if it does not grow
    size: int
    missing: int
    row_bytes: int
    least: int  # the size in which the row is sure to fit


class Room:
    """One handle's."""

    def __init__(self, segment: Segment, core: _core.Ring, *, in_small_steps: bool) -> None:
        self._attachment, self._core, self._in_small_steps = (
            segment.attachment,
            core,
            in_small_steps,
        )
        self._cause = ""  # of early evictions, once there may be some
        self._warned = self.could_not_grow = False

    @interrupted_safely
    def wait(self, go_on: Callable[[], Any], timeout: Any, limited: int) -> None:
        """The core calls this, with the rest of a write and the rows for the limiter to let in.

        Ctrl-C and the timeout end it only while it waits for another process.
        """
        deadline = timeout if isinstance(timeout, Deadline) else Deadline(timeout)
        wait_to_add(self._core, limited, deadline)

        def finish() -> bool:
            while state := go_on():
                has_begun, shortage = state
                if not shortage:
                    return False
                self._make(Shortage._make(shortage), has_begun)
            return True

        if not finish():
            wait(self._core, finish, deadline, self._obstacle, to_add=True)
        self._warn_of_evictions()

    def _obstacle(self) -> tuple[str, tuple[()]]:
        if not isinstance(self._core, _core.Queue):
            return "rows or room that a view holds, or that another process is writing", ()
        memory = ", whose values take all the memory that it can get" * self._core.is_short()
        return f"room in the queue, which is full with {self._core.glance():,} rows{memory}", ()

    @uninterrupted
    def _make(self, shortage: Shortage, has_begun: bool) -> None:
        """Lets the write go on: in new pages, by evicting rows, or in a queue by waiting."""
        remedy = self._attachment.place.remedy()
        try:
            remedy = self._grow(shortage) if shortage.file_at else ""
        except OSError as error:
            if error.errno not in FULL and not has_begun:
                raise
        if shortage.file_at and self._core.store_totals()[0] > shortage.size:
            return  # perhaps by a rival, which had the room that we missed
        if shortage.size < shortage.least:
            raise OSError(
                errno.ENOSPC,
                f"{self._attachment.place} needs {byte_size(shortage.least - shortage.size)} more "
                f"for one row, and no more can be had; {remedy or 'lower its ratio'}",
            )
        self.could_not_grow |= bool(shortage.file_at)
        self._cause = (
            f"there is no more memory for them; {remedy}"
            if shortage.file_at
            else "they compress worse than their ratio; lower that, or leave it out"
        )
        self._core.make_do(bool(shortage.file_at), _MAKE_DO, shortage.row_bytes)

    def _grow(self, shortage: Shortage) -> str:
        """Returns what to do if it could not. Writers that do this at once allocate the same bytes.

        The pages are mapped first and published last, so that what is stored can be read. A write
        waits for this, so it takes little at a time. A large store takes whole huge pages, which
        are quicker to read, unless it is to grow `in_small_steps`.
        """
        place, fd, page = self._attachment.place, self._attachment.fd, _core.LARGEST_PAGE
        file_at, size, missing = shortage.file_at, shortage.size, shortage.missing
        step = max(missing + missing // 256 + page, _LEAST_STEP)
        unit = _HUGE_PAGE if size // 16 > _HUGE_PAGE and not self._in_small_steps else page
        wanted = round_up(file_at + size + step, unit) - file_at
        available = min(wanted, size + self._room_to_grow(shortage) // page * page)
        grown = self._core.map_store(available)
        if grown > size and grown >= min(shortage.least, wanted):
            place.allocate(fd, file_at + size, file_at + grown)
            self._core.grow(grown)
        is_limited = grown < available
        return "raise the limit on address space (ulimit -v)" if is_limited else place.remedy()

    def _room_to_grow(self, shortage: Shortage) -> int:
        return self._attachment.place.room_to_grow(self._attachment.fd, shortage.size)

    def _warn_of_evictions(self) -> None:
        if self._cause and not self._warned and self._core.store_totals()[2]:
            self._warned = True
            warn_the_caller(
                f"{self._attachment.place} evicts rows before it is full, for want of room for "
                f"their values: {self._cause}",
                RuntimeWarning,
            )
