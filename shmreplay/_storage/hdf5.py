"""Opening HDF5 files that may be damaged, or may claim anything."""

import atexit
import contextlib
import math
from collections.abc import Iterator
from typing import Any

import h5py
from h5py._objects import phil

from .._errors import FormatError
from .._shm.exiting import a_file_worker_lives, file_work, finish_file_work
from .._shm.interrupts import safe_point

_LARGEST_CHUNK = 2**31


@atexit.register  # after h5py's own hook, and so run before it
def _keep_threads_out() -> None:
    """A thread drops its h5py objects after its file work has ended, and enters HDF5 for that.

    Frozen there, it would hang the exit, and beside h5py's own hook it would crash it. So the
    exiting thread takes h5py's lock for good.
    """
    finish_file_work()
    if a_file_worker_lives():
        phil.acquire()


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
        problem = "cut short" if "truncated" in str(error) else "damaged"
        raise FormatError(f"{what} is {problem}: {error!s:.200}") from None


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
    if not isinstance(node, h5py.Dataset) or node.shape is None or node.external or node.is_virtual:
        raise FormatError(f"{what}: {node.name!r} is not an array that this file holds")
    if node.chunks:
        chunks = math.prod(
            -(-size // chunk) for size, chunk in zip(node.shape, node.chunks, strict=True)
        )
        small = math.prod(node.chunks) * node.dtype.itemsize <= _LARGEST_CHUNK
        whole = small and node.id.get_num_chunks() >= chunks
    else:
        whole = node.nbytes <= node.id.get_storage_size() <= node.file.id.get_filesize()
    if not whole:
        raise FormatError(
            f"{what} is damaged: it lacks data for {node.name!r} of shape {node.shape}"
        )
    return node
