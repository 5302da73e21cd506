"""A replay buffer for TorchRL's collectors, losses and trainers. Needs the `torchrl` extra."""

from ._torchrl.buffer import SharedReplayBuffer

__all__ = ["SharedReplayBuffer"]
