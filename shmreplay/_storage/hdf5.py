"""What HDF5 can hold, and opening files of it that may be damaged, or may claim anything."""

import atexit
import contextlib
import errno
import math
import mmap
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py._conv import unregister_converters
from h5py._objects import phil

from .._errors import FormatError
from .._shm.exiting import a_file_worker_lives, file_work, finish_file_work
from .._shm.interrupts import safe_point

_LARGEST_CHUNK = 2**31
_WORKING_MEMORY = 8 << 20
NOT_THE_FILE = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES, errno.EIO, errno.ESTALE)


def escaped(key: str | int) -> str:
    """HDF5 takes any name but "" and ".", without "/" or NUL."""
    if key in ("", "."):
        return f"%{key}"
    return re.sub("[%/\0\ud800-\udfff]", lambda match: f"%{ord(match[0]):04x}", str(key))


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """h5py does not know bfloat16, so the file has its bits."""
    return np.dtype(np.uint16) if dtype.name == "bfloat16" else dtype


@atexit.register  # after h5py's own hook, and so run before it
def _keep_threads_out() -> None:
    """A thread drops its h5py objects after its file work has ended, and enters HDF5 for that.

    Frozen there, it would hang the exit, and beside h5py's own hook it would crash it. So the
    exiting thread takes h5py's lock for good.
    """
    finish_file_work()
    if a_file_worker_lives():
        phil.acquire()


class _LateExitHook:
    """Python never calls a hook that comes during its exit, but does drop it after the others.

    If h5py was first imported then, its own hook is lost, and HDF5 would crash the process.
    """

    def __call__(self) -> None: ...

    def __del__(self) -> None:
        _keep_threads_out()
        unregister_converters()


if not threading.main_thread().is_alive():
    atexit.register(_LateExitHook())


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns whatever a reader of files raises into one error that names the file."""
    safe_point()
    try:
        with file_work(has_open_file=True):
            yield
    except FormatError:
        raise
    except (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError) as error:
        if number := _fault_of_the_system(error):
            raise OSError(number, f"{what} cannot be read now: {os.strerror(number)}") from None
        if "already open for write" in str(error):
            raise FormatError(
                f"{what} is open for writing in another process, or that process died; close it "
                "there, or run h5clear -s on it"
            ) from None
        problem = "cut short" if "truncated" in str(error) else "damaged"
        raise FormatError(f"{what} is {problem}: {error!s:.200}") from None


def _fault_of_the_system(error: Exception) -> int:
    """Its errno, if it says nothing about the file. h5py often has that only in the message."""
    if re.search("memory allocation failed|(unable to|can't) allocate", str(error)):
        return errno.ENOMEM
    mentioned = re.search(r"errno = (\d+)", str(error))
    number = getattr(error, "errno", None) or (int(mentioned[1]) if mentioned else 0)
    return number if number in NOT_THE_FILE else 0


def require_working_memory(what: str, size: int) -> None:
    """HDF5 and FFmpeg may crash for lack of it."""
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
    except OSError as error:
        raise OSError(error.errno, f"{what} cannot be read now: {error.strerror}") from None


def open_for_reading(path: str, what: str, **options: Any) -> Any:
    """Without a lock, which some file systems lack.

    If this process has the file open already, HDF5 shares it, and insists on the same locking.
    """
    require_working_memory(what, _WORKING_MEMORY)
    with reading(what):
        for locking in (False, "best-effort"):
            try:
                return h5py.File(path, "r", locking=locking, **options)
            except OSError as error:
                if "locking" not in str(error):
                    raise
        return h5py.File(path, "r", locking=True, **options)


def close(file: Any) -> None:
    with file_work(has_open_file=True, closing=True):
        file.close()


def member(group: Any, name: str, what: str) -> Any:
    """Links are not followed: they could lead to other files."""
    for part in name.split("/"):
        link = group.get(part, getlink=True) if isinstance(group, h5py.Group) else None
        if not isinstance(link, h5py.HardLink):
            raise FormatError(f"{what} is damaged: {name!r} is {'a link' if link else 'missing'}")
        group = group[part]
    return group


def dataset(node: Any, what: str) -> Any:
    """`node`, if it is a dataset whose bytes are really in this file."""
    if not is_own_array(node):
        raise FormatError(f"{what}: {node.name!r} is not an array that this file holds")
    if not is_written(node, what):
        raise FormatError(
            f"{what} is damaged: it lacks data for {node.name!r} of shape {node.shape}"
        )
    return node


def is_own_array(node: Any) -> bool:
    is_array = isinstance(node, h5py.Dataset) and node.shape is not None
    return is_array and not (node.external or node.is_virtual)


def is_written(dataset: Any, what: str) -> bool:
    """Whether the file has bytes for all of it. HDF5 makes up the rest, however much that is."""
    shape, chunks = dataset.shape, dataset.chunks
    if chunks:
        possible = math.prod(chunks) * dataset.dtype.itemsize <= _LARGEST_CHUNK
        needed = math.prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
        written = possible and dataset.id.get_num_chunks() >= needed
    else:
        stored = dataset.id.get_storage_size()
        possible = stored <= h5py.h5i.get_file_id(dataset.id).get_filesize()
        written = stored >= dataset.nbytes
    if not possible:
        raise FormatError(f"{what} is damaged: {dataset.name!r} claims more than it can hold")
    return bool(written)
