"""Replacing a file so that a crash at any moment leaves either the old one or the new."""

import contextlib
import errno
import io
import os
import secrets
import stat
from collections.abc import Iterator
from typing import Any

from .._shm.linux import link


class Draft(io.FileIO):
    """A file whose writes do not raise, since HDF5 could not close it afterwards; see `check`."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error.with_traceback(None)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def check(self) -> None:
        if self.error:
            raise self.error


def sync_directory(path: str) -> None:
    directory = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[Draft]:
    """Where the file system allows, the draft has no name until it is whole: a kill leaves none."""
    directory, mode = os.path.dirname(path), None
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            raise OSError(
                errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file", path
            )
    temporary = os.path.join(directory, f".shmreplay-{secrets.token_hex(6)}.tmp")
    try:
        try:
            fd, named = os.open(directory, os.O_TMPFILE | os.O_RDWR, 0o666), False
        except OSError:
            fd, named = os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666), True
        with Draft(fd, "r+") as draft:
            if mode is not None:
                os.fchmod(fd, stat.S_IMODE(mode))
            yield draft
            draft.check()
            os.fsync(fd)
            if not named:
                link(fd, temporary)
        os.replace(temporary, path)
        sync_directory(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, path) from None
        raise
