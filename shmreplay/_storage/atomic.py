"""Replacing a file so that a crash at any moment leaves either the old one or the new."""

import contextlib
import errno
import io
import os
import stat
from collections.abc import Iterator
from typing import Any

from .._shm.drafts import Draft


class DraftFile(io.FileIO):
    """A file whose writes do not raise, since HDF5 could not close it afterwards; see `check`."""

    error: OSError | None = None

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft.fd, "r+")
        self._draft, self._is_finished = draft, False

    def finish(self) -> None:
        """Does all that can fail before it takes its place."""
        if not self._is_finished:
            self.check()
            os.fsync(self.fileno())
            self._draft.name()
            self._is_finished = True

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
def replacing(path: str) -> Iterator[DraftFile]:
    """An error leaves the old file, and nothing else."""
    mode = None
    with contextlib.suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            raise OSError(
                errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file", path
            )
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, directory := os.open(os.path.dirname(path), os.O_RDONLY))
            stack.callback((draft := Draft(path, 0o666)).discard)
            file = stack.enter_context(DraftFile(draft))
            if mode is not None:
                os.fchmod(draft.fd, stat.S_IMODE(mode))
            yield file
            file.finish()
            draft.replace()
            os.fsync(directory)
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, error.strerror, path) from None
        raise
