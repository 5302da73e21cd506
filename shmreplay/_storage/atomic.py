"""Writing a file or a folder so that a crash leaves either what was there, or all of the new."""

import contextlib
import errno
import fcntl
import io
import os
import shutil
import stat
from collections.abc import Iterator
from typing import Any

from .._shm.drafts import Draft
from .._shm.interrupts import safe_point
from .formats import checksum


class QuietFile(io.FileIO):
    """A file whose writes do not raise, since neither HDF5 nor FFmpeg could close it afterwards.

    `check` raises the first error.
    """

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


class DraftFile(QuietFile):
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


def sync_directory(path: str) -> None:
    _sync(os.path.dirname(path))


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextlib.contextmanager
def _errors_naming(path: str) -> Iterator[None]:
    """The user knows this path, and not the draft's."""
    try:
        yield
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, error.strerror, path) from None
        raise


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
    with _errors_naming(path), contextlib.ExitStack() as stack:
        stack.callback(os.close, directory := os.open(os.path.dirname(path), os.O_RDONLY))
        stack.callback((draft := Draft(path, 0o666)).discard)
        file = stack.enter_context(DraftFile(draft))
        if mode is not None:
            os.fchmod(draft.fd, stat.S_IMODE(mode))
        yield file
        file.finish()
        draft.replace()
        os.fsync(directory)


@contextlib.contextmanager
def new_folder(path: str) -> Iterator[str]:
    """Yields a hidden folder, which gets this path once it is whole on disk. An error leaves none.

    A kill leaves the hidden one, which the next call for the same path removes.
    """
    parent, name = os.path.split(path)
    exists = FileExistsError(errno.EEXIST, "it exists; choose a new folder", path)
    if os.path.lexists(path):
        raise exists
    draft = f"{parent}/.{name[:50]}.shmreplay-{checksum(os.fsencode(name)):016x}.tmp"
    with _errors_naming(path), _claimed(draft):
        yield draft
        for folder, _, files in os.walk(draft):
            for entry in *files, "":
                _sync(os.path.join(folder, entry))
        safe_point()
        if os.path.lexists(path):
            raise exists
        os.rename(draft, path)
        with contextlib.suppress(OSError):  # it is there, so the call has not failed
            _sync(parent)


@contextlib.contextmanager
def _claimed(folder: str) -> Iterator[None]:
    """Makes it, or empties one whose maker has died. An error in the block removes it."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, fd := os.open(folder, os.O_RDONLY | os.O_NOFOLLOW))
        except OSError:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
            raise
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(fd), os.stat(folder))
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        except OSError:  # some file systems have no locks
            is_ours = not os.listdir(fd)
        if not is_ours:
            raise FileExistsError(errno.EEXIST, f"another call is writing it, in {folder!r}")
        try:
            for entry in os.listdir(fd):
                shutil.rmtree(os.path.join(folder, entry))
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                os.rmdir(folder)  # which needs no descriptor
            shutil.rmtree(folder, ignore_errors=True)
            raise
