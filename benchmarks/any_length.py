"""Values of any length beside a plain copy, a private list, TorchRL's list and a pipe."""

import itertools
import time

import numpy as np
import torch
from torchrl import data

from shmreplay import Field, ReplayBuffer, SharedQueue

from .in_order import beside_a_pipe
from .measure import OURS, Row, race

LAPS, BATCH, COPY = 20, 16, "a plain copy"
GROUP = {"tokens": Field((8, None), "int32"), "log_probs": Field((8, None))}


def _groups(count):
    """Sequences of lognormal length, with a median of 800."""
    rng = np.random.default_rng(0)
    for lengths in rng.lognormal(np.log(800), 1, (count, 8)).clip(1, 16_384).astype(int):
        yield (
            [rng.integers(50_000, size=n, dtype=np.int32) for n in lengths],
            [rng.random(n, np.float32) for n in lengths],
        )


def _shuffled(items, count=100_003):
    """Without end, in an order that is no multiple of any capacity."""
    order = np.random.default_rng(1).integers(len(items), size=count)
    return itertools.cycle([items[i] for i in order])


class _Copies:
    """Whole groups, each as one piece, in a private ring of the same size."""

    def __init__(self, groups, capacity):
        pieces = [memoryview(b"".join([*a, *b])) for a, b in groups]
        self.ring = memoryview(np.ones(sum(map(len, pieces)) * capacity // len(pieces), np.uint8))
        self._pieces, self._at = _shuffled(pieces), 0
        self._batch = memoryview(np.ones(BATCH * max(map(len, pieces)), np.uint8))
        room = len(self.ring) - max(map(len, pieces))
        self._places = _shuffled(np.random.default_rng(2).integers(room, size=9973).tolist())

    def add(self):
        piece = next(self._pieces)
        start = 0 if self._at + len(piece) > len(self.ring) else self._at
        self._at = start + len(piece)
        self.ring[start : self._at] = piece

    def sample(self):
        at = 0
        for size in map(len, itertools.islice(self._pieces, BATCH)):
            place = next(self._places)
            self._batch[at : at + size] = self.ring[place : place + size]
            at += size


class _Takes:
    """Stands for a timer. It keeps the queue nearly full, and times only the takes."""

    def __init__(self, shared, groups):
        self._shared, self._groups = shared, groups
        self._add(shared.capacity - BATCH)
        self.timeit(LAPS * shared.capacity // BATCH)

    def _add(self, count):
        for group in itertools.islice(self._groups, count):
            self._shared.add(*group)

    def timeit(self, number):
        seconds = 0
        for _ in range(number):
            self._add(BATCH)
            start = time.perf_counter()
            self._shared.take(BATCH)
            seconds += time.perf_counter() - start
        return seconds


def _tokens(capacity):
    groups = list(_groups(512))
    source, copies, size = _shuffled(groups), _Copies(groups, capacity), f"{capacity:,} groups"
    with ReplayBuffer.create(GROUP, capacity) as ours:
        for group in itertools.islice(source, LAPS * capacity):
            ours.add(*group)
        payload = sum(
            8 * int(ours[i : i + 64]["tokens"].offsets[-1]) for i in range(0, capacity, 64)
        )
        sizes = {OURS: ours.stats()["nbytes"] / 1e6, "the payload": payload / 1e6}
        yield Row(f"Memory, {size}", sizes).within("the payload")
        names = {"ours": ours, "copies": copies, "source": source}
        calls = {OURS: "ours.add(*next(source))", COPY: "copies.add()"}
        yield Row(f"add, {size}", race(calls, **names)).within(COPY)
        calls = {OURS: f"ours.sample({BATCH})", COPY: "copies.sample()"}
        yield Row(f"sample({BATCH}), {size}", race(calls, **names)).within(COPY)
    with SharedQueue.create(GROUP, capacity) as shared:
        calls = {OURS: _Takes(shared, source), COPY: "copies.sample()"}
        yield Row(f"take({BATCH}), {size}", race(calls, **names)).within(COPY)


def _clouds(capacity):
    rng = np.random.default_rng(0)
    clouds = _shuffled([rng.random((n, 3), np.float32) for n in rng.integers(512, 3155, 512)])
    with ReplayBuffer.create({"points": Field((None, 3))}, capacity) as ours:
        for cloud in itertools.islice(clouds, LAPS * capacity):
            ours.add(cloud)
        private = [cloud.copy() for cloud in itertools.islice(clouds, capacity)]
        theirs = data.ReplayBuffer(storage=data.ListStorage(capacity), collate_fn=torch.cat)
        theirs.extend(list(map(torch.from_numpy, private)))
        calls = {
            OURS: "ours.sample(64)",
            "a list": "concatenate([private[i] for i in rng.integers(len(private), size=64)])",
            "TorchRL's list": "theirs.sample(64)",
        }
        names = {"ours": ours, "private": private, "theirs": theirs, "rng": rng}
        times = race(calls, concatenate=np.concatenate, **names)
    return Row(f"sample(64), {capacity:,} point clouds", times).within("a list")


def any_length():
    """Groups of 8 sequences of tokens, and point clouds, after 20 laps (µs a call, or MB)"""
    torch.set_num_threads(1)
    for scale in 1, 10:
        yield from _tokens(1024 * scale)
        yield _clouds(4096 * scale)


def groups():
    """Those groups through a queue, from two processes to one (groups a second)"""
    source = _shuffled(list(_groups(512)))
    for capacity in 128, 1280:
        with SharedQueue.create(GROUP, capacity) as ours:
            _Takes(ours, source)
            yield beside_a_pipe(f"A capacity of {capacity:,}", ours, source, producers=2)
