"""A segment, whatever its body holds, and attaching to one."""

import contextlib
import errno
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from .. import _core
from .._arguments import brief
from .._errors import FormatError
from .._values.types import Array
from .attachment import Attachment
from .header import COPY_OF, HISTORY, OPEN_SINCE, Header, read_header
from .interrupts import safe_point
from .linux import boot_id
from .names import PATIENCE, Name, Place, is_in_use
from .seats import read_seats, totals
from .supervision import check_collectors
from .waiting import Deadline

ALIAS = "Alias"
_POLL = 0.005


class Blueprint(Protocol):
    """What a body holds: validated options, and the sizes that follow from them."""

    @property
    def body_bytes(self) -> int: ...

    def describe(self) -> dict[str, Any]:
        """The options as JSON, with the handle's class under "kind"."""

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> "Blueprint":
        """From a description without its "kind", laid out as that version of the layout was.

        An option that the description lacks takes the meaning that it had before it existed.
        """

    def core(
        self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int
    ) -> _core.Seats: ...


Parser = Callable[[dict[str, Any], int], Blueprint]
EVERY_KIND: dict[str, Parser] = {}  # each class of handle adds its own


@dataclass(frozen=True)
class Alias:
    """The blueprint of a segment with no body, which gives a name to a segment in a file."""

    path: str
    body_bytes = 0

    def describe(self) -> dict[str, Any]:
        return {"kind": ALIAS, "path": self.path}

    @classmethod
    def parse(cls, options: dict[str, Any], version: int) -> "Alias":
        if not options["path"].startswith("/") or "\0" in options["path"]:
            raise ValueError("the path is not absolute")
        return cls(options["path"])

    def core(
        self, mapping: _core.Mapping, lock_fd: int, probe_fd: int, body_at: int
    ) -> _core.Seats:
        return _core.Seats(mapping, lock_fd, probe_fd)


EVERY_KIND[ALIAS] = Alias.parse


@dataclass
class Segment:
    attachment: Attachment
    header: Header
    blueprint: Blueprint
    core: _core.Seats
    ready: bool

    def mark_ready(self) -> None:
        self.header.mark_ready(self.attachment.fd)
        self.attachment.take_place()
        self.ready = True

    def mark_as_copy(self, digest: bytes) -> None:
        """It has been filled from a file, which makes nobody a writer."""
        self.core.forget_users()
        COPY_OF.write(self.attachment.fd, digest)
        self.attachment.settle_in(self.header)

    def become_keeper(self) -> None:
        """If we are killed from now on, a chosen name waits for our successor."""
        self.attachment.orphans_on_failure = self.core.become_keeper()

    def totals(self) -> dict[str, int]:
        counts = {**totals(self.core), "nbytes": self.header.total_bytes}
        if isinstance(self.core, _core.Ring):
            grown, unused, evicted = self.core.store_totals()
            nbytes = counts["nbytes"] + grown
            counts.update(nbytes=nbytes, used_bytes=nbytes - unused, evicted_early=evicted)
        return counts

    def history(self) -> bytes:
        """Equal for buffers that hold the rows of one run, each as far as it has come."""
        return HISTORY.read(self.attachment.fd) or self.header.identity

    def body(self, *, writable: bool = True) -> Array:
        """The body's bytes. The array keeps the memory mapped, however long it is kept."""
        mapping: Any = self.attachment.mapping
        self.core.require_open()
        if not writable:  # over read-only memory, so that the flag cannot be set again
            mapping = memoryview(mapping).toreadonly()
        return np.frombuffer(mapping, np.uint8, offset=self.header.body_at)

    def bytes_at(self, start: int, size: int) -> Array:
        """As `body`, counted from the segment's start."""
        mapping: Any = self.attachment.mapping
        self.core.require_open()
        return np.frombuffer(mapping, np.uint8, size, start)


@contextlib.contextmanager
def closed_on_error(attachment: Attachment) -> Iterator[None]:
    try:
        yield
    except BaseException:
        attachment.close()
        raise


def pause() -> None:
    safe_point()
    time.sleep(_POLL)


def mapped(attachment: Attachment, header: Header, blueprint: Blueprint, *, ready: bool) -> Segment:
    attachment.identity = header.identity
    attachment.mapping = _core.Mapping(attachment.fd, header.total_bytes)
    if not isinstance(attachment.place, Name):
        attachment.mapping.expect_random()  # first, since the core's stores go by it
    core = blueprint.core(attachment.mapping, attachment.lock_fd, attachment.fd, header.body_at)
    attachment.core = core
    core.seed(secrets.randbits(64))
    return Segment(attachment, header, blueprint, core, ready)


