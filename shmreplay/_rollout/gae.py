"""Generalized advantage estimation over arrays of shape [steps, lanes]."""

import numpy as np

from .. import _core
from .._values.types import Array


def estimate(
    reward: Array,
    value: Array,
    terminated: Array,
    truncated: Array,
    last_value: Array,
    final_value: Array | None,
    gamma: float,
    gae_lambda: float,
) -> tuple[Array, Array]:
    """Advantages and discounted rewards-to-go.

    A truncated step bootstraps from `final_value`, or if that is None from the next step's value.
    """
    following = np.concatenate([value[1:], last_value[None]], dtype=np.float64)[: len(value)]
    if final_value is not None:
        following = np.where(truncated, final_value, following)
    following[terminated] = 0
    stops = np.ascontiguousarray(terminated | truncated)
    stops[-1:] = True
    following *= gamma
    advantage = np.subtract(following + reward, value, order="C")
    following[~stops] = 0
    reward_to_go = np.add(following, reward, order="C")
    _core.sum_backwards(advantage, stops, len(last_value), gamma * gae_lambda)
    _core.sum_backwards(reward_to_go, stops, len(last_value), gamma)
    return advantage, reward_to_go
