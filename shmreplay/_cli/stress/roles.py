"""What the workers do. Each yields after a round of work."""

import contextlib
import os
import random
import time
import warnings
from collections.abc import Iterator

import numpy as np

from ..._errors import EmptyError
from .ledger import Ledger, Updates
from .workloads import Rows


def write(workload: Rows, ledger: Ledger, life: int, rng: random.Random) -> Iterator[None]:
    position = workload.heap_position()
    for written in workload.write(life << 40, rng):
        ledger.acknowledge(written.ids, written.tags, position)
        ledger.stalls += bool(workload.heap_has_lapped(position))
        position = workload.heap_position()
        ledger.time(written.nanoseconds)
        audit_new(workload, ledger)
        yield


def audit_new(workload: Rows, ledger: Ledger) -> None:
    """After a kill in here, the successor looks at these rows again."""
    workload.audit(ledger.since(ledger.audited), ledger)
    ledger.audited = ledger.acknowledged


def learn(
    updates: Updates, workload: Rows, ledger: Ledger, life: int, rng: random.Random
) -> Iterator[None]:
    buffer, priorities = workload.buffer, np.random.default_rng(rng.getrandbits(64))
    while True:
        with contextlib.suppress(EmptyError, TimeoutError):
            start = time.perf_counter_ns()
            batch = workload.sample()
            ledger.time([time.perf_counter_ns() - start])
            ledger.sampled += batch.size
            ledger.torn += workload.torn_in(batch)
            if buffer._access.prioritized:
                buffer.update_priorities(batch.ids, priorities.lognormal(0, 2, batch.size))
            if rng.random() < 0.5:
                ledger.updated += workload.update(batch, updates, rng)
            yield
            if rng.random() < 0.25:
                read, torn = workload.read_otherwise()
                ledger.sampled += read
                ledger.torn += torn


def save(
    path: str, workload: Rows, ledger: Ledger, life: int, rng: random.Random
) -> Iterator[None]:
    """Looks at the file first, since that is what a predecessor's death must not have spoiled."""
    warnings.filterwarnings("ignore", "writers lapped the save")
    while True:
        if os.path.exists(path):
            ledger.torn += workload.torn_in_file(path)
        workload.buffer.save(path, compression=rng.choice([None, "lzf"]))
        ledger.checkpoints += 1
        yield
        time.sleep(0.01)
