"""A dataset's videos, through PyAV. Only the bytes of the file itself are read."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ...._errors import FormatError
from ...._values.types import Array

_WORTH_A_SEEK, _SEEK_EARLY = 3.0, 0.5  # seconds; a frame may depend on some that are shown later
_MOST_THREADS = 16  # beyond which FFmpeg's decoders gain nothing
# Otherwise FFmpeg may take a file for a playlist, and fetch what that names.
_CONTAINERS = {"format_whitelist": "mov,mp4,matroska,webm,avi"}
_ONE_THREAD: dict[str, Any] = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}
_OTHER_COLOURS = (1, 4, 7)  # FFmpeg's numbers: BT.709, FCC and SMPTE 240M


@contextlib.contextmanager
def _decoding(what: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, MemoryError | BlockingIOError):
            raise MemoryError(f"{what} cannot be decoded now: {error.strerror}") from None
        raise FormatError(f"{what} is cut short or damaged: {error.strerror}") from None


@contextlib.contextmanager
def _opened(path: str, what: str) -> Iterator[Any]:
    """Yields its stream of pictures."""
    with open(path, "rb") as file:
        with _decoding(what):
            container: Any = av.open(file, "r", container_options=_CONTAINERS)
        with container:
            streams = container.streams.video
            if not (streams and streams[0].codec_context and streams[0].format):
                raise FormatError(f"{what} is cut short or damaged: it has no frames")
            yield streams[0]


class Track(NamedTuple):
    """What a video file holds."""

    stamps: Array  # each frame's time, in order
    unit: float  # of those, in seconds
    size: tuple[int, int]
    grey_bits: int  # 0 if it has colour

    @staticmethod
    def of(path: str, what: str) -> "Track":
        """It reads the whole file, and decodes nothing."""
        with _opened(path, what) as stream, _decoding(what):
            packets = stream.container.demux(stream)
            whole = (p for p in packets if p.size and not (p.is_discard or p.is_corrupt))
            stamps = [packet.pts for packet in whole if packet.pts is not None]
            first, *colours = stream.format.components
            size = stream.codec_context.height, stream.codec_context.width
            return Track(
                np.unique(stamps), float(stream.time_base), size, 0 if colours else first.bits
            )


class VideoFrame:
    """A `Picture`. With `levels` it is grey, and they give the value for each of its shades."""

    def __init__(self, frame: Any, levels: Array | None) -> None:
        self._frame, self._levels = frame, levels
        self._lock = threading.Lock()  # two rows may show it, and converting changes its tags

    def pixels(self) -> Array:
        frame = self._frame
        if self._levels is not None:
            plane, order = frame.planes[0], ">" if frame.format.is_big_endian else "<"
            shades = np.frombuffer(plane, f"{order}u2").reshape(-1, plane.line_size // 2)
            return self._levels.take(shades[: frame.height, : frame.width, None], mode="clip")
        # Up to PyAV 16, a frame's own kind of colours is heeded only if another is asked for.
        colours: Any = {"dst_colorspace": "ITU601"} if frame.colorspace in _OTHER_COLOURS else {}
        with self._lock:
            rgb = VideoReformatter().reformat(frame, format="rgb24", **colours, **_ONE_THREAD)
        return rgb.to_ndarray()


class Video:
    """It is quickest when it is read in order."""

    def __init__(
        self, path: str, what: str, track: Track, levels: Array | None, threads: int
    ) -> None:
        self.path, self._what, self._track, self._levels = path, what, track, levels
        self._closing = contextlib.ExitStack()
        self._stream = self._closing.enter_context(_opened(path, what))
        self._stream.thread_type, self._stream.thread_count = "AUTO", min(threads, _MOST_THREADS)
        self._frames: Any = None  # until a seek, and again after an error
        self._stamp, self._last = 0, None  # the next block often starts with that frame

    def close(self) -> None:
        self._frames = None
        self._closing.close()

    def frames_at(self, stamps: list[int]) -> Array:
        try:
            with _decoding(self._what):
                return np.fromiter(map(self._frame_at, stamps), object, len(stamps))
        except BaseException:
            self._frames = None
            raise

    def _frame_at(self, stamp: int) -> Any:
        unit, container = self._track.unit, self._stream.container
        if self._frames is None or not 0 <= (stamp - self._stamp) * unit <= _WORTH_A_SEEK:
            container.seek(stamp - int(_SEEK_EARLY / unit), stream=self._stream)
            self._stamp, self._frames = stamp - 1, container.decode(self._stream)
        while self._stamp < stamp:
            frame = next(self._frames, None)
            if frame is None or frame.pts is None or frame.pts > stamp or frame.is_corrupt:
                raise FormatError(f"{self._what} is cut short or damaged at {stamp * unit:.3f} s")
            if (frame.height, frame.width) != self._track.size:
                raise FormatError(f"{self._what} changes its size at {frame.pts * unit:.3f} s")
            self._stamp, self._last = frame.pts, VideoFrame(frame, self._levels)  # type: ignore[assignment]
        return self._last
