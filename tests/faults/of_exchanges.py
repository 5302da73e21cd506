"""The scenarios of queues, channels, weights and rollouts."""

import contextlib
import mmap

import numpy as np
from scenario import Scenario

from shmreplay import (
    Field,
    InferenceChannel,
    RolloutBuffer,
    SharedQueue,
    SharedWeights,
    WriterDiedError,
)
from shmreplay._shm import slots


class Queue(Scenario):
    """Our rows count up from 1, and the victim's from 100. It reports through shared memory."""

    SLOTS = 8

    def __init__(self, action, width=2, compress=None, shape=None):
        super().__init__(action)
        self.shared = SharedQueue.create(
            {"x": Field(shape or width, "int64", compress=compress)}, self.SLOTS
        )
        self.width, self.written, self.got = width, 0, []
        self.acknowledged, self.taken = np.frombuffer(mmap.mmap(-1, 48), np.int64).reshape(2, 3)
        self.may_lose = action in (Queue.take, Queue.take_beside_rivals, Queue.view)
        self.write(self.SLOTS)
        self.read(self.SLOTS)
        self.write(4)
        self.shared._core.arm_bell()

    def write(self, n):
        for _ in range(n):
            self.written += 1
            self.shared.add(np.full(self.width, self.written), timeout=0)

    def values(self, batch):
        assert (batch["x"] == batch["x"][:, :1]).all()
        return batch["x"][:, 0].tolist()

    def read(self, n):
        self.got += self.values(self.shared.take(n, partial=True))

    def viewed(self, n):
        return self.shared.view(n, timeout=0)

    def carry_on(self, order):
        """With no wait at all. Every free slot is used several times, or else none is."""
        self.write(1)
        self.read(self.SLOTS if order else 1)
        for _ in range(order * self.SLOTS):
            self.write(3)
            with self.viewed(3) as batch:
                self.got += self.values(batch)
        self.write(max(0, 2 - len(self.shared)))  # for a stopped consumer that goes on

    def verify(self):
        self.shared.check()
        self.read(self.SLOTS)
        ours, theirs = [x for x in self.got if x < 100], [x for x in self.got if x >= 100]
        assert ours == sorted(ours) and theirs == list(range(100, 100 + len(theirs)))
        assert set(self.acknowledged) - {0} <= set(theirs)
        delivered = ours + [x for x in self.taken.tolist() if x]
        lost = set(range(1, self.written + 1)) - set(delivered)
        assert len(set(delivered)) == len(delivered)
        assert not lost or (lost == {9, 10} and self.may_lose and not self.taken.any())
        self.write(self.SLOTS)
        self.shared.check()

    def add(self):
        self.shared.add(np.full(self.width, 100), timeout=0)
        self.acknowledged[0] = 100

    def extend(self):
        self.shared.extend(np.arange(100, 103)[:, None].repeat(self.width, 1), timeout=0)
        self.acknowledged[:] = range(100, 103)

    def take(self):
        self.taken[:2] = self.values(self.shared.take(2, timeout=0))

    def take_beside_rivals(self):
        for _ in range(3):
            self.shared._consumer.note_loss()
        self.take()

    def view(self):
        with self.shared.view(2, timeout=0) as batch:
            # This changes nothing, and is a fault point inside the block.
            self.shared._core.compare_swap(self.shared._segment.header.body_at, 0, 0)
            self.taken[:2] = self.values(batch)


class QueueOfAnyLength(Queue):
    def __init__(self, action):
        super().__init__(action, width=5, shape=(None,))
        self.may_lose = True

    def values(self, batch):
        return super().values({"x": batch["x"].padded(length=self.width)})

    def viewed(self, n):
        return contextlib.nullcontext(self.shared.take(n, timeout=0))

    def take_by_budget(self):
        self.taken[:2] = self.values(self.shared.take(2, budget={"x": 10}, timeout=0))


