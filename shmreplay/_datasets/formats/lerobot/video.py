"""A dataset's videos, through PyAV. Only the bytes of the file itself are read.

A frame is decoded by whichever thread wants its pixels. FFmpeg's own threads gain little on
LeRobot's videos, which have a key frame at every other step. So runs of frames that start near a
key frame are decoded side by side, each by a decoder of its own.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from ...._errors import FormatError
from ...._storage.hdf5 import NOT_THE_FILE, require_working_memory
from ...._values.types import Array

# Otherwise FFmpeg may take a file for a playlist, and fetch what that names.
_ONLY_THE_FILE = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}
_ONE_THREAD: dict[str, Any] = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}
_WORKING_MEMORY = 64 << 20
_OTHER_COLOURS = (1, 4, 7)  # FFmpeg's numbers: BT.709, FCC and SMPTE 240M


@contextlib.contextmanager
def _decoding(what: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if error.errno in NOT_THE_FILE:
            raise OSError(error.errno, f"{what} cannot be read now: {error.strerror}") from None
        raise FormatError(f"{what} is cut short or damaged: {error.strerror}") from None


def _stream_of(path: str, what: str) -> Any:
    """Its pictures. The caller closes the stream's `container`."""
    require_working_memory(what, _WORKING_MEMORY)
    with _decoding(what):
        container: Any = av.open(path, "r", container_options=_ONLY_THE_FILE)
    streams = container.streams.video
    if not (streams and streams[0].codec_context and streams[0].format):
        container.close()
        raise FormatError(f"{what} is cut short or damaged: it has no frames")
    streams[0].thread_count = 1
    return streams[0]


class Track(NamedTuple):
    """What a video file holds."""

    path: str
    what: str
    stamps: Array  # each frame's time, in order
    keys: Array  # those of the key frames, at which decoding can start
    unit: float  # of the stamps, in seconds
    gap: float  # the usual one between two frames, in seconds; 0 if it has no two
    size: tuple[int, int]
    grey_bits: int  # 0 if it has colour

    @staticmethod
    def of(path: str, what: str) -> "Track":
        """It reads the whole file, and decodes nothing."""
        stream = _stream_of(path, what)
        with stream.container as container, _decoding(what):
            timed = (p for p in container.demux(stream) if p.size and p.pts is not None)
            found = [(p.pts, p.is_keyframe, not (p.is_discard or p.is_corrupt)) for p in timed]
            stamps, is_key, is_shown = np.array(found, np.int64).reshape(-1, 3).T
            shown, unit = np.unique(stamps[is_shown > 0]), float(stream.time_base)
            first, *colours = stream.format.components
            return Track(
                path,
                what,
                stamps=shown,
                keys=np.unique(np.append(stamps[is_key > 0], stamps[:1])),
                unit=unit,
                gap=unit * float(np.median(np.diff(shown))) if len(shown) > 1 else 0.0,
                size=(stream.codec_context.height, stream.codec_context.width),
                grey_bits=0 if colours else first.bits,
            )

    def key_before(self, stamp: int) -> int:
        return int(self.keys[max(0, int(self.keys.searchsorted(stamp, "right")) - 1)])

    def frames_between(self, start: int, stop: int) -> int:
        return int(self.stamps.searchsorted(stop) - self.stamps.searchsorted(start))


class _Decoder:
    def __init__(self, track: Track) -> None:
        self._track, self._stream = track, _stream_of(track.path, track.what)
        self._frames: Iterator[Any] = iter(())
        self._stamp: int | None = None  # of the last frame; None before the first or after an error

    def close(self) -> None:
        self._frames = iter(())
        self._stream.container.close()

    def leads_to(self, stamp: int) -> bool:
        """Whether going on is as quick as a seek."""
        if self._stamp is None or self._stamp >= stamp:
            return False
        return self._track.frames_between(self._stamp, self._track.key_before(stamp)) <= 1

    def frame_at(self, stamp: int) -> Any:
        track, goes_on, self._stamp = self._track, self.leads_to(stamp), None
        with _decoding(track.what):
            frame = self._next(stamp) if goes_on else self._after_seeking(stamp)
        if frame is None or frame.is_corrupt:
            raise FormatError(f"{track.what} is cut short or damaged at {stamp * track.unit:.3f} s")
        if (frame.height, frame.width) != track.size:
            raise FormatError(f"{track.what} changes its size at {stamp * track.unit:.3f} s")
        self._stamp = stamp
        return frame

    def _after_seeking(self, stamp: int) -> Any:
        """Where frames are stored out of order, a seek may land a key frame too late."""
        key, container = self._track.key_before(stamp), self._stream.container
        for start in key, self._track.key_before(key - int(1 / self._track.unit) - 1):
            container.seek(start, stream=self._stream)
            self._frames = container.decode(self._stream)
            if (frame := self._next(stamp)) is not None:
                return frame
        return None

    def _next(self, stamp: int) -> Any:
        for frame in self._frames:
            if frame.pts is None or frame.pts >= stamp or frame.is_corrupt:
                return frame if frame.pts == stamp else None
        return None


