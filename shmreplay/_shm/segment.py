"""Creating a segment or attaching to one, whatever its body holds."""

import contextlib
import errno
import json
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
from .header import Header, read_header
from .interrupts import safe_point
from .names import PATIENCE, Name, Place, is_in_use, remove_if_abandoned
from .supervision import check_collectors
from .waiting import Deadline

ALIAS = "Alias"
_POLL = 0.005
_CREATOR_PATIENCE = 600.0  # reserving and filling a large segment takes a while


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


@dataclass
class Segment:
    attachment: Attachment
    header: Header
    blueprint: Blueprint
    core: _core.Seats
    ready: bool

    def mark_ready(self) -> None:
        self.header.mark_ready(self.attachment.fd)
        self.ready = True

    def body(self, *, writable: bool = True) -> Array:
        """The body's bytes. The array keeps the memory mapped, however long it is kept."""
        mapping: Any = self.attachment.mapping
        self.core.require_open()
        if not writable:  # over read-only memory, so that the flag cannot be set again
            mapping = memoryview(mapping).toreadonly()
        return np.frombuffer(mapping, np.uint8, offset=self.header.body_at)


@contextlib.contextmanager
def closed_on_error(attachment: Attachment) -> Iterator[None]:
    try:
        yield
    except BaseException:
        attachment.close()
        raise


def _pause() -> None:
    safe_point()
    time.sleep(_POLL)


def _map(attachment: Attachment, header: Header, blueprint: Blueprint, *, ready: bool) -> Segment:
    attachment.identity = header.identity
    attachment.mapping = _core.Mapping(attachment.fd, header.total_bytes)
    core = blueprint.core(attachment.mapping, attachment.lock_fd, attachment.fd, header.body_at)
    attachment.core = core
    if not isinstance(attachment.place, Name):
        attachment.mapping.expect_random()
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


def _parse(header: Header, parsers: Mapping[str, Parser], place: Place) -> Blueprint:
    blueprint = parse_description(header.text, header.version, parsers, str(place))
    if blueprint.body_bytes != header.body_bytes:
        raise FormatError(f"{place} is damaged: its size does not match its description")
    return blueprint


def _join(attachment: Attachment, header: Header, blueprint: Blueprint) -> Segment | None:
    if not attachment.enter():
        return None
    segment = _map(attachment, header, blueprint, ready=True)
    segment.core.join()
    attachment.removes = True
    return segment


def attach(place: Place, parsers: Mapping[str, Parser], timeout: float | None) -> Segment:
    deadline, grace = Deadline(timeout), Deadline(PATIENCE)
    while True:
        try:
            attachment = Attachment(place, new=False)
        except FileNotFoundError:
            problem, header = "does not exist; `shmreplay ls` lists those that do", None
        else:
            with closed_on_error(attachment):
                header = read_header(attachment.fd, str(place))
                if header and (
                    segment := _join(attachment, header, _parse(header, parsers, place))
                ):
                    return segment
            attachment.close()
            problem = "is being removed" if header else "has not been completely created"
        # Someone who only considered removing it lets go in a moment.
        if deadline.left() <= 0 and (header is None or grace.left() <= 0):
            raise FileNotFoundError(errno.ENOENT, f"{place} {problem}")
        check_collectors()
        _pause()


@contextlib.contextmanager
def look_at(place: Place, parsers: Mapping[str, Parser]) -> Iterator[Segment | None]:
    """The segment, without a seat or a claim on its name. None if it is unfinished."""
    with contextlib.closing(Attachment(place, new=False)) as attachment:
        header = read_header(attachment.fd, str(place))
        yield (
            _map(attachment, header, _parse(header, parsers, place), ready=True) if header else None
        )


def blueprint_in(place: Place, parsers: Mapping[str, Parser]) -> Blueprint:
    with look_at(place, parsers) as segment:
        if segment is None:
            raise FormatError(f"{place} is empty, or its creation never finished")
        return segment.blueprint


def create(
    place: Place, blueprint: Blueprint, *, persist: bool, exist_ok: bool, automatic: bool
) -> Segment:
    """A new segment, which others cannot attach until `mark_ready`; or with `exist_ok` the old."""
    header = Header.of(blueprint.describe(), blueprint.body_bytes, persist, automatic)
    deadline = Deadline(_CREATOR_PATIENCE if exist_ok else PATIENCE)
    while deadline.left() > 0:
        try:
            attachment, new = Attachment(place, new=True), True
        except FileExistsError:
            try:
                attachment, new = Attachment(place, new=False), False
            except FileNotFoundError:
                _pause()
                continue
        with closed_on_error(attachment):
            if new:
                segment = _build(attachment, header, blueprint)
            else:
                segment = _rejoin_or_remove(attachment, header, blueprint, exist_ok)
            if segment:
                return segment
        attachment.close()
        _pause()
    raise TimeoutError(f"another process began to create or remove {place}, and has not finished")


def _build(attachment: Attachment, header: Header, blueprint: Blueprint) -> Segment | None:
    if not attachment.enter():
        return None  # a rival took our empty file for a dead creator's
    header.write(attachment.fd)
    attachment.place.reserve(attachment.fd, header.total_bytes)
    segment = _map(attachment, header, blueprint, ready=False)
    segment.core.join()
    return segment


def _rejoin_or_remove(
    attachment: Attachment, wanted: Header, blueprint: Blueprint, exist_ok: bool
) -> Segment | None:
    """Deals with a segment that is in the way. None means: try again."""
    place = attachment.place
    try:
        found = read_header(attachment.fd, str(place))
    except FormatError as error:
        if exist_ok:
            raise
        raise FileExistsError(errno.EEXIST, f"{error}; remove it, or choose another name") from None
    if found and exist_ok:
        existing = _require_same(place, found, blueprint, wanted.persist)
        deserted = not is_in_use(attachment.fd)
        segment = _join(attachment, found, existing)
        if segment and deserted:
            segment.core.set_shut_down(False)  # that was meant for processes that have gone
        return segment
    if (
        remove_if_abandoned(place, attachment.lock_fd)
        or exist_ok
        or not place.leads_to(attachment.fd)
    ):
        return None
    # If the presence byte can be shared, its holder is a user, and not about to remove the name.
    if attachment.enter():
        state = "is in use" if is_in_use(attachment.lock_fd) else "is persistent"
        if state == "is in use" or (found and found.persist):
            raise FileExistsError(
                errno.EEXIST,
                f"{place} exists and {state}; pass exist_ok=True to join it, remove it, or "
                "choose another name",
            )
    return None


def _require_same(place: Place, found: Header, wanted: Blueprint, persist: bool) -> Blueprint:
    """The blueprint that `found` describes, which may be an earlier version's."""
    ours: dict[str, Any] = wanted.describe() | {"persist": persist}
    try:
        theirs = {"kind": json.loads(found.text)["kind"]}
    except (ValueError, TypeError, LookupError, RecursionError):
        theirs = {"kind": None}
    existing = wanted
    if theirs["kind"] == ours["kind"]:
        existing = _parse(found, {ours["kind"]: wanted.parse}, place)
        theirs = existing.describe() | {"persist": found.persist}
    for option in ours | theirs:
        if theirs.get(option) != ours.get(option):
            raise ValueError(
                f"{place} exists with another {option!r}: it has {theirs.get(option)!s:.400}, "
                f"and this call asks for {ours.get(option)!s:.400}"
            )
    return existing
