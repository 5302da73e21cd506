"""A buffer and its stand-in in one process, with a link between them that a test turns by hand."""

import contextlib
import os
import pickle
import time

from support import PATIENCE

from shmreplay._forwarding.inbox import RowInbox
from shmreplay._forwarding.ledger import InboxLedger, new_ledger
from shmreplay._forwarding.messages import Stage
from shmreplay._forwarding.shared import Shared, outbox_of


def another(handle):
    return pickle.loads(pickle.dumps(handle))


class Link(contextlib.ExitStack):
    """`far` is what a worker on another node would have. `sent` counts the parcels' bytes."""

    def __init__(self, buffer, nbytes=1 << 20, node=0):
        super().__init__()
        self.buffer, self.sent, self._node = buffer, 0, node
        self.shared = Shared.of(buffer, node, nbytes)
        self.hosts = self.enter_context(self.shared.create())
        self.far = self.enter_context(another(self.hosts))
        self._owners = self.enter_context(another(buffer))
        self._token = self._owners._core.token(node << 16)
        fd = new_ledger(self.shared.first_id, self.shared.remembered)
        self.callback(os.close, fd)
        self._ledger = f"/proc/{os.getpid()}/fd/{fd}", self.shared.remembered
        self.restart_outbox()
        self.restart_inbox()
        self.turn()

    def restart_outbox(self):
        self.outbox = outbox_of(self.hosts)
        self.outbox._await_rows = lambda *_: None

    def drop_inbox(self):
        if hasattr(self, "inbox"):
            self.inbox.close()
            self._receivers.close()
            del self.inbox

    def restart_inbox(self):
        self.drop_inbox()
        self._receivers = self.enter_context(another(self.buffer))
        self._receivers._core.outlast_shutdown()
        self.inbox = RowInbox(self._receivers, InboxLedger(*self._ledger), self._token)

    def fetch(self, stage=Stage.FLOWING):
        parcel = self.outbox.answer(*self.inbox.question(stage))
        self.sent += len(parcel.data) + len(parcel.notes) if parcel else 0
        self.inbox.take(parcel)
        return parcel

    def fetch_two(self, is_swapped, is_first_lost):
        """With both questions on their way at once."""
        questions = [self.inbox.question(Stage.FLOWING) for _ in range(2)]
        order = -1 if is_swapped else 1
        first, second = [self.outbox.answer(*each) for each in questions[::order]][::order]
        self.inbox.take(None if is_first_lost else first)
        self.inbox.take(second)

    def turn(self, stage=Stage.FLOWING):
        parcel = self.fetch(stage)
        self.inbox.work(stage)
        return parcel

    def flush(self, stage=Stage.FLOWING):
        """Until all is stored, and the stand-in knows it."""
        deadline = time.monotonic() + PATIENCE
        while not ((parcel := self.turn(stage)) and parcel.is_all and self.inbox.is_done()):
            assert time.monotonic() < deadline
        self.turn(stage)

    def pump(self, until):
        deadline = time.monotonic() + PATIENCE
        while not until():
            assert time.monotonic() < deadline
            self.turn()
            time.sleep(0.0002)
        self.flush()
