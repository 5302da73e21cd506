"""DreamerV3's selectors, which only choose: they copy no rows. They are private to a process."""

import numpy as np
from embodied.core import selectors

from .serving import BATCH, CAPACITY, serve

prioritized, uniform = selectors.Prioritized(), selectors.Uniform()
for key, weight in enumerate(np.random.default_rng(0).random(CAPACITY).tolist()):
    prioritized.initial = weight
    prioritized[key] = uniform[key] = [key.to_bytes(4)]

serve(
    "dreamer",
    {
        "weights": lambda: [prioritized() for _ in range(BATCH)],
        "uniform": lambda: [uniform() for _ in range(BATCH)],
    },
)
