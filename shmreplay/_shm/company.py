"""Whether anyone is left who could end a wait.

That is judged from this segment alone: who has it open, who has added to it, and whose `Collectors`
have it. Other threads and processes, however many there are, do not count.
"""

import os
import threading
import time
import weakref
from collections.abc import Sequence

from .. import _core
from .._errors import NoWriterError
from .attachment import Attachment, open_attachments
from .header import read_header
from .seats import has_added, read_seats

FIRST_WRITER_PATIENCE = 10.0  # seconds

# By native id: the threads that sleep until one of our own, such as a loader's, has a result.
awaiting: dict[int, threading.Thread] = {}
os.register_at_fork(after_in_child=awaiting.clear)
_held_up_since: weakref.WeakKeyDictionary[Attachment, float] = weakref.WeakKeyDictionary()


def all_have_left(cores: Sequence[_core.Seats], for_rows: bool) -> bool:
    """Whether collectors were given one of these, and now nobody is there who has used any.

    In a wait `for_rows`, only those count who have added some.
    """
    ours = [each for each in open_attachments() if each.core in cores]
    is_supervised = any(_core.byte_is_locked(each.fd, _core.SUPERVISED_BYTE) for each in ours)
    return is_supervised and all(_is_deserted(each, for_rows) for each in ours)


def _is_deserted(ours: Attachment, for_rows: bool) -> bool:
    if (core := ours.core) is None or _has_collectors(ours):
        return False
    for number, seat in enumerate(read_seats(core)):
        is_another = seat.alive and seat.pid != os.getpid()
        if is_another and (not for_rows or has_added(ours.fd, number)):
            return False
    us, our_id = threading.current_thread(), threading.get_native_id()
    return all(
        thread == our_id or awaiting.get(thread) is us
        for each in open_attachments()
        if each.core is not None and each.identity == ours.identity
        for thread in each.core.threads(for_rows)
    )


def raise_if_never_written(core: _core.Seats, in_epoch: bool) -> None:
    """For a read that the rate limiter holds up, of a loaded file to which nobody has added.

    A resumed run's writers may take any time to come. So it raises only for an epoch, which is over
    the rows that are there, or if no other process could reach the buffer.
    """
    ours = next((each for each in open_attachments() if each.core is core), None)
    if not ours or _has_collectors(ours):
        return
    header = read_header(ours.fd, str(ours.place))
    is_private = (
        header and header.automatic and not ours.is_known_elsewhere and len(read_seats(core)) == 1
    )
    since = _held_up_since.setdefault(ours, time.monotonic())
    if (in_epoch or is_private) and time.monotonic() - since > FIRST_WRITER_PATIENCE:
        raise NoWriterError(
            "the rate limiter is waiting for new rows, and nobody has added any since the buffer "
            "was loaded; to read it without collectors, load it with limiter=None, or else start "
            "them before you read"
        )


def _has_collectors(attachment: Attachment) -> bool:
    """That still run, in any process."""
    return _core.byte_is_locked(attachment.fd, _core.COLLECTORS_BYTE)
