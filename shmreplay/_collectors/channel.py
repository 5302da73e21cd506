"""The socket from one life to the owner, on which the life never waits.

It carries messages: reports, and last the outcome. Each life has its own socket, so a death in the
middle of a message spoils nothing else.
"""

import contextlib
import os
import select
import socket
import struct
import threading
import weakref
from collections.abc import Iterator

from .._shm.interrupts import uninterrupted

REPORT, RETURNED, FAILED, REFUSED = range(4)
MAX_UNREAD_BYTES = 256 << 20  # of reports, at either end
_HEAD = struct.Struct("<BQ")  # a message's kind and length
_CHUNK = 1 << 18

_private: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def keep_from_forks(end: socket.socket) -> None:
    """So that the other end sees it close when this process dies."""
    _private.add(end)


def _close_private() -> None:
    for end in list(_private):
        end.close()


os.register_at_fork(after_in_child=_close_private)


class OwnersEnd:
    def __init__(self, end: socket.socket) -> None:
        keep_from_forks(end)
        end.set_inheritable(False)
        end.setblocking(False)
        self._socket, self._received = end, bytearray()

    def receive(self) -> int:
        """Returns how many bytes have come."""
        moved = 0
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while moved < 16 * _CHUNK and (chunk := self._socket.recv(_CHUNK)):
                self._received += chunk
                moved += len(chunk)
        return moved

    def messages(self) -> Iterator[tuple[int, bytes]]:
        while len(self._received) >= _HEAD.size:
            kind, length = _HEAD.unpack_from(self._received)
            if len(self._received) < (end := _HEAD.size + length):
                return
            body = bytes(self._received[_HEAD.size : end])
            del self._received[:end]
            yield kind, body

    def close(self) -> None:
        self._socket.close()


class WorkersEnd:
    """A message goes at once if the socket has room, and otherwise waits here for a thread."""

    def __init__(self, end: socket.socket) -> None:
        keep_from_forks(end)
        end.set_inheritable(False)
        end.setblocking(True)
        self._socket, self._unsent = end, bytearray()
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None

    @uninterrupted
    def send(self, kind: int, body: bytes) -> None:
        with self._lock:
            if kind == REPORT and len(self._unsent) > MAX_UNREAD_BYTES:
                return
            self._unsent += _HEAD.pack(kind, len(body)) + body
            if not self._sender and not self._send_some():
                self._sender = threading.Thread(
                    target=self._send_the_rest, name="shmreplay reports", daemon=True
                )
                self._sender.start()

    def flush(self) -> None:
        if sender := self._sender:
            sender.join()

    def _send_some(self) -> bool:
        """Returns whether that was all."""
        try:
            sent = self._socket.send(self._unsent, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            del self._unsent[:sent]
        except BlockingIOError:
            pass
        except ConnectionError:  # nobody is left to read it
            self._unsent.clear()
        return not self._unsent

    def _send_the_rest(self) -> None:
        room = select.poll()
        room.register(self._socket, select.POLLOUT)
        while room.poll():
            with self._lock:
                if self._send_some():
                    self._sender = None
                    return
