"""`compress="jpeg"`: from a field's images to the bytes of each, and back."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from .._arguments import brief
from .._errors import FormatError
from .types import Array

_LONGEST_SIDE = 65_500  # libjpeg's limit
_MOST_CHANNELS = 16  # a last axis of up to this size is channels, and never a width
_FULL_COLOUR_FROM = 95  # below this quality, colour has half the resolution
START, _SCAN, _END = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"  # markers
_MARKER = re.compile(b"\xff[^\x00\xff]")
_MISSING = 128


class Jpeg(bytes):
    """Known to be whole, and of its field's size. The core takes no other bytes for an image."""

    __slots__ = ()


_NO_IMAGE = Jpeg()  # for padding, and for a frame that will not be stored


class Images(NamedTuple):
    """A value of `shape` holds an image for each place on its `leading` axes."""

    shape: tuple[int, ...]
    leading: tuple[int, ...]
    size: tuple[int, int, int]  # height, width, channels
    channels_first: bool
    quality: int

    @staticmethod
    def of(shape: tuple[int, ...], quality: int | None, label: str) -> "Images":
        if len(shape) > 2 and shape[-1] in (1, 3):
            leading, size, channels_first = shape[:-3], shape[-3:], False
        elif len(shape) > 2 and shape[-3] in (1, 3):
            leading, size, channels_first = shape[:-3], (*shape[-2:], shape[-3]), True
        else:
            leading, size, channels_first = shape[:-2], (*shape[-2:], 1), False
        is_width = len(shape) <= 2 or shape[-1] in (1, 3) or size[1] > _MOST_CHANNELS
        if len(shape) < 2 or not is_width or 0 in shape or max(size) > _LONGEST_SIDE:
            raise ValueError(
                f"{label}: JPEG takes grey or RGB images, of up to {_LONGEST_SIDE:,} pixels a "
                f"side, and over {_MOST_CHANNELS} wide unless their channels come last, got shape "
                f"{shape}; use compress='lz4', or frame_stack for a stack"
            )
        return Images(shape, leading, (size[0], size[1], size[2]), channels_first, quality or 0)

    @property
    def _colours(self) -> str:
        return "GRAY" if self.size[2] == 1 else "RGB"

    def _each(self, array: Array) -> Array:
        """As `[n, height, width, channels]`, and for a contiguous array over the same memory."""
        height, width, channels = self.size
        if self.channels_first:
            return array.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)
        return array.reshape(-1, height, width, channels)

    def encode(self, values: Array, wanted: Array | None = None) -> Array:
        """An array of `Jpeg`, with the axes before the images'. `wanted` flags some values."""
        from simplejpeg import encode_jpeg

        outer = values.shape[: values.ndim - len(self.shape)]
        jpegs = np.empty((*outer, math.prod(self.leading)), object)
        jpegs.fill(_NO_IMAGE)
        sampling = "444" if self.quality >= _FULL_COLOUR_FROM else "420"
        options = self.quality, self._colours, "Gray" if self.size[2] == 1 else sampling, False
        for place in np.ndindex(outer) if wanted is None else map(tuple, np.argwhere(wanted)):
            for i, image in enumerate(self._each(values[place])):
                jpegs[*place, i] = Jpeg(encode_jpeg(np.ascontiguousarray(image), *options))
        return jpegs.reshape(*outer, *self.leading)

    def decode(self, jpegs: Array, done: dict[bytes, Array] | None = None) -> Array:
        """The reverse of `encode`. `done` has earlier results, since windows repeat frames."""
        outer = jpegs.shape[: jpegs.ndim - len(self.leading)]
        values = np.empty((*outer, *self.shape), np.uint8)
        done = {} if done is None else done
        for data, image in zip(jpegs.flat, self._each(values), strict=True):
            if not data or done.setdefault(data, image) is not image:
                image[...] = done.get(data, 0)
                continue
            try:
                target = image if image.flags.c_contiguous else np.empty_like(image, order="C")
                if _decoded(data, self._colours, target).shape != self.size:
                    raise ValueError("it has another size")
            except ValueError as error:
                raise FormatError(f"a stored JPEG is damaged: {error}") from None
            if target is not image:
                image[...] = target
        return values

    def checked(self, given: Array, label: str, *, by_header: bool = False) -> Array:
        """An array of `Jpeg` from one of bytes. `by_header` is for those under a checksum."""
        jpegs = np.empty(given.size, object)
        jpegs[:] = [self._checked(data, label, by_header) for data in given.flat]
        return jpegs.reshape(given.shape)

    def _checked(self, data: bytes, label: str, by_header: bool) -> Jpeg:
        if type(data) is Jpeg or (by_header and not data):
            return Jpeg(data)
        try:
            height, width, colours = size_of(data)
            if (height, width) != self.size[:2] or (self.size[2] == 1 and colours != "Gray"):
                raise ValueError(f"it is {height} by {width}, in {colours}")
            if not by_header:
                _decoded(data, self._colours)
        except ValueError as error:
            raise ValueError(
                f"{label}: expected a whole JPEG, {self.size[0]} high and {self.size[1]} wide, in "
                f"{self._colours}; got {brief(data[:8])}..., and {error}"
            ) from None
        return Jpeg(data)


def size_of(data: bytes) -> tuple[int, int, str]:
    """Its height, its width and its colours, such as "Gray". Or it raises `ValueError`."""
    from simplejpeg import decode_jpeg_header

    if not data:
        raise ValueError("it is empty")
    try:
        height, width, colours, _ = decode_jpeg_header(data)
    except ValueError:
        height, width, colours, _ = decode_jpeg_header(_with_tidy_header(data))
    return height, width, colours


def _with_tidy_header(data: bytes) -> bytes:
    """Without spare bytes between its segments, at which TurboJPEG gives up."""
    at, kept = 2, [data[:2]]
    while (marker := _MARKER.search(data, at)) and marker[0] != _SCAN:
        at = marker.end() + max(2, int.from_bytes(data[marker.end() : marker.end() + 2]))
        kept.append(data[marker.start() : at])
    return b"".join([*kept, data[marker.start() :]]) if marker else data


def _decoded(data: bytes, colours: str, into: Array | None = None) -> Array:
    """Many webcams put spare bytes before a marker, which does no harm.

    libjpeg reports only its first complaint, so such a JPEG may still be cut short. Then it lacks
    its closing marker, or ends in the even grey that stands for missing data.
    """
    from simplejpeg import decode_jpeg

    try:
        return np.asarray(decode_jpeg(data, colours, buffer=into))
    except ValueError as error:
        if "extraneous bytes before marker" not in str(error):
            raise
    image: Array = decode_jpeg(_with_tidy_header(data), colours, buffer=into, strict=False)
    if data.rfind(_END) < data.rfind(_SCAN) or (image[-1, -8:] == _MISSING).all():
        raise ValueError("it is cut short")
    return image


def holds_bytes(value: Any) -> bool:
    """Judged by its first item."""
    for _ in range(32):
        if type(value) is np.ndarray and value.dtype.hasobject and value.size:
            value = value.flat[0]
        elif isinstance(value, list | tuple) and value:
            value = value[0]
        else:
            break
    return isinstance(value, bytes | bytearray | memoryview)
