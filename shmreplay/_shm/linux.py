"""What the Python side assumes of Linux."""

import os

from .. import _core

DIRECTORY = "/dev/shm"
_ZEROS_AT_ONCE = 2 << 20


def reopen(fd: int) -> int:
    """A new open file description, which shares no locks with `fd`. Works without the name."""
    return os.open(f"/proc/self/fd/{fd}", os.O_RDWR)


def allocate(fd: int, start: int, end: int) -> None:
    """Gives the file these bytes. It changes none that it has, since others may be writing them.

    Without `fallocate` it appends zeros. Rivals may then make the file a little too long.
    """
    if not _core.allocate(fd, start, end - start):
        with open(f"/proc/self/fd/{fd}", "ab", buffering=0) as file:
            while (missing := end - os.fstat(fd).st_size) > 0:
                file.write(bytes(min(missing, _ZEROS_AT_ONCE)))


def boot_id() -> bytes:
    """Sixteen bytes that are new each time a machine starts."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return bytes.fromhex(boot.read().replace("-", ""))


def machine_identity() -> tuple[bytes, int]:
    """Equal in two processes if they see the same shared memory."""
    return boot_id(), os.stat(DIRECTORY).st_dev


def link(fd: int, path: str) -> None:
    """Names an open file. With `src_dir_fd` Python uses linkat, which follows /proc's link."""
    os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd)