class _Decoders:
    """Of one file. They are closed when none of its frames is left, or by `close`."""

    def __init__(self, track: Track) -> None:
        self._track, self._lock, self._idle = track, threading.Lock(), list[_Decoder]()
        self._closing = contextlib.ExitStack()
        self.close = weakref.finalize(self, self._closing.close)
        self.close.atexit = False  # another thread may be in one

    def take(self, stamp: int) -> _Decoder:
        with self._lock:
            if self._idle:
                self._idle.sort(key=lambda decoder: decoder.leads_to(stamp))
                return self._idle.pop()
        return self._closing.enter_context(contextlib.closing(_Decoder(self._track)))

    def give_back(self, decoder: _Decoder) -> None:
        with self._lock:
            self._idle.append(decoder)


class _Stretch:
    """Frames that one decoder goes through in order. Those that it passes wait for their turn."""

    def __init__(self, decoders: _Decoders) -> None:
        self.wanted = collections.deque[int]()
        self._decoders, self._lock = decoders, threading.Lock()
        self._decoder: _Decoder | None = None
        self._ready: dict[int, Any] = {}
        self._last: dict[int, Any] = {}  # an episode's last frame is asked for twice

    def frame_at(self, stamp: int) -> Any:
        with self._lock:
            while stamp not in self._ready and stamp not in self._last:
                at = self.wanted.popleft() if self.wanted and self.wanted[0] <= stamp else stamp
                self._decoder = self._decoder or self._decoders.take(at)
                self._ready[at] = self._decoder.frame_at(at)
            if self._decoder and not self.wanted:
                self._decoders.give_back(self._decoder)
                self._decoder = None
            if stamp in self._ready:
                self._last = {stamp: self._ready.pop(stamp)}
            return self._last[stamp]


class VideoFrame:
    """A `Picture`. With `levels` it is grey, and they give the value for each of its shades."""

    def __init__(self, stretch: _Stretch, stamp: int, levels: Array | None) -> None:
        self.stretch, self.stamp, self._levels = stretch, stamp, levels
        self._lock = threading.Lock()  # two rows may show it, and converting changes its tags

    def pixels(self) -> Array:
        frame = self.stretch.frame_at(self.stamp)
        if self._levels is not None:
            plane, order = frame.planes[0], ">" if frame.format.is_big_endian else "<"
            shades = np.frombuffer(plane, f"{order}u2").reshape(-1, plane.line_size // 2)
            return self._levels.take(shades[: frame.height, : frame.width, None], mode="clip")
        with self._lock, _decoding("a video's frame"):
            # Up to PyAV 16, a frame's own kind of colours is heeded only if another is asked for.
            colours: Any = (
                {"dst_colorspace": "ITU601"} if frame.colorspace in _OTHER_COLOURS else {}
            )
            rgb = VideoReformatter().reformat(frame, format="rgb24", **colours, **_ONE_THREAD)
        return rgb.to_ndarray()


class Video:
    """It is quickest when it is read in order. Its frames outlive it, until `close`."""

    def __init__(self, track: Track, levels: Array | None) -> None:
        self.track, self._levels, self._decoders = track, levels, _Decoders(track)
        self.close = self._decoders.close
        self._last: VideoFrame | None = None  # the next block often starts with it

    def frames_at(self, stamps: list[int]) -> Array:
        frames, is_first = np.empty(len(stamps), object), True
        for row, stamp in enumerate(stamps):
            if not (last := self._last) or stamp != last.stamp:
                goes_on = last and stamp > last.stamp
                if goes_on and is_first:
                    passed = self.track.frames_between(self.track.key_before(stamp), stamp)
                    goes_on = 3 * passed > len(stamps)
                stretch = last.stretch if last and goes_on else _Stretch(self._decoders)
                stretch.wanted.append(stamp)
                self._last, is_first = VideoFrame(stretch, stamp, self._levels), False
            frames[row] = self._last
        return frames
