"""Making a segment, and dealing with one that is in the way.

Rows that outlived their processes are replaced only on request, and a call that is refused leaves
what it found as it was. So their successor is built beside them, if there is room for both.
"""

import errno
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._arguments import FilePath, flag
from .._errors import FormatError
from .attachment import Attachment
from .header import OPEN_SINCE, Header, read_header
from .linux import boot_id
from .names import (
    PATIENCE,
    AutomaticName,
    Name,
    Place,
    is_in_use,
    remove_if_abandoned,
    remove_if_unused,
)
from .segment import (
    EVERY_KIND,
    Blueprint,
    Segment,
    closed_on_error,
    join,
    mapped,
    parsed,
    pause,
)
from .waiting import Deadline

CREATOR_PATIENCE = 600.0  # since a creator last touched its file; reserving takes a while
_SETTABLE = {"limiter"}  # a description has only the first value, so `Lifetime.require` compares it


@dataclass
class Lifetime:
    """The options of `create` that say where a segment lives, and what to do with one that does.

    `require` raises `ValueError` for a segment that `exist_ok` must not join after all.
    """

    name: str | None = None
    persist: bool = False
    exist_ok: bool = False
    overwrite: bool = False
    path: FilePath | None = None
    force: bool = False
    store_bytes: int = 0  # that it will grow by before it is ready, as far as that is known
    require: Callable[[Segment], None] = lambda _: None

    def __post_init__(self) -> None:
        for option in "persist", "exist_ok", "overwrite", "force":
            setattr(self, option, flag(option, getattr(self, option)))

    @property
    def is_named(self) -> bool:
        return not (self.name is None or isinstance(self.name, AutomaticName))


def create(place: Place, blueprint: Blueprint, lifetime: Lifetime) -> Segment:
    """A new segment, which others cannot attach until `mark_ready`; or with `exist_ok` the old."""
    in_file = not isinstance(place, Name)
    header = Header.of(
        blueprint.describe(),
        blueprint.body_bytes,
        persist=lifetime.persist or in_file,
        automatic=not (lifetime.is_named or in_file),
    )
    deadline, touched = Deadline(CREATOR_PATIENCE if lifetime.exist_ok else PATIENCE), 0
    while deadline.left() > 0:
        try:
            attachment, new = Attachment(place, new=True), True
        except FileExistsError:
            try:
                attachment, new = Attachment(place, new=False), False
            except FileNotFoundError:
                pause()
                continue
        with closed_on_error(attachment):
            if new:
                segment = _build(attachment, header, blueprint)
            else:
                segment = _rejoin_or_remove(attachment, header, blueprint, lifetime)
            if segment:
                return segment
            if lifetime.exist_ok and touched != (touched := os.fstat(attachment.fd).st_mtime_ns):
                deadline = Deadline(CREATOR_PATIENCE)
        attachment.close()
        pause()
    raise TimeoutError(f"another process began to create or remove {place}, and has not finished")


def _build(attachment: Attachment, header: Header, blueprint: Blueprint) -> Segment | None:
    if not attachment.enter():
        return None  # a rival took our empty file for a dead creator's
    attachment.settle_in(header)
    attachment.place.reserve(attachment.fd, header)
    if not isinstance(attachment.place, Name):
        OPEN_SINCE.write(attachment.fd, boot_id())  # which reaches the disk with "ready"
    segment = mapped(attachment, header, blueprint, ready=False)
    segment.core.join()
    return segment


def _rejoin_or_remove(
    attachment: Attachment, wanted: Header, blueprint: Blueprint, lifetime: Lifetime
) -> Segment | None:
    """None means: try again."""
    place = attachment.place
    try:
        found = read_header(attachment.fd, str(place))
    except FormatError as error:
        if lifetime.exist_ok:
            raise
        raise FileExistsError(errno.EEXIST, f"{error}; remove it, or choose another name") from None
    if found and lifetime.exist_ok:
        try:
            return _rejoin(attachment, found, wanted, blueprint, lifetime)
        except ValueError:
            is_used = is_in_use(attachment.lock_fd)
            if _core.byte_is_locked(attachment.lock_fd, _core.UPGRADE_BYTE):
                return None  # its successor may suit
            if is_used or not lifetime.overwrite:
                raise
    if found and lifetime.overwrite and _fits_beside(attachment, wanted, lifetime):
        if _lock_others_out(attachment):
            successor = Attachment(place, new=True, replacing=attachment)
            with closed_on_error(successor):
                if not (segment := _build(successor, wanted, blueprint)):
                    successor.close()
                return segment
    elif _make_way(attachment, wanted, lifetime):
        return None
    if lifetime.exist_ok or not place.leads_to(attachment.fd):
        return None
    # If the presence byte can be shared, its holder is a user, and not about to remove the name.
    if attachment.enter():
        if is_in_use(attachment.lock_fd):
            raise FileExistsError(
                errno.EEXIST,
                f"{place} exists and is in use; pass exist_ok=True to join it, or choose another "
                "name",
            )
        if found and place.persists(found) and not lifetime.overwrite:
            raise _in_the_way(place, "exists and is persistent")
    return None