class PuttingBack(Scenario):
    """The victim moves rows 1 and 3 to the queue's end, and may drop 0 and 2. Each id is its x."""

    def __init__(self, action):
        super().__init__(action)
        self.shared = SharedQueue.create({"x": Field((), "int64"), "y": Field((None,))}, 6)
        self.shared.extend(range(4), [[x] * 9 for x in range(4)])
        self.got, self.added = [], []

    def _offer(self):
        if (offer := self.shared._core.offer(0, 4, 0)).start == 0:  # or we came after the others
            offer.choose(np.array([1, 3]), 4)
        return offer

    def give_up(self):
        (offer := self._offer()).reserve()
        offer.close()

    def drop_stale_rows(self):
        self._offer().drop_others()

    def read(self):
        for row_id, row in zip(
            (batch := self.shared.take(6, partial=True)).ids, batch.rows(), strict=True
        ):
            assert (row.y == row.x).all() and (row.x == row_id or row.x > 3)
            self.got.append(int(row.x))

    def carry_on(self, order):
        for x in range(10, 10 + 4 * order):
            with contextlib.suppress(TimeoutError):  # a stopped victim may have every slot
                self.shared.add(x, [x], timeout=0)
                self.added.append(x)
            self.read()

    def verify(self):
        self.shared.check()
        self.read()
        assert len(set(self.got)) == len(self.got) and set(self.added) <= set(self.got)
        self.shared.extend(range(6), [[]] * 6, timeout=0)
        self.shared.check()


class Channel(Scenario):
    """The answer to x is -x. We have two lanes and a desk, and so has the victim."""

    def __init__(self, action):
        super().__init__(action)
        fields = {"x": Field(2, "int64")}
        self.shared = InferenceChannel.create(fields, fields, 4, servers=2)
        self.client, self.asked = self.shared.client(2), 0
        self.requests = self.shared.requests(wait=0, timeout=5)
        self.round_trip()
        self.submit()
        self.shared._core.arm_bell()

    def submit(self):
        self.asked += 2
        self.client.submit(self.values())

    def values(self):
        return np.arange(self.asked, self.asked + 2).repeat(2).reshape(2, 2)

    @staticmethod
    def answer(request):
        assert (request["x"][:, 0] == request["x"][:, 1]).all()
        request.reply(-request["x"])

    def finish(self):
        while True:
            with contextlib.suppress(TimeoutError):
                assert (self.client.result(0)["x"] == -self.values()).all()
                return
            self.answer(next(self.requests))

    def round_trip(self):
        self.submit()
        self.finish()

    def carry_on(self, order):
        """A stopped server then goes on beside a later call, which is open or answered."""
        self.finish()
        self.submit()
        if order:
            self.answer(next(self.requests))

    def verify(self):
        self.finish()
        self.requests.close()
        self.client.close()
        with (
            self.shared.client(4) as client,
            self.shared.requests(),
            self.shared.requests() as last,
        ):
            client.submit(np.full((4, 2), 7))
            self.answer(next(last))
            assert (client.result(0)["x"] == -7).all()

    def ask(self):
        with self.shared.client(2) as client:
            client.submit(np.full((2, 2), 100))

    def serve(self):
        with contextlib.suppress(TimeoutError):
            requests = self.shared.requests(wait=0, timeout=0)
            requests._desk.notes[2] = 1  # as a quick server has it, so that we need less patience
            self.answer(next(requests))


class Weights(Scenario):
    def __init__(self, action):
        super().__init__(action)
        self.model = {"a": np.zeros(2), "b": np.zeros(2)}
        self.shared = SharedWeights.create(self.model)

    def publish(self, value=-1.0):
        return self.shared.publish({key: np.full(2, value) for key in self.model}, timeout=5)

    def pull(self):
        slots._WORTH_A_PIN = 0
        self.shared.pull(self.model)
        assert len({*self.model["a"], *self.model["b"]}) == 1

    def carry_on(self, order):
        self.shared.pull(self.model)
        assert (self.model["a"] == 1 - self.shared.version).all()
        for value in range(order * 4):
            self.publish(float(value))
            assert self.shared.pull(self.model) and (self.model["b"] == value).all()

    def verify(self):
        self.shared.pull(self.model)
        assert len({*self.model["a"], *self.model["b"]}) == 1
        for value in range(3):
            assert self.publish(float(value)) == self.shared.version


class Rollouts(Scenario):
    def __init__(self, action):
        super().__init__(action)
        self.shared = RolloutBuffer.create(Field(), Field(), 3, 1)

    def fill(self, lanes=(0, 1)):
        with self.shared.writer(lanes, "Disabled") as writer, contextlib.suppress(ValueError):
            ones = np.ones(len(lanes))
            writer.add(ones, ones, ones, ones, 0 * ones, value=0 * ones, log_prob=ones)
            writer.finish(ones)

    def carry_on(self, order):
        self.fill([2])
        lost = []
        try:
            self.shared.wait_full(timeout=0)
        except WriterDiedError as error:
            lost = error.lanes
        except TimeoutError:
            pass  # stopped, or dead before it had claimed anything
        assert set(lost) <= {0, 1}

    def verify(self):
        self.fill()
        self.shared.wait_full(timeout=0)
        assert (self.shared.arrays()["advantage"] == 1).all()
