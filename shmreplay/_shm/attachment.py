"""One handle's descriptors on a segment, kept right across fork and closed at exit."""

import collections
import contextlib
import os
import secrets
import sys
import threading
import time
import warnings
import weakref

from .. import _core
from .drafts import Draft
from .exiting import finish_file_work, is_exiting, run_at_exit
from .header import COPY_OF, OPEN_SINCE, REMOVED, Header, read_identity
from .interrupts import uninterrupted
from .linux import link, reopen
from .names import (
    Name,
    Place,
    Route,
    exclusively,
    is_in_use,
    is_never_kept,
    opened,
    remove,
    remove_if_abandoned,
    remove_in_use,
)

_open: set["Attachment"] = set()
_left: dict[Place, bytes] = {}  # segments that we closed while others stayed, and their identities
_no_fork = threading.RLock()  # held while a descriptor exists that `_open` does not know
_exit_hook_pid = 0


class Attachment:
    """`fd` is mapped and probed through; `lock_fd` holds our locks; see `close`.

    They are two because a mapping keeps its descriptor's locks alive, in forked children too.
    """

    def __init__(self, place: Place, *, new: bool, replacing: "Attachment | None" = None) -> None:
        """A new one that is `replacing` another is only a draft until `take_place`."""
        self.place, self.replacing, self.has_replaced = place, replacing, False
        self.is_given_up = False  # the call that opened it has failed, so it should leave nothing
        self._draft: Draft | None = None
        self.core: _core.Seats | None = None
        self.mapping: _core.Mapping | None = None
        self.identity: bytes | None = None
        self.removes = new  # whether closing may remove the name; not for mere onlookers
        self.orphans_on_failure = False  # true if we took over from a keeper that had died
        self.is_resumable = False  # made with `exist_ok`, so that a restart would join it
        self.has_ended_well = False  # its `with` block has, perhaps inside an `except` block
        self.is_known_elsewhere = False  # whether another process may know the way to it
        self._removal, self._lock_counts = _core.NEVER, collections.Counter[int]()
        self.name_holder: Attachment | None = None  # for a file: the segment of its name
        self.before_close = contextlib.ExitStack()
        self._owner: weakref.ref[object] | None = None
        self._warned = False
        self.forks = 0  # holds and writers from before a fork belong to the parent
        with _no_fork:
            _close_all_at_exit()
            self._draft = place.draft() if replacing else None
            self.fd = self._draft.fd if self._draft else place.open(new=new)
            try:
                self.lock_fd = reopen(self.fd)
            except OSError:
                if self._draft:
                    self._draft.discard()
                elif new:
                    with contextlib.suppress(OSError):
                        remove_if_abandoned(place, self.fd)
                os.close(self.fd)
                raise
            _open.add(self)

    @property
    def name(self) -> str:
        """The name that leads to the segment. Empty for a file that has none."""
        return place.name if isinstance(place := (self.name_holder or self).place, Name) else ""

    def enter(self) -> bool:
        """Keeps the name alive. False if it has been removed, or is about to be."""
        present = _core.byte_lock(self.lock_fd, _core.PRESENCE_BYTE, _core.SHARED)
        is_there = self._draft.exists() if self._draft else self.place.leads_to(self.fd)
        return present and is_there

    def take_place(self) -> None:
        if self.replacing:
            if not remove(self.place, self.replacing.lock_fd, self._draft):
                link(self.fd, self.place.path)  # someone has removed the old one meanwhile
            self.has_replaced = True
            self._let_the_old_go()

    def _let_the_old_go(self) -> None:
        old, draft, self.replacing, self._draft = self.replacing, self._draft, None, None
        if old and draft and not self.forks:
            draft.discard()
            old.close()

    def show_progress(self) -> None:
        """Call it while filling the segment, so that processes that wait for it go on waiting."""
        os.utime((self.replacing or self).fd)

    def settle_in(self, header: Header) -> None:
        """Once we have a seat: from here on, leaving last may remove the name."""
        self.removes = True
        if not self.place.persists(header) and (header.automatic or COPY_OF.read(self.fd)):
            self._removal = _core.ALWAYS if header.automatic else _core.IF_A_COPY
        _core.remove_on_dying(self.lock_fd, self._removal)

    def count_lock(self, byte: int, change: int) -> None:
        """Others see a lock on `byte` for as long as the changes add up to more than 0."""
        with _no_fork:
            self._lock_counts[byte] += change
            if self in _open:
                kind = _core.SHARED if self._lock_counts[byte] else _core.UNLOCKED
                _core.byte_lock(self.lock_fd, byte, kind)

    def route(self, name: str) -> Route:
        """A way for other processes to reach the segment, for as long as we have it open."""
        self.is_known_elsewhere = True
        return Route(f"/proc/{os.getpid()}/fd/{(self.name_holder or self).fd}", name)

    def close_with(self, owner: object) -> None:
        """Closes this attachment when `owner` is collected."""
        self._owner = weakref.ref(owner, self._owner_has_gone)

    @uninterrupted
    def _owner_has_gone(self, _: object) -> None:
        self.close()

    def warn_if_vanished(self) -> None:
        """Warns once if something other than this library has removed the name."""
        try:
            if self._warned or self._draft or self.place.leads_to(self.fd) or REMOVED.read(self.fd):
                return
        except OSError:
            return  # another thread has closed it
        self._warned = True
        warnings.warn(
            f"{self.place} has lost its name, as when systemd's RemoveIPC cleans up at logout. "
            "Open handles and collectors still work, but another program will not find them. Save "
            "the buffer, and see 'If the name vanishes' in docs/processes.md",
            RuntimeWarning,
            stacklevel=2,
        )

    def rescue(self) -> str:
        """Makes the rows outlive every handle, if it can. Returns a sentence on where they are."""
        if self.name_holder:
            return f"The rows are still in {self.place}."
        kept = Name.rescued()
        try:  # a second name, which only `shmreplay rm` removes
            link(self.fd, kept.path)
        except OSError as error:
            return f"The rows could not be kept in shared memory either: {error.strerror}."
        return (
            f"The rows are kept in shared memory: `shmreplay save {kept.name} FILE` saves them, "
            f"and `shmreplay rm {kept.name}` then frees them."
        )

    def hand_back(self) -> None:
        """Rows that outlived one failure also outlive this one, for the next start to find."""
        orphans, self.orphans_on_failure = self.orphans_on_failure, False
        if orphans and self.core is not None:
            self.core.orphan()

    def keep_for_restart(self) -> None:
        """Its run has failed. So its rows wait, as after a kill, if a restart would join them."""
        if self.is_resumable and isinstance(self.core, _core.Ring) and self.core.glance():
            self.orphans_on_failure = True
        self.hand_back()

    def close(self) -> None:
        self._owner = None  # or a garbage collection from here on could close it a second time
        try:
            if not (self.has_ended_well or self.is_given_up) and is_failing():
                self.keep_for_restart()
            self.orphans_on_failure = self.is_resumable = False
            self.before_close.close()
        finally:
            try:
                self._close()
            finally:
                self._let_the_old_go()
                if self.name_holder:
                    self.name_holder.close()

    def _close(self) -> None:
        while self.core is not None and not self.core.close():
            time.sleep(0.001)  # another thread is in a copy or a sleep, both short
        with _no_fork:
            if self not in _open:
                return
            try:
                _core.remove_on_dying(self.lock_fd, _core.NEVER)
                # Of two that leave at once, each lets go before it looks, so one finds itself last.
                _core.byte_lock(self.lock_fd, _core.PRESENCE_BYTE, _core.UNLOCKED)
                if self.removes:
                    with contextlib.suppress(OSError):
                        self._remove_if_last()
                if self.name_holder and not self._draft and not is_in_use(self.fd):
                    self._make_durable()
            finally:
                _open.remove(self)
                self.mapping = None
                os.close(self.lock_fd)
                os.close(self.fd)

    def _make_durable(self) -> None:
        """The last to leave a file makes it safe from a power cut, and then says so in it."""
        os.fsync(self.fd)  # the long one, while others can still open it
        with exclusively(self.lock_fd, _core.PRESENCE_BYTE) as alone:
            if alone:
                os.fsync(self.fd)
                OPEN_SINCE.write(self.fd, b"")
        os.fsync(self.fd)

    def _remove_if_last(self) -> None:
        _left.pop(self.place, None)
        _remove_unless_orphaned(self.place, self.lock_fd)
        if self.identity and self.place.leads_to(self.fd):
            _left[self.place] = self.identity

    def unlink(self) -> None:
        if self.name_holder:
            self.name_holder.unlink()
            return
        with _no_fork:  # our threads share lock_fd, so the guard byte cannot keep them apart
            if self in _open:
                remove_in_use(self.place, self.lock_fd)
                return
        # The inode's number may have been reused since we closed, so compare what never is.
        with contextlib.suppress(FileNotFoundError), opened(self.place) as fd:
            if read_identity(fd) == self.identity:
                remove_in_use(self.place, fd)

    def _after_fork(self) -> None:
        """Lets go of the parent's locks. The child takes a seat when it first uses the handle."""
        self.forks += 1
        self.orphans_on_failure, self.is_resumable, self.is_known_elsewhere = False, False, True
        self._lock_counts.clear()
        self.before_close.pop_all()
        if self.core is not None:
            self.core.disown()
            self.core.seed(secrets.randbits(64))
        os.close(self.lock_fd)  # first, so that there is a descriptor to spare
        fresh = reopen(self.fd)
        if fresh != self.lock_fd:
            os.dup2(fresh, self.lock_fd, inheritable=False)
            os.close(fresh)
        _core.remove_on_dying(self.lock_fd, self._removal)


