"""A LeRobot dataset's tables and videos. Each file holds episodes until it is large."""

import contextlib
import io
import os
from fractions import Fraction
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from .._datasets.formats.lerobot.folder import PATHS_3
from .._storage.atomic import QuietFile
from .._values.arrow import column_of
from .._values.types import Array
from .features import Feature

FILES_IN_A_CHUNK, TABLE_MEGABYTES, VIDEO_MEGABYTES = 1000, 100, 200  # as LeRobot has them
# Every other frame is a key frame, since LeRobot's loader seeks for each.
_ENCODING = {"g": 2, "crf": 16, "preset": "veryfast"}
_LATEST_START = 600  # seconds; from 1,024 on, LeRobot's float32 times miss its own tolerance


class _Files:
    def __init__(self, root: str, kind: str, megabytes: int, **names: str) -> None:
        self._root, self._template, self._names = root, PATHS_3[kind], names
        self._limit, self._count = megabytes << 20, 0
        self._closing = contextlib.ExitStack()
        self._file: QuietFile | None = None

    @property
    def place(self) -> dict[str, int]:
        """Of the file that is open."""
        chunk, file = divmod(self._count - 1, FILES_IN_A_CHUNK)
        return {"chunk_index": chunk, "file_index": file}

    def begin_episode(self) -> None:
        if self._file and self._has_room(self._file):
            return
        self.finish()
        self._count += 1
        path = os.path.join(self._root, self._template.format(**self.place, **self._names))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._file = self._closing.enter_context(QuietFile(path, "x"))
        self._open(self._file)

    def _has_room(self, file: QuietFile) -> bool:
        return file.tell() < self._limit

    def _open(self, file: QuietFile) -> None:
        raise NotImplementedError

    def _check(self) -> None:
        if self._file:
            self._file.check()

    def finish(self) -> None:
        self._closing.close()
        self._check()
        self._file = None

    def abandon(self) -> None:
        """After an error, which closing would only repeat."""
        with contextlib.suppress(Exception):
            self._closing.close()


class TableFiles(_Files):
    def __init__(self, root: str) -> None:
        super().__init__(root, "data_path", TABLE_MEGABYTES)

    def _open(self, file: QuietFile) -> None:
        self._writer: Any = None

    def write(self, table: Any) -> None:
        """One episode."""
        self.begin_episode()
        if self._writer is None:
            self._writer = self._closing.enter_context(pq.ParquetWriter(self._file, table.schema))
        self._writer.write_table(table)
        self._check()


def cells_of(feature: Feature, rows: Array) -> Any:
    """An Arrow array, typed as Hugging Face's `datasets` does it."""
    if feature.kind == "image":
        kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
        return pa.array([{"bytes": _lossless(image), "path": None} for image in rows], kind)
    if feature.kind == "string":
        return pa.array(rows.ravel(), pa.string())
    if len(feature.shape) == 1:
        return column_of(rows.ravel() if feature.shape == (1,) else rows)
    cells = pa.array(rows.ravel())
    for size in reversed(feature.shape):
        cells = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, size, dtype=np.int32), cells)
    return cells


def _lossless(image: Array) -> bytes:
    picture = Image.fromarray(
        np.ascontiguousarray(image[..., 0] if image.shape[-1] == 1 else image)
    )
    picture.save(
        file := io.BytesIO(), "TIFF" if image.dtype.kind == "f" else "PNG", compress_level=1
    )
    return file.getvalue()


class VideoFiles(_Files):
    """H.264, which every build of PyAV can write, and browsers play."""

    def __init__(self, root: str, feature: Feature, fps: Fraction) -> None:
        super().__init__(root, "video_path", VIDEO_MEGABYTES, video_key=feature.name)
        self._size, self._fps = feature.shape[:2], fps
        is_even = not (self._size[0] % 2 or self._size[1] % 2)  # as 4:2:0 needs
        self._format = "yuv420p" if is_even else "yuv444p"
        self._frames = 0

    def details(self) -> dict[str, Any]:
        """For `meta/info.json`."""
        height, width = self._size
        details: dict[str, Any] = {"height": height, "width": width, "channels": 3}
        details |= {"fps": float(self._fps), "codec": "h264", "pix_fmt": self._format, **_ENCODING}
        return {"has_audio": False} | {f"video.{key}": value for key, value in details.items()}

    @property
    def seconds(self) -> float:
        """So far, in the file that is open."""
        return float(self._frames / self._fps)

    def _has_room(self, file: QuietFile) -> bool:
        return super()._has_room(file) and self.seconds < _LATEST_START

    def _open(self, file: QuietFile) -> None:
        self._container: Any = self._closing.enter_context(av.open(file, "w", format="mp4"))
        options = {key: str(value) for key, value in _ENCODING.items()}
        stream: Any = self._container.add_stream("libx264", self._fps, options=options)
        self._stream = stream
        (stream.height, stream.width), stream.pix_fmt, self._frames = self._size, self._format, 0

    def write(self, images: Array) -> None:
        for image in images:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts, self._frames = self._frames, self._frames + 1
            self._container.mux(self._stream.encode(frame))
        self._check()

    def finish(self) -> None:
        if self._file:
            self._container.mux(self._stream.encode(None))
        super().finish()
