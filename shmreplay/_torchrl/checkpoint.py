"""The adapter's checkpoint, as a directory or a state dict: a version, a write count, and the
buffer's own HDF5 checkpoint.

Loading replaces a buffer's rows, and returns the write count.
"""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._arguments import FilePath, brief, file_path
from .._errors import FormatError
from .._replay.buffer import ReplayBuffer
from .._shm.interrupts import interrupted_safely
from .._storage.atomic import replacing
from .._storage.formats import require_version

VERSION = 1
ROWS, HEADER = "rows.h5", "shmreplay.json"


@interrupted_safely
def save_directory(buffer: ReplayBuffer, write_count: int, path: FilePath) -> None:
    """Both files are written before either replaces its old one.

    Dying between those two steps leaves the new rows with the old count, which still loads.
    """
    directory = Path(file_path("path", path))
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(str(directory / HEADER)) as header:
            header.write(json.dumps(_header(write_count)).encode())
            header.finish()
            buffer.save(directory / ROWS)
    except BaseException:
        if is_new:
            shutil.rmtree(directory, ignore_errors=True)
        raise


def load_directory(buffer: ReplayBuffer, path: FilePath) -> int:
    directory = Path(file_path("path", path))
    file = directory / HEADER
    if directory.is_dir() and not file.exists():
        raise _foreign(repr(str(directory)), HEADER)
    try:
        header = json.loads(file.read_bytes())
    except ValueError as error:
        raise FormatError(f"{str(file)!r} is damaged: {error}") from None
    write_count = _write_count_in(header, repr(str(file)))
    buffer._access.replace_rows(directory / ROWS)
    return write_count


def save_state(buffer: ReplayBuffer, write_count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        buffer.save(file := Path(directory, ROWS))
        return _header(write_count) | {"rows": torch.from_numpy(np.fromfile(file, np.uint8))}


def load_state(buffer: ReplayBuffer, state: Mapping[str, Any]) -> int:
    what = "the state dict"
    write_count, rows = _write_count_in(state, what), state.get("rows")
    if not isinstance(rows, torch.Tensor) or rows.dtype != torch.uint8:
        raise FormatError(f"{what} is damaged: expected uint8 'rows', got {brief(rows)}")
    with tempfile.TemporaryDirectory() as directory:
        rows.numpy(force=True).tofile(file := Path(directory, ROWS))
        buffer._access.replace_rows(file)
    return write_count


def _header(write_count: int) -> dict[str, Any]:
    return {"version": VERSION, "write_count": write_count}


def _write_count_in(header: object, what: str) -> int:
    if not isinstance(header, Mapping) or "version" not in header:
        raise _foreign(what, "'version'")
    require_version(header["version"], VERSION, what)
    count = header.get("write_count")
    if type(count) is not int or count < 0:
        raise FormatError(f"{what} is damaged: expected a write count, got {brief(count)}")
    return count


def _foreign(what: str, lacking: str) -> FormatError:
    return FormatError(
        f"{what} has no {lacking}, so no SharedReplayBuffer saved it; if a buffer of TorchRL's "
        "did, load it into one, and call extend(that[:])"
    )
