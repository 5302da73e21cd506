"""Where segments live, and the rules for removing one.

Everyone attached holds a shared lock on the presence byte. So whoever gets it exclusively knows
that the segment is abandoned and will stay so. No step here waits for an attached process.
"""

import contextlib
import errno
import functools
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import posix_ipc

from .. import _core
from .._arguments import brief, byte_size
from .._errors import FormatError
from .drafts import Draft
from .header import COPY_OF, REMOVED, Header, mark_removed, read_header
from .interrupts import safe_point
from .linux import DIRECTORY, allocate
from .room import FULL, free_space, memory_to_spare, no_space, require_memory_left, space_to_spare

PREFIX = "shmreplay."
AUTOMATIC = "auto-"
_DRAFT = "draft-[0-9a-f]{12}"  # after AUTOMATIC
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

    def draft(self) -> Draft:
        return Draft(self.path, 0o600)

    def leads_to(self, fd: int) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(fd))
        except FileNotFoundError:
            return False

    def remedy(self) -> str:
        return "free some space, or lower the capacity"

    def allocate(self, fd: int, start: int, end: int) -> None:
        """In pieces: older kernels undo a whole call on any signal, so a long one may never end."""
        for at in range(start, end, _PIECE):
            safe_point()
            allocate(fd, at, min(at + _PIECE, end))

    def room_to_grow(self, fd: int, size: int) -> int:
        """For a store that has `size` bytes."""
        return space_to_spare(fd, size)

    def _no_space(self, size: int, freed: int = 0) -> OSError:
        old = f"the buffer that it would replace has {byte_size(freed)}; " if freed else ""
        return no_space(self, size, os.path.dirname(self.path), old + self.remedy())

    def require_room(self, size: int, freed: int = 0) -> None:
        """`freed` bytes will have been given back by then."""
        if size - freed > free_space(os.path.dirname(self.path)):
            raise self._no_space(size, freed)

    def reserve(self, fd: int, header: Header) -> None:
        """Allocates every page now: a sparse file would fail later, with SIGBUS."""
        self.require_room(size := header.total_bytes)
        try:
            header.write(fd)
            self.allocate(fd, 0, size)
        except OSError as error:
            if error.errno not in FULL:
                raise
            raise self._no_space(size) from None

    def persists(self, header: Header) -> bool:
        """Whether it stays until it is removed on purpose."""
        return header.persist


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
    def automatic(kind: str = "") -> "Name":
        return Name.of(AUTOMATIC + kind + secrets.token_hex(6))

    @staticmethod
    def rescued() -> "Name":
        return Name.of(f"rescued-{secrets.token_hex(4)}")

    def persists(self, header: Header) -> bool:
        """A rescued name is a second link, so the header cannot say that it is persistent."""
        is_rescued = bool(re.fullmatch("rescued-[0-9a-f]{8}", self.name))
        return is_rescued or (header.persist and not self.is_draft())

    def draft(self) -> Draft:
        """With a name, since /proc would never show a later one, and a `Route` goes by that."""
        return Draft(self.path, 0o600, Name.automatic("draft-").path)

    def is_draft(self) -> bool:
        return bool(re.fullmatch(AUTOMATIC + _DRAFT, self.name))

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

    def allocate(self, fd: int, start: int, end: int) -> None:
        """In huge pages where possible, which spare random reads most of their TLB misses."""
        if end - start >= _PIECE:
            allocate(fd, end - 1, end)
            with contextlib.suppress(OSError):  # if it cannot be mapped, its user will say so
                _core.Mapping(fd, end - start, start).use_huge_pages()
        super().allocate(fd, start, end)

    def room_to_grow(self, fd: int, size: int) -> int:
        return min(super().room_to_grow(fd, size), memory_to_spare())

    def require_room(self, size: int, freed: int = 0) -> None:
        super().require_room(size, freed)
        require_memory_left(self, size, freed)

    def remedy(self) -> str:
        return (
            "lower the capacity, enlarge /dev/shm (in Docker: --shm-size), or see `shmreplay ls` "
            "for buffers that you no longer need"
        )


class AutomaticName(str):
    """One that the library chose before `create`, and that counts as no name given."""


