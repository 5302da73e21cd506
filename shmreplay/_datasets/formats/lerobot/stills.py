"""`Stills`: a LeRobot feature whose images lie in the tables, or in a file each."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from ...._errors import FormatError
from ...._values.types import Array
from ...arrays import JPEG, PICTURE, Entry
from .. import jpegs
from .cameras import details_of
from .folder import Folder
from .rows import EpisodeTables, Recorded

_FORMATS = ("PNG", "JPEG", "TIFF")
_DEEP = {"I;16": np.uint16, "I;16B": np.uint16, "I;16L": np.uint16, "I": np.int32, "F": np.float32}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@contextlib.contextmanager
def _opened(data: bytes, what: str) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise FormatError(f"{what} is no PNG, JPEG or TIFF") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise FormatError(f"{what} is cut short or damaged: {error}") from None


@dataclasses.dataclass(frozen=True)
class Still:
    """A `Picture`, which should be as `like` describes."""

    data: bytes
    what: str = dataclasses.field(compare=False)
    like: Entry
    scale: int  # for depth that is not in millimetres

    def pixels(self) -> Array:
        shape, dtype = self.like.shape, self.like.dtype
        with _opened(self.data, self.what) as image:
            size, is_alike = image.size[::-1], dtype == _DEEP.get(image.mode, np.uint8)
            if is_alike and size == shape[:2]:
                values = np.asarray(
                    image if image.mode in _DEEP else image.convert(_MODES[shape[2]])
                )
                values = values.astype(dtype, copy=False).reshape(shape)
                return values * np.float32(self.scale) if self.scale != 1 else values
        raise FormatError(
            f"{self.what} is {size[0]} high and {size[1]} wide, in mode {image.mode}, and the "
            f"first was {dtype} {shape}"
        )


class Stills:
    """If each of the `episodes` begins with a JPEG, they stay JPEGs."""

    def __init__(
        self, folder: Folder, tables: EpisodeTables, name: str, episodes: list[Recorded]
    ) -> None:
        self._folder, self._tables, self._name = folder, tables, name
        feature, self._scale = folder.features[name], 1
        (what, data), *_ = self._files(episodes[0], 0, 1)
        shapes = (jpegs.shape_of(self._files(episode, 0, 1)[0][1]) for episode in episodes)
        if (shape := jpegs.shape_of(data)) and all(shapes):
            self._like = Entry(shape, np.dtype(np.uint8), encoding=JPEG)
            return
        with _opened(data, what) as image:
            size, mode = image.size[::-1], image.mode
        stated = min(feature.get("shape") or [0])
        channels = max(1 if mode in ("1", "L") else 3, stated if stated in _MODES else 1)
        shape = *size, 1 if mode in _DEEP else channels
        self._like = Entry(shape, np.dtype(_DEEP.get(mode, np.uint8)), encoding=PICTURE)
        if mode == "F" and (details := details_of(feature)).get("is_depth_map"):
            self._scale = 1000 if details.get("depth_unit") == "m" else 1

    def entry(self, episode: Recorded) -> Entry:
        return self._like._replace(shape=(episode.length, *self._like.shape))

    def read(self, episode: Recorded, start: int, stop: int) -> Array:
        files = self._files(episode, start, stop)
        if self._like.encoding == JPEG:
            return np.fromiter((data for _, data in files), object, len(files))
        stills = (Still(data, what, self._like, self._scale) for what, data in files)
        return np.fromiter(stills, object, len(files))

    def _files(self, episode: Recorded, start: int, stop: int) -> list[tuple[str, bytes]]:
        files = []
        for where, cells in self._tables.cells(episode, self._name, start, stop):
            with self._folder.reading(where):
                what = f"{self._folder.what}: an image of {where}"
                files += [(what, self._bytes_of(cell)) for cell in cells.to_pylist()]
        return files

    def _bytes_of(self, cell: Any) -> bytes:
        data = cell["bytes"] if isinstance(cell, dict) else cell
        if isinstance(data, bytes):
            return data
        if not isinstance(name := cell["path"] if isinstance(cell, dict) else cell, str):
            raise ValueError("expected an image in each row")
        with open(self._folder.file(name), "rb") as file:
            return file.read()
