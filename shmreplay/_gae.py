"""Generalized advantage estimation over arrays of shape [steps, lanes]."""

import numpy as np

from ._values import Array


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
    stops = terminated | truncated
    stops[-1:] = True
    # Both follow x[t] = a[t] + decay * x[t + 1] within an episode, so one loop serves the two.
    sums = np.stack(
        [reward + gamma * following - value, reward + gamma * np.where(stops, following, 0)], axis=1
    )
    decays = np.array([[gamma * gae_lambda], [gamma]]) * ~stops[:, None]
    for earlier, decay, later in zip(sums[-2::-1], decays[-2::-1], sums[:0:-1], strict=False):
        earlier += decay * later
    return sums[:, 0], sums[:, 1]
