"""The start of a segment: a preamble, and the description of what the body holds.

Both are read with `pread` and verified before anything is mapped, and never read again. After the
preamble come a few tags, which are written later and lie outside the checksum.
"""

import contextlib
import json
import os
import stat
import struct
import zlib
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._errors import FormatError

MAGIC = b"SHMREPLY"
MAX_DESCRIPTION_BYTES = 16 << 20
MAX_BODY_BYTES = 2**60
_PAGE = 4096
_NOTICE_BYTES, _FIRST_WITH_NOTICES = 52 << 10, 4  # the second is a version
# Magic, layout version, flags, identity, body bytes, description bytes; a checksum; "ready".
_FIXED = struct.Struct("<8sII16sQI")
_WORD = struct.Struct("<I")
_READY_AT = _FIXED.size + _WORD.size
_PERSIST, _AUTOMATIC = 1, 2


@dataclass(frozen=True)
class Tag:
    """Some bytes of a segment. They are zeros until they are set."""

    at: int
    size: int

    def read(self, fd: int) -> bytes:
        """Empty if it is not set."""
        value = os.pread(fd, self.size, self.at)
        return value if any(value) else b""

    def write(self, fd: int, value: bytes) -> None:
        assert len(value) <= self.size
        os.pwrite(fd, value.ljust(self.size, b"\0"), self.at)


REMOVED = Tag(64, 1)  # its name was removed on purpose
OPEN_SINCE = Tag(72, 16)  # of a file that is not known to be whole on disk: the machine's boot id
HISTORY = Tag(88, 16)  # shared by buffers that hold one run's rows; unset, it is the identity
AUTOSAVE = Tag(104, 16)  # of a config's buffer: a digest of its autosave's path
RESUMED = Tag(120, 8)  # of a loaded checkpoint: the rows that had been sampled, plus one
COPY_OF = Tag(_core.COPY_OF_AT, 8)  # a digest of the file that was loaded, until anything changes


@dataclass(frozen=True)
class Header:
    version: int  # of the layout
    text: bytes  # the description, as JSON
    body_bytes: int
    persist: bool
    automatic: bool  # the library chose the name
    identity: bytes  # random, to tell a segment from a successor of the same name

    @staticmethod
    def of(
        description: dict[str, Any], body_bytes: int, persist: bool, automatic: bool
    ) -> "Header":
        text = json.dumps(description, separators=(",", ":")).encode()
        if len(text) > MAX_DESCRIPTION_BYTES:
            raise ValueError("expected a schema of at most 16 MiB; use fewer or shorter names")
        return Header(_core.LAYOUT_VERSION, text, body_bytes, persist, automatic, os.urandom(16))

    @property
    def notices_at(self) -> int:
        """They reach up to the body. Earlier versions have only their padding for them."""
        return round_up(_core.SEATS_END + len(self.text), 64)

    @property
    def body_at(self) -> int:
        return round_up(
            self.notices_at + _NOTICE_BYTES * (self.version >= _FIRST_WITH_NOTICES), _PAGE
        )

    @property
    def total_bytes(self) -> int:
        return round_up(self.body_at + self.body_bytes, _PAGE)

    def write(self, fd: int) -> None:
        """Marks the file as ours and unfinished. Dying from here on leaves it abandoned."""
        flags = (_PERSIST if self.persist else 0) | (_AUTOMATIC if self.automatic else 0)
        fixed = _FIXED.pack(
            MAGIC, self.version, flags, self.identity, self.body_bytes, len(self.text)
        )
        os.pwrite(fd, fixed + _WORD.pack(zlib.crc32(fixed + self.text)) + _WORD.pack(0), 0)

    def mark_ready(self, fd: int) -> None:
        os.pwrite(fd, self.text, _core.SEATS_END)
        os.pwrite(fd, _WORD.pack(1), _READY_AT)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def mark_removed(fd: int) -> None:
    with contextlib.suppress(OSError):  # whatever else has such a name is removed all the same
        if os.pread(fd, len(MAGIC), 0) == MAGIC:
            REMOVED.write(fd, b"\1")


def read_identity(fd: int) -> bytes:
    identity: bytes = _FIXED.unpack(os.pread(fd, _FIXED.size, 0).ljust(_FIXED.size))[3]
    return identity


def read_header(fd: int, what: str) -> Header | None:
    """The header, or None if the segment's creation has not finished."""
    regular = stat.S_ISREG(os.fstat(fd).st_mode)
    preamble = os.pread(fd, _READY_AT + _WORD.size, 0) if regular else b"?"
    if not preamble:
        return None
    if not MAGIC.startswith(preamble[: len(MAGIC)]):
        raise FormatError(f"{what} is not a shmreplay segment")
    if len(preamble) < _READY_AT + _WORD.size:
        raise FormatError(f"{what} is truncated: it has only {len(preamble)} bytes")
    _, version, flags, identity, body_bytes, text_bytes = _FIXED.unpack_from(preamble)
    if version > _core.LAYOUT_VERSION:
        raise FormatError(
            f"{what} has layout version {version}, from a newer shmreplay; upgrade to open it"
        )
    if not version:
        raise FormatError(f"{what} is damaged: it has no layout version")
    if preamble[_READY_AT:] == _WORD.pack(0):
        return None
    text = os.pread(fd, min(text_bytes, MAX_DESCRIPTION_BYTES), _core.SEATS_END)
    persist, automatic = bool(flags & _PERSIST), bool(flags & _AUTOMATIC)
    header = Header(version, text, body_bytes, persist, automatic, identity)
    checksum = _WORD.pack(zlib.crc32(preamble[: _FIXED.size] + text))
    size = os.fstat(fd).st_size
    if len(text) == text_bytes and preamble[_FIXED.size :] != checksum + _WORD.pack(1):
        raise FormatError(f"{what} is damaged: its header fails its checksum")
    if len(text) != text_bytes or size < header.total_bytes:
        raise FormatError(f"{what} is truncated or damaged: its {size:,} bytes are too few")
    return header
