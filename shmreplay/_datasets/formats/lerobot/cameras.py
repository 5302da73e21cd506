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


def _mismatch(track: Track, frames: int, rows: int, number: int) -> FormatError:
    return FormatError(
        f"{track.what} has {frames:,} frames for the {rows:,} rows of episode {number}, so it is "
        "cut short, or does not match their times"
    )


class Camera:
    """`lengths` has the rows of each episode that will be read."""

    def __init__(
        self, folder: Folder, tables: EpisodeTables, name: str, lengths: dict[int, int]
    ) -> None:
        self._folder, self._tables, self._name, self._lengths = folder, tables, name, lengths
        self._tracks: dict[str, Track | str] = {}  # or why a file is of no use
        self._shown: dict[int, tuple[Track, Array]] = {}  # by episode: each row's stamp there
        self._video: Video | None = None
        self._closing = contextlib.ExitStack()
        self.close = self._closing.close

    def entry(self, episode: Recorded) -> Entry:
        """Raises `FormatError` unless each row has a frame."""
        clip = self._folder.clip_of(episode.number, self._name)
        if clip.file not in self._tracks:
            try:
                self._tracks[clip.file] = self._checked_track(clip.file)
            except FormatError as error:
                self._tracks[clip.file] = str(error)
        if isinstance(track := self._tracks[clip.file], str):
            raise FormatError(track)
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

    def _checked_track(self, file: str) -> Track:
        """If one episode lacks frames, those of any other in its file may have moved."""
        folder = self._folder
        with folder.reading(repr(file)):
            track = Track.of(folder.file(file), f"{folder.what}: {file!r}")
            for number, clip in folder.clips_in(file, self._name).items():
                rows = self._lengths.get(number, folder.episodes[number].get("length") or 0)
                frames = len(self._own_stamps(clip, rows, track))
                if frames < rows and frames * track.gap < (rows - 0.5) / folder.fps:
                    raise _mismatch(track, frames, rows, number)
        return track

    def _own_stamps(self, clip: Clip, rows: int, track: Track) -> Array:
        step = 1 / self._folder.fps
        end = min(max(clip.end, clip.start + rows * step), clip.next_start)
        bounds = (np.array([clip.start, end]) - min(step, track.gap or step) / 2) / track.unit
        return track.stamps[
            slice(*track.stamps.searchsorted(np.ceil(bounds.clip(max=2**62)).astype(int)))
        ]

    def _stamps(self, episode: Recorded, clip: Clip, track: Track) -> Array:
        """If the episode has a frame for each row, those in order, whatever its clock says.

        Otherwise each row takes the nearest of them in time, as LeRobot does, within half a step.
        """
        rows, step = episode.length, 1 / self._folder.fps
        if len(stamps := self._own_stamps(clip, rows, track)) == rows:
            return stamps
        times, seconds = np.arange(rows) * step, stamps * track.unit - clip.start
        if "timestamp" in episode.columns:
            times = self._tables.numbers(episode, "timestamp", 0, rows, (), np.float64)
        if len(stamps) and (np.diff(times) > 0).all() and not episode.is_renamed:
            nearest = np.searchsorted((seconds[:-1] + seconds[1:]) / 2, times)
            if np.abs(seconds[nearest] - times).max() <= step / 2:
                return np.asarray(stamps[nearest])
        raise _mismatch(track, len(stamps), rows, episode.number)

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
