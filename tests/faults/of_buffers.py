"""The scenarios of the two ring buffers."""

import contextlib
import warnings

import numpy as np
from scenario import Scenario, calling_at, die_at

from shmreplay import (
    EmptyError,
    Field,
    RateLimiter,
    ReplayBuffer,
    TrajectoryBuffer,
)

CAPACITY = 16
warnings.filterwarnings("ignore", ".* evicts rows before it is full")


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


class Limiters(Scenario):
    """The victim replaces the limiter. Others see the old one or the new, and never a mix."""

    OLD, NEW = RateLimiter(1, 1, 10), RateLimiter(2, 2, 20)

    def __init__(self, action):
        super().__init__(action)
        self.shared = ReplayBuffer.create({"a": Field()}, CAPACITY)
        self.shared.extend(np.arange(CAPACITY))
        self.shared.limiter = self.OLD

    def replace(self):
        self.shared.limiter = self.NEW

    def carry_on(self, order):
        with self.attach() as guest:
            assert guest.limiter in (self.OLD, self.NEW)
            guest.add(0, timeout=0), guest.sample(1, timeout=0)

    def verify(self):
        self.replace()
        assert self.shared.limiter == self.NEW
        self.carry_on(0)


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


class Stored(Scenario):
    """Row v has v hundred bytes of noise, which take several extents once there are holes."""

    ROWS = np.random.default_rng(0).integers(1, 256, (256, 1600), np.uint8)
    ROWS[np.arange(1600) >= 100 * np.arange(256)[:, None]] = 0

    def __init__(self, action, ratio=None):
        super().__init__(action)
        self.action, self.ratio = action, ratio
        fields = {"a": Field((), "uint8"), "b": Field(1600, "uint8", compress="lz4", ratio=ratio)}
        self.shared = ReplayBuffer.create(fields, CAPACITY, alpha=1)
        self.write([1, 2] * CAPACITY)
        self.shared.update(range(17, 32, 2), a=[0] * 8, b=[self.ROWS[0]] * 8)
        if action is Stored.overflow:  # an id that was taken and never used, for it to pass
            self.shared._core.seek(self.shared._ring.end() + 1)
            self.write([200] * 10)
        if action is Stored.audit:  # a predecessor has left extents, for the victim to find
            die_at(b"store: extent filled", self.add)
            self.recover()

    def write(self, values):
        for value in values:
            self.shared.add(value, self.ROWS[value], timeout=0)

    def read(self):
        batch = self.shared.sample(32)
        assert (batch["b"] == self.ROWS[batch["a"]]).all()

    def carry_on(self, order):
        self.write(range(100, 100 + order * CAPACITY))
        self.read()

    def verify(self):
        """No extent is lost: `check` counts them, and rows that fit fill every slot again."""
        self.read()
        self.shared.check()
        self.write([3] * CAPACITY)
        assert len(self.shared) == CAPACITY
        assert self.ratio or not self.shared.stats()["evicted_early"]
        self.shared.check()

    def add(self):
        self.write([15])

    def audit(self):
        self.add()

    def update(self):
        self.shared.update([31, 30], a=[9, 0], b=[self.ROWS[9], self.ROWS[0]])

    def overflow(self):
        """It needs more room than there is."""
        self.shared.extend([200] * 3, [self.ROWS[200]] * 3)


class Growing(Scenario):
    """Each row takes most of what the store grows by."""

    ROW = np.random.default_rng(0).integers(256, size=150_000, dtype=np.uint8)

    def __init__(self, action):
        super().__init__(action)
        self.shared = ReplayBuffer.create({"x": Field(len(self.ROW), "uint8", compress="lz4")}, 4)
        self.add()

    def add(self):
        self.shared.add(self.ROW, timeout=0)

    def carry_on(self, order):
        for _ in range(1 + 4 * order):
            self.add()
        assert (self.shared[:]["x"] == self.ROW).all()

    def verify(self):
        self.shared.check()
        self.carry_on(1)
        stats = self.shared.stats()
        assert stats["size"] == 4 and stats["nbytes"] < 2_000_000
        self.shared.check()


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


class Selected(Scenario):
    """A selection follows whatever the victim changes. Row i has a = i, and the even are chosen."""

    def __init__(self, action):
        super().__init__(action)
        fields = {"a": Field((), "int64"), "text": Field((), str)}
        self.shared = ReplayBuffer.create(fields, CAPACITY, alpha=1)
        self.shared.extend(range(CAPACITY), ["words"] * CAPACITY)
        self.selection = self.shared.select(lambda rows: rows["a"] % 2 == 0)
        self.selection.sample(1)

    def change(self):
        self.shared.add(100, "more")
        self.shared.update([3], a=[30])
        self.shared.update_priorities([6], [9])
        self.shared.remove([8])

    def carry_on(self, order):
        if order:
            self.shared.extend([102, 103], ["", ""])
        assert (self.selection.sample(64)["a"] % 2 == 0).all()

    def verify(self):
        self.shared.check()
        rows = self.shared[:]
        rows = rows.take(rows["a"] % 2 == 0)
        drawn = self.selection.sample(rows.size, replace=False)
        assert len(self.selection) == rows.size and sorted(drawn.ids) == rows.ids.tolist()
        odds = rows.probabilities / rows.probabilities.sum()
        assert np.allclose(drawn.probabilities[np.argsort(drawn.ids)], odds)


class Removing(Scenario):
    """Step t leads to observation t with action t. Those from 100 on are of the bad episode."""

    def __init__(self, action):
        super().__init__(action)
        self.shared = TrajectoryBuffer.create(Field(), Field(), 2 * CAPACITY, alpha=1)
        self.add_a_good_one()
        self.selection = self.shared.select(balance="episode")
        self.writer = self.begin(self.shared) if action is Removing.remove else None
        self.selection.sample(1, n_step=2)

    def add_a_good_one(self):
        self.shared.add_episode(range(4), range(1, 4), np.ones(3), terminated=True)

    def begin(self, buffer):
        (writer := buffer.writer()).reset(99)
        for t in 100, 101:
            writer.step(t, t, 1, False, False)
        return writer

    def remove(self):
        self.shared.remove([5])

    def write_on(self):
        """The removal comes as its writer commits a step."""
        writer, other = self.begin(self.shared), self.attach()
        bad = self.shared.select(lambda rows: rows["action"] >= 100).ids()
        with calling_at(b"commit: stamped", lambda: other.remove(bad)):
            for t in 102, 103:
                writer.step(t, t, 1, False, False)
        assert not len(other.select(lambda rows: rows["action"] >= 100))

    def read(self):
        for source in self.shared, self.selection:
            batch = source.sample(64, n_step=2, gamma=1)
            assert (batch["obs"] == batch["action"] - 1).all()
            assert (batch["next_obs"] == batch["obs"] + batch["reward"]).all()
            if self.writer:  # which is alive, so no window of its episode ends early
                assert (batch["reward"][batch["action"] >= 100] == 2).all()

    def carry_on(self, order):
        if order and self.writer:
            self.writer.step(102, 102, 1, False, False)
        self.add_a_good_one()
        self.read()

    def verify(self):
        """Repeating the call ends the episode for good."""
        self.shared.check()
        if self.writer:
            self.remove()
            self.writer.step(103, 103, 1, False, False)
            assert self.shared.statistics("action")["max"] == 3
        self.read()
        assert np.array_equal(self.selection.ids(), self.shared.ids())
        self.shared.check()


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
