"""What the Python side assumes of Linux."""

import os

DIRECTORY = "/dev/shm"


def reopen(fd: int) -> int:
    """A new open file description, which shares no locks with `fd`. Works without the name."""
    return os.open(f"/proc/self/fd/{fd}", os.O_RDWR)


def machine_identity() -> tuple[str, int]:
    """Equal in two processes if they see the same shared memory."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return boot.read(), os.stat(DIRECTORY).st_dev


def link(fd: int, path: str) -> None:
    """Names an open file. With `src_dir_fd` Python uses linkat, which follows /proc's link."""
    os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd)
