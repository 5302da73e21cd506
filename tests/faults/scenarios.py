"""For each protocol: what the victim does, what others must manage, and what holds after."""

import contextlib
import mmap
from functools import partial
from unittest import mock

import numpy as np

from shmreplay import (
    EmptyError,
    Field,
    ReplayBuffer,
    RolloutBuffer,
    SharedQueue,
    SharedWeights,
    TrajectoryBuffer,
    WriterDiedError,
    _core,
)

CAPACITY = 16


class Scenario(contextlib.AbstractContextManager):
    def __init__(self, action):
        self.act = partial(action, self)

    def attach(self):
        return type(self.shared).attach(self.shared.name)

    def recover(self):
        self.attach().close()

    def __exit__(self, *exception):
        self.shared.close()


class Rows(Scenario):
    def __init__(self, action, rows=CAPACITY + 3, alpha=1, cleared=False):
        super().__init__(action)
        self.action, self.alpha, self.acknowledged = action, alpha, {}
        self.shared = ReplayBuffer.create({"a": Field(), "b": Field()}, CAPACITY, alpha=alpha)
        if cleared:
            guest = ReplayBuffer.attach(self.shared.name)
            guest.extend([0] * 5, [0] * 5)  # counted in the seat that the victim will get
            guest.clear()
            guest.close()
        self.write(rows)
        self.shared.sample(1)
        self.shared._core.arm_bell()  # as a sleeper would

    def write(self, n):
        for _ in range(n):
            value = len(self.acknowledged)
            self.acknowledged[self.shared.add(value, value)] = value

    def read(self):
        batch = self.shared.sample(32, partial=self.action is Rows.clear)
        assert (batch["a"] == batch["b"]).all()
        if self.alpha:
            self.shared.update_priorities(batch.ids[:2], 2)

    def carry_on(self, order):
        """Either a writer or a learner is the first to meet what the victim left."""
        if order:
            self.write(CAPACITY + 1)
        self.read()
        self.write(2)
        with (
            self.shared.view(1, timeout=5)
            if self.action is not Rows.clear
            else contextlib.nullcontext()
        ):
            self.recover()
        if self.action is not Rows.clear:
            with self.shared.view(2, spread=True, timeout=5) as view:
                assert (view["a"] == view["b"]).all()
        guest = self.attach()
        with contextlib.suppress(EmptyError), guest.view(1, timeout=5):
            guest.close()  # which sweeps the whole ring, past whatever the victim is doing
        guest.close()
        self.read()

    def verify(self):
        buffer = self.shared
        buffer.check()
        rows, cursor = buffer[:], buffer._ring.span().end
        assert (rows["a"] == rows["b"]).all() and len(buffer) == rows.size
        due = {i for i in self.acknowledged if i >= cursor - CAPACITY}
        due -= {17, 18} if self.action is Rows.update else set()  # the slots it was writing
        assert self.action is Rows.clear or due <= set(rows.ids)
        self.write(CAPACITY)
        assert len(buffer) == CAPACITY and (np.diff(buffer[:].ids) == 1).all()
        with buffer.view(CAPACITY // 2, timeout=0):
            assert buffer.stats()["handles"] == 1
        buffer.check()

    def add(self):
        self.shared.add(-1, -1, priority=self.alpha and 1e6)

    def extend(self):
        self.shared.extend([-1] * 5, [-1] * 5)

    def sample(self):
        self.shared.update_priorities([10], [1e6])
        self.shared.sample(4, replace=False)

    def update_priorities(self):
        self.shared.update_priorities([5, 17], [1e6, 3])

    def update(self):
        self.shared.update([17, 18], a=[-1, -1], b=[-1, -1])

    def spread_view(self):
        self.view(spread=True)

    def view(self, spread=False):
        with contextlib.suppress(EmptyError), self.shared.view(3, spread=spread) as view:
            before = view["a"].copy()
            self.shared.add(-1, -1)
            assert (view["a"] == before).all()

    def clear(self):
        self.shared.clear()


class ClearedMeanwhile(Scenario):
    """The victim replaces counted rows, which it does without a journal."""

    def __init__(self, action):
        super().__init__(action)
        self.shared = ReplayBuffer.create({"a": Field()}, CAPACITY, alpha=1)
        self.shared.extend(np.arange(CAPACITY))

    def extend(self):
        self.shared.extend([-1, -1])

    def carry_on(self, order):
        self.shared.clear()
        self.shared.extend(np.arange(order * (CAPACITY + 1)))

    def verify(self):
        self.shared.check()
        self.shared.extend(np.arange(CAPACITY))
        assert self.shared[:]["a"].tolist() == list(range(CAPACITY))
        self.shared.check()


class InHeap(Scenario):
    """Rows do not compress, so the heap holds only a few."""

    def __init__(self, action):
        super().__init__(action)
        with mock.patch.object(_core, "LAYOUT_VERSION", 1):  # in which plain rows have a heap too
            self.shared = ReplayBuffer.create(
                {"a": Field(), "b": Field((2,), compress="lz4")}, CAPACITY, alpha=1
            )
        for value in range(CAPACITY):
            self.add(value)

    def add(self, value=-1):
        self.shared.add(value, [value, value + 0.1])

    def read(self):
        batch = self.shared.sample(32)
        assert (batch["a"] == batch["b"][:, 0]).all()

    def carry_on(self, order):
        for value in range(100, 100 + order * CAPACITY):
            self.add(value)
        self.read()

    def verify(self):
        self.read()
        for value in range(CAPACITY):
            self.add(value)
        assert self.shared[:]["a"].tolist() == list(range(8, 16)) and len(self.shared) == 8
        self.shared.check()


class InPool(Scenario):
    """A row of noise takes several blocks, and too many of them overflow the pool."""

    NOISE = np.random.default_rng(0).integers(1, 256, (256, 128), np.uint8)

    def __init__(self, action):
        super().__init__(action)
        fields = {"a": Field((), "uint8"), "b": Field(128, "uint8", compress="lz4")}
        self.shared = ReplayBuffer.create(fields, 2 * CAPACITY, alpha=1)
        self.write(range(2 * CAPACITY))
        self.shared.update([30], a=[0], b=[self.bytes_of(0)])

    def bytes_of(self, value):
        return self.NOISE[value] * (value > 0)

    def write(self, values):
        for value in values:
            self.shared.add(value, self.bytes_of(value))

    def read(self):
        for row in self.shared.sample(32).rows():
            assert (row.b == self.bytes_of(row.a)).all()

    def carry_on(self, order):
        self.write(range(100, 100 + order * CAPACITY))
        self.read()

    def verify(self):
        """No block has leaked: rows that fit their ratio fill every slot again."""
        self.read()
        self.shared.check()
        self.write([0] * 2 * CAPACITY)
        assert len(self.shared) == 2 * CAPACITY
        self.shared.check()

    def add(self):
        self.write([255])

    def update(self):
        self.shared.update([31, 30], a=[0, 255], b=[self.bytes_of(0), self.bytes_of(255)])

    def evict_one_block(self):
        """Frees a row's only block in a full pool: the sweep then has none left to unmark by."""
        oldest = 2 * CAPACITY - len(self.shared)
        self.shared.update([oldest], a=[0], b=[self.bytes_of(0)])
        self.write([253, 254, 255])


class Episodes(Scenario):
    """An observation is two frames, t - 1 and t, and the action that led to it is t."""

    def __init__(self, action):
        super().__init__(action)
        self.shared = TrajectoryBuffer.create(
            Field((2,)), Field(), 2 * CAPACITY, frame_stack=2, alpha=1
        )
        self.play(0, 2 * CAPACITY)

    def play(self, t, steps, defer=False):
        with self.shared.writer(defer) as writer:
            writer.reset([t - 1, t])
            for step in range(t + 1, t + 1 + steps):
                writer.step(step, [step - 1, step], 1, False, False)

    def read(self):
        batch = self.shared.sample(64, n_step=3, gamma=1)
        assert (batch["obs"] == batch["action"][:, None] - [2, 1]).all()
        assert (batch["next_obs"] == batch["obs"] + batch["reward"][:, None]).all()

    def carry_on(self, order):
        self.shared.update(range(100), reward=np.ones(100))  # the victim's newest step too
        self.play(100, 2 * CAPACITY if order else 3)
        self.read()

    def verify(self):
        """Every stored step that has its frames can be drawn: none stays open or deferred."""
        self.read()
        self.shared.check()
        stored = self.shared.get(range(200), partial=True).ids
        drawn = self.shared.sample(200, n_step=9, replace=False, partial=True).ids
        ours = self.shared.get(stored, n_step=9, partial=True).ids
        assert set(drawn) == set(ours) and len(ours) >= len(stored) - 3

    def steps(self):
        self.play(1000, 2)

    def deferred_steps(self):
        self.play(1000, 2, defer=True)


class Lanes(Scenario):
    """Step t leads to observation t with action t. Both lanes end at once, and restart from 0."""

    def __init__(self, action):
        super().__init__(action)
        self.shared = TrajectoryBuffer.create(Field(), Field(), CAPACITY, alpha=1)
        self.play(CAPACITY // 4)

    def play(self, episodes=1):
        info = {"final_obs": np.array([np.float32(1)] * 2, object)}
        with self.shared.vector_writer(2, autoreset_mode="SameStep") as writer:
            writer.reset([0, 0])
            for _ in range(episodes):
                writer.step([1, 1], [0, 0], [1, 1], [True, True], [False, False], info)

    def carry_on(self, order):
        self.play(CAPACITY // 4 if order else 1)
        batch = self.shared.sample(64, n_step=2)
        assert (batch["obs"] == 0).all() and (batch["next_obs"] == 1).all()

    def verify(self):
        self.carry_on(0)
        self.shared.check()


class Queue(Scenario):
    """Our rows count up from 1, and the victim's from 100. It reports through shared memory."""

    SLOTS = 8

    def __init__(self, action, width=2):
        super().__init__(action)
        self.shared = SharedQueue.create({"x": Field(width, "int64")}, self.SLOTS)
        self.width, self.written, self.got = width, 0, []
        self.acknowledged, self.taken = np.frombuffer(mmap.mmap(-1, 48), np.int64).reshape(2, 3)
        self.may_lose = action in (Queue.take, Queue.view)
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

    def carry_on(self, order):
        """With no wait at all. Every free slot is used several times, or else none is."""
        self.write(1)
        self.read(self.SLOTS if order else 1)
        for _ in range(order * self.SLOTS):
            self.write(3)
            with self.shared.view(3, timeout=0) as batch:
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

    def view(self):
        with self.shared.view(2, timeout=0) as batch:
            # This changes nothing, and is a fault point inside the block.
            self.shared._core.compare_swap(self.shared._segment.header.body_at, 0, 0)
            self.taken[:2] = self.values(batch)


class Weights(Scenario):
    def __init__(self, action):
        super().__init__(action)
        self.model = {"a": np.zeros(2), "b": np.zeros(2)}
        self.shared = SharedWeights.create(self.model)

    def publish(self, value=-1.0):
        return self.shared.publish({key: np.full(2, value) for key in self.model}, timeout=5)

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


SCENARIOS = [
    partial(Rows, Rows.add),
    partial(Rows, Rows.add, rows=3, alpha=None),
    partial(Rows, Rows.add, rows=3, cleared=True),
    partial(Rows, Rows.extend),
    partial(Rows, Rows.sample),
    partial(Rows, Rows.update_priorities),
    partial(Rows, Rows.update),
    partial(Rows, Rows.view),
    partial(Rows, Rows.clear, rows=3),
    partial(Rows, Rows.recover),
    partial(ClearedMeanwhile, ClearedMeanwhile.extend),
    partial(InHeap, InHeap.add),
    partial(InPool, InPool.add),
    partial(InPool, InPool.update),
    partial(InPool, InPool.evict_one_block),
    partial(Episodes, Episodes.steps),
    partial(Episodes, Episodes.deferred_steps),
    partial(Lanes, Lanes.play),
    partial(Rows, Rows.spread_view),
    partial(Queue, Queue.add),
    partial(Queue, Queue.extend),
    partial(Queue, Queue.take),
    partial(Queue, Queue.take, width=2**14),  # long enough to be kept first
    partial(Queue, Queue.view),
    partial(Weights, Weights.publish),
    partial(Rollouts, Rollouts.fill),
]
RECOVERED_TWICE = [SCENARIOS[0], SCENARIOS[-7]]  # even in a quick run: a ring's add, a queue's
