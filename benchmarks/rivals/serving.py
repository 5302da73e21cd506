"""A rival's side: the Vector rows, and timing its calls. This needs only NumPy."""

import importlib.metadata
import json
import sys
import time

import numpy as np

CAPACITY, BATCH, ALPHA, BETA = 1_000_000, 256, 0.6, 0.4
ERRORS = np.random.default_rng(0).random(BATCH)
ANSWER = "answer:"
ADD, EXTEND, LEARN = "add", "extend of 64", "prioritized sample(256) + update"


def vector_rows(n):
    shapes = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,)}
    rng = np.random.default_rng(0)
    rows = {key: rng.random((n, *shape), np.float32) for key, shape in shapes.items()}
    return rows | {"done": np.zeros(n, bool)}


def serve(distribution, calls, settle=lambda: None):
    """`settle` waits for work that the calls only started, and is timed with them."""
    for call in [*calls.values()] * 20:  # some compile again on their second call
        call()
    settle()
    print(ANSWER, json.dumps([importlib.metadata.version(distribution), list(calls)]), flush=True)
    for line in sys.stdin:
        name, number = json.loads(line)
        call, start = calls[name], time.perf_counter()
        for _ in range(number):
            call()
        settle()
        print(ANSWER, time.perf_counter() - start, flush=True)
