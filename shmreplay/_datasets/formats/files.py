"""Finding a dataset's files, knowing each by its content, and keeping one open at a time."""

import os
import re
import zipfile

import h5py

from ..._arguments import HDF5_SUFFIXES
from ..._errors import FormatError
from ..._values.types import Array
from ..arrays import ArrayFile, Entry
from ..report import Report, some
from .h5 import Hdf5File
from .npz import NpzFile

_SUFFIXES = (".npz", *HDF5_SUFFIXES)
_ZARR_ROOTS = {".zgroup", "zarr.json"}
_POINTER = b"version https://git-lfs"
_NOT_DATASETS = {
    _POINTER: "a Git LFS pointer, not the data; fetch that with `git lfs pull`",
    b"\x93NUMPY": "a .npy file of one array; save the arrays together with numpy.savez",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"PAR1": "a Parquet file; give a LeRobot dataset's folder, or save it with numpy.savez",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "a pickle, which is never opened; load it yourself, and save its arrays with numpy.savez",
    ),
}


def in_numeric_order(name: str) -> list[tuple[int, str]]:
    """A key by which "episode_2" comes before "episode_10"."""
    pieces = re.split(r"([0-9]+)", name)
    return [
        (len(piece.lstrip("0")), piece.lstrip("0")) if i % 2 else (0, piece)
        for i, piece in enumerate(pieces)
    ]


def zarr_root(path: str) -> str | None:
    """Where a Zarr group lies in a zip file, "" if that or a folder is the group, or else None."""
    if os.path.isdir(path):
        return "" if any(os.path.isfile(os.path.join(path, n)) for n in _ZARR_ROOTS) else None
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.rpartition("/") for name in archive.namelist()]
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return None  # and whichever format it is will say what is wrong
    return min((folder for folder, _, name in names if name in _ZARR_ROOTS), key=len, default=None)


def refuse_pointer(path: str, what: str) -> None:
    with open(path, "rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise FormatError(f"{what} is {_NOT_DATASETS[_POINTER]}")


def files_in(folder: str, report: Report) -> list[str]:
    names = sorted(os.listdir(folder), key=in_numeric_order)
    files = [
        name
        for name in names
        if name.lower().endswith(_SUFFIXES)
        and not name.startswith(".")
        and not os.path.isdir(os.path.join(folder, name))
    ]
    inner = [name for name in names if os.path.isdir(os.path.join(folder, name))]
    if not files:
        raise FormatError(
            f"{report.what} is not a regular file, and holds no .npz or HDF5 file"
            + (f", only {some(names)}" if names else "")
            + "; if the dataset is in a folder there, give that one's path" * bool(inner)
        )
    report.leave_out(inner, "folders, which are not looked into")
    report.leave_out(sorted({*names} - {*files, *inner}), "hidden, or not named as .npz or HDF5")
    return files


class Files:
    """A folder may hold more files than a process may open."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._open: tuple[str, ArrayFile] | None = None
        self._entries: dict[str, dict[str, Entry]] = {}

    def open(self, path: str) -> ArrayFile:
        """It stays open until another is asked for."""
        if self._open is None or self._open[0] != path:
            self.close()
            self._open = path, _open_file(path, self._report)
        return self._open[1]

    def entries(self, path: str) -> dict[str, Entry]:
        if path not in self._entries:
            self._entries[path] = self.open(path).entries()
        return self._entries[path]

    def read(self, path: str, name: str, start: int, stop: int) -> Array:
        return self.open(path).read(name, start, stop)

    def close(self) -> None:
        opened, self._open = self._open, None
        if opened is not None:
            opened[1].close()


def _open_file(path: str, report: Report) -> ArrayFile:
    what = f"file {path!r}"
    if not os.path.isfile(path):
        raise FormatError(f"{what} is not a regular file")
    with open(path, "rb") as file:
        start = file.read(32)
    if start.startswith(b"PK"):
        return NpzFile(path, what)
    if h5py.is_hdf5(path):
        return Hdf5File(path, what, report)
    if len(start) < 8:
        raise FormatError(f"{what} is cut short: it has {len(start)} bytes")
    for magic, description in _NOT_DATASETS.items():
        if start.startswith(magic):
            raise FormatError(f"{what} is not a checkpoint or a dataset, but {description}")
    raise FormatError(f"{what} is not a checkpoint, a log, an HDF5 file or an .npz file")