def open_attachments() -> list[Attachment]:
    with _no_fork:
        return list(_open)


def is_failing() -> bool:
    """Whether an exception or a failing exit is on its way up, or has ended the program."""
    error = sys.exception() or (is_exiting() and getattr(sys, "last_value", None))
    if isinstance(error, SystemExit):
        return bool(error.code)
    return isinstance(error, Exception | KeyboardInterrupt)


def _remove_unless_orphaned(place: Place, fd: int) -> None:
    """If its keeper was killed, a chosen name waits for the restarted one."""

    def may_go(header: Header) -> bool:
        seats = _core.Seats(_core.Mapping(fd, _core.SEATS_END), fd, fd)
        return is_never_kept(fd, header) or not seats.is_orphaned()

    remove_if_abandoned(place, fd, may_go)


def _before_daemons_end() -> None:
    """Forgets what we left, unless it is in use: perhaps by our daemons, who will not clean up."""
    for place in list(_left):
        identity = _left.pop(place)
        with contextlib.suppress(OSError), opened(place) as fd:
            if is_in_use(fd):
                _left[place] = identity


def _close_all() -> None:
    finish_file_work()
    for place, identity in list(_left.items()):
        with contextlib.suppress(OSError), opened(place) as fd:
            if read_identity(fd) == identity:
                _remove_unless_orphaned(place, fd)
    with contextlib.ExitStack() as stack:  # so that one failure does not leave the others
        for attachment in list(_open):
            stack.callback(attachment.close)


def _close_all_at_exit(*, again: bool = False) -> None:
    """Uses multiprocessing's exit hook, because its children skip `atexit`.

    A negative priority runs after daemon children are ended, so the parent is the last one out.
    """
    global _exit_hook_pid
    if _exit_hook_pid == os.getpid() and not again:
        return
    from multiprocessing import util

    if not _exit_hook_pid:  # a new child process starts by forgetting its hooks
        util.register_after_fork(_close_all_at_exit, lambda register: register(again=True))
    _exit_hook_pid = os.getpid()
    util.Finalize(None, _before_daemons_end, exitpriority=0)
    util.Finalize(None, run_at_exit, (_close_all,), exitpriority=-100)


def _in_child() -> None:
    _no_fork.release()
    _left.clear()
    for attachment in list(_open):
        attachment._after_fork()
    if _open:
        _close_all_at_exit()


def _in_parent() -> None:
    for attachment in _open:
        attachment.is_known_elsewhere = True
    _no_fork.release()


os.register_at_fork(before=_no_fork.acquire, after_in_parent=_in_parent, after_in_child=_in_child)
