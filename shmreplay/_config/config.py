"""A config as it was read, and what it means for a buffer of some kind."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._ring.layout import RingLayout
from .._ring.steps import RING_LAYOUTS


@dataclass(frozen=True)
class Autosave:
    path: str
    at_rows: int | None = None
    every_rows: int | None = None
    every_seconds: float | None = None
    at_exit: bool = True
    compression: str | None = None


@dataclass(frozen=True)
class Config:
    path: str
    create: dict[str, Any]  # keyword arguments
    load: str | None
    keys: dict[str, Any] | None  # for `load`
    autosave: Autosave | None
    record: dict[str, Any] | None

    @property
    def resumes(self) -> bool:
        """Whether it loads its own autosave."""
        return self.autosave is not None and self.load == self.autosave.path

    def file_to_load(self) -> str | None:
        """The first run of a config that resumes has nothing to load yet."""
        return None if self.resumes and not os.path.exists(self.load or "") else self.load

    def require_suitable(self, kind: type[RingLayout]) -> None:
        for other in RING_LAYOUTS:
            for key in (self.create.keys() - kind.field_arguments) & set(other.field_arguments):
                raise ValueError(
                    f"the key {key!r} is for a {other.kind}, and this is a {kind.kind}"
                )
        if self.keys is not None and self.load is None:
            raise ValueError("the key 'keys' names the arrays of a dataset, so it needs 'load'")
        outputs = [self.autosave and self.autosave.path, self.record and self.record["path"]]
        for path in outputs:
            if isinstance(path, str) and not os.path.isdir(os.path.dirname(path)):
                raise ValueError(f"the folder for {path!r} does not exist")
        required: tuple[str, ...] = ()
        if self.file_to_load() is None:
            required = (*kind.required_arguments, "capacity")
        elif self.create.keys() & kind.field_arguments:
            required = kind.required_arguments
        for key in required:
            if key not in self.create:
                raise ValueError(f"the key {key!r} is missing")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Errors in the block are mistakes in this file, and name it."""
        try:
            yield
        except (TypeError, ValueError) as error:
            kind = type(error) if isinstance(error, ValueError) else ValueError
            raise kind(f"{self.path}: {error}") from None
