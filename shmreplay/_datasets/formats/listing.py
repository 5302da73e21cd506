"""Knowing a dataset's format, and having it list its arrays."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..choice import Choice
from ..names import Keys
from ..part import Part
from ..report import Report
from ..roles import Convention
from .files import Files, zarr_root
from .groups import Splitter


class Listing(NamedTuple):
    parts: Callable[[Keys, Report], list[Part]]  # which is asked again for other keys
    convention: Convention | None = None


@contextlib.contextmanager
def listed(path: str, report: Report, choice: Choice, *, as_episodes: bool) -> Iterator[Listing]:
    """Its parts can be read until the block ends."""
    if os.path.isfile(os.path.join(path, "meta", "info.json")):
        with _needing("lerobot", report):
            from .lerobot import dataset

        with contextlib.closing(dataset.LeRobot(path, report.what, choice)) as robot:
            yield Listing(robot.parts, dataset.convention)
    elif (root := zarr_root(path)) is not None:
        with _needing("zarr", report):
            from . import zarr_store

        with contextlib.closing(zarr_store.ZarrStore(path, root, report.what)) as store:
            yield Listing(store.parts, zarr_store.convention)
    else:
        with contextlib.closing(Files(report)) as files:

            def parts(keys: Keys, report: Report) -> list[Part]:
                splitter = Splitter(files, keys, report, prefers_fields=not as_episodes)
                return splitter.parts(path, choice)

            yield Listing(parts)


@contextlib.contextmanager
def _needing(extra: str, report: Report) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{report.what} needs {error.name}: pip install 'shmreplay[{extra}]'", name=error.name
        ) from None
