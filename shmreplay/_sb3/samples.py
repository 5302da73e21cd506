"""Stable-Baselines3's two kinds of sample, with what a prioritized buffer adds to them."""

from typing import Any

import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples


class _Prioritized:
    """These are no members of the tuple, so it unpacks as ever."""

    ids: torch.Tensor
    weights: torch.Tensor

    def _replace(self, /, **members: Any) -> Any:
        other = super()._replace(**members)  # type: ignore[misc]
        vars(other).update(vars(self))
        return other


class PrioritizedSamples(_Prioritized, ReplayBufferSamples):
    pass


class PrioritizedDictSamples(_Prioritized, DictReplayBufferSamples):
    pass
