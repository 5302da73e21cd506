"""A ReplayBuffer and a dict, given the same random operations."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support import NUMBER, assert_same

from shmreplay import EmptyError, Field, ReplayBuffer

PRIORITIES = st.sampled_from([0.0, 1e-8, 0.5, 1.0, 3.0, 1e8])

ANY_LENGTH = {"parts": Field((2, None), "int64", store_as="int32"), "text": Field((), str)}


def spelled(x):
    """Values from no bytes to a megabyte and more."""
    long = np.arange(300_000 if x == 99 else x**2 // 3) + x
    return {"parts": [long, np.full(x % 3, x)], "text": "\0é" * (x % 7)}


class Twins(RuleBasedStateMachine):
    @initialize(
        capacity=st.sampled_from([1, 2, 3, 16, 17, 40]),
        alpha=st.sampled_from([0.0, 0.6, 1.0]),
        eps=st.sampled_from([0.0, 1e-6]),
        others=st.sampled_from([{}, ANY_LENGTH]),
    )
    def create(self, capacity, alpha, eps, others):
        self.others = others
        self.handles = [
            ReplayBuffer.create(NUMBER | others, capacity, alpha=alpha, eps=eps, seed=1)
        ]
        self.handles.append(ReplayBuffer.attach(self.handles[0].name, seed=2))
        self.capacity, self.alpha, self.eps = capacity, alpha, eps
        self.rows = {}  # id: [x, priority, whether it was given]
        self.added = self.stale = 0
        self.default = 1.0

    def teardown(self):
        for handle in getattr(self, "handles", ()):
            handle.close()

    @property
    def buffer(self):
        self.handles.reverse()
        return self.handles[0]

    def mass(self, row_id):
        return (self.rows[row_id][1] + self.eps) ** self.alpha

    def remember(self, row_id, x, priority):
        assert row_id == self.added
        self.added += 1
        self.rows[row_id] = [
            x,
            self.default if priority is None else priority,
            priority is not None,
        ]
        self.rows.pop(row_id - self.capacity, None)

    def columns(self, xs):
        return {"x": xs} | {name: [spelled(x)[name] for x in xs] for name in self.others}

    def assert_rows(self, batch, ids):
        xs = [self.rows[i][0] for i in ids]
        assert batch["x"].tolist() == xs
        if self.others:
            assert batch["text"].tolist() == self.columns(xs)["text"]
            for found, x in zip(batch["parts"], xs, strict=True):
                assert_same(tuple(found), tuple(spelled(x)["parts"]))

    def some_ids(self, offsets):
        return [max(self.added - offset, -1) for offset in offsets]

    @rule(x=st.integers(0, 99), priority=st.none() | PRIORITIES)
    def add(self, x, priority):
        others = spelled(x) if self.others else {}
        self.remember(self.buffer.add(x, **others, priority=priority), x, priority)

    @rule(
        rows=st.lists(st.tuples(st.integers(0, 99), PRIORITIES), max_size=50), given=st.booleans()
    )
    def extend(self, rows, given):
        ids = self.buffer.extend(
            **self.columns([x for x, _ in rows]), priority=[p for _, p in rows] if given else None
        )
        for row_id, (x, priority) in zip(ids, rows, strict=True):
            self.remember(row_id, x, priority if given else None)

    @rule(changes=st.lists(st.tuples(st.integers(0, 45), PRIORITIES), max_size=8))
    def update_priorities(self, changes):
        ids = self.some_ids(offset for offset, _ in changes)
        applied = self.buffer.update_priorities(ids, [priority for _, priority in changes])
        assert applied == sum(i in self.rows for i in ids)
        self.stale += sum(i not in self.rows for i in ids if i != -1)
        for row_id, (_, priority) in zip(ids, changes, strict=True):
            if row_id in self.rows:
                self.rows[row_id][1:] = priority, True

    @rule(offsets=st.lists(st.integers(0, 45), max_size=5), x=st.integers(0, 99))
    def update(self, offsets, x):
        ids = self.some_ids(offsets)
        changed = self.buffer.update(ids, **self.columns([x] * len(ids)))
        assert changed == sum(i in self.rows for i in ids)
        for row_id in self.rows.keys() & set(ids):
            self.rows[row_id][0] = x

    @rule(offset=st.integers(0, 45))
    def get(self, offset):
        (row_id,) = self.some_ids([offset])
        if row_id in self.rows:
            self.assert_rows(self.buffer.get([row_id]), [row_id])
        else:
            with pytest.raises(KeyError):
                self.buffer.get([row_id])

    @rule(
        age=st.integers(-45, 45),
        stop=st.none() | st.integers(-45, 45),
        step=st.sampled_from([1, 2, -1]),
    )
    def index(self, age, stop, step):
        assert self.buffer[age:stop:step].ids.tolist() == list(self.rows)[age:stop:step]
        if -len(self.rows) <= age < len(self.rows):
            assert self.buffer[age].ids == self.buffer[[age]].ids[0] == list(self.rows)[age]
        else:
            with pytest.raises(IndexError):
                self.buffer[age]

    @rule(n=st.integers(1, 45), replace=st.booleans())
    def sample(self, n, replace):
        drawable = {i for i in self.rows if self.mass(i) > 0}
        possible = n if replace and drawable else min(n, len(drawable))
        if possible < n:
            with pytest.raises(EmptyError):
                self.buffer.sample(n, replace=replace)
        batch = self.buffer.sample(n, beta=0.7, replace=replace, partial=True)
        if self.rows:
            self.default = max((p for _, p, given in self.rows.values() if given), default=1.0)
        assert batch.size == possible and set(batch.ids) <= drawable
        assert replace or len(set(batch.ids)) == possible
        self.assert_rows(batch, batch.ids)
        if possible:
            shares = np.array([self.mass(i) for i in batch.ids]) / sum(map(self.mass, self.rows))
            np.testing.assert_allclose(batch.probabilities, shares, rtol=1e-5)
            np.testing.assert_allclose(
                batch.weights, shares**-0.7 / (shares**-0.7).max(), rtol=1e-4
            )

    @rule()
    def clear(self):
        self.buffer.clear()
        self.rows, self.default = {}, 1.0

    @invariant()
    def agree(self):
        buffer, rows = self.buffer, self.buffer[:]
        assert rows.ids.tolist() == list(self.rows)
        self.assert_rows(rows, self.rows)
        stats = buffer.stats()
        assert (len(buffer), stats["added"], stats["stale_updates"]) == (
            len(self.rows),
            self.added,
            self.stale,
        )
        buffer.check()


TestTwins = Twins.TestCase
TestTwins.settings = settings(max_examples=80, stateful_step_count=40)
