"""A dataset's videos and images, through PyAV. Only the bytes of the file itself are read."""

import contextlib
from collections.abc import Iterator
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ..._errors import FormatError
from ..._values.types import Array

_WORTH_A_SEEK = 2.0  # seconds
_CODECS = {b"\x89PNG": "png", b"\xff\xd8\xff": "mjpeg"}


@contextlib.contextmanager
def _decoding(what: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise FormatError(f"{what} is cut short or damaged: {error.strerror}") from None


class _Pixels:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self._reformatter = shape, VideoReformatter()

    def of(self, frame: Any, what: str) -> Array:
        if frame.is_corrupt:
            raise FormatError(f"{what} is cut short or damaged")
        if (frame.height, frame.width) != self.shape[:2]:
            raise FormatError(
                f"{what} is {frame.height} high and {frame.width} wide, and its dataset says "
                f"{self.shape[0]} and {self.shape[1]}"
            )
        converted = self._reformatter.reformat(
            frame, format="rgb24" if self.shape[2] == 3 else "gray"
        )
        return converted.to_ndarray().reshape(self.shape)


def decode_images(files: list[bytes], shape: tuple[int, ...], what: str) -> Array:
    images, pixels = np.empty((len(files), *shape), np.uint8), _Pixels(shape)
    for image, data in zip(images, files, strict=True):
        codec = next((name for magic, name in _CODECS.items() if data.startswith(magic)), None)
        with _decoding(what):
            decoder: Any = codec and av.CodecContext.create(codec, "r")
            frames = [*decoder.decode(av.Packet(data)), *decoder.decode(None)] if codec else []
            if not frames or frames[0].format.components[0].bits > 8:
                raise FormatError(f"{what} is no PNG or JPEG of 8 bits a channel")
            image[...] = pixels.of(frames[0], what)
    return images


class Video:
    """An MP4 file that should have `frames` frames. It is quickest when read in order."""

    def __init__(
        self, path: str, what: str, shape: tuple[int, ...], fps: float, frames: int
    ) -> None:
        self.path, self._what, self._pixels = path, what, _Pixels(shape)
        self._tolerance = 0.25 / fps
        with contextlib.ExitStack() as stack, _decoding(what):
            file = stack.enter_context(open(path, "rb"))
            # Given its format, FFmpeg cannot take it for a playlist, and fetch what that names.
            self._container: Any = stack.enter_context(av.open(file, "r", format="mp4"))
            if not self._container.streams.video:
                raise FormatError(f"{what} is cut short or damaged: it has no frames")
            self._stream: Any = self._container.streams.video[0]
            if self._stream.frames not in (0, frames):
                raise FormatError(f"{what} has {self._stream.frames:,} frames for {frames:,} rows")
            self.close = stack.pop_all().close
        self._frames = self._container.decode(self._stream)
        self._time = -1.0
        self._image: Any = None  # of the frame at that time, which the next block often starts with

    def frames_at(self, times: list[float]) -> Array:
        images = np.empty((len(times), *self._pixels.shape), np.uint8)
        with _decoding(self._what):
            for image, time in zip(images, times, strict=True):
                image[...] = self._image_at(time)
        return images

    def _image_at(self, time: float) -> Any:
        earliest, latest = time - self._tolerance, time + self._tolerance
        if not time - _WORTH_A_SEEK <= self._time <= latest:
            self._container.seek(
                max(0, int(earliest / self._stream.time_base)), stream=self._stream
            )
            self._time, self._frames = -1.0, self._container.decode(self._stream)
        while self._time < earliest:
            if (frame := next(self._frames, None)) is None:
                raise FormatError(
                    f"{self._what} is cut short: it ends before a row at {time:.3f} s"
                )
            self._time = frame.time or 0.0
            self._image = self._pixels.of(frame, self._what) if self._time >= earliest else None
        if self._time > latest:
            raise FormatError(
                f"{self._what} does not match its rows: one is at {time:.3f} s, and the next "
                f"frame at {self._time:.3f} s"
            )
        return self._image
