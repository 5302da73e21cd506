"""Stable-Baselines3's two kinds of sample, with what a prioritized buffer adds to them."""

import torch
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples


class _Prioritized:
    """These are no members of the tuple, so it unpacks as ever."""

    ids: torch.Tensor
    weights: torch.Tensor


class PrioritizedSamples(ReplayBufferSamples, _Prioritized):
    pass


class PrioritizedDictSamples(DictReplayBufferSamples, _Prioritized):
    pass
