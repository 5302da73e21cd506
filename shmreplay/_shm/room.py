"""Whether so many bytes fit: in a file system, and in the memory that this process may take.

Shared memory beyond a cgroup's limit, or the machine's, gives no error: the kernel kills a process.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from .._arguments import byte_size

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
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
    """Each limit on this process: its name, its bytes, and the bytes that cannot be reclaimed."""
    machine = _table(Path("/proc/meminfo"))
    total = machine["MemTotal:"] + machine["SwapFree:"]
    yield "this machine's memory", total << 10, (machine["AnonPages:"] + machine["Shmem:"]) << 10
    for controller, folder in _cgroups():
        limit_files, usage_file, caches = _CGROUP_FILES[controller]
        limit, file = min((_number_in(folder / name, total << 10), name) for name in limit_files)
        if limit >= total << 10:
            continue
        used = _number_in(folder / usage_file, 0)
        with contextlib.suppress(FileNotFoundError, PermissionError):
            stat = _table(folder / "memory.stat")
            used -= sum(stat.get(cache, 0) for cache in caches)
        yield f"the memory limit in {folder / file}", limit, used


def _number_in(file: Path, default: int) -> int:
    try:
        return int(file.read_text())
    except (FileNotFoundError, PermissionError, ValueError):  # no such controller here, or "max"
        return default


def _cgroups() -> Iterator[tuple[str, Path]]:
    """Ours and those above it. A container often sees its own as the top one."""
    with contextlib.suppress(FileNotFoundError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _CGROUP_FILES:
                own = Path(path.lstrip("/"))
                for group in own, *own.parents:
                    yield controller, _CGROUPS / controller / group


def _table(file: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, file.read_text().splitlines())}
