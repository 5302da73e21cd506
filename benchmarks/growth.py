"""How costs change with the capacity, the batch and the number of episodes."""

import time

import numpy as np

from shmreplay import ReplayBuffer

from .measure import Row, race
from .workloads import KEYWORDS, VECTOR, vector_episodes


def growth():
    """Growth with capacity, on prioritized Vector rows (µs a call unless stated)"""
    buffers, created = {}, {}
    for capacity in (10**5, 10**6, 10**7):
        start = time.perf_counter()
        buffers[f"{capacity:,}"] = buffer = ReplayBuffer.create(VECTOR.fields, capacity, alpha=0.6)
        created[f"{capacity:,}"] = (time.perf_counter() - start) * 1000
        VECTOR.fill(buffer.extend, capacity)

    def on_each(statement, buffers=buffers, **names):
        by_name = {f"b{i}": buffer for i, buffer in enumerate(buffers.values())}
        return race(
            {key: statement.format(b=name) for key, name in zip(buffers, by_name, strict=True)},
            **by_name,
            **names,
        )

    yield Row("create (ms)", created)
    yield Row("attach + close", on_each("{b}.attach({b}.name).close()"))
    yield Row("add", on_each(f"{{b}}.add({KEYWORDS})", **VECTOR.row()))
    for n in (32, 256, 2048, 8192):
        statement = f"{{b}}.add({KEYWORDS}); {{b}}.update_priorities({{b}}.sample({n}).ids, errors)"
        yield Row(
            f"add + sample({n}) + update",
            on_each(statement, **VECTOR.row(), errors=np.random.default_rng(0).random(n)),
        )
    payload = sum(array.nbytes for array in VECTOR.rows(1).values())
    extra = {key: b.stats()["nbytes"] / b.capacity - payload for key, b in buffers.items()}
    yield Row("bytes a row beyond the payload", extra)
    episodes = {key: vector_episodes(buffer.capacity, 100) for key, buffer in buffers.items()}
    yield Row(
        "episodes of 100: sample(256, n_step=3)", on_each("{b}.sample(256, n_step=3)", episodes)
    )
    for buffer in episodes.values():
        for _ in range(10):  # every episode is listed once
            buffer.sample(buffer.capacity // 100, future="uniform", fields=["gap"])
    yield Row(
        "episodes of 100: sample(256, future=)",
        on_each("{b}.sample(256, future='uniform')", episodes),
    )
