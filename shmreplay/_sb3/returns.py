"""n-step transitions from sequences, since each reward must be normalised before the sum."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._values.batch import Batch
from .._values.nesting import map_tree
from .._values.types import Array

Normalize = Callable[[Array], Array]


def n_step_transitions(steps: Batch, gamma: float, normalize: Normalize) -> dict[str, Any]:
    taken, powers = steps["mask"].sum(axis=1), gamma ** np.arange(steps["mask"].shape[1])
    last = np.arange(len(taken)), taken - 1
    return {
        "obs": map_tree(lambda array: array[:, 0].copy(), steps["obs"]),
        "action": steps["action"][:, 0].copy(),
        "reward": (normalize(steps["reward"]) * steps["mask"]) @ powers,
        "next_obs": map_tree(lambda array: array[last], steps["next_obs"]),
        "terminated": steps["terminated"][last],
        "discount": gamma**taken,
    }
