"""n-step returns: their options, and their sums, since each reward must be normalised first."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from .._arguments import integer, real
from .._values.batch import SequenceBatch
from .._values.nesting import map_tree
from .._values.types import Array

Normalize = Callable[[Array], Array]


def n_step_transitions(steps: SequenceBatch, gamma: float, normalize: Normalize) -> dict[str, Any]:
    taken, powers = steps["mask"].sum(axis=1), gamma ** np.arange(steps["mask"].shape[1])
    last = np.arange(len(taken)), taken - 1
    return {
        "obs": map_tree(lambda array: array[:, 0].copy(), steps["obs"]),
        "action": steps["action"][:, 0].copy(),
        "reward": (normalize(steps["reward"]) * steps["mask"]) @ powers,
        "next_obs": map_tree(lambda array: array[last], steps["next_obs"]),
        "terminated": steps["terminated"][last],
        "discount": gamma**taken,
        "ids": steps.ids,
        "weights": steps.weights,
        "last": steps.step_ids[last],
    }


def checked_returns(n_steps: Any, gamma: Any) -> tuple[int, float]:
    """An algorithm hands neither to a custom class, so they are compared with its own."""
    n_steps, algorithm = integer("n_steps", n_steps, 1), _calling_algorithm()
    its_steps, its_gamma = getattr(algorithm, "n_steps", 1), getattr(algorithm, "gamma", gamma)
    if gamma is not None:
        gamma = real("gamma", gamma, 0, 1)
    if its_steps not in (1, n_steps) or (n_steps > 1 and (gamma is None or gamma != its_gamma)):
        wanted = {"n_steps": its_steps if its_steps > 1 else n_steps, "gamma": its_gamma or ...}
        raise ValueError(
            f"n-step returns need the algorithm's n_steps and gamma, and got {n_steps} and "
            f"{gamma}; pass them as replay_buffer_kwargs={wanted}".replace("Ellipsis", "...")
        )
    return n_steps, 0.99 if gamma is None else gamma


def _calling_algorithm() -> OffPolicyAlgorithm | None:
    """The one that is building its buffer just now, if any."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is OffPolicyAlgorithm._setup_model.__code__:
            algorithm: OffPolicyAlgorithm = frame.f_locals["self"]
            return algorithm
    return None
