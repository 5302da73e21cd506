"""Notices: a few kilobytes before a segment's body, in which processes leave word for each other.

They need no more memory, stay when their writer has gone, and go with the segment.
"""

import errno
from collections.abc import Callable, Iterator

import numpy as np

from .._values.types import Array
from .segment import Segment
from .slots import SLOTS, WORDS_BYTES, Slots
from .waiting import Deadline

_LENGTH = 4  # bytes, before the text


def change_notices(
    segment: Segment, edit: Callable[[bytes, int], bytes], deadline: Deadline
) -> None:
    """`edit` gets the text and the most bytes that it may return. It is called until nobody else
    has changed the text meanwhile, so its last call is the one that counts."""
    at = segment.header.notices_at
    room = (segment.header.body_at - at - WORDS_BYTES) // SLOTS - _LENGTH
    slots, old, new = Slots(segment, at, _LENGTH + room), b"", b""

    def read(data: Array) -> Iterator[int]:
        nonlocal old
        yield len(data)
        old = data[_LENGTH:][: int.from_bytes(data[:_LENGTH].tobytes(), "little")].tobytes()

    def write(data: Array) -> None:
        data[: _LENGTH + len(new)] = np.frombuffer(len(new).to_bytes(_LENGTH, "little") + new, "B")

    while True:
        version = slots.read(read) if room > 0 else 0
        if len(new := edit(old, room)) > room:
            raise OSError(
                errno.ENOSPC,
                f"{segment.attachment.place} was made by an earlier shmreplay, and has no room for "
                "the notes of so many ranks; save it, and load that",
            )
        if new == old or slots.publish(write, deadline, 1, only_after=version):
            return