def parse_description(
    text: str | bytes, version: int, parsers: Mapping[str, Parser], what: str
) -> Blueprint:
    try:
        description = json.loads(text)
        kind = description["kind"]
        options = {key: value for key, value in description.items() if key != "kind"}
        blueprint = parsers[kind](options, version) if kind in parsers else None
        if blueprint and not _is_within(description, blueprint.describe()):
            raise ValueError("it is not as this library writes it")
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"{what} is damaged, or from a newer shmreplay: bad description ({error})"
        ) from None
    if blueprint is None:
        raise FormatError(
            f"{what} is a {brief(kind)}, not a {' or '.join(k for k in parsers if k != ALIAS)}"
        )
    return blueprint


def _is_within(stored: Any, current: Any) -> bool:
    """Whether two descriptions are equal, but for keys that were added after `stored` was."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(key in current and _is_within(stored[key], current[key]) for key in stored)
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(_is_within, stored, current))
    return bool(stored == current)


def parsed(header: Header, parsers: Mapping[str, Parser], place: Place) -> Blueprint:
    blueprint = parse_description(header.text, header.version, parsers, str(place))
    if blueprint.body_bytes != header.body_bytes:
        raise FormatError(f"{place} is damaged: its size does not match its description")
    return blueprint


def join(segment: Segment, *, force: bool = False) -> bool:
    """Takes a seat. False if the segment is being removed."""
    attachment, core = segment.attachment, segment.core
    deserted = not is_in_use(attachment.fd)
    if not attachment.enter():
        return False
    if not isinstance(attachment.place, Name):
        _note_as_open(attachment, force)
    elif deserted and segment.header.body_bytes and any(s.pid for s in read_seats(core)):
        core.orphan()  # its last users were killed, so a guest that leaves must not remove it
    core.join()
    attachment.settle_in(segment.header)
    return True


def require_whole(file: Place, fd: int, force: bool) -> None:
    """A killed process loses nothing of a file, but a machine may."""
    if OPEN_SINCE.read(fd) not in (b"", boot_id()) and not force:
        raise FormatError(
            f"{file} was still open when its machine went down, or is open on another, so "
            "its rows may be torn; load a checkpoint, or accept that with open(path, force=True)"
        )


def _note_as_open(file: Attachment, force: bool) -> None:
    """On the disk, before any row can change."""
    require_whole(file.place, file.fd, force)
    if OPEN_SINCE.read(file.fd) != boot_id():
        OPEN_SINCE.write(file.fd, boot_id())
        os.fsync(file.fd)


def attach(
    place: Place, parsers: Mapping[str, Parser], timeout: float | None, only: bytes | None = None
) -> Segment:
    """With `only`, a segment of another identity counts as absent, unless it is an alias."""
    deadline, grace = Deadline(timeout), Deadline(PATIENCE)
    while True:
        try:
            attachment = Attachment(place, new=False)
        except FileNotFoundError:
            problem, header = "does not exist; `shmreplay ls` lists those that do", None
        else:
            with closed_on_error(attachment):
                if header := read_header(attachment.fd, str(place)):
                    if header.body_bytes and only not in (None, header.identity):
                        raise FileNotFoundError(errno.ENOENT, f"{place} is another one by now")
                    segment = mapped(attachment, header, parsed(header, parsers, place), ready=True)
                    if join(segment):
                        return segment
            attachment.close()
            problem = "is being removed" if header else "has not been completely created"
        # Someone who only considered removing it lets go in a moment.
        if deadline.left() <= 0 and (header is None or grace.left() <= 0):
            raise FileNotFoundError(errno.ENOENT, f"{place} {problem}")
        check_collectors()
        pause()


@contextlib.contextmanager
def look_at(place: Place, parsers: Mapping[str, Parser]) -> Iterator[Segment | None]:
    """The segment, without a seat or a claim on its name. None if it is unfinished."""
    with contextlib.closing(Attachment(place, new=False)) as attachment:
        header = read_header(attachment.fd, str(place))
        yield (
            mapped(attachment, header, parsed(header, parsers, place), ready=True)
            if header
            else None
        )


def blueprint_in(place: Place, parsers: Mapping[str, Parser]) -> Blueprint:
    with look_at(place, parsers) as segment:
        if segment is None:
            raise FormatError(f"{place} is empty, or its creation never finished")
        return segment.blueprint
