"""The socket between the owner and one life. Neither end ever waits to send.

The owner sends the job. The life sends messages: reports, and last its outcome. Each life has its
own socket, so a death in the middle of a message spoils nothing else.
"""

import contextlib
import os
import select
import socket
import struct
import threading
import weakref
from collections.abc import Iterator
from typing import IO

from .._shm.interrupts import uninterrupted

REPORT, RETURNED, FAILED = range(3)
MAX_UNREAD_BYTES = 256 << 20  # of reports, at either end
_HEAD = struct.Struct("<BQ")  # a message's kind and length
_CHUNK = 1 << 18

_private: weakref.WeakSet[socket.socket | IO[bytes]] = weakref.WeakSet()


def keep_from_forks(end: socket.socket | IO[bytes]) -> None:
    """So that the other end sees it close when this process dies."""
    _private.add(end)


def _close_private() -> None:
    for end in list(_private):
        end.close()


os.register_at_fork(after_in_child=_close_private)


class OwnersEnd:
    def __init__(self, end: socket.socket, job: bytes) -> None:
        keep_from_forks(end)
        end.setblocking(False)
        self._socket, self._unsent, self._received = end, memoryview(job), bytearray()

    def exchange(self) -> int:
        """Sends more of the job, and receives what has come. Returns how many bytes moved."""
        moved = 0
        with contextlib.suppress(BlockingIOError, ConnectionError):
            if self._unsent:
                moved = self._socket.send(self._unsent, socket.MSG_NOSIGNAL)
                self._unsent = self._unsent[moved:]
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

    def receive_job(self, size: int) -> bytes | None:
        """None if the owner has died."""
        with contextlib.suppress(ConnectionError), self._socket.makefile("rb") as file:
            if len(job := file.read(size)) == size:
                return job
        return None

    @uninterrupted
    def send(self, kind: int, body: bytes) -> None:
        with self._lock:
            if kind == REPORT and len(self._unsent) > MAX_UNREAD_BYTES:
                return
            self._unsent += _HEAD.pack(kind, len(body)) + body
            if not self._sender and not self._send_some():
                self._sender = threading.Thread(target=self._send_the_rest, daemon=True)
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
