"""The checkpoint format: HDF5, with a dataset for each field and the rest under `_shmreplay`."""

import json
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil

from .._arguments import integer, real
from .._errors import FormatError
from .._ring.layout import RingLayout
from .._shm.header import MAX_DESCRIPTION_BYTES
from .._shm.interrupts import safe_point
from .._values.types import Array, Ids
from . import blocks, hdf5
from .atomic import replacing
from .blocks import (
    Block,
    array_specs,
    items_in,
    note_types,
    reblock,
    row_bytes,
    spec_bytes,
    value_specs,
)
from .formats import Past, RowFile, checksum, layout_in, require_version
from .state import StoredState, read_state

VERSION = 3
_FIRST_WITH_UNEVEN_BLOCKS = 3
GROUP = "_shmreplay"
_VALUE_CHUNK = 128 << 10  # bytes
COMPRESSIONS = (None, "lzf", "gzip")


def _dataset_names(layout: RingLayout) -> list[str]:
    """For a block's arrays. A field of any length is a group of two."""
    fields, variable = (
        ["/".join(map(hdf5.escaped, p)) for p in layout.schema.fields],
        value_specs(layout),
    )
    return [
        *(f"{name}/lengths" if i in variable else name for i, name in enumerate(fields)),
        *(f"{GROUP}/{note}" for note in note_types(layout)),
        *(f"{fields[i]}/values" for i in variable),
    ]


