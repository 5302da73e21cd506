"""What a write does when it cannot go on: it waits, and finds room for a store that is full."""

import errno
from collections.abc import Callable
from typing import Any

from .. import _core
from .._arguments import byte_size, warn_the_caller
from .._shm.header import round_up
from .._shm.room import FULL
from .._shm.segment import Segment
from .._shm.waiting import Deadline, wait
from .limiter import wait_to_add

# Where the store lies in its file (0 if it does not grow), its bytes, those that found no room, and
# the least in which the row is sure to fit.
Shortage = tuple[int, int, int, int]
_LEAST_STEP, _LARGEST_STEP, _HUGE_PAGE = 256 << 10, 32 << 20, 2 << 20
_MAKE_DO = 1.0  # seconds, after which a store that could not grow tries again


class Room:
    """One handle's."""

    def __init__(self, segment: Segment, core: _core.Ring) -> None:
        self._attachment, self._core = segment.attachment, core
        self._cause = ""  # of early evictions, once there may be some
        self._warned = False

    def wait(self, go_on: Callable[[], Any], timeout: Any, limited: int) -> None:
        """The core calls this, with the rest of a write and the rows for the limiter to let in."""
        deadline = timeout if isinstance(timeout, Deadline) else Deadline(timeout)
        wait_to_add(self._core, limited, deadline)
        done = due = 0

        def finish() -> bool:
            nonlocal done, due
            while state := go_on():
                done, due, shortage = state
                if not shortage:
                    return False
                self.make(shortage)
            return True

        try:
            wait(
                self._core, finish, deadline, "room: all is being written, held, or in a full queue"
            )
        except (TimeoutError, OSError) as error:
            error.add_note(f"{done} of this call's {due} rows were stored")
            raise
        self.warn_of_evictions()

    def make(self, shortage: Shortage) -> None:
        """Lets the write go on: in new pages, by evicting rows, or in a queue by waiting."""
        file_at, size, missing, least = shortage
        place, grown = self._attachment.place, self._grow(*shortage) if file_at else size
        if grown > size:
            return
        if size < least:
            raise OSError(
                errno.ENOSPC,
                f"{place} needs {byte_size(missing)} more for one row, and no more can be had; "
                f"{place.remedy()}",
            )
        self._cause = (
            f"there is no more memory for them; {place.remedy()}"
            if file_at
            else "they compress worse than their ratio; lower that, or leave it out"
        )
        self._core.make_do(bool(file_at), _MAKE_DO)

    def _grow(self, file_at: int, size: int, missing: int, least: int) -> int:
        """Returns the new size. Writers that do this at once allocate the same bytes."""
        place, fd, page = self._attachment.place, self._attachment.fd, _core.LARGEST_PAGE
        step = max(missing + missing // 256 + page, min(size // 32, _LARGEST_STEP), _LEAST_STEP)
        wanted = round_up(file_at + size + step, _HUGE_PAGE if size // 16 > _HUGE_PAGE else page)
        grown = min(wanted - file_at, size + place.room_to_grow(fd) // page * page)
        if grown > size and grown >= min(least, wanted - file_at):
            try:
                place.allocate(fd, file_at + size, file_at + grown)
                self._core.grow(grown)
            except OSError as error:
                if error.errno not in FULL:
                    raise
        return self._core.store_totals()[0]  # a rival may have had the room that we missed

    def warn_of_evictions(self) -> None:
        if self._cause and not self._warned and self._core.store_totals()[2]:
            self._warned = True
            warn_the_caller(
                f"{self._attachment.place} evicts rows before it is full, for want of room for "
                f"their values: {self._cause}",
                RuntimeWarning,
            )
