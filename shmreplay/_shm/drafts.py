"""A new file that takes another's place in one step, once it is whole."""

import contextlib
import os
import secrets

from .linux import link


class Draft:
    """Where the file system allows, it has no name until then, and a kill leaves nothing.

    With a `temporary` path it has that name from the start. The caller closes `fd`.
    """

    def __init__(self, path: str, mode: int, temporary: str | None = None) -> None:
        directory = os.path.dirname(path)
        self._path, self._is_named = path, True
        self._temporary = temporary or f"{directory}/.shmreplay-{secrets.token_hex(6)}.tmp"
        if temporary is None:
            with contextlib.suppress(OSError):
                self.fd = os.open(directory, os.O_TMPFILE | os.O_RDWR, mode)
                self._is_named = False
        if self._is_named:
            self.fd = os.open(self._temporary, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)

    def exists(self) -> bool:
        return not self._is_named or os.path.exists(self._temporary)

    def name(self) -> None:
        """The last step that needs room."""
        if not self._is_named:
            link(self.fd, self._temporary)
            self._is_named = True

    def replace(self) -> None:
        self.name()
        os.replace(self._temporary, self._path)

    def discard(self) -> None:
        """Does nothing once it has taken the place."""
        with contextlib.suppress(OSError):
            os.unlink(self._temporary)