def _rejoin(
    attachment: Attachment, found: Header, wanted: Header, blueprint: Blueprint, lifetime: Lifetime
) -> Segment | None:
    existing = _require_same(attachment.place, found, blueprint, wanted.persist)
    segment = mapped(attachment, found, existing, ready=True)
    lifetime.require(segment)
    deserted = not is_in_use(attachment.fd)
    if not join(segment, force=lifetime.force):
        return None
    if deserted:
        segment.core.set_shut_down(False)  # that was meant for processes that have gone
    return segment


def _fits_beside(old: Attachment, wanted: Header, lifetime: Lifetime) -> bool:
    needed = wanted.total_bytes + lifetime.store_bytes + lifetime.store_bytes // 8
    return needed <= old.place.room_to_grow(old.fd, wanted.total_bytes)


def _lock_others_out(old: Attachment) -> bool:
    """If nobody uses it. It stays so until `old` is closed."""
    for byte in _core.UPGRADE_BYTE, _core.PRESENCE_BYTE:
        if not _core.byte_lock(old.lock_fd, byte, _core.EXCLUSIVE):
            _core.byte_lock(old.lock_fd, _core.UPGRADE_BYTE, _core.UNLOCKED)
            return False
    return old.place.leads_to(old.fd)


def _make_way(attachment: Attachment, wanted: Header, lifetime: Lifetime) -> bool:
    """Removes it if nobody uses it, if it may be replaced, and if its successor will fit."""
    place, fd = attachment.place, attachment.lock_fd

    def successor_fits() -> bool:
        freed = os.fstat(fd).st_blocks * 512
        place.require_room(wanted.total_bytes + lifetime.store_bytes, freed)
        return True

    def holds_nothing(found: Header) -> bool:
        try:
            core = mapped(attachment, found, parsed(found, EVERY_KIND, place), ready=True).core
        except FormatError as error:
            raise _in_the_way(place, f"exists and may hold rows ({error})") from None
        if isinstance(core, _core.Ring) and (rows := core.glance()):
            raise _in_the_way(place, f"still holds {rows:,} rows of a run that did not end well")
        return successor_fits()

    if lifetime.overwrite:
        return remove_if_unused(place, fd, successor_fits)
    return remove_if_abandoned(place, fd, holds_nothing)


def _in_the_way(place: Place, state: str) -> FileExistsError:
    removal = f"run `shmreplay rm {place.name}`" if isinstance(place, Name) else "remove the file"
    return FileExistsError(
        errno.EEXIST,
        f"{place} {state}; pass exist_ok=True to go on with it or overwrite=True to replace it, "
        f"or {removal}",
    )


def _require_same(place: Place, found: Header, wanted: Blueprint, persist: bool) -> Blueprint:
    """The blueprint that `found` describes, which may be an earlier version's."""
    ours: dict[str, Any] = wanted.describe() | {"persist": persist}
    try:
        theirs = {"kind": json.loads(found.text)["kind"]}
    except (ValueError, TypeError, LookupError, RecursionError):
        theirs = {"kind": None}
    existing = wanted
    if theirs["kind"] == ours["kind"]:
        existing = parsed(found, {ours["kind"]: wanted.parse}, place)
        theirs = existing.describe() | {"persist": found.persist}
    for option in ours | theirs:
        if option not in _SETTABLE and _meaning(theirs.get(option)) != _meaning(ours.get(option)):
            raise another(place, option, theirs.get(option), ours.get(option))
    return existing


def _meaning(option: Any) -> Any:
    """Earlier releases wrote a ratio of 4 for a compressed field that was given none."""

    def with_ratio(node: dict[str, Any]) -> dict[str, Any]:
        return {"ratio": 4} | node if "compress" in node else node

    return json.loads(json.dumps(option), object_hook=with_ratio)


def another(place: Place, option: str, found: object, wanted: object) -> ValueError:
    return ValueError(
        f"{place} exists with another {option!r}: it has {found!s:.400}, "
        f"and this call asks for {wanted!s:.400}"
    )
