"""Tianshou's prioritized buffers, given ready-made batches. They are private to one process."""

import numpy as np
from tianshou import data

from .serving import ADD, ALPHA, BATCH, BETA, CAPACITY, ERRORS, EXTEND, LEARN, serve, vector_rows


def packed(n):
    rows = vector_rows(n)
    names = {"obs": "obs", "act": "action", "rew": "reward", "obs_next": "next_obs"}
    names |= dict.fromkeys(("terminated", "truncated", "done"), "done")
    return data.Batch({theirs: rows[ours].copy() for theirs, ours in names.items()})


single = data.PrioritizedReplayBuffer(CAPACITY, alpha=ALPHA, beta=BETA)
single.set_batch(packed(CAPACITY))  # a million adds would take half a minute
single._size = CAPACITY
single.init_weight(np.arange(CAPACITY))
lanes = data.PrioritizedVectorReplayBuffer(CAPACITY, 64, alpha=ALPHA, beta=BETA)
one, many = packed(1)[0], packed(64)

serve(
    "tianshou",
    {
        ADD: lambda: single.add(one),
        EXTEND: lambda: lanes.add(many),
        LEARN: lambda: single.update_weight(single.sample(BATCH)[1], ERRORS),
    },
)