def write_checkpoint(
    path: str,
    layout: RingLayout,
    blocks_of_rows: Iterator[Block],
    *,
    rows: int,
    past: Past,
    compression: str | None,
    state: StoredState | None,
) -> None:
    """A block has up to so many `rows`. A compressed field stays compressed in any case."""
    fields = layout.schema.fields.values()
    filters = [compression or ("lzf" if field.compress == "lz4" else None) for field in fields]
    items = value_specs(layout)
    filters += [compression] * len(note_types(layout)) + [filters[i] for i in items]
    specs = [*array_specs(layout), *items.values()]
    chunks = [rows] * (len(specs) - len(items))
    chunks += [max(1, _VALUE_CHUNK // spec_bytes(item)) for item in items.values()]
    with (
        replacing(path) as draft,
        # The 1.10 layout has checksums on its own metadata. Whole chunks need no cache.
        h5py.File(draft, "w", libver=("v110", "v110"), rdcc_nbytes=0, track_order=True) as file,
    ):
        datasets = [
            file.create_dataset(
                name,
                (0, *shape),
                hdf5.stored_dtype(dtype),
                maxshape=(None, *(n or None for n in shape)),
                chunks=(chunk, *(n or 1 for n in shape)),
                compression=packing,
                fill_time="never",
            )
            for name, (shape, dtype), packing, chunk in zip(
                _dataset_names(layout), specs, filters, chunks, strict=True
            )
        ]
        columns, ends, checksums = list(map(_Column, datasets)), [0], []
        for block in reblock(blocks_of_rows, rows, or_fewer=True):
            checksums.append(checksum(*(arrays := block.arrays())))
            for column, array in zip(columns, arrays, strict=True):
                column.append(array)
            ends.append(ends[-1] + len(block))
            draft.check()
            safe_point()
        for column in columns:
            column.finish()
        about = {"buffer": layout.describe(), "rows": ends[-1], "block_rows": rows}
        group = file[GROUP]
        if state:
            state.write(group, draft.check)
            about["state"] = state.checksum
        text = json.dumps(about | past._asdict()).encode()
        group["description"], group["checksums"] = np.bytes_(text), np.array(checksums, np.uint64)
        group["block_ends"] = np.array(ends[1:], np.int64)
        group.attrs.update(version=VERSION, checksum=np.uint64(checksum(text)))


class _Column:
    """A dataset that grows. It gets whole chunks, or HDF5 would compress one for each part."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._end = dataset, 0
        self._chunk, self._is_filtered = dataset.chunks[0], bool(dataset.compression)
        self._rest: list[Array] = []

    def append(self, array: Array) -> None:
        array = array.view(hdf5.stored_dtype(array.dtype))
        if self._is_filtered:
            array = np.concatenate([*self._rest, array]) if self._rest else array
            whole = len(array) // self._chunk * self._chunk
            array, self._rest = array[:whole], [array[whole:]] if whole < len(array) else []
        self._write(array)

    def finish(self) -> None:
        for array in self._rest:
            self._write(array)

    def _write(self, array: Array) -> None:
        dataset, at, self._end = self._dataset, self._end, self._end + len(array)
        dataset.id.set_extent((self._end, *array.shape[1:]))
        is_a_chunk = len(array) == self._chunk and not at % self._chunk
        if array.size and is_a_chunk and not self._is_filtered:
            # Older h5py takes no lock in this call, and the draft's writes let other threads in.
            with phil:
                dataset.id.write_direct_chunk((at,) + (0,) * (array.ndim - 1), array.data)
        elif array.size:
            dataset[at:] = array


class Checkpoint(RowFile):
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
        self._group, self._state_checksum = file[GROUP], about.get("state")
        self.layout = layout_in(json.dumps(about["buffer"]), what)
        rows = integer("rows", about["rows"], 0, self.layout.capacity)
        most = max(1, 64 * blocks.BLOCK_BYTES // row_bytes(self.layout))
        step = integer("block_rows", about["block_rows"], 1, most)
        backlog = about.get("backlog")
        added = integer("added", about["added"], 0, 2**62)
        is_dataset = about.get("refuses_rows") is True
        self.past = Past(
            added,
            integer("sampled", about["sampled"], 0, 2**62),
            None if backlog is None else real("backlog", backlog, -1e300),
            about.get("identity"),
            integer("store_bytes", about.get("store_bytes", 0), 0, 2**62),
            integer("next_id", about.get("next_id", 0), 0, 2**62),
            is_dataset,
            integer("imported", about.get("imported", added * is_dataset), 0, added),
        )

        self._datasets = [dataset(name) for name in _dataset_names(self.layout)]
        self._specs, items = array_specs(self.layout), value_specs(self.layout)
        checksums = dataset(f"{GROUP}/checksums")
        for found, (shape, dtype) in zip(self._datasets, self._specs, strict=False):
            self._require(found, (rows, *shape), dtype)
        if attributes["version"] < _FIRST_WITH_UNEVEN_BLOCKS:
            self.bounds = np.append(np.arange(0, rows, step), rows)
        else:
            self.bounds = self._bounds_in(dataset(f"{GROUP}/block_ends"), rows, step)
        self._require(checksums, (len(self.bounds) - 1,), np.dtype(np.uint64))
        self._checksums = checksums[:].tolist()
        self._bounds = [self.bounds] * len(self._specs)  # of the blocks in each dataset
        for (i, item), found in zip(items.items(), self._datasets[len(self._specs) :], strict=True):
            lengths = (self._datasets[i][self._rows(n)] for n in range(len(self._checksums)))
            self._bounds.append(np.cumsum([0, *(items_in(block, item) for block in lengths)]))
            self._require(found, (int(self._bounds[-1][-1]), *item[0]), item[1])
        self._specs += items.values()

    def state(self) -> Any:
        if self._state_checksum is None:
            return super().state()
        return read_state(self._group, self._state_checksum, self.what)

    def _bounds_in(self, ends: Any, rows: int, most: int) -> Ids:
        self._require(ends, (min(ends.size, rows),), np.dtype(np.int64))
        sizes = np.diff(bounds := np.append(0, ends[:]))
        if bounds[-1] != rows or ((sizes < 1) | (sizes > most)).any():
            raise FormatError(f"{self.what} is damaged: its blocks do not add up to its rows")
        return bounds

    def _require(self, found: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        stored = hdf5.stored_dtype(dtype)
        if found.shape != shape or found.dtype != stored:
            raise FormatError(f"{self.what} is damaged: {found.name!r} should be {stored} {shape}")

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
                dataset[bounds[block] : bounds[block + 1]].view(dtype)
                for dataset, (_, dtype), bounds in zip(
                    self._datasets, self._specs, self._bounds, strict=True
                )
            ]
        if checksum(*arrays) != self._checksums[block]:
            raise FormatError(
                f"{self.what} is damaged: rows {rows.start} to {rows.stop} fail their checksum"
            )
        with hdf5.reading(self.what):
            return Block.of(self.layout, arrays)
