"""`Camera`: a LeRobot feature that lies in videos, and which frame belongs to each row."""

import contextlib
import math
from typing import Any

import numpy as np

from ...._errors import FormatError
from ...._values.types import Array
from ...arrays import PICTURE, Entry
from .folder import Clip, Folder
from .rows import EpisodeTables, Recorded
from .video import Track, Video

_DEPTH_BITS = 12
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


def details_of(feature: dict[str, Any]) -> dict[str, Any]:
    """Versions differ in where they put them, and in whether their names begin with "video."."""
    details = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return {
        key.removeprefix("video."): value for key, value in details.items() if value is not None
    }


class Camera:
    def __init__(self, folder: Folder, tables: EpisodeTables, name: str) -> None:
        self._folder, self._tables, self._name = folder, tables, name
        self._tracks: dict[str, Track] = {}
        self._shown: dict[int, tuple[Track, Array]] = {}  # by episode: each row's stamp there
        self._video: Video | None = None
        self._closing = contextlib.ExitStack()
        self.close = self._closing.close

    def entry(self, episode: Recorded) -> Entry:
        """Raises `FormatError` unless each row has a frame."""
        clip = self._folder.clip_of(episode.number, self._name)
        if clip.file not in self._tracks:
            with self._folder.reading(repr(clip.file)):
                what = f"{self._folder.what}: {clip.file!r}"
                self._tracks[clip.file] = Track.of(self._folder.file(clip.file), what)
        track = self._tracks[clip.file]
        if episode.number not in self._shown:
            self._shown[episode.number] = track, self._stamps(episode, clip, track)
        channels, dtype = (1, np.uint16) if track.grey_bits > 8 else (3, np.uint8)
        return Entry((episode.length, *track.size, channels), np.dtype(dtype), encoding=PICTURE)

    def read(self, episode: Recorded, start: int, stop: int) -> Array:
        track, stamps = self._shown[episode.number]
        if not self._video or self._video.track is not track:
            with self._folder.reading(f"the feature {self._name!r}"):
                self._video = Video(track, self._levels(track.grey_bits))
            self._closing.callback(self._video.close)
        return self._video.frames_at(stamps[start:stop].tolist())

    def _stamps(self, episode: Recorded, clip: Clip, track: Track) -> Array:
        """Of the episode's own frames, the one at each row's time, which LeRobot takes.

        Real clocks miss those times. Then, if there is a frame for each row, the rows take them in
        order; and otherwise each takes the nearest, within half a step.
        """
        rows, step = episode.length, 1 / self._folder.fps
        end = min(max(clip.end, clip.start + rows * step), clip.next_start)
        seconds = track.stamps * track.unit
        gap = min(step, np.median(np.diff(seconds))) if len(seconds) > 1 else step
        own = slice(*np.searchsorted(seconds, (clip.start - gap / 2, end - gap / 2)))
        stamps, seconds = track.stamps[own], seconds[own]
        times = np.arange(rows) * step
        if "timestamp" in episode.columns:
            times = self._tables.numbers(episode, "timestamp", 0, rows, (), np.float64)
        nearest = np.searchsorted((seconds[:-1] + seconds[1:]) / 2, clip.start + times)
        worst = np.abs(seconds[nearest] - clip.start - times).max() if len(stamps) else math.inf
        if not worst <= gap / 4 and len(stamps) == rows:
            return stamps
        if worst <= step / 2 and (len(stamps) == rows or not episode.is_renamed):
            return np.asarray(stamps[nearest])
        raise FormatError(
            f"{track.what} has {len(stamps):,} frames for the {rows:,} rows of episode "
            f"{episode.number}, so it is cut short, or does not match their times"
        )

    def _levels(self, bits: int) -> Array | None:
        """For a grey video of more than 8 bits. LeRobot's depth maps become its millimetres."""
        if bits <= 8:
            return None
        details = _DEPTH_DEFAULTS | details_of(self._folder.features[self._name])
        if bits != _DEPTH_BITS or not details.get("is_depth_map"):
            return np.arange(2**bits, dtype=np.uint16)
        least, most, shift = (float(details[key]) for key in ("depth_min", "depth_max", "shift"))
        low, high = least, most
        if details["use_log"]:
            low, high = math.log(least + shift), math.log(most + shift)
        # In float32, step by step, so that it rounds as LeRobot does.
        metres = np.arange(2**bits, dtype=np.float32) * np.float32((high - low) / (2**bits - 1))
        metres += np.float32(low)
        if details["use_log"]:
            metres = np.exp(metres, dtype=np.float64).astype(np.float32) - np.float32(shift)
        millimetres = metres.clip(np.float32(least), np.float32(most)) * np.float32(1000)
        return np.asarray(millimetres.round().clip(0, 2**16 - 1), np.uint16)
