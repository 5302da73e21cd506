"""Whether so many bytes fit: in a file system, and in the memory that this process may take.

Shared memory beyond a cgroup's limit, or the machine's, gives no error: the kernel kills a process.
"""

import contextlib
import errno
import os
from collections.abc import Iterator

from .._arguments import byte_size

_CGROUPS, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"
# By the controller's name in /proc/self/cgroup: the limits, the usage, and what of that is cache.
# Above memory.high the kernel throttles a job until it frees some, which it cannot do with ours.
_CGROUP_FILES = {
    "": (
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
    "memory": (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
_LARGEST_MARGIN = 1 << 30
FULL = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG)


def free_space(where: str | int) -> int:
    """Beside a directory, or an open file."""
    space = os.statvfs(where)
    return space.f_bavail * space.f_frsize if space.f_blocks else 2**63 - 1  # no blocks: no limit


def space_to_spare(fd: int, size: int) -> int:
    """What a store of `size` bytes may add in this file's file system.

    Other programs need some too, so it leaves a twentieth, up to 1 GiB. A store that is smaller
    than that leaves its own size, so that it can still start where large buffers took nearly all.
    """
    space, free = os.statvfs(fd), free_space(fd)
    margin = min(space.f_blocks * space.f_frsize // 20, _LARGEST_MARGIN)
    return max(0, free - margin, (free - size) // 2)


def no_space(
    what: object, size: int, directory: str, remedy: str, number: int = errno.ENOSPC
) -> OSError:
    free = free_space(directory)
    return OSError(
        number,
        f"{what} needs {size:,} bytes ({byte_size(size)}), and {directory} has {free:,} bytes "
        f"free ({byte_size(free)}); {remedy}",
    )


@contextlib.contextmanager
def naming_a_full_disk(what: str, size: int, path: str) -> Iterator[None]:
    """The system's own error says neither where, nor how much is missing."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        remedy = f"{os.strerror(error.errno).lower()}; free some there, or choose another place"
        raise no_space(what, size, os.path.dirname(path), remedy, error.errno) from None


def require_memory_left(what: object, size: int, freed: int = 0) -> None:
    """`freed` bytes will have been given back by then."""
    for whose, limit, used in _memory_limits():
        if size > (left := max(0, limit - used) + freed):
            raise OSError(
                errno.ENOMEM,
                f"{what} needs {size:,} bytes ({byte_size(size)}), and only {byte_size(left)} "
                f"are left of {whose}, {limit:,} bytes ({byte_size(limit)}); lower the capacity, "
                "give the job more memory, or keep the rows in a file with path=",
            )


def memory_to_spare() -> int:
    """A twentieth of each limit stays, or the job's own next allocation would get it killed."""
    return max(0, min(limit - limit // 20 - used for _, limit, used in _memory_limits()))


def _memory_limits() -> Iterator[tuple[str, int, int]]:
    """Each limit on this process: its name, its bytes, and the bytes that cannot be reclaimed.

    A write may be waiting for this, so it parses no more than it needs.
    """
    machine = _text_of("/proc/meminfo")
    total = _sum_in(machine, "MemTotal:", "SwapFree:") << 10
    yield "this machine's memory", total, _sum_in(machine, "AnonPages:", "Shmem:") << 10
    for controller, folder in _cgroups():
        limit_files, usage_file, caches = _CGROUP_FILES[controller]
        limit, file = min((_number_in(f"{folder}/{name}", total), name) for name in limit_files)
        if limit < total:
            used = _number_in(f"{folder}/{usage_file}", 0)
            used -= _sum_in(_text_of(f"{folder}/memory.stat"), *caches)
            yield f"the memory limit in {folder}/{file}", limit, used


def _cgroups() -> Iterator[tuple[str, str]]:
    """Ours and those above it. A container often sees its own as the top one."""
    for line in _text_of(_MEMBERSHIP).splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CGROUP_FILES:
            groups = [group for group in path.split("/") if group]
            for depth in range(len(groups), -1, -1):
                yield controller, os.path.join(_CGROUPS, controller, *groups[:depth]).rstrip("/")


def _text_of(file: str) -> str:
    """Empty if there is no such controller here."""
    try:
        with open(file, "rb", buffering=0) as opened:
            return os.fsdecode(opened.read())
    except (FileNotFoundError, PermissionError):
        return ""


def _number_in(file: str, default: int) -> int:
    text = _text_of(file).strip()
    return int(text) if text.isdecimal() else default  # such as "max"


def _sum_in(table: str, *keys: str) -> int:
    """Of the numbers on the lines that begin with these words."""
    rests = (f"\n{table}".partition(f"\n{key} ")[2] for key in keys)
    return sum(int(rest.split(maxsplit=1)[0]) for rest in rests if rest)
