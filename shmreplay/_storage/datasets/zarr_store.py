"""Zarr as Diffusion Policy writes it: arrays under `data`, and `meta/episode_ends`."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import zarr

from ... import _core
from ..._errors import FormatError
from ..._values.types import Array
from .. import hdf5
from .arrays import MAX_NAME_PARTS, Entry
from .columns import Columns, Tree
from .names import ENDINGS, NAMES, PICTURES
from .part import Part
from .report import Report

_UNWRITTEN_BYTES = 64 << 20  # that an array may claim with no chunk at all
_LARGEST_CHUNK = 2**32


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    """Each codec has errors of its own."""
    with hdf5.reading(what):
        try:
            yield
        except (FormatError, MemoryError):
            raise
        except Exception as error:
            raise FormatError(f"{what} cannot be read: {error!s:.200}") from None


class _Array:
    """It keeps the chunks that it read last, since blocks are often smaller."""

    def __init__(self, array: Any, name: str, report: Report) -> None:
        self._array, self._what = array, f"{report.what}: {name!r}"
        self._start, self._kept = 0, np.empty(0)
        self.entry = Entry.of(
            array.shape, np.dtype(str) if array.dtype.kind == "T" else array.dtype
        )
        if "pickle" in repr((array.filters, array.compressors)).lower():
            self.entry = self.entry._replace(problem="pickled, which is never opened")
        elif array.shape and array.nbytes // max(1, len(self)) * array.chunks[0] > _LARGEST_CHUNK:
            self.entry = self.entry._replace(problem="in chunks of more than 4 GiB")
        elif not self.entry.problem and (written := array.nchunks_initialized) < array.nchunks:
            if not written and array.nbytes > _UNWRITTEN_BYTES:
                self.entry = self.entry._replace(problem="large, and never written")
            else:
                report.unwritten.append(name)

    def __len__(self) -> int:
        return self.entry.rows

    def read(self, start: int, stop: int) -> Array:
        stop, step = min(stop, len(self)), self._array.chunks[0]
        if not self._start <= start <= self._start + len(self._kept):
            self._start, self._kept = start - start % step, np.empty(0)
        if stop > (end := self._start + len(self._kept)):
            with _reading(self._what):
                more = self._array[end : -(-stop // step) * step]
            more = more.astype(object) if self.entry.is_text else more
            if start < end:
                more, end = np.concatenate([self._kept[start - self._start :], more]), start
            self._start, self._kept = end, more
        return self._kept[start - self._start : stop - self._start]


def parts_in(path: str, report: Report, stack: contextlib.ExitStack) -> list[Part]:
    with _reading(report.what):
        if os.path.isdir(path):
            store: Any = zarr.storage.LocalStore(path, read_only=True)
        else:
            store = zarr.storage.ZipStore(path, mode="r")
        root: Any = zarr.open_group(store, mode="r", use_consolidated=False)
        stack.callback(store.close)
        if "meta/episode_ends" not in root or "data" not in root:
            raise FormatError(f"{report.what} is Zarr, but lacks 'data' or 'meta/episode_ends'")
        members = sorted(root["data"].members(max_depth=MAX_NAME_PARTS), key=lambda pair: pair[0])
        arrays = {n: _Array(a, n, report) for n, a in members if isinstance(a, zarr.Array)}
        ends = _Array(root["meta/episode_ends"], "meta/episode_ends", report)
    if ends.entry.problem or len(ends.entry.shape) != 1 or ends.entry.dtype.kind not in "iu":
        raise FormatError(f"{report.what}: expected a list of whole numbers in 'meta/episode_ends'")
    bounds = [0, *ends.read(0, len(ends)).tolist()]
    if not 0 < bounds[-1] <= _core.MAX_CAPACITY or sorted(bounds) != bounds:
        raise FormatError(f"{report.what}: expected 'meta/episode_ends' to rise, and not be empty")
    for name, array in arrays.items():
        if array.entry.shape and len(array) != bounds[-1]:
            raise FormatError(
                f"{report.what}: its episodes have {bounds[-1]:,} rows, and {name!r} has "
                f"{len(array):,}"
            )
    entries = {name: array.entry for name, array in arrays.items()}
    whole = Part("", entries, lambda name, start, stop: arrays[name].read(start, stop))
    rows = [name for name, entry in entries.items() if entry.shape]
    return [
        dataclasses.replace(
            whole.taking(dict.fromkeys(rows, range(*span))), label=f"episode {i}", is_episode=True
        )
        for i, span in enumerate(itertools.pairwise(bounds))
    ]


def conventions(columns: Columns, spare: list[str]) -> dict[str, Tree]:
    """The usual names have their roles, and the other arrays form the observation."""
    roles = {}
    for role in "action", "reward", *ENDINGS:
        for name in NAMES[role]:
            if role not in roles and (members := [n for n in columns.under(name) if n in spare]):
                roles[role] = columns.tree(members, name)
                spare = [n for n in spare if n not in members]
    obs = columns.tree(name for name in spare if columns.entries[name].shape)
    is_named = len(obs) == 1 and set(obs) <= set(NAMES["obs"]) - set(PICTURES)
    return {"obs": next(iter(obs.values())) if is_named else obs, **roles}