@dataclass(frozen=True)
class Route(Name):
    """A way to a buffer that has lost its name: `path` is another process's descriptor of it."""

    def open(self, *, new: bool = False) -> int:
        """The process may have closed it since, and its number may be anything's by now."""
        with contextlib.suppress(PermissionError):
            if os.readlink(self.path).removesuffix(" (deleted)") == Name.of(self.name).path:
                return os.open(self.path, os.O_RDWR)
        raise FileNotFoundError(errno.ENOENT, f"{self} does not exist")

    def unlink(self) -> None:
        """There is no name to remove."""


routes_from_owner: dict[str, Route] = {}  # in a worker, by name
on_the_owners_node: set[str] = set()  # in a worker on another


def way_to(name: Name) -> Name:
    """The name itself, unless it has vanished and this worker's owner gave it a route."""
    if name.name in on_the_owners_node:
        raise ValueError(
            f"{name} is on the learner's node, where a name cannot reach it from this one; pass "
            "its handle in args"
        )
    if (route := routes_from_owner.get(name.name)) and not os.path.exists(name.path):
        with contextlib.suppress(FileNotFoundError), opened(route) as fd:
            return name if REMOVED.read(fd) else route
    return name


def all_names() -> list[Name]:
    names = []
    for entry in sorted(os.listdir(DIRECTORY)):
        if entry.startswith(PREFIX):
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
def exclusively(fd: int, byte: int) -> Iterator[bool]:
    try:
        yield _core.byte_lock(fd, byte, _core.EXCLUSIVE)
    finally:  # closing would not do: a child forked meanwhile shares the descriptor
        _core.byte_lock(fd, byte, _core.UNLOCKED)


def is_in_use(fd: int) -> bool:
    return _core.byte_is_locked(fd, _core.PRESENCE_BYTE)


def remove(place: Place, fd: int, successor: Draft | None = None) -> bool:
    """Unlinks or replaces `place` if it still leads to `fd`, so that no other segment is lost."""
    deadline = time.monotonic() + PATIENCE
    while place.leads_to(fd):
        with exclusively(fd, _core.GUARD_BYTE) as guarded:
            if guarded and place.leads_to(fd):
                successor.replace() if successor else place.unlink()
                return True
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process began to remove {place}, and has stopped")
        time.sleep(0.001)
    return False


def remove_in_use(place: Place, fd: int) -> bool:
    """As `remove`, and those who are attached can tell that it was meant."""
    mark_removed(fd)
    return remove(place, fd)


def remove_if_unused(place: Place, fd: int, may_go: Callable[[], bool] = lambda: True) -> bool:
    """`may_go` is asked once nobody is attached, or can be."""
    with exclusively(fd, _core.PRESENCE_BYTE) as alone:
        return alone and may_go() and remove(place, fd)


def remove_if_abandoned(
    place: Place, fd: int, may_go: Callable[[Header], bool] = lambda _: True
) -> bool:
    """As `remove_if_unused`, but a persistent one stays, and one that was never finished goes."""

    def is_disposable(may_go: Callable[[Header], bool]) -> bool:
        try:
            header = read_header(fd, str(place))
        except FormatError:
            return False  # what we cannot read, we cannot judge
        return header is None or (not place.persists(header) and may_go(header))

    # Twice: its creator may finish a persistent segment, and leave, between the two.
    return is_disposable(lambda _: True) and remove_if_unused(
        place, fd, lambda: is_disposable(may_go)
    )


def is_never_kept(fd: int, header: Header) -> bool:
    """Nobody could ask for an automatic name again, and an unchanged copy is still in its file."""
    return header.automatic or bool(COPY_OF.read(fd))


def sweep(*, everything: bool = False) -> list[Name]:
    """Removes this user's abandoned segments that are never kept, and returns their names."""
    removed = []
    for name in all_names():
        with contextlib.suppress(OSError), opened(name) as fd:
            may_go: Callable[[Header], bool] = functools.partial(is_never_kept, fd)
            if everything or name.is_draft():
                may_go = bool
            elif not (name.name.startswith(AUTOMATIC) or COPY_OF.read(fd)):
                continue
            if os.fstat(fd).st_uid == os.geteuid() and remove_if_abandoned(name, fd, may_go):
                removed.append(name)
    return removed
