"""The checkpoint format: HDF5, with a dataset for each field and the rest under `_shmreplay`."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil

from .._arguments import integer
from .._errors import FormatError
from .._ring.layout import RingLayout
from .._shm.header import MAX_DESCRIPTION_BYTES
from .._shm.interrupts import safe_point
from .._values.types import Ids
from . import blocks, hdf5
from .atomic import replacing
from .blocks import Block, array_specs, note_types, reblock, row_bytes
from .formats import Source, checksum, layout_in, require_version

VERSION = 1
GROUP = "_shmreplay"
COMPRESSIONS = (None, "lzf", "gzip")


def _escape(key: str | int) -> str:
    """HDF5 takes any name but "" and ".", without "/" or NUL."""
    if key in ("", "."):
        return f"%{key}"
    return re.sub("[%/\0\ud800-\udfff]", lambda match: f"%{ord(match[0]):04x}", str(key))


def _dataset_names(layout: RingLayout) -> list[str]:
    fields = ["/".join(map(_escape, path)) for path in layout.schema.fields]
    return fields + [f"{GROUP}/{note}" for note in note_types(layout)]


def _in_hdf5(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """h5py does not know bfloat16, so the file has its bits."""
    return np.dtype(np.uint16) if dtype.name == "bfloat16" else dtype


def write_checkpoint(
    path: str,
    layout: RingLayout,
    blocks_of_rows: Iterator[Block],
    *,
    rows: int,
    counts: Mapping[str, int],
    compression: str | None,
) -> None:
    """`rows` is the size of the file's blocks, and `counts` has those added and sampled."""
    with (
        replacing(path) as draft,
        # The 1.10 layout has checksums on its own metadata. Whole chunks need no cache.
        h5py.File(draft, "w", libver=("v110", "v110"), rdcc_nbytes=0, track_order=True) as file,
    ):
        datasets = [
            file.create_dataset(
                name,
                (0, *shape),
                _in_hdf5(dtype),
                maxshape=(None, *(n or None for n in shape)),
                chunks=(rows, *(n or 1 for n in shape)),
                compression=compression,
                fill_time="never",
            )
            for name, (shape, dtype) in zip(
                _dataset_names(layout), array_specs(layout), strict=True
            )
        ]
        written, checksums = 0, []
        for block in reblock(blocks_of_rows, rows):
            checksums.append(checksum(*block.arrays()))
            for dataset, array in zip(datasets, block.arrays(), strict=True):
                _append(dataset, written, array, direct=len(block) == rows and not compression)
            written += len(block)
            draft.check()
            safe_point()
        about = {"buffer": layout.describe(), "rows": written, "block_rows": rows}
        text = json.dumps(about | {key: counts[key] for key in ("added", "sampled")}).encode()
        group = file[GROUP]
        group["description"], group["checksums"] = np.bytes_(text), np.array(checksums, np.uint64)
        group.attrs.update(version=VERSION, checksum=np.uint64(checksum(text)))


def _append(dataset: Any, at: int, array: Any, direct: bool) -> None:
    array = array.view(_in_hdf5(array.dtype))
    dataset.id.set_extent((at + len(array), *array.shape[1:]))
    if array.size and direct:
        # Older h5py takes no lock in this call, and the draft's writes let other threads in.
        with phil:
            dataset.id.write_direct_chunk((at,) + (0,) * (array.ndim - 1), array.data)
    elif array.size:
        dataset[at:] = array


class Checkpoint(Source):
    sized = True

    def __init__(self, file: Any, what: str) -> None:
        self.what = what

        def dataset(name: str) -> Any:
            return hdf5.dataset(hdf5.member(file, name, what), what)

        attributes = hdf5.member(file, GROUP, what).attrs
        require_version(attributes.get("version"), VERSION, what)
        description = dataset(f"{GROUP}/description")
        plausible = (
            description.dtype.kind == "S" and description.nbytes <= 2 * MAX_DESCRIPTION_BYTES
        )
        text = bytes(description[()]) if plausible else b""
        if checksum(text) != int(attributes["checksum"]):
            raise FormatError(f"{what} is damaged: its description fails its checksum")
        about = json.loads(text)
        self.layout = layout_in(json.dumps(about["buffer"]), what)
        rows = integer("rows", about["rows"], 0, self.layout.capacity)
        most = max(1, 64 * blocks.BLOCK_BYTES // row_bytes(self.layout))
        step = integer("block_rows", about["block_rows"], 1, most)
        self.counts = (
            integer("added", about["added"], 0, 2**62),
            integer("sampled", about["sampled"], 0, 2**62),
        )

        self._datasets = [dataset(name) for name in _dataset_names(self.layout)]
        self._specs = array_specs(self.layout)
        checksums = dataset(f"{GROUP}/checksums")
        expected = [((rows, *shape), _in_hdf5(dtype)) for shape, dtype in self._specs] + [
            ((-(-rows // step),), np.uint64)
        ]
        for found, (shape, dtype) in zip([*self._datasets, checksums], expected, strict=True):
            if found.shape != shape or found.dtype != dtype:
                raise FormatError(
                    f"{what} is damaged: {found.name!r} should be {np.dtype(dtype)} {shape}"
                )
        self._checksums = checksums[:].tolist()
        self.bounds = np.append(np.arange(0, rows, step), rows)

    def _rows(self, block: int) -> slice:
        return slice(int(self.bounds[block]), int(self.bounds[block + 1]))

    def ids(self, block: int) -> Ids:
        with hdf5.reading(self.what):
            ids: Ids = self._datasets[len(self.layout.columns)][self._rows(block)]
        return ids

    def read(self, block: int) -> Block:
        rows = self._rows(block)
        with hdf5.reading(self.what):
            arrays = [
                dataset[rows].view(dtype)
                for dataset, (_, dtype) in zip(self._datasets, self._specs, strict=True)
            ]
        if checksum(*arrays) != self._checksums[block]:
            raise FormatError(
                f"{self.what} is damaged: rows {rows.start} to {rows.stop} fail their checksum"
            )
        return Block.of(self.layout, arrays)
