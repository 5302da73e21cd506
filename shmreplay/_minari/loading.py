"""`load`: each episode that Minari reads is a part of a dataset, as a group in a file would be."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Unpack

import minari
import numpy as np

from .._arguments import brief, warn_the_caller
from .._buffer import LoadOptions
from .._datasets.arrays import NOT_NUMBERS, Entry
from .._datasets.choice import Choice
from .._datasets.formats.listing import Listing
from .._datasets.opening import source_of
from .._datasets.part import Part
from .._datasets.report import Report
from .._errors import EmptyError
from .._shm.exiting import file_work
from .._shm.interrupts import opens, safe_point
from .._storage.formats import RowFile
from .._trajectory.buffer import TrajectoryBuffer
from .._values.ragged import is_text
from .._values.types import Array, FileKeys

_FLAGS = ("terminations", "truncations")
_ARRAYS = ("observations", "actions", "rewards", *_FLAGS, "infos")


@opens
def load(
    dataset_or_id: minari.MinariDataset | str,
    *,
    keys: FileKeys | None = None,
    episodes: Iterable[int] | None = None,
    capacity: int | None = None,
    workers: int | None = None,
    progress: bool = False,
    **options: Unpack[LoadOptions],
) -> TrajectoryBuffer:
    """A new buffer of a dataset's episodes. An id must be of a local one: nothing is downloaded.

    Infos become the extra `infos`. The keywords are `TrajectoryBuffer.load`'s.
    """
    choice = Choice.of(keys, episodes, workers)
    opened = _open(dataset_or_id, choice)
    return TrajectoryBuffer._load(opened, choice, options, capacity=capacity, progress=progress)


@contextlib.contextmanager
def _open(dataset: Any, choice: Choice) -> Iterator[RowFile]:
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"dataset_or_id: expected a MinariDataset or its id, got {brief(dataset)}")
    report = Report(f"Minari dataset {dataset.id!r}")
    if not len(dataset):
        raise EmptyError(f"{report.what} has no episode")
    episode = functools.lru_cache(1)(functools.partial(_read_episode, dataset))
    numbers = choice.among(((n, n) for n in dataset.episode_indices.tolist()), report.what)
    parts = [_part(episode, number) for number in numbers]
    source = source_of(Listing(lambda *_: parts), choice, report, as_episodes=True)
    if source.warning:
        warn_the_caller(source.warning)
    yield source


def _read_episode(dataset: minari.MinariDataset, number: int) -> dict[str, Any]:
    safe_point()
    with file_work():
        (episode,) = dataset.iterate_episodes([number])
    return dict(_flattened({name: getattr(episode, name) for name in _ARRAYS}, ""))


def _flattened(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, tuple):
        node = {f"_index_{i}": child for i, child in enumerate(node)}
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from _flattened(child, f"{name}/{key}" if name else key)
    elif isinstance(node, list):
        yield name, np.fromiter(node, object)
    elif node is not None:
        yield name, node


def _part(episode: Callable[[int], dict[str, Any]], number: int) -> Part:
    """It keeps its flags, so that finding the endings decodes no image again."""
    entries = {name: _entry(value) for name, value in episode(number).items()}
    flags = {name: episode(number)[name] for name in _FLAGS}

    def read(name: str, start: int, stop: int) -> Array:
        return np.atleast_1d(flags[name] if name in flags else episode(number)[name])[start:stop]

    return Part(f"episode_{number}", entries, read, is_episode=True, number=number)


def _entry(value: Any) -> Entry:
    if not isinstance(value, np.ndarray | np.generic):
        return Entry(problem=NOT_NUMBERS)
    kinds = set(map(type, value.flat if is_text(value) else ()))
    return Entry.of(
        value.shape, np.dtype(kinds.pop()) if kinds in ({str}, {bytes}) else value.dtype
    )
