"""`Tenancy`: a client's lanes, or a server's desk, from their claim to their release."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import cast

import numpy as np

from .. import _core
from .._errors import ClosedError
from .._shm.interrupts import uninterrupted
from .._shm.owners import Owners
from .._shm.segment import Segment
from .layout import ChannelLayout

_serials = itertools.count()


class Tenancy:
    """It has fewer `places` than were asked for if no more are free, and then is not held."""

    _forks: int | None = None  # as of the claim; None unless it is held

    @uninterrupted
    def __init__(self, segment: Segment, owners: Owners, total: int, count: int) -> None:
        self.core, self.layout = (
            cast(_core.Channel, segment.core),
            cast(ChannelLayout, segment.blueprint),
        )
        self._attachment, self._owners = segment.attachment, owners
        self._token = self.core.token(next(_serials))
        places = np.empty(min(count, total), np.int64)  # first, since this may fail
        for i, place in enumerate(claimed := owners.claim(range(total), count, self._token)):
            places[i] = place
        self.places = places[: len(claimed)]
        if len(self.places) == count:
            self._forks = self._attachment.forks

    def is_held(self) -> bool:
        return self._forks == self._attachment.forks and self._attachment.mapping is not None

    def require_held(self, what: str) -> None:
        if self._forks != self._attachment.forks:
            raise ClosedError(f"this {what} is closed, or belongs to the process that made it")

    @contextlib.contextmanager
    def released_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.release()
            raise

    @uninterrupted
    def release(self) -> None:
        if self.is_held():
            with contextlib.suppress(ClosedError):  # by another thread, which frees them too
                self._owners.release(self.places.tolist(), self._token)
        self._forks = None

    @uninterrupted
    def __del__(self) -> None:
        if self._forks is not None:
            self.release()
