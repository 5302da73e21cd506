"""Which buffer and which autosave a run of a config may take for its own.

A config's buffer is tagged with its autosave's path, and a checkpoint names the buffer that it was
saved from. So a run can tell what it left from what another run did.
"""

import contextlib
import errno
import hashlib
import os
from typing import Any

from .._shm.header import AUTOSAVE
from .._shm.names import Name, Place
from .._shm.segment import EVERY_KIND, Segment, look_at
from .._storage.sources import past_in
from .config import Config


def options_for(config: Config) -> dict[str, Any]:
    """`create`'s. A config that resumes rejoins the buffer that its last run left."""
    options = dict(config.create)
    if config.autosave is None:
        return options
    is_ours, is_kept = _earlier_buffer(options, path := config.autosave.path)
    if config.resumes and is_ours and not is_kept:
        options["exist_ok"] = True
    goes_on = config.resumes or (is_ours and options.get("exist_ok"))
    if os.path.exists(path) and not (goes_on or options.get("overwrite")):
        raise FileExistsError(
            errno.EEXIST,
            f"{config.path}: this run would overwrite the autosave of an earlier one, {path!r}; "
            "add it as `load` to go on from it, or add `overwrite: true`, or move it",
        )
    return options


def _earlier_buffer(options: dict[str, Any], autosave: str) -> tuple[bool, bool]:
    """Whether there is one that autosaves to this path, and whether its run is still going."""
    if options.keys() & {"path", "name"}:
        place = Place(options["path"]) if "path" in options else Name.of(options["name"])
        with contextlib.suppress(FileNotFoundError), look_at(place, EVERY_KIND) as segment:
            if segment and AUTOSAVE.read(segment.attachment.fd) == _digest(autosave):
                return True, segment.core.has_keeper()
    return False, False


def _digest(path: str) -> bytes:
    return hashlib.blake2s(os.fsencode(path), digest_size=AUTOSAVE.size).digest()


class OwnFile:
    """An autosave's path, which may hold what this run started from or has saved itself."""

    def __init__(self, path: str, segment: Segment) -> None:
        self._path = path
        self._ours = {segment.header.identity.hex(), self._saver()}
        AUTOSAVE.write(segment.attachment.fd, _digest(path))

    def _saver(self) -> str | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return (past := past_in(self._path)) and past.identity
        return None

    def require_ours(self) -> None:
        if self._saver() not in {*self._ours, None}:
            raise FileExistsError(
                errno.EEXIST, "another run has saved here since this one began", self._path
            )
