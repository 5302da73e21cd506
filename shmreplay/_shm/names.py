"""Where segments live, and the rules for removing one.

Everyone attached holds a shared lock on the presence byte. So whoever gets it exclusively knows
that the segment is abandoned and will stay so. No step here waits for an attached process.
"""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import posix_ipc

from .. import _core
from .._arguments import brief, byte_size
from .._errors import FormatError
from .header import mark_removed, read_header
from .interrupts import safe_point
from .linux import DIRECTORY

PREFIX = "shmreplay."
AUTOMATIC = "auto-"
MAX_NAME_BYTES = 200
_PIECE = 2 << 20
PATIENCE = 5.0  # for a process that is in the middle of removing a name


@dataclass(frozen=True)
class Place:
    """A file that holds a segment."""

    path: str

    def __str__(self) -> str:
        return f"file {self.path!r}"

    def open(self, *, new: bool = False) -> int:
        return os.open(self.path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if new else 0), 0o600)

    def unlink(self) -> None:
        os.unlink(self.path)

    def leads_to(self, fd: int) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(fd))
        except FileNotFoundError:
            return False

    def remedy(self) -> str:
        return "free some space, or lower the capacity"

    def _allocate(self, fd: int, size: int) -> None:
        """In pieces: older kernels undo a whole call on any signal, so a long one may never end."""
        for start in range(0, size, _PIECE):
            safe_point()
            os.posix_fallocate(fd, start, min(_PIECE, size - start))

    def reserve(self, fd: int, size: int) -> None:
        """Allocates every page now: a sparse file would fail later, with SIGBUS."""
        space = os.fstatvfs(fd)
        free = space.f_bavail * space.f_frsize
        try:
            if size <= free or (not space.f_blocks and size < 2**63):  # no blocks: no limit
                self._allocate(fd, size)
                return
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG):
                raise
        raise OSError(
            errno.ENOSPC,
            f"{self} needs {size:,} bytes ({byte_size(size)}), and {os.path.dirname(self.path)} "
            f"has {free:,} bytes free ({byte_size(free)}); {self.remedy()}",
        )


@dataclass(frozen=True)
class Name(Place):
    """A place in POSIX shared memory."""

    name: str

    @staticmethod
    def of(name: object) -> "Name":
        if not isinstance(name, str):
            raise TypeError(f"name: expected a string, got {brief(name)}")
        if not name.isprintable() or "/" in name or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
            raise ValueError(
                f"name: expected 1 to {MAX_NAME_BYTES} bytes of printable text without '/', "
                f"got {brief(name)}"
            )
        return Name(f"{DIRECTORY}/{PREFIX}{name}", name)

    @staticmethod
    def automatic() -> "Name":
        return Name.of(AUTOMATIC + secrets.token_hex(6))

    def __str__(self) -> str:
        return f"buffer {self.name!r}"

    def _call(self, function: Any, *arguments: int, existential: int = errno.ENOENT) -> Any:
        """posix_ipc's errors are no OSErrors."""
        try:
            return function(f"/{PREFIX}{self.name}", *arguments)
        except posix_ipc.ExistentialError:
            raise OSError(existential, f"{self}: {os.strerror(existential)}") from None
        except posix_ipc.PermissionsError:
            raise PermissionError(errno.EACCES, f"{self} is closed to this user") from None
        except (posix_ipc.Error, ValueError) as error:
            raise OSError(f"{self} cannot be opened: {error}") from None

    def open(self, *, new: bool = False) -> int:
        # Never pass a size: it reserves nothing, and would truncate a live segment.
        flags, existential = (posix_ipc.O_CREX, errno.EEXIST) if new else (0, errno.ENOENT)
        return int(self._call(posix_ipc.SharedMemory, flags, 0o600, existential=existential).fd)

    def unlink(self) -> None:
        self._call(posix_ipc.unlink_shared_memory)

    def _allocate(self, fd: int, size: int) -> None:
        """In huge pages where possible, which spare random reads most of their TLB misses."""
        os.ftruncate(fd, size)
        _core.Mapping(fd, size).use_huge_pages()
        super()._allocate(fd, size)

    def remedy(self) -> str:
        return (
            "lower the capacity, free abandoned buffers with `shmreplay gc`, or enlarge /dev/shm "
            "(in Docker: --shm-size)"
        )


def all_names(starting: str = "") -> list[Name]:
    names = []
    for entry in sorted(os.listdir(DIRECTORY)):
        if entry.startswith(PREFIX + starting):
            with contextlib.suppress(ValueError):
                names.append(Name.of(entry.removeprefix(PREFIX)))
    return names


@contextlib.contextmanager
def opened(place: Place) -> Iterator[int]:
    fd = place.open()
    try:
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _exclusively(fd: int, byte: int) -> Iterator[bool]:
    try:
        yield _core.byte_lock(fd, byte, _core.EXCLUSIVE)
    finally:  # closing would not do: a child forked meanwhile shares the descriptor
        _core.byte_lock(fd, byte, _core.UNLOCKED)


def is_in_use(fd: int) -> bool:
    return _core.byte_is_locked(fd, _core.PRESENCE_BYTE)


def remove(place: Place, fd: int) -> bool:
    """Unlinks `place` if it still leads to `fd`, so that a successor is never removed."""
    deadline = time.monotonic() + PATIENCE
    while place.leads_to(fd):
        with _exclusively(fd, _core.GUARD_BYTE) as guarded:
            if guarded and place.leads_to(fd):
                place.unlink()
                return True
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process began to remove {place}, and has stopped")
        time.sleep(0.001)
    return False


def remove_in_use(place: Place, fd: int) -> bool:
    """As `remove`, and those who are attached can tell that it was meant."""
    mark_removed(fd)
    return remove(place, fd)


def _is_disposable(place: Place, fd: int, automatic_only: bool) -> bool:
    try:
        header = read_header(fd, str(place))
    except FormatError:
        return False  # what we cannot read, we cannot judge
    return header is None or (not header.persist and (header.automatic or not automatic_only))


def remove_if_abandoned(place: Place, fd: int, *, automatic_only: bool = False) -> bool:
    if not _is_disposable(place, fd, automatic_only):
        return False
    with _exclusively(fd, _core.PRESENCE_BYTE) as alone:
        # Look again: its creator may have finished a persistent segment, and left, since.
        return alone and _is_disposable(place, fd, automatic_only) and remove(place, fd)


def remove_if_unused(place: Place, fd: int) -> bool:
    with _exclusively(fd, _core.PRESENCE_BYTE) as alone:
        return alone and remove(place, fd)


def sweep(*, automatic_only: bool) -> list[Name]:
    """Removes this user's abandoned segments, and returns their names."""
    removed = []
    for name in all_names(AUTOMATIC if automatic_only else ""):
        with contextlib.suppress(OSError), opened(name) as fd:
            mine = os.fstat(fd).st_uid == os.geteuid()
            if mine and remove_if_abandoned(name, fd, automatic_only=automatic_only):
                removed.append(name)
    return removed
