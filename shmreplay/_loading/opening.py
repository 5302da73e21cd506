"""Opening any file of rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._arguments import file_path, warn_the_caller
from .._datasets.choice import Choice
from .._errors import FormatError
from .._ring.layout import RingLayout
from .._ring.steps import StepLayout
from .._shm.exiting import file_work
from .._storage.formats import RowFile
from .._storage.sources import described, open_ours

_ALL = Choice()


@contextlib.contextmanager
def open_source(
    path: Any, kind: type[RingLayout] | None = None, choice: Choice = _ALL
) -> Iterator[RowFile]:
    """Recognises the format by its content. `kind` is the layout that it must have."""
    path = file_path("path", path)
    with contextlib.ExitStack() as stack:
        source = open_ours(stack, path)
        if source is None:
            with file_work():
                from .._datasets.opening import open_dataset

                opened = open_dataset(path, described(path), choice, as_episodes=kind is StepLayout)
                source = stack.enter_context(opened)
        elif choice.keys is not None or choice.episodes is not None:
            option = "episodes" if choice.keys is None else "keys"
            raise ValueError(
                f"{option}= is for other people's datasets, and {source.what} is our own"
            )
        if kind not in (None, type(source.layout)):
            kind_found = source.layout.kind
            raise FormatError(f"{source.what} holds a {kind_found}; use {kind_found}.load")
        if source.warning:
            warn_the_caller(source.warning)
        yield source
